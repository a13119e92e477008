"""`zoo.bench`: the real training step, timed under each preset."""

import gc
import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax

from zoo.commands.auto import abstract, choose
from zoo.commands.loading import find
from zoo.commands.options import BenchOptions
from zoo.commands.peaks import peak_flops
from zoo.commands.plots import check_plot, plot_throughput
from zoo.data.batch import Batch, count_rows
from zoo.data.placement import from_whole
from zoo.errors import ZooError
from zoo.layers.specs import FLOPS_PER_WEIGHT
from zoo.models.base import Model
from zoo.models.specs import flops_per_example
from zoo.planning.collectives import traffic
from zoo.planning.hardware import Hardware
from zoo.planning.search import Planner
from zoo.planning.step import Step
from zoo.runtime.compilation import no_compilation_cache
from zoo.sharding.layout import bytes_per_device
from zoo.sharding.mesh import granule_grid, hardware_name
from zoo.sharding.presets import AUTO, chosen, label
from zoo.sharding.stages import idle_fraction
from zoo.sharding.variables import layout_of, values
from zoo.sources.lookup import SourceLike
from zoo.sources.source import Source
from zoo.training.optimizers import optimizer
from zoo.training.trainer import Trainer

Row = dict[str, Any]

ROUND_S = 0.5
FIGURES = ("tokens_per_s", "spread", "mfu", "compile_s", "state_bytes", "temp_bytes", "ici_bytes", "dcn_bytes")


def bench(
    source: SourceLike,
    *,
    set: Mapping[str, Any] | None = None,
    on_row: Callable[[Row], None] | None = None,
    **options: Any,
) -> list[Row]:
    """A row of figures for each preset, all on one global batch. One that cannot run has a `reason` instead.

    `options` are the flags of `zoo bench`, with underscores. `on_row` is called as each row is finished.
    """
    asked = BenchOptions.of(options)
    found = find(source, set, asked)
    presets = chosen(asked.presets)
    if asked.plot:
        check_plot(asked.plot)
    inputs = found.inputs(asked.seq_len)
    batch_size = asked.batch_size or found.recipe.batch_for(jax.device_count() * asked.microbatches)
    model = found.abstract("ddp", dtype=asked.dtype)
    plain = layout_of(model)
    spec = model.spec if isinstance(model, Model) else None
    tokens = spec.tokens(inputs.seq_len) if spec else inputs.seq_len or 1  # in one example
    flops = flops_per_example(spec, inputs.seq_len) / tokens if spec else FLOPS_PER_WEIGHT * plain.parameters
    peak, peak_source = peak_flops(plain)
    shared = {
        "hardware": hardware_name(jax.devices()),
        "dtype": plain.dtype.name,
        "batch_size": batch_size,
        "seq_len": tokens,
        "microbatches": asked.microbatches,
        "flops_per_token": flops,
        "flops_rule": "no masked half of attention, no recomputation" if spec else "a rough 6 x parameters",
        "peak_flops": peak,
        "peak_source": peak_source,
    }
    rows = []
    batch = inputs.random_batch(batch_size)
    for preset in presets:
        row: Row = {"preset": label(preset), **dict.fromkeys((*FIGURES, "reason")), **shared}
        try:
            with no_compilation_cache():
                row.update(_time(found, preset, asked, batch, tokens))
            row["mfu"] = row["tokens_per_s"] * flops / peak
            if inputs.image_size:
                row["images_per_s"] = row["tokens_per_s"] / tokens
        except (ZooError, jax.errors.JaxRuntimeError) as error:
            row["reason"] = str(error).splitlines()[0]
        gc.collect()  # the next preset needs the memory
        rows.append(row)
        if on_row:
            on_row(row)
    if asked.plot and jax.process_index() == 0:
        plot_throughput(rows, f"{found.name} on {shared['hardware']}, batch {batch_size} x {tokens}", asked.plot)
    return rows


def _time(source: Source, preset: Any, options: BenchOptions, whole: Batch, tokens: int) -> Row:
    batch_size = count_rows(whole)
    types: dict[str, Any] = {"dtype": options.dtype, "param_dtype": options.param_dtype}
    if preset == AUTO:
        step = Step.of(source, options.seq_len, **types)
        preset, _ = choose(Planner(step, Hardware.here(jax.devices()), batch_size, options.microbatches))
    model = abstract(source, preset, **types)
    layout = layout_of(model)
    layout.check_batch(batch_size, options.microbatches)
    details = model.describe(tokens) if isinstance(model, Model) else {}
    trainer = Trainer(source.fill(model), optimizer(model), microbatches=options.microbatches, loss=source.loss)
    batch = from_whole(whole, layout)
    jax.clear_caches()  # on few devices, several presets are one program
    start = time.perf_counter()
    compiled = trainer.lower(batch).compile()
    compile_s = time.perf_counter() - start
    memory = compiled.memory_analysis()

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
    rates = [batch_size * tokens / seconds(steps) for _ in range(options.rounds)]
    return {
        "tokens_per_s": statistics.median(rates),
        "spread": (max(rates) - min(rates)) / statistics.median(rates),
        "compile_s": compile_s,
        "state_bytes": bytes_per_device((values(model), trainer.opt_state)),
        "temp_bytes": memory and memory.temp_size_in_bytes,
        **traffic(compiled.as_text() or "", layout.mesh.axis_names, granule_grid(layout.mesh)),
        "mesh": layout.sizes,
        "idle": idle_fraction(layout, options.microbatches),
        **details,
    }
