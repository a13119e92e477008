"""The presets that the planner settles: "auto", and a row of `zoo.plan`."""

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

import jax
from rich.filesize import decimal

from zoo.commands.options import UpdateOptions
from zoo.errors import ZooError
from zoo.planning.hardware import Hardware
from zoo.planning.search import Planner, Row
from zoo.planning.step import Step
from zoo.sharding.layout import Layout
from zoo.sharding.mesh import check_devices, hardware_name
from zoo.sharding.presets import AUTO, select
from zoo.sources.source import Source


def choose(planner: Planner) -> tuple[Row, str]:
    """The best row, and why. It follows from shapes and the table of chips, so every host takes the same."""
    rows = planner.ranked()
    fitting = sum(row["fits"] for row in rows)
    row = rows[0]
    what = row["preset"]
    if row["remat"]:
        what += f", remat {row['remat']}"
    if row["microbatches"] > 1:
        what += f", {row['microbatches']} microbatches"
    memory = f"{decimal(row['peak_bytes'])} of {decimal(row['limit_bytes'])} a device"
    if not fitting:
        raise ZooError(f"No layout fits; the smallest, {what}, needs {memory}. {planner.advice()['advice']}")
    return row, f"{what}: by estimate the fastest of {fitting} layouts that fit, at {memory}, bound by {row['bound']}"


def abstract(source: Source, preset: Any, selector: str | None = None, **options: Any) -> Any:
    """`Source.abstract` for any kind of preset."""
    if preset == AUTO or isinstance(preset, Mapping | list | tuple):
        source, preset, options = _settle(source, preset, selector=selector, **options)
    return source.abstract(preset, **options)


def least_remat(step: Step, layout: Layout, hardware: Hardware, batch_size: int, microbatches: int) -> str:
    planner = Planner(step, hardware, batch_size)
    return planner.with_least_remat(planner.like(layout), microbatches)["remat"]


def step_for(source: Source, options: UpdateOptions) -> Step:
    names = ("dtype", "param_dtype", "freeze", "optimizer")
    return Step.of(source, options.seq_len, **{name: getattr(options, name) for name in names})


def _settle(
    source: Source, preset: Any, devices: Any = None, selector: str | None = None, **step: Any
) -> tuple[Source, Any, dict[str, Any]]:
    """A source, a preset and options for `Source.abstract` that need no planner."""
    if isinstance(preset, list | tuple):
        preset = select(preset, hardware_name(check_devices(devices)) if selector is None else selector)
    if isinstance(preset, Mapping):
        step |= {name: step.get(name) or preset.get("options", {}).get(name) for name in ("dtype", "param_dtype")}
    elif preset == AUTO:
        hardware = Hardware.here(check_devices(devices))
        assumed = Step.of(source, **step)
        length = assumed.inputs and assumed.inputs.seq_len
        assuming = f"assuming AdamW and one {f'sequence of {length:,} tokens' if length else 'example'} a device"
        try:
            planner = Planner(assumed, hardware, hardware.devices, microbatches=1)
            preset, reason = choose(planner)
        except ZooError as error:
            raise ZooError(
                f"auto plans for training, {assuming}; to only run a model, use fsdp or tp. {error}"
            ) from None
        if jax.process_index() == 0:
            print(f"auto: {reason}, {assuming}.", *planner.notes, file=sys.stderr)
    return *follow(source, preset), {**step, "devices": devices}


def follow(source: Source, preset: Any) -> tuple[Source, Any]:
    """For a row: the source with its remat policy, unless the user has set one, and the preset that it names."""
    if not isinstance(preset, Mapping):
        return source, preset
    if not isinstance(preset.get("preset"), str):
        raise ZooError(f"A dict must be a row of zoo.plan to be a preset; found {preset!r:.200}. Write 'fsdp=4,tp=2'.")
    if preset.get("remat") and source.remat_is_open:
        source = dataclasses.replace(source.override({"remat": preset["remat"]}), given=(*source.given, "remat"))
    return source, preset["preset"]
