"""`zoo.bench`: the real training step, timed under each preset."""

import dataclasses
import gc
import importlib.util
import math
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from zoo.checkpoint import weight_shapes
from zoo.chips import peak_flops
from zoo.compilation import no_compilation_cache
from zoo.data.placement import host_rows, host_to_global
from zoo.errors import ZooError, unknown
from zoo.files import PathLike
from zoo.loading import Source, materialize
from zoo.options import BenchOptions
from zoo.sharding.layout import Layout, bytes_per_device
from zoo.sharding.mesh import hardware_name
from zoo.sharding.presets import PRESETS
from zoo.sharding.variables import abstract_model, layout_of, values
from zoo.training.optimizers import optimizer
from zoo.training.trainer import Trainer

Row = dict[str, Any]

ROUND_S = 0.5
FIGURES = ("tokens_per_s", "spread", "mfu", "compile_s", "state_bytes", "temp_bytes")


def bench(
    source: PathLike,
    *,
    set: Mapping[str, Any] | None = None,
    on_row: Callable[[Row], None] | None = None,
    **options: Any,
) -> list[Row]:
    """A row of figures for each preset, all on one global batch. One that cannot run has a `reason` instead.

    `options` are the flags of `zoo bench`, with underscores. `on_row` is called as each row is finished.
    """
    asked, found = BenchOptions.of(options), Source.find(source, set or {})
    presets = [asked.presets] if isinstance(asked.presets, str) else asked.presets or list(PRESETS)
    for preset in presets:
        if isinstance(preset, str) and "=" not in preset and preset not in PRESETS:
            raise unknown("preset", preset, PRESETS)
    if asked.plot:
        _check_plot(Path(asked.plot))
    batch_size = asked.batch_size or found.recipe.batch_for(jax.device_count() * asked.microbatches)
    asked = dataclasses.replace(asked, batch_size=batch_size, seq_len=asked.seq_len or found.config.seq_len)
    found.config.check_length(asked.seq_len)
    plain = abstract_model(found.factory(), "ddp", dtype=asked.dtype)
    if found.checkpoint:
        found.checkpoint.check("weights", weight_shapes(plain))
    peak, peak_source = peak_flops(layout_of(plain))
    shared = {
        "hardware": hardware_name(jax.devices()),
        "dtype": layout_of(plain).dtype.name,
        **{name: getattr(asked, name) for name in ("batch_size", "seq_len", "microbatches")},
        "flops_per_token": found.config.flops_per_token(asked.seq_len),
        "peak_flops": peak,
        "peak_source": peak_source,
    }
    rows = []
    for preset in presets:
        row = {"preset": getattr(preset, "name", str(preset)), **dict.fromkeys((*FIGURES, "reason")), **shared}
        try:
            with no_compilation_cache():
                row.update(_time(found, preset, asked))
            row["mfu"] = row["tokens_per_s"] * row["flops_per_token"] / peak
        except (ZooError, jax.errors.JaxRuntimeError) as error:
            row["reason"] = str(error).splitlines()[0]
        gc.collect()  # the next preset needs the memory
        rows.append(row)
        if on_row:
            on_row(row)
    if asked.plot and jax.process_index() == 0:
        _plot(rows, f"{source} on {shared['hardware']}, batch {batch_size} x {asked.seq_len}", Path(asked.plot))
    return rows


def _time(source: Source, preset: Any, options: Any) -> Row:
    model = abstract_model(source.factory(), preset, dtype=options.dtype)
    layout = layout_of(model)
    layout.check_batch(options.batch_size, options.microbatches)
    details = model.describe(options.seq_len)
    materialize(model, source.factory(), source.checkpoint)
    trainer = Trainer(model, optimizer(model), microbatches=options.microbatches)
    batch = _random_batch(layout, options.batch_size, options.seq_len, source.config.vocab_size)
    jax.clear_caches()  # on few devices, several presets are one program
    start = time.perf_counter()
    memory = trainer.lower(batch).compile().memory_analysis()
    compile_s = time.perf_counter() - start

    def seconds(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            metrics = trainer.step(batch)
        jax.block_until_ready((metrics, trainer.opt_state))
        return (time.perf_counter() - start) / steps

    seconds(1)
    warm = seconds(2)
    # Every process must take the same number of steps, so several cannot go by their clocks.
    steps = options.steps or (math.ceil(ROUND_S / warm) if jax.process_count() == 1 else 5)
    rates = [options.batch_size * options.seq_len / seconds(steps) for _ in range(options.rounds)]
    return {
        "tokens_per_s": statistics.median(rates),
        "spread": (max(rates) - min(rates)) / statistics.median(rates),
        "compile_s": compile_s,
        "state_bytes": bytes_per_device((values(model), trainer.opt_state)),
        "temp_bytes": memory and memory.temp_size_in_bytes,
        "mesh": {axis: size for axis, size in layout.mesh.shape.items() if size > 1},
        **details,
    }


def _random_batch(layout: Layout, batch_size: int, seq_len: int, vocab_size: int) -> Any:
    tokens = np.random.default_rng(0).integers(vocab_size, size=(batch_size, seq_len + 1), dtype=np.int32)
    mine = tokens[host_rows(layout, batch_size)]
    return host_to_global({"inputs": mine[:, :-1], "targets": mine[:, 1:]}, layout)


def _check_plot(path: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise ZooError("Plots need matplotlib. Install the `plot` extra, or run: pip install matplotlib")
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise ZooError(f"Cannot draw to {path}. Name a .png, .svg or .pdf file in a folder that exists.")


def _plot(rows: list[Row], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    rates = [row["tokens_per_s"] or 0 for row in rows]
    errors = [rate * (row["spread"] or 0) / 2 for rate, row in zip(rates, rows, strict=True)]
    figure = Figure(figsize=(7, 1.2 + 0.4 * len(rows)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(range(len(rows)), rates, xerr=errors, tick_label=[row["preset"] for row in rows])
    axes.bar_label(bars, [f"{rate:,.0f}" if rate else "cannot run" for rate in rates], padding=4)
    axes.set(title=title, xlabel="tokens/s (median; the line's length is the range of the rounds)")
    axes.margins(x=0.15)
    axes.invert_yaxis()
    figure.savefig(path, dpi=150)
