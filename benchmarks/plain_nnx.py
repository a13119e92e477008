"""The baseline: GPT-2 from stock NNX layers, trained in the loop that Flax's guides show."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx


class Block(nnx.Module):
    def __init__(self, width: int, heads: int, dtype: Any, rngs: nnx.Rngs) -> None:
        self.heads = heads
        self.norm1 = nnx.LayerNorm(width, epsilon=1e-5, dtype=dtype, rngs=rngs)
        self.qkv = nnx.Linear(width, 3 * width, dtype=dtype, rngs=rngs)
        self.out = nnx.Linear(width, width, dtype=dtype, rngs=rngs)
        self.norm2 = nnx.LayerNorm(width, epsilon=1e-5, dtype=dtype, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, dtype=dtype, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, dtype=dtype, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        q, k, v = jnp.split(self.qkv(self.norm1(x)).reshape(*x.shape[:2], 3 * self.heads, -1), 3, axis=2)
        fused = jax.default_backend() == "gpu" and q.dtype == jnp.bfloat16
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn" if fused else "xla")
        x = x + self.out(mixed.reshape(x.shape))
        return x + self.down(nnx.gelu(self.up(self.norm2(x))))


class GPT(nnx.Module):
    def __init__(self, config: Any, dtype: Any, rngs: nnx.Rngs) -> None:
        self.tokens = nnx.Embed(config.vocab_size, config.width, dtype=dtype, rngs=rngs)
        self.positions = nnx.Embed(config.seq_len, config.width, dtype=dtype, rngs=rngs)
        self.blocks = nnx.List([Block(config.width, config.heads, dtype, rngs) for _ in range(config.layers)])
        self.norm = nnx.LayerNorm(config.width, epsilon=1e-5, dtype=dtype, rngs=rngs)

    def __call__(self, inputs: jax.Array) -> jax.Array:
        x = self.tokens(inputs) + self.positions(jnp.arange(inputs.shape[1]))
        for block in self.blocks:
            x = block(x)
        return self.tokens.attend(self.norm(x)).astype(jnp.float32)


@nnx.jit(donate_argnums=(0, 1))
def train_step(model: GPT, optimizer: nnx.Optimizer, batch: Mapping[str, jax.Array]) -> jax.Array:
    def loss_of(model: GPT) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(batch["inputs"]), batch["targets"]).mean()

    loss, grads = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, grads)
    return loss
