"""The first stage of a run's setup: what the command asks for, with what it inherits from its folder or its parent."""

import dataclasses
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
from flax import nnx

from zoo.checkpoints.folders import STEPS, saved_steps
from zoo.checkpoints.reader import Checkpoint
from zoo.commands.options import TrainOptions
from zoo.commands.train import run_data
from zoo.commands.train.branching import Parent
from zoo.commands.train.folder import RunFolder
from zoo.commands.train.handed import Handed
from zoo.commands.train.record import Record
from zoo.commands.train.resuming import Kept
from zoo.data.remote.addresses import pinned
from zoo.models.registry import MODELS
from zoo.sharding.mesh import hardware_name
from zoo.sharding.presets import select
from zoo.sources.live import OF_LOADING, name_of_live
from zoo.sources.lookup import SourceLike, anchored, is_untrained, name_of


@dataclasses.dataclass(frozen=True)
class Request:
    name: SourceLike | nnx.Module
    stated: Mapping[str, Any]  # the options that the command gives
    options: TrainOptions  # those, the kept ones, and the defaults
    overrides: Mapping[str, Any]  # of the model's config, kept ones included
    handed: Handed
    folder: RunFolder
    kept: Kept
    resumed: Checkpoint | None  # the latest of the folder's run, if the command names that run's source
    parent: Parent | None  # of a branch that has no checkpoint of its own yet

    @classmethod
    def of(
        cls, name: SourceLike | nnx.Module, given: Mapping[str, Any], overrides: Mapping[str, Any], handed: Handed
    ) -> "Request":
        asked = TrainOptions.of(given)
        stated = {key: value for key, value in given.items() if value is not None}
        preset = select(asked.preset, hardware_name(jax.devices()))
        folder = RunFolder(asked.out or _default_out(name, asked.following(preset)))
        name = _as_recorded(name, folder)
        not_to_keep = {**stated, **{key: True for key in ("data", "val_data") if getattr(handed, key) is not None}}

        run = folder.stored if _is_source_of(folder, name) else None
        resumed = folder.last_sound_checkpoint() if run else None
        kept = Kept.of(run, resumed, not_to_keep, preset) if run else Kept()
        parent = None
        if isinstance(name, nnx.Module):
            kept = Kept(kept.without(OF_LOADING).options)
        elif (asked.branch or kept.options.get("branch")) and not saved_steps(folder.path):
            parent = Parent.find(name, dataclasses.replace(asked, **kept.options))
            parent.check({**kept.options, **stated}, handed)
            kept = kept if folder.stored else Kept.of_parent(parent, not_to_keep, preset, is_untrained(name))

        options = dataclasses.replace(asked, **kept.options).following(preset)
        options = run_data.shaped_by(handed.data, options, stated)
        earlier = folder.stored or (parent.run if parent else None)
        options = _with_same_frozen(_with_pinned_data(options, earlier), earlier)
        options = _with_same_teacher(options, folder)
        return cls(name, stated, options, {**kept.fields, **overrides}, handed, folder, kept, resumed, parent)

    @property
    def earlier(self) -> Record | None:
        """The record of the checkpoint that the run goes on from: its own, or its parent's."""
        if self.parent:
            return self.parent.run
        return self.folder.stored if saved_steps(self.folder.path) else None


def _as_recorded(name: SourceLike | nnx.Module, folder: RunFolder) -> SourceLike | nnx.Module:
    """The run's source by its address, since a folder that has gone would be taken for an unknown model."""
    if not folder.stored or not isinstance(name, str) or name in MODELS or ":" in name:
        return name
    return anchored(name) if folder.stored.move_to(folder.path).is_same(folder.stored.source, anchored(name)) else name


def _is_source_of(folder: RunFolder, name: SourceLike | nnx.Module) -> bool:
    source = name_of_live(name) if isinstance(name, nnx.Module) else name_of(name)
    return folder.stored is not None and folder.stored.move_to(folder.path).is_same(folder.stored.source, source)


def _with_same_teacher(options: TrainOptions, folder: RunFolder) -> TrainOptions:
    """A teacher's run may have gone on since the student began."""
    run = folder.stored
    teachers_run, is_step, _ = run.identity.get("teacher", "").rpartition(f"/{STEPS}/") if run else ("", "", "")
    if (
        run
        and is_step
        and options.teacher
        and run.move_to(folder.path).is_same(teachers_run, anchored(options.teacher))
    ):
        return dataclasses.replace(options, teacher=run.options.teacher)
    return options


def _with_same_frozen(options: TrainOptions, run: Record | None) -> TrainOptions:
    """The patterns that a run began with keep the meaning that they had."""
    if run and list(options.freeze) == run.identity["freeze"]:
        return dataclasses.replace(options, freeze=run.options.freeze)
    return options


def _with_pinned_data(options: TrainOptions, run: Record | None) -> TrainOptions:
    """A dataset on the Hub stays at the commit that the `run` began with: this one, or its parent."""
    recorded = [run.options.data, run.options.val_data] if run else []
    data, val_data = pinned([options.data, options.val_data], recorded)
    return dataclasses.replace(options, data=data, val_data=val_data)


def _default_out(source: SourceLike | nnx.Module, options: TrainOptions) -> Path:
    if isinstance(source, nnx.Module):
        return Path("runs", type(source).__name__.lower())
    is_path = isinstance(source, str | os.PathLike) and source not in MODELS and ":" not in os.fspath(source)
    trained = options.checkpoint or options.pretrained or is_path or not is_untrained(source)
    path = Path(anchored(source) if is_path else name_of(source))  # type: ignore[arg-type]
    name = f"{path.parent.parent.name}-{path.name}" if options.branch and path.name.isdecimal() else path.name
    return Path("runs", re.sub(r"[^\w.-]", "-", name) + ("-branch" if options.branch else "-tuned" if trained else ""))
