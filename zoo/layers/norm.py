"""Normalisation of the last dimension, `embed`, in float32 on each device's piece of the sequence."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx

from zoo.layers.base import keep_inputs_only, param
from zoo.sharding.collectives import Split, on_shards, token_cuts
from zoo.sharding.variables import shared_layout
from zoo.sharding.weights import gather


class LayerNorm(nnx.Module):
    def __init__(self, width: int, eps: float = 1e-5) -> None:
        self.eps = eps
        self.scale = param(jnp.ones(width, jnp.float32), ["embed"])
        self.bias = param(jnp.zeros(width, jnp.float32), ["embed"])

    def __call__(self, x: jax.Array) -> jax.Array:
        return _normalise(x, self.eps, self.scale, self.bias)


class RMSNorm(nnx.Module):
    def __init__(self, width: int, eps: float = 1e-5) -> None:
        self.eps = eps
        self.scale = param(jnp.ones(width, jnp.float32), ["embed"])

    def __call__(self, x: jax.Array) -> jax.Array:
        return _normalise(x, self.eps, self.scale)


def _normalise(x: jax.Array, eps: float, *params: nnx.Param) -> jax.Array:
    """With a bias among `params` it also centres."""
    layout = shared_layout(params)

    def local(x: jax.Array, scale: jax.Array, bias: jax.Array | None = None) -> jax.Array:
        x = x.astype(jnp.float32)
        x = x if bias is None else x - x.mean(-1, keepdims=True)
        x = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps) * scale
        return (x if bias is None else x + bias).astype(layout.dtype)

    cuts = (*token_cuts(layout, x.shape[:-1]), ())
    weights = [gather(p, whole=[0]) for p in params]
    return on_shards(layout, functools.partial(keep_inputs_only, local), cuts, Split(x, cuts), *weights)
