"""The zoo's step beside a plain NNX + Optax loop, on one device, with the same model, types and optimizer.

python benchmarks/against_plain.py speed gpt-mini --batch-size 8     alternating rounds; target: a ratio of 1 or more
python benchmarks/against_plain.py memory gpt-small --batch-size 8   compiled only; target: a ratio of 1/3 or less
"""

import statistics
import time
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np
import optax
import plain_nnx
import tyro
from flax import nnx

import zoo


def main(what: Literal["speed", "memory"], name: str, /, batch_size: int = 8, rounds: int = 15, steps: int = 1) -> None:
    model = zoo.load(name, devices=jax.devices()[:1])
    layout, config, tx = zoo.layout_of(model), model.config, optax.adamw(3e-4)
    trainer = zoo.Trainer(model, tx)
    plain = plain_nnx.GPT(config, layout.dtype, nnx.Rngs(0))
    optimizer = nnx.Optimizer(plain, tx, wrt=nnx.Param)
    if sum(x.size for x in jax.tree.leaves(nnx.state(plain, nnx.Param))) != layout.parameters:
        raise SystemExit("The two models differ in size.")
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=(batch_size, config.seq_len + 1), dtype=np.int32)
    batch = {"inputs": tokens[:, :-1], "targets": tokens[:, 1:]}
    print(f"{name}, batch {batch_size} x {config.seq_len}, {layout.dtype}, {layout}, jax {jax.__version__}")

    if what == "memory":
        ours = trainer.lower(batch).compile().memory_analysis()
        theirs = plain_nnx.train_step.lower(plain, optimizer, batch).compile().memory_analysis()
        sizes = [analysis.temp_size_in_bytes / 1e9 for analysis in (ours, theirs)]
        print(f"scratch: zoo {sizes[0]:.2f} GB, plain {sizes[1]:.2f} GB, ratio {sizes[0] / sizes[1]:.3f}")
        return

    def rate(step: Callable[[], Any]) -> float:
        start = time.perf_counter()
        jax.block_until_ready([step() for _ in range(steps)])
        return steps * batch_size * config.seq_len / (time.perf_counter() - start)

    loops = {"zoo": lambda: trainer.step(batch), "plain": lambda: plain_nnx.train_step(plain, optimizer, batch)}
    timed = [{label: rate(step) for label, step in loops.items()} for _ in range(rounds + 1)][1:]  # one to warm up
    for label in loops:
        rates = [row[label] for row in timed]
        print(f"{label}: {statistics.median(rates):,.0f} tokens/s ({min(rates):,.0f} to {max(rates):,.0f})")
    print(f"ratio: {statistics.median(row['zoo'] / row['plain'] for row in timed):.2f}")


if __name__ == "__main__":
    tyro.cli(main)
