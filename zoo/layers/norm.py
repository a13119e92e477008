"""Normalisation, computed in float32 on each device's piece of the sequence."""

import jax
import jax.numpy as jnp
from flax import nnx

from zoo.layers.base import keep_inputs_only, param
from zoo.sharding.collectives import Split, gather, on_shards, token_cuts
from zoo.sharding.variables import shared_layout


class LayerNorm(nnx.Module):
    """Normalises the last dimension, `embed`, then scales and shifts it."""

    def __init__(self, width: int, eps: float = 1e-5) -> None:
        self.eps = eps
        self.scale = param(jnp.ones(width, jnp.float32), ["embed"])
        self.bias = param(jnp.zeros(width, jnp.float32), ["embed"])

    def __call__(self, x: jax.Array) -> jax.Array:
        layout, eps = shared_layout([self.scale]), self.eps

        def normalise(x: jax.Array, scale: jax.Array, bias: jax.Array) -> jax.Array:
            x = x.astype(jnp.float32)
            x = x - x.mean(-1, keepdims=True)
            x = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps)
            return (x * scale + bias).astype(layout.dtype)

        cuts = (*token_cuts(layout, x.shape[:-1]), ())
        weights = gather(self.scale, whole=[0]), gather(self.bias, whole=[0])
        return on_shards(layout, lambda *args: keep_inputs_only(normalise, *args), cuts, Split(x, cuts), *weights)
