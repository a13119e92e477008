"""The MoE layer's time, forward and backward, as experts are added. Target: 32 cost at most 1.5 times what 8 do."""

import statistics
import time
from collections.abc import Callable

import jax
import tyro
from flax import nnx

import zoo


def main(width: int = 768, mlp_width: int = 1024, tokens: int = 4096, top_k: int = 2, rounds: int = 9) -> None:
    """The default widths are moe-small's."""
    x = jax.random.normal(jax.random.key(0), (4, tokens // 4, width))
    step = jax.jit(jax.value_and_grad(lambda layer, x: (layer(x)[0] ** 2).sum(), argnums=(0, 1)))

    def timer(experts: int) -> Callable[[], float]:
        layer = zoo.shard(
            lambda: zoo.layers.Experts(width, mlp_width, experts, top_k, rngs=nnx.Rngs(0)), devices=jax.devices()[:1]
        )

        def seconds() -> float:
            start = time.perf_counter()
            jax.block_until_ready(step(layer, x))
            return time.perf_counter() - start

        return seconds

    timers = {experts: timer(experts) for experts in (8, 32)}
    timed = [{experts: seconds() for experts, seconds in timers.items()} for _ in range(rounds + 1)][1:]
    print(f"{tokens} tokens, top {top_k}, {width} x {mlp_width}, {jax.devices()[0].device_kind}, jax {jax.__version__}")
    for experts in timers:
        print(f"{experts} experts: {statistics.median(row[experts] for row in timed) * 1e3:.0f} ms")
    print(f"ratio: {statistics.median(row[32] / row[8] for row in timed):.2f}")


if __name__ == "__main__":
    tyro.cli(main)
