"""The scratch memory of the zoo's step and of a plain NNX + Optax loop, on one device. Compiled only.

python benchmarks/scratch.py gpt-small --batch-size 8     target: a ratio of 1/3 or less
"""

import jax
import numpy as np
import optax
import plain_nnx
import tyro
from flax import nnx

import zoo


def main(name: str, /, batch_size: int = 8) -> None:
    model = zoo.load(name, devices=jax.devices()[:1])
    tx = optax.adamw(3e-4)
    plain = plain_nnx.GPT(model.config, zoo.layout_of(model).dtype, nnx.Rngs(0))
    batch = dict.fromkeys(("inputs", "targets"), np.zeros((batch_size, model.config.seq_len), np.int32))
    steps = (
        zoo.Trainer(model, tx).lower(batch),
        plain_nnx.train_step.lower(plain, nnx.Optimizer(plain, tx, wrt=nnx.Param), batch),
    )
    ours, theirs = (step.compile().memory_analysis().temp_size_in_bytes / 1e9 for step in steps)
    print(f"jax {jax.__version__}: zoo {ours:.2f} GB, plain {theirs:.2f} GB, ratio {ours / theirs:.2f}")


if __name__ == "__main__":
    tyro.cli(main)
