"""Long runs on 8 simulated devices, in layouts whose collectives XLA alone lets deadlock. A deadlock aborts it.

python benchmarks/deadlocks.py                  1,000 steps of each
PJRT_NPROC=32 python benchmarks/deadlocks.py    with more threads, which race in other ways

Run it twice with JAX_COMPILATION_CACHE_DIR set, to try programs from the cache as well.
"""

import time

import numpy as np
import optax
import tyro

import zoo

CASES = {
    "pipeline": ("gpt-nano", "pp=2,fsdp=4"),
    "mixer": ("mixer-nano", "fsdp=2,ep=2,tp=2"),
    "mixer-tp": ("mixer-nano", "fsdp=4,tp=2"),
}
ROWS = 24
LENGTH = 48


def train(name: str, preset: str, steps: int, fields: dict[str, int]) -> None:
    model = zoo.load(name, preset, **fields)
    rng = np.random.default_rng(0)
    if name == "gpt-nano":
        inputs, targets = rng.integers(model.config.vocab_size, size=(2, ROWS, LENGTH))
    else:
        side = model.config.image_size
        inputs = rng.integers(256, size=(ROWS, side, side, 3), dtype=np.uint8)
        targets = rng.integers(model.config.classes, size=ROWS)
    trainer = zoo.Trainer(model, optax.sgd(0.01), microbatches=2)
    batch = {"inputs": inputs, "targets": targets}
    first = float(trainer.step(batch)["loss"])
    start = time.process_time()
    losses = [trainer.step(batch)["loss"] for _ in range(steps - 1)]  # unawaited, so that steps queue up
    last = float(losses[-1])
    cost = (time.process_time() - start) / len(losses)
    print(
        f"{name}, {preset}: {steps:,} steps, loss {first:.4f} to {last:.4f}, {cost * 1e3:.0f} ms of CPU each",
        flush=True,
    )


def main(cases: tuple[str, ...] = tuple(CASES), /, steps: int = 1000, tiny: bool = False) -> None:
    zoo.simulate(8)
    if tiny:
        train(*CASES["mixer"], steps=3, fields={"layers": 1})
        return
    for case in cases:
        train(*CASES[case], steps, fields={})


if __name__ == "__main__":
    tyro.cli(main)
