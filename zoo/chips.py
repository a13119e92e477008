"""The matrix rate that utilisation is measured against."""

import re
import time
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from zoo.sharding.layout import Layout

# Dense bfloat16 TFLOP/s of one JAX device, as the vendors state them. The first match on `device_kind` counts.
PEAKS = (
    (r"H100 PCIe", 756),
    (r"H100 NVL|H200 NVL", 835),
    (r"H100|H200", 989),
    (r"A100", 312),
    (r"TPU v4$", 275),
    (r"TPU v5 ?(lite|e)", 197),
    (r"TPU v5p?$", 459),
    (r"TPU v6 ?(lite|e)", 918),
)


def peak_flops(layout: Layout) -> tuple[float, str]:
    """FLOP/s of all the layout's devices together, and whether that is from the "table" or "measured"."""
    kind = layout.mesh.devices.flat[0].device_kind
    for pattern, teraflops in PEAKS:
        if layout.dtype == jnp.bfloat16 and re.search(pattern, kind):
            return teraflops * 1e12 * layout.mesh.size, "table"
    return _measure(layout), "measured"


def _measure(layout: Layout) -> float:
    """The best rate of a large product on all devices at once, because simulated ones share their cores."""
    size = 1024 if layout.platform == "cpu" else 8192
    shape, sharding = (layout.mesh.size, size, size), layout.sharding(P(layout.mesh.axis_names))
    x = jax.jit(lambda: jax.random.uniform(jax.random.key(0), shape, layout.dtype), out_shardings=sharding)()
    square: Any = jax.jit(lambda x: x @ x, out_shardings=sharding)
    seconds = []
    for _ in range(10):
        start = time.perf_counter()
        square(x).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return 2 * x.size * size / min(seconds)
