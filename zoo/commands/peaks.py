"""The matrix rate that utilisation is measured against."""

import time
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from zoo.planning.chips import chip_of
from zoo.sharding.layout import Layout


def peak_flops(layout: Layout) -> tuple[float, str]:
    """FLOP/s of all the layout's devices together, and whether that is from the "table" or "measured"."""
    if layout.dtype == jnp.bfloat16 and (chip := chip_of(layout.mesh.devices.flat[0].device_kind)):
        return chip.tflops * 1e12 * layout.mesh.size, "table"
    return measured_flops(layout), "measured"


def measured_flops(layout: Layout) -> float:
    """The best rate of a large product on all devices at once, because simulated ones share their cores."""
    size = 1024 if layout.platform == "cpu" else 8192
    shape = (layout.mesh.size, size, size)
    sharding = layout.sharding(P(layout.mesh.axis_names))
    x = jax.jit(lambda: jax.random.uniform(jax.random.key(0), shape, layout.dtype), out_shardings=sharding)()
    square: Any = jax.jit(lambda x: x @ x, out_shardings=sharding)
    seconds = []
    for _ in range(10):
        start = time.perf_counter()
        square(x).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return 2 * x.size * size / min(seconds)
