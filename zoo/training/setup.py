"""From the options of `zoo train` to everything that a run needs, checked before anything is compiled or written."""

import dataclasses
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import optax

from zoo.checkpoints.folders import absolute
from zoo.cluster.lockstep import exchange, together
from zoo.data.batches import Batches
from zoo.errors import ZooError
from zoo.options import TrainOptions
from zoo.sharding.variables import layout_of
from zoo.sources import Source, SourceLike
from zoo.training.feeds import open_feed
from zoo.training.folder import RunFolder, differences
from zoo.training.sinks import check_installed

FINE_TUNING_RATE = 0.1  # of the recipe's
FINAL_RATE = 0.1  # of the peak


@dataclasses.dataclass(frozen=True)
class Setup:
    source: Source
    model: Any  # still abstract
    options: Any  # TrainOptions with no default left open
    batches: Batches
    validation: Batches
    folder: RunFolder
    record: dict[str, Any]  # the run folder's config.json
    notes: list[str]

    @property
    def unit(self) -> tuple[str, int]:
        """What throughput is counted in, and how many of them a step has."""
        options = self.options
        return ("tokens", options.batch_size * options.seq_len) if options.seq_len else ("images", options.batch_size)

    def schedule(self) -> optax.Schedule:
        """Linear warm-up, then a cosine down to a tenth."""
        peak, warmup, steps = self.options.lr, self.options.warmup, self.options.steps
        first = peak / (warmup + 1)
        return optax.warmup_cosine_decay_schedule(first, peak, warmup, max(steps, warmup + 1), peak * FINAL_RATE)


def prepare_on_every_host(name: SourceLike, options: TrainOptions, overrides: Mapping[str, Any]) -> Setup:
    """Hosts with different options or data would hang, or train on a mixture without a word."""
    with together():
        setup = prepare(name, options, overrides)
    shared = {key: value for key, value in setup.record["options"].items() if key not in ("data", "val_data")}
    weights = setup.source.checkpoint and str(setup.source.checkpoint.path)
    facts = {**setup.record["identity"], **shared, "validation": setup.validation.get_state(), "weights": weights}
    first, *others = exchange(json.loads(json.dumps(facts, default=str)))
    for index, other in enumerate(others, 1):
        if changes := differences(first, other):
            raise ZooError(f"From process 0 to process {index} the run changes: {changes}. Give all hosts the same.")
    return setup


def prepare(name: SourceLike, options: TrainOptions, overrides: Mapping[str, Any]) -> Setup:
    check_installed(options)
    source = Source.find(name, overrides, options.checkpoint)
    folder = RunFolder(options.out or _default_out(source))
    if source.checkpoint and source.checkpoint.path.is_relative_to(folder.path):
        raise ZooError(f"{folder.name} is both SOURCE and --out. Change --out, or repeat the first command.")

    def plan(source: Source) -> tuple[Any, int]:
        model = source.abstract(options.preset, dtype=options.dtype)
        layout = layout_of(model)
        # A resumed run keeps its batch size, which would otherwise be rounded for today's devices.
        usual = folder.stored and folder.stored["options"]["batch_size"]
        batch_size = options.batch_size or usual or source.recipe.batch_for(layout.replicas * options.microbatches)
        layout.check_batch(batch_size, options.microbatches)
        return model, batch_size

    model, batch_size = plan(source)  # before the data, which may take long to tokenize
    feed = open_feed(source, options, overrides)
    if feed.source is not source:
        source = feed.source
        model, batch_size = plan(source)
    layout, recipe = layout_of(model), source.recipe
    batches, validation = feed.batches(layout, batch_size, options.seed)

    steps, asked_warmup = options.steps or recipe.steps, options.warmup
    options = dataclasses.replace(
        options,
        batch_size=batch_size,
        seq_len=feed.inputs.seq_len,
        steps=steps,
        warmup=min(steps // 20, 2000) if options.warmup is None else options.warmup,
        lr=recipe.lr * (FINE_TUNING_RATE if source.checkpoint else 1) if options.lr is None else options.lr,
        dtype=layout.dtype.name,
        preset=layout.preset,
        tokenizer=batches.tokenizer.name if batches.tokenizer else None,
        checkpoint=options.checkpoint and str(absolute(options.checkpoint)),
        out=str(folder.path),
        data=_anchored(options.data),
        val_data=_anchored(options.val_data),
    )
    config = source.config.fields()
    identity = {
        "source": source.name,
        "warmup": asked_warmup,  # the default follows --steps, which may grow
        **{f"model.{key}": value for key, value in config.items() if key not in source.config.tuning},
        **{key: value for key, value in batches.get_state().items() if key != "step"},
        **{key: getattr(options, key) for key in ("checkpoint", "lr", "weight_decay", "clip")},
    }
    folder.check_same_run(identity)
    record = {"source": source.name, "model": config, "options": dataclasses.asdict(options), "identity": identity}
    return Setup(source, model, options, batches, validation, folder, record, feed.notes)


def _anchored(paths: Any) -> Any:
    """So that `zoo eval` finds a run's data from any working folder."""
    if isinstance(paths, str | os.PathLike):
        return os.path.abspath(os.path.expanduser(paths))
    return paths and list(map(_anchored, paths))


def _default_out(source: Source) -> Path:
    return Path("runs", re.sub(r"[^\w.-]", "-", Path(source.name).name) + ("-tuned" if source.checkpoint else ""))
