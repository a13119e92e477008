"""How long a save of a model with its AdamW state blocks the loop, against the time until it is whole."""

import argparse
import statistics
import tempfile
import time

import jax
import numpy as np

import zoo


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="gpt-small")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    model = zoo.load(args.model, "fsdp")
    trainer = zoo.Trainer(model, zoo.optimizer(model))
    tokens = np.random.default_rng(0).integers(model.config.vocab_size, size=(jax.device_count(), 9))
    shares = []
    with tempfile.TemporaryDirectory() as run:
        for index in range(args.rounds + 1):
            jax.block_until_ready(trainer.step({"inputs": tokens[:, :-1], "targets": tokens[:, 1:]}))
            start = time.perf_counter()
            trainer.save(run, wait=False, keep=1)
            blocked = time.perf_counter() - start
            trainer.wait()
            whole = time.perf_counter() - start
            shares.append(blocked / whole)
            print(f"blocked {blocked:.2f} s of {whole:.2f} s" + ("" if index else " (the first, which compiles)"))
    print(f"median share of the later saves: {statistics.median(shares[1:]):.2f}; the target is at most 0.33")


if __name__ == "__main__":
    main()
