"""Attention's time with a window and without, forward and backward. Target: 256 of 4,096 take at most a third."""

import functools
import statistics
import time
from collections.abc import Callable

import jax
import tyro

from zoo.kernels.attention import plain
from zoo.kernels.masks import Mask
from zoo.kernels.tiled import Tiled


def main(length: int = 4096, window: int = 256, heads: int = 8, head_dim: int = 64, rounds: int = 9) -> None:
    q, k, v = jax.random.normal(jax.random.key(0), (3, 1, length, heads, head_dim))

    def timer(kernel: Callable[..., jax.Array], mask: Mask) -> Callable[[], float]:
        attend = functools.partial(kernel, segments=None, mask=mask)
        step = jax.jit(jax.value_and_grad(lambda *qkv: (attend(*qkv) ** 2).sum(), argnums=(0, 1, 2)))

        def seconds() -> float:
            start = time.perf_counter()
            jax.block_until_ready(step(q, k, v))
            return time.perf_counter() - start

        return seconds

    print(f"{window} of {length}, {heads} heads of {head_dim}, {jax.devices()[0].device_kind}, jax {jax.__version__}")
    for name, kernel in {"plain": plain, "tiled": Tiled.attend}.items():
        timers = timer(kernel, Mask()), timer(kernel, Mask(window=window))
        timed = [[seconds() for seconds in timers] for _ in range(rounds + 1)][1:]
        full, windowed = (statistics.median(column) * 1e3 for column in zip(*timed, strict=True))
        ratio = statistics.median(row[1] / row[0] for row in timed)
        print(f"{name}: full {full:.0f} ms, windowed {windowed:.0f} ms, ratio {ratio:.2f}")


if __name__ == "__main__":
    tyro.cli(main)
