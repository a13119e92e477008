"""What a SOURCE stands for: how to build a model, what it takes as input, and where its weights come from."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from zoo.checkpoints.reader import WEIGHTS, Checkpoint
from zoo.data.batch import check_length
from zoo.errors import ZooError, check_seed
from zoo.files import PathLike
from zoo.hub.importing import Pretrained
from zoo.lookup import SourceLike, Weights, look_up
from zoo.models.adapters import LoRA, attach, initialize_adapters
from zoo.models.config import MixerConfig
from zoo.models.custom import CustomConfig
from zoo.models.registry import Recipe, is_zoo_model
from zoo.sharding.presets import AUTO
from zoo.sharding.resolve import PresetLike
from zoo.sharding.stages import to_live
from zoo.sharding.variables import abstract_model, assign, initialize, layout_of, values

HEAD = ("head/kernel", "head/bias")
USUAL_LENGTH = 64  # for a model of the user's that states no context


@dataclasses.dataclass(frozen=True)
class Inputs:
    """A model takes sequences of `seq_len` tokens or images of `image_size`, and scores `outputs` tokens or classes."""

    outputs: int
    seq_len: int | None = None
    image_size: int | None = None

    def shapes(self, rows: int) -> dict[str, jax.ShapeDtypeStruct]:
        return {name: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype) for name, x in self.random_batch(1).items()}

    def random_batch(self, rows: int) -> dict[str, np.ndarray]:
        rng = np.random.default_rng(0)
        if self.image_size:
            pixels = rng.integers(256, size=(rows, self.image_size, self.image_size, 3), dtype=np.uint8)
            return {"inputs": pixels, "targets": rng.integers(self.outputs, size=rows, dtype=np.int32)}
        tokens = rng.integers(self.outputs, size=(rows, (self.seq_len or 0) + 1), dtype=np.int32)
        return {"inputs": tokens[:, :-1], "targets": tokens[:, 1:]}


@dataclasses.dataclass(frozen=True)
class Source:
    """`fresh` lists the weights that are made anew although there is a checkpoint, and `given` the user's overrides."""

    name: str
    config: Any
    recipe: Recipe
    checkpoint: Weights | None = None
    fresh: tuple[str, ...] = ()
    lora: LoRA | None = None
    given: tuple[str, ...] = ()

    @classmethod
    def find(
        cls,
        source: SourceLike,
        overrides: Mapping[str, Any],
        checkpoint: PathLike | None = None,
        pretrained: bool = False,
    ) -> "Source":
        name, entry, saved = look_up(source, overrides, checkpoint, pretrained)
        lora = LoRA.of(**saved.meta["lora"]) if isinstance(saved, Checkpoint) and saved.meta["lora"] else None
        found = cls(name, entry.config, entry.recipe, saved, lora=lora, given=tuple(overrides)).override(overrides)
        _check_same_model(found, overrides)
        return found

    def adapted(self, rank: int | None, alpha: float | None) -> "Source":
        """With LoRA of this rank. A checkpoint's own adapters go on being trained."""
        if rank is None and alpha is None:
            return self
        if rank is None or not self.checkpoint:
            raise ZooError(
                "--lora RANK adapts trained weights. Give a rank, and a pretrained model or a run as SOURCE."
            )
        if self.lora not in (None, asked := LoRA.of(rank, alpha)):
            raise ZooError(
                f"{self.name} has other adapters: {self.lora}. Leave out --lora, or export it to merge them."
            )
        return dataclasses.replace(self, lora=asked)

    @property
    def loss(self) -> Any:
        return getattr(self.config, "loss", None)

    @property
    def remat_is_open(self) -> bool:
        """Whether the planner may choose it."""
        return "remat" in self.config.tuning and "remat" not in self.given

    def override(self, changes: Mapping[str, Any]) -> "Source":
        changed = dataclasses.replace(self, config=self.config.override(changes))
        if isinstance(self.config, MixerConfig) and isinstance(saved := self.checkpoint, Checkpoint | Pretrained):
            was = (
                saved.meta["shapes"]["weights"].get(HEAD[1])
                if isinstance(saved, Checkpoint)
                else [getattr(saved.config, "classes", 0)]
            )
            return dataclasses.replace(changed, fresh=() if was == [changed.config.classes] else HEAD)
        return changed

    def abstract(self, preset: PresetLike, selector: str | None = None, **options: Any) -> Any:
        """The model with checked layouts and no arrays. A checkpoint of another shape is refused here."""
        source = self
        if preset == AUTO or isinstance(preset, Mapping | list | tuple):
            from zoo.planning.auto import settle  # which builds abstract models in turn

            source, preset, options = settle(self, preset, selector=selector, **options)
        rules = {**(getattr(self.config, "rules", None) or {}), **(options.pop("rules", None) or {})}
        model = abstract_model(source.factory(0), preset, rules=rules, **options)
        if self.lora:
            attach(model, self.lora)
        if self.checkpoint:
            self.checkpoint.check_weights(model, self._unread(model))
            provenance = self.checkpoint.provenance()
            if is_zoo_model(model):
                model.tokenizer = self.checkpoint.tokenizer()
            if is_zoo_model(model) or not hasattr(model, "provenance"):
                model.provenance = dataclasses.replace(provenance, classes=None) if self.fresh else provenance
        return model

    def fill(self, model: nnx.Module, seed: int = 0) -> Any:
        """Give an abstract model the checkpoint's weights, and initial values for the rest."""
        factory, unread = self.factory(seed), self._unread(model)
        if self.checkpoint:
            if isinstance(jax.lax.neg(np.float32(0)), jax.core.Tracer):
                raise ZooError(
                    f"The weights of {self.name} cannot be read inside a traced function, such as a factory of "
                    "zoo.shard or jax.jit. Load them outside it, or give them as zoo.shard(factory, checkpoint=...)."
                )
            wanted = {path: x for path, x in values(model, WEIGHTS).items() if path not in unread}
            assign(model, to_live(layout_of(model), self.checkpoint.read_weights(model, wanted)))
        initialize_adapters(model, seed)
        initialize(model, factory)
        return model

    def _unread(self, model: nnx.Module) -> tuple[str, ...]:
        new_adapters = self.lora and not (isinstance(self.checkpoint, Checkpoint) and self.checkpoint.meta["lora"])
        return (*self.fresh, *(values(model, nnx.LoRAParam) if new_adapters else ()))

    def factory(self, seed: int) -> Callable[[], Any]:
        seed = check_seed(seed)
        return lambda: self.config.build(nnx.Rngs(seed))

    def inputs(self, seq_len: int | None = None) -> Inputs:
        """A model of the user's tells through attributes of its own or of its `config`, and the shape of its logits."""
        model = self.abstract("ddp") if isinstance(self.config, CustomConfig) else None

        def fact(name: str) -> Any:
            holders = (self.config, model, getattr(model, "config", None))
            return next((n for holder in holders if isinstance(n := getattr(holder, name, None), int)), None)

        context, image_size = fact("seq_len"), fact("image_size")
        if seq_len and image_size:
            raise ZooError(f"{self.name} takes images, so a sequence length does not apply.")
        if seq_len and context:
            check_length(seq_len, context)
        length = None if image_size else seq_len or context or USUAL_LENGTH
        inputs = Inputs(fact("classes" if image_size else "vocab_size") or 1, length, image_size)
        if model is None or inputs.outputs > 1:
            return inputs
        example = inputs.shapes(1)["inputs"]
        try:
            logits = nnx.eval_shape(lambda model, x: model(x), model, example)
            return dataclasses.replace(inputs, outputs=logits.shape[-1])
        except Exception as error:  # the inputs are a guess, and the user's code may object in any way
            raise ZooError(
                f"{self.name} gives no logits for inputs of {example.dtype}{example.shape}: {error}\nGive the model an "
                "attribute seq_len or image_size. Other inputs need zoo.Trainer, or zoo.verify(batch=..., loss=...)."
            ) from error


def _check_same_model(source: Source, overrides: Mapping[str, Any]) -> None:
    """Some fields change the logits but no tensor's shape. Only an override may make those differ from the weights'."""
    saved, ours = source.checkpoint, source.config.fields()
    if isinstance(saved, Pretrained):  # its tensors do not show the heads
        theirs, overrides = saved.config.fields(), {key: None for key in overrides if "heads" not in key}
    else:
        theirs = (saved.meta["model"] or {}).get("config", {}) if isinstance(saved, Checkpoint) else {}
    for name in ours.keys() & theirs.keys() - overrides.keys():
        if re.fullmatch("heads|norm_eps|activation|top_k|rope_.*", name) and ours[name] != theirs[name]:
            raise ZooError(
                f"The weights are of a model with {name}={theirs[name]}, and this one has {ours[name]}. "
                "Give them as the source itself, which takes their config."
            )
