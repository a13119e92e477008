"""What a run minimises, and the frozen models that this needs: DPO's reference, or a teacher."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import jax
from flax import nnx

from zoo import objectives
from zoo.checkpoints.folders import absolute
from zoo.checkpoints.reader import Checkpoint
from zoo.commands.options import TrainOptions
from zoo.commands.train.handed import Handed
from zoo.data.tokenizer import Tokenizer
from zoo.errors import ZooError
from zoo.hub.importing import Pretrained
from zoo.hub.peft_import import PretrainedAdapter
from zoo.models.decoder import Decoder
from zoo.sharding.resolve import compute_type
from zoo.sharding.variables import assign, layout_of, values
from zoo.sources.live import LiveSource
from zoo.sources.lookup import open_weights
from zoo.sources.source import Source

SETTINGS = {"dpo": ("beta",), "distill": ("teacher", "temperature", "hard_weight")}


@dataclasses.dataclass(frozen=True)
class Objective:
    """`given` are the companions that the user handed in. They take the place of those that a run would load."""

    options: TrainOptions
    loss: Callable[..., Any] | None
    given: Mapping[str, nnx.Module]
    teacher: Source | None = None

    @classmethod
    def of(cls, options: TrainOptions, stated: Iterable[str], handed: Handed, source: Source) -> "Objective":
        name = options.objective
        others = {key: owner for owner, keys in SETTINGS.items() if owner != name for key in keys}
        if idle := [key for key in stated if key in others]:
            raise ZooError(f"--{idle[0].replace('_', '-')} belongs to --objective {others[idle[0]]}. Add that.")
        options = dataclasses.replace(options, **{key: getattr(TrainOptions, key) for key in others})
        if name not in SETTINGS:
            return cls(options, handed.loss or source.loss, handed.companions)
        if handed.loss:
            raise ZooError(f"--objective {name} is a loss itself. Leave out one of the two.")
        if name == "dpo":
            return cls(options, functools.partial(objectives.dpo, beta=options.beta), handed.companions)
        loss = functools.partial(objectives.distill, temperature=options.temperature, hard_weight=options.hard_weight)
        if "teacher" in handed.companions:
            return cls._distilling(options, loss, handed, LiveSource.of(handed.companions["teacher"], {}, None), source)
        if options.teacher is None:
            raise ZooError("--objective distill needs --teacher: a run, a Hugging Face folder or hf:org/name.")
        teacher = Source.find(options.teacher, {})
        if not teacher.checkpoint:
            raise ZooError(f"The teacher {teacher.name} has random weights. Give a run, a folder or hf:org/name.")
        return cls._distilling(options, loss, handed, teacher, source)

    @classmethod
    def _distilling(
        cls, options: TrainOptions, loss: Callable[..., Any], handed: Handed, teacher: Source, student: Source
    ) -> "Objective":
        """A student without a tokenizer takes the teacher's."""
        if options.tokenizer is None and not student.tokenizer():
            options = dataclasses.replace(options, tokenizer=teacher.tokenizer())  # type: ignore[arg-type]
        return cls(options, loss, handed.companions, teacher)

    @property
    def sides(self) -> int:
        """The sequences in a row of the batch."""
        return 2 if self.options.objective == "dpo" else 1

    @property
    def loads_reference(self) -> bool:
        return self.options.objective == "dpo" and "reference" not in self.given

    def settings(self) -> dict[str, Any]:
        """The options of all objectives, with a teacher that cannot move on."""
        found = {key: getattr(self.options, key) for keys in SETTINGS.values() for key in keys}
        return {**found, "teacher": self.teacher and address_of(self.teacher)}

    def planned(self, source: Source) -> dict[str, Any]:
        """For the planner's `Step`."""
        share = float(self.loads_reference and not source.lora)
        counts = [getattr(each.config, "parameters", 0) for each in (self.teacher or source, source)]
        if self.teacher and all(counts):
            narrow = compute_type(self.options.dtype, jax.default_backend()).itemsize == 2
            share = counts[0] / counts[1] * (0.5 if narrow and self.options.param_dtype in (None, "float32") else 1)
        return {"sides": self.sides, "companion_share": share}

    def companions(self, model: nnx.Module) -> dict[str, nnx.Module]:
        """Those that the run loads are as abstract as `model`."""
        if self.options.objective in SETTINGS and not isinstance(model, Decoder):
            raise ZooError(f"--objective {self.options.objective} is for language models that are a Decoder.")
        found = dict(self.given)
        if self.loads_reference:
            found["reference"] = nnx.clone(model)
        if self.teacher and "teacher" not in found:
            layout = layout_of(model)
            types: dict[str, Any] = {
                "dtype": layout.dtype,
                "param_dtype": "bfloat16" if layout.dtype == "bfloat16" else None,
            }
            try:
                found["teacher"] = self.teacher.abstract(layout, **types)
            except ZooError as error:
                raise ZooError(f"The teacher is placed like the student, as {layout}. {error}") from None
        return found

    def check_teacher(self, tokenizer: Tokenizer | None, vocab_size: int, seq_len: int | None) -> None:
        if not self.teacher:
            return
        theirs = self.teacher.tokenizer()
        if theirs and tokenizer and not theirs.gives_ids_of(tokenizer):
            raise ZooError(
                f"The teacher's tokenizer is {theirs.name} and the student's is {tokenizer.name}, so their ids mean "
                "other tokens. Distillation needs one tokenizer."
            )
        try:
            inputs = self.teacher.inputs(seq_len)
        except ZooError as error:
            raise ZooError(f"For the teacher: {error}") from None
        if inputs.outputs < (needed := tokenizer.vocab_size if tokenizer else vocab_size):
            raise ZooError(f"The teacher knows {inputs.outputs:,} tokens, and the data has {needed:,}.")

    def fill_teacher(self, companions: Mapping[str, nnx.Module]) -> None:
        if self.teacher:
            self.teacher.fill(companions["teacher"])

    def describe(self, source: Source) -> list[str]:
        options = self.options
        if options.objective == "dpo":
            shared = ", whose frozen weights it shares" if source.lora else ""
            reference = f"the model as DPO found it{shared}" if self.loads_reference else "the one given"
            return [f"DPO with beta {options.beta:g}; the reference is {reference}"]
        if self.teacher:
            weights = f"at temperature {options.temperature:g}, with the hard labels at {options.hard_weight:g}"
            return [f"distillation from {self.teacher.name}, {weights}"]
        return []


def fill_reference(
    reference: nnx.Module, model: nnx.Module, same: Collection[str], source: Source, address: str | None, seed: int
) -> None:
    """It shares the `same` arrays with the model, and reads the others from where DPO began."""
    arrays = values(model)
    unread = {path: x for path, x in values(model, nnx.Param).items() if path not in same}
    assign(reference, {path: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for path, x in unread.items()})
    assign(reference, {path: arrays[path] for path in same})
    if isinstance(source, LiveSource):
        source = Source(source.name, source.config, source.recipe, lora=source.lora)
    if address and (address.startswith(("hf:", "s3://")) or absolute(address).exists()):
        source = dataclasses.replace(source, checkpoint=open_weights(address, source.provenance().address))
    elif address:  # new adapters need none of it, and the caller checks the result
        source = dataclasses.replace(source, checkpoint=None)
    source.fill(reference, seed)


def address_of(source: Source) -> str | None:
    """An address that will always give the source's weights."""
    if isinstance(source.checkpoint, PretrainedAdapter):
        return source.checkpoint.adapter_location.address
    if isinstance(source.checkpoint, Pretrained | Checkpoint):
        return source.checkpoint.address
    return str(source.checkpoint.path) if source.checkpoint else source.provenance().address
