"""Normalisation of the last dimension, in float32, on each device's piece of the sequence or of the heads."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx

from zoo.layers.base import keep_inputs_only, param
from zoo.sharding.collectives import Split, dividing, on_shards, other_than, token_cuts
from zoo.sharding.layout import Cuts, Layout
from zoo.sharding.traits import Role
from zoo.sharding.variables import placement_of, shared_layout
from zoo.sharding.weights import gather


class LayerNorm(nnx.Module):
    """With `axis="head_dim"`, it takes `[batch, seq, heads, head_dim]` and normalises each head."""

    def __init__(self, width: int, eps: float = 1e-5, *, axis: str = "embed") -> None:
        self.eps = eps
        self.scale = param(jnp.ones(width, jnp.float32), [axis], Role.NORM)
        self.bias = param(jnp.zeros(width, jnp.float32), [axis], Role.NORM)

    def __call__(self, x: jax.Array) -> jax.Array:
        return _normalise(x, self.eps, False, self.scale, self.bias)


class RMSNorm(nnx.Module):
    """`axis` is as in `LayerNorm`. With `offset`, it scales by 1 + `scale`, which starts at zero."""

    def __init__(self, width: int, eps: float = 1e-5, *, axis: str = "embed", offset: bool = False) -> None:
        self.eps = eps
        self.offset = offset
        self.scale = param(jnp.full(width, 0 if offset else 1, jnp.float32), [axis], Role.NORM)

    def __call__(self, x: jax.Array) -> jax.Array:
        return _normalise(x, self.eps, self.offset, self.scale)


def _normalise(x: jax.Array, eps: float, offset: bool, *params: nnx.Param) -> jax.Array:
    """With a bias among `params` it also centres."""
    layout = shared_layout(params)

    def local(x: jax.Array, scale: jax.Array, bias: jax.Array | None = None) -> jax.Array:
        x = x.astype(jnp.float32)
        x = x if bias is None else x - x.mean(-1, keepdims=True)
        x = x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps) * (1 + scale if offset else scale)
        return (x if bias is None else x + bias).astype(layout.dtype)

    by_head = placement_of(params[0]).axes[-1] == "head_dim"
    cuts = _head_cuts(layout, x.shape) if by_head else (*token_cuts(layout, x.shape[:-1]), ())
    weights = [gather(p, whole=[0]) for p in params]
    return on_shards(layout, functools.partial(keep_inputs_only, local), cuts, Split(x, cuts), *weights)


def _head_cuts(layout: Layout, shape: tuple[int, ...]) -> Cuts:
    """As a projection leaves them: by heads where tp divides those, and otherwise by sequence."""
    batch, seq = token_cuts(layout, shape[:2])
    heads = dividing(layout, shape[2], ["tp"]) if layout.rules.get("heads") == "tp" else ()
    return batch, other_than(seq, (heads,)), heads, ()
