"""Choosing a run's layout, batch size and remat policy."""

import contextlib
import dataclasses
import math
from typing import Any

import jax

from zoo.commands.auto import choose, follow, least_remat, step_for
from zoo.commands.options import TrainOptions
from zoo.commands.train.feeds import Feed
from zoo.commands.train.handed import is_transformation
from zoo.commands.train.objective import Objective
from zoo.commands.train.request import Request
from zoo.commands.train.resuming import PLACEMENT
from zoo.errors import ZooError
from zoo.planning.hardware import Hardware
from zoo.planning.search import Planner, takes_least_remat
from zoo.planning.step import Step
from zoo.sharding.mesh import hardware_name
from zoo.sharding.presets import AUTO, select
from zoo.sharding.variables import layout_of
from zoo.sources.live import LiveSource
from zoo.sources.source import Source
from zoo.training.trainer import frozen_by


@dataclasses.dataclass(frozen=True)
class Placed:
    """A model under its preset, with a batch that fits it. `options` are those that it was placed by."""

    source: Source
    options: TrainOptions
    model: Any
    hardware: Hardware
    batch_size: int
    microbatches: int
    reason: str | None
    fitted_remat: bool


class Placer:
    def __init__(self, request: Request, objective: Objective) -> None:
        self.kept = str(request.kept)  # in words, what the run has inherited
        self._request = request
        self._objective = objective

    def step(self, source: Source, options: TrainOptions) -> Step:
        optimizer = self._request.handed.optimizer
        own = {"optimizer": optimizer} if is_transformation(optimizer) else {}
        return dataclasses.replace(step_for(source, options), **self._objective.planned(source), **own)

    def place_as_kept(self, source: Source, options: TrainOptions) -> Placed:
        """A kept placement that does not fit today's devices gives way."""
        kept = self._request.kept
        try:
            return self.place(source, options)
        except ZooError as error:
            if not (own := kept.options.keys() & PLACEMENT):
                raise
            self.kept = f"{kept.without(PLACEMENT)}; not its {' or '.join(sorted(own))}: {error}"
            return self.place(source, dataclasses.replace(options, **{key: getattr(TrainOptions, key) for key in own}))

    def fit_to(self, feed: Feed, placed: Placed) -> tuple[Placed, Feed]:
        """With the vocabulary or the classes that the data needs, and by default rows that hold its examples."""
        if feed.source is not placed.source:
            placed = self.place(feed.source, placed.options)
        if self._request.options.seq_len is not None or self._request.handed.data is not None:
            return placed, feed
        teacher = self._objective.teacher
        for seq_len in feed.longer_rows(getattr(teacher.config, "seq_len", None) if teacher else None):
            with contextlib.suppress(ZooError):  # from "auto", if nothing fits
                longer = self._with_rows_of(seq_len, placed, feed.inputs.seq_len or 0)
                if longer.batch_size * seq_len <= placed.batch_size * (feed.inputs.seq_len or 0) or self._fits(longer):
                    return longer, feed.at_length(seq_len)
        return placed, feed

    def place(self, source: Source, options: TrainOptions) -> Placed:
        preset = select(options.preset, hardware_name(jax.devices()))
        batch_size = options.batch_size
        microbatches = options.microbatches or 1
        reason = None
        if preset == AUTO:
            batch_size = batch_size or source.recipe.batch_for(jax.device_count() * microbatches)
            hardware = Hardware.here(jax.devices(), options.chips)
            preset, reason = choose(Planner(self.step(source, options), hardware, batch_size, options.microbatches))
            microbatches = preset["microbatches"]
        source, preset = follow(source, preset)
        types: dict[str, Any] = {"dtype": options.dtype, "param_dtype": options.param_dtype}
        model = source.model if isinstance(source, LiveSource) else source.abstract(preset, **types)
        layout = layout_of(model)
        batch_size = batch_size or source.recipe.batch_for(layout.replicas * microbatches)
        layout.check_batch(batch_size, microbatches)
        frozen_by(options.freeze, model)  # a pattern that matches nothing is refused here
        hardware = Hardware.here(list(layout.mesh.devices.flat), options.chips)
        fits_remat = takes_least_remat(source, hardware)
        if fits_remat:
            remat = least_remat(self.step(source, options), layout, hardware, batch_size, microbatches)
            source = source.override({"remat": remat})
            model = source.abstract(preset, **types)
        return Placed(source, options, model, hardware, batch_size, microbatches, reason, fits_remat)

    def _with_rows_of(self, seq_len: int, placed: Placed, usual: int) -> Placed:
        """Unless the user has set the batch size, a step keeps about the tokens that it had at the `usual` length."""
        source = placed.source
        # A power of two, so that the run can resume on other numbers of devices.
        rows = 2 ** max(0, round(math.log2(source.recipe.batch_size * usual / seq_len)))
        source = dataclasses.replace(source, recipe=dataclasses.replace(source.recipe, batch_size=rows))
        if "remat" not in self._request.overrides:  # "auto" has chosen it for shorter rows
            source = dataclasses.replace(source, given=tuple(name for name in source.given if name != "remat"))
        return self.place(source, dataclasses.replace(placed.options, seq_len=seq_len))

    def _fits(self, placed: Placed) -> bool:
        planner = Planner(self.step(placed.source, placed.options), placed.hardware, placed.batch_size)
        return planner.row(planner.like(layout_of(placed.model)), placed.microbatches)["fits"]
