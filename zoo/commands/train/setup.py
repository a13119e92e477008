"""From the options of `zoo train` to everything that a run needs, checked before anything is compiled or written."""

import dataclasses
import json
import os
from collections.abc import Mapping
from typing import Any

from flax import nnx

from zoo.checkpoints.folders import absolute, saved_steps
from zoo.commands import harness
from zoo.commands.options import TrainOptions
from zoo.commands.train import run_data
from zoo.commands.train.branching import Parent, repeated_data
from zoo.commands.train.feeds import Feed
from zoo.commands.train.folder import RunFolder
from zoo.commands.train.handed import Handed
from zoo.commands.train.objective import Objective, address_of
from zoo.commands.train.placing import Placed, Placer
from zoo.commands.train.recipes import schedule_for, source_for
from zoo.commands.train.record import Record, differences
from zoo.commands.train.request import Request
from zoo.commands.train.resuming import check_same_run
from zoo.commands.train.run_data import RunData
from zoo.commands.train.schedules import Schedule
from zoo.commands.train.sinks import check_installed
from zoo.data.remote.addresses import is_local
from zoo.data.tokenizer import Tokenizer
from zoo.decoding.text_model import TextModel
from zoo.errors import ZooError
from zoo.models.provenance import Provenance, provenance_of
from zoo.planning.hardware import Hardware
from zoo.planning.step import Step
from zoo.runtime.lockstep import exchange, together
from zoo.sharding.variables import layout_of
from zoo.sources.lookup import SourceLike, anchored, name_of_builder
from zoo.sources.source import Source

# Part of a run's identity only where they differ from the default, which a run folder need not state.
RECIPE = ("optimizer", "schedule", "cooldown", "b1", "b2", "eps", "branch", "loss")
OBJECTIVE = ("objective", "beta", "teacher", "temperature", "hard_weight")
USUAL_INTERVAL = 500  # steps between validations, and between saves
LEAST_INTERVAL = 5


@dataclasses.dataclass(frozen=True, kw_only=True)
class Resolved(TrainOptions):
    """The options with no default left open."""

    batch_size: int = dataclasses.field()
    microbatches: int = dataclasses.field()
    steps: int = dataclasses.field()
    warmup: int = dataclasses.field()
    lr: float = dataclasses.field()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Setup:
    source: Source
    model: Any  # still abstract, unless the user gave it
    companions: dict[str, nnx.Module]  # likewise
    options: Resolved
    handed: Handed
    objective: Objective
    schedule: Schedule
    data: RunData
    parent: Parent | None  # of a branch that has no checkpoint of its own yet
    folder: RunFolder
    record: Record
    step: Step
    hardware: Hardware
    reason: str | None  # for the choice that "auto" made
    kept: str  # what it took from the folder's run, or from the parent

    @property
    def unit(self) -> tuple[str, int]:
        """What throughput is counted in, and how many of them a step has."""
        options = self.options
        if options.seq_len:
            return "tokens", self.objective.sides * options.batch_size * options.seq_len
        return "images" if self.step.inputs and self.step.inputs.image_size else "examples", options.batch_size

    def seen(self, step: int) -> int:
        """How many of `unit` the weights have had by then, a branch's ancestors included."""
        parent = self.record.parent
        return parent.seen + (step - parent.step) * self.unit[1] if parent else step * self.unit[1]

    def interval(self, asked: int | None) -> int:
        """The steps between validations or saves. Unless it is `asked` otherwise, a short run has about ten."""
        steps = self.options.steps - (self.record.parent.step if self.record.parent else 0)
        return min(USUAL_INTERVAL, max(LEAST_INTERVAL, -(-steps // 10))) if asked is None else asked

    def needed(self) -> list[str]:
        """The addresses of the weights that their own runs must not prune."""
        record = self.record
        parent = record.parent.checkpoint if record.parent else None
        return list(filter(None, [parent, record.reference, self.options.teacher]))


def prepare_on_every_host(
    name: SourceLike | nnx.Module, keywords: Mapping[str, Any], overrides: Mapping[str, Any]
) -> Setup:
    """Hosts with different options or data would hang, or train on a mixture without a word."""
    with together():
        handed, stated = Handed.take(keywords)
    handed = run_data.with_open_loaders(handed)
    with together():
        setup = prepare(name, stated, overrides, handed)
    shared = {
        key: value
        for key, value in vars(setup.options).items()
        if key not in ("data", "val_data", "chat_template", "chips", "task_path")
    }
    weights = provenance_of(setup.model).address
    facts = {**setup.record.identity, **shared, "weights": weights, "remat": setup.record.model.get("remat")}
    facts["the hooks' steps"] = [getattr(hook, "steps", None) for hook in handed.hooks]
    facts["the shuffle of data in a bucket"] = setup.data.training.get_state().get("blockwise")
    first, *others = exchange(json.loads(json.dumps(facts, default=str)))
    for index, other in enumerate(others, 1):
        if changes := differences(first, other):
            raise ZooError(f"From process 0 to process {index} the run changes: {changes}. Give all hosts the same.")
    return setup


def prepare(
    name: SourceLike | nnx.Module, stated: Mapping[str, Any], overrides: Mapping[str, Any], handed: Handed | None = None
) -> Setup:
    """`stated` are the options that the command gives. For the others, a run that is resumed keeps its own."""
    request = Request.of(name, stated, overrides, handed or Handed())
    _check_extras(request.options)
    source, objective = _model_and_objective(request)
    placer = Placer(request, objective)
    placed = placer.place_as_kept(source, objective.options)  # before the data, which may take long to tokenize
    objective.companions(placed.model)
    feed = run_data.feed_for(placed.source, placed.options, request.overrides, request.handed)
    placed, feed = placer.fit_to(feed, placed) if feed else (placed, None)
    data = _open_data(request, objective, placed, feed)
    schedule = schedule_for(request, placed.source, placed.options, data.training)
    record = _record(request, objective, placed, data, schedule)
    check_same_run(request.folder, record, placed.source.config)
    _describe_data_in(placed.model, data.training)
    if record.options.tasks:
        TextModel.of(placed.model, "A benchmark task").tokenizer()  # refuses one that has none, or is no language model
    return Setup(
        source=placed.source,
        model=placed.model,
        companions=objective.companions(placed.model),
        options=Resolved(**vars(record.options)),
        handed=request.handed,
        objective=objective,
        schedule=schedule,
        data=data,
        parent=request.parent,
        folder=request.folder,
        record=record,
        step=placer.step(placed.source, placed.options),
        hardware=placed.hardware,
        reason=placed.reason,
        kept=placer.kept,
    )


def _check_extras(options: TrainOptions) -> None:
    check_installed(options)
    if options.tasks:
        harness.check_tasks(options.tasks, options.task_path)


def _model_and_objective(request: Request) -> tuple[Source, Objective]:
    source, options = source_for(request)
    folder = request.folder
    if not request.resumed and source.checkpoint and absolute(source.checkpoint.path).is_relative_to(folder.path):
        raise ZooError(f"{folder.name} is both SOURCE and --out. Change --out, or repeat the first command.")
    return source, Objective.of(options, request.stated, request.handed, source)


def _open_data(request: Request, objective: Objective, placed: Placed, feed: Feed | None) -> RunData:
    source = placed.source
    layout = layout_of(placed.model)
    data = run_data.open_data(feed, request.handed, source, layout, placed.options, placed.batch_size)
    objective.check_teacher(data.training.tokenizer, layout.lengths.get("vocab", 0), data.seq_len)
    if placed.options.branch and source.fresh:
        raise ZooError("A branch keeps its parent's classes. For others, leave out --branch to fine-tune.")
    if request.parent:
        is_named = "data" in request.stated or request.handed.data is not None
        data.notes.extend(request.parent.hand_on(data.training, data.names, is_named))
    elif not placed.options.branch and not saved_steps(request.folder.path):
        data.notes.extend(repeated_data(source, data.training))
    return data


def _record(request: Request, objective: Objective, placed: Placed, data: RunData, schedule: Schedule) -> Record:
    source = placed.source
    handed = request.handed
    earlier = request.earlier
    followed = dataclasses.replace(placed.options, **handed.names(), **objective.settings(), seq_len=data.seq_len)
    if data.ignores_val_data:
        followed = dataclasses.replace(followed, val_data=())
    options = _resolved(followed, placed, schedule, data.training, request.folder)
    identity = _identity(source, options, data, placed.options.warmup)
    if (stored := request.folder.stored) and list(stored.options.freeze) == list(options.freeze):
        identity["freeze"] = stored.identity["freeze"]  # as it was typed
    return Record(
        source=source.name,
        model=json.loads(json.dumps(source.config.fields(), default=str)),
        options=options,
        identity=identity,
        parent=request.parent.lineage() if request.parent else earlier.parent if earlier else None,
        schedule_start=schedule.start,
        reference=((earlier and earlier.reference) or address_of(source)) if objective.loads_reference else None,
        fitted_remat=placed.fitted_remat,
        own_data=handed.data is not None,
        own_rate=not handed.takes_rate,
    )


def _resolved(
    options: TrainOptions, placed: Placed, schedule: Schedule, batches: run_data.AnyBatches, folder: RunFolder
) -> TrainOptions:
    """As a run records them: no default is left open, and paths hold from any working folder."""
    layout = layout_of(placed.model)
    return dataclasses.replace(
        options,
        batch_size=batches.identity()["batch_size"],
        microbatches=placed.microbatches,
        steps=schedule.steps,
        warmup=schedule.warmup,
        lr=schedule.peak,
        dtype=layout.dtype.name,
        param_dtype=options.param_dtype and layout.param_dtype,
        preset=layout.preset,
        tokenizer=batches.tokenizer.name if batches.tokenizer else None,
        checkpoint=options.checkpoint and anchored(options.checkpoint),
        build=options.build and name_of_builder(options.build),
        out=str(folder.path),
        chat_template=options.chat_template and _anchored(options.chat_template),
        task_path=options.task_path and _anchored(options.task_path),
        data=_anchored(options.data),
        val_data=_anchored(options.val_data),
    )


def _describe_data_in(model: Any, batches: run_data.AnyBatches) -> None:
    """For hooks, and for the user of a live model. Attributes of a user's own with these names are left alone."""
    if batches.tokenizer and isinstance(getattr(model, "tokenizer", ()), Tokenizer | None):
        model.tokenizer = batches.tokenizer
    if batches.classes and isinstance(getattr(model, "provenance", None), Provenance):
        model.provenance = dataclasses.replace(model.provenance, classes=tuple(batches.classes))


def _identity(source: Source, options: TrainOptions, data: RunData, asked_warmup: int | None) -> dict[str, Any]:
    """What a command must agree on to resume the run."""
    optional = (*RECIPE, *OBJECTIVE, "build")
    return {
        "source": source.name,
        "warmup": asked_warmup,  # the default follows --steps, which may grow
        **{f"model.{key}": value for key, value in source.config.fields().items() if key not in source.config.tuning},
        **data.training.identity(),
        **{key: getattr(options, key) for key in ("checkpoint", "pretrained", "freeze", "lr", "weight_decay", "clip")},
        **{key: value for key in optional if (value := getattr(options, key)) != getattr(TrainOptions, key)},
        "validation": data.validation_fingerprint,  # or the best checkpoint would be that of other data
        "lora": source.lora and {"rank": source.lora.rank, "alpha": source.lora.alpha},  # a restore checks the targets
    }


def _anchored(paths: Any) -> Any:
    """So that `zoo eval` finds a run's data from any working folder."""
    if isinstance(paths, str | os.PathLike):
        return os.path.abspath(os.path.expanduser(paths)) if is_local(paths) else paths
    if isinstance(paths, Mapping):
        return [f"{_anchored(path)}:{weight}" for path, weight in paths.items()]
    return list(map(_anchored, paths or ()))
