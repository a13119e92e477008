"""Causal self-attention, split by whole heads."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from zoo.layers import kernels
from zoo.layers.linear import Linear, project
from zoo.layers.rotary import Rotary
from zoo.sharding.collectives import Split, all_gather, live, on_shards, token_cuts
from zoo.sharding.layout import Axes, to_cuts
from zoo.sharding.variables import shared_layout


class Attention(nnx.Module):
    """Each token attends to those before it in its segment. `dropout` acts on the probabilities, given a `key`."""

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        rngs: nnx.Rngs,
        kv_heads: int | None = None,
        rotary: Rotary | None = None,
        bias: bool = True,
        dropout: float = 0.0,
        kernel: str = "auto",
        out_std: float = 0.02,
    ) -> None:
        self.rotary, self.dropout, self.wanted_kernel = rotary, dropout, kernel
        embed, per_head = {"embed": width}, {"heads": heads, "head_dim": width // heads}
        shared = per_head if kv_heads in (None, heads) else {"kv_heads": kv_heads or heads, "head_dim": width // heads}
        self.query = Linear(embed, per_head, rngs=rngs, bias=bias)
        self.key = Linear(embed, shared, rngs=rngs, bias=bias)
        self.value = Linear(embed, shared, rngs=rngs, bias=bias)
        self.out = Linear(per_head, embed, rngs=rngs, bias=bias, std=out_std)

    def __call__(
        self, x: Float[Array, "batch seq embed"], segments: kernels.Segments = None, key: jax.Array | None = None
    ) -> Float[Array, "batch seq embed"]:
        layout, rotary = shared_layout([self.query.kernel]), self.rotary
        q, k, v = project(x, self.query, self.key, self.value)
        size, length, count, _ = q.shape
        batch, seq = token_cuts(layout, x.shape[:2])
        heads = _head_axes(self.query)
        kv_heads = _head_axes(self.key) if heads else ()
        kv_seq = seq if heads and not kv_heads else ()  # too few heads to split: each device projected some positions
        kernel, _ = self.choose_kernel(length, training=key is not None)

        def local(q: jax.Array, k: jax.Array, v: jax.Array, segments: kernels.Segments, *keep: Any) -> jax.Array:
            if heads and not kv_heads:
                k, v = (_own_heads(all_gather(a, kv_seq, 1), q.shape[2], heads) for a in (k, v))
            if rotary:
                q, k = (rotary(a, positions(length, segments)) for a in (q, k))
            return kernel(q, k, v, segments, *keep)

        cuts, kv_cuts = (batch, (), heads, ()), (batch, kv_seq, kv_heads, ())
        ids = None if segments is None else Split(segments, cuts[:2])
        args = Split(q, cuts), Split(k, kv_cuts), Split(v, kv_cuts), ids
        if key is None or not self.dropout:
            return self.out(on_shards(layout, local, cuts, *args))
        keep = Split(jax.random.bernoulli(key, 1 - self.dropout, (size, count, length, length)), (batch, heads, (), ()))
        return self.out(on_shards(layout, local, cuts, *args, keep) / (1 - self.dropout))

    def choose_kernel(self, seq: int, *, training: bool = True) -> tuple[Callable, str]:
        """The kernel that sequences of this length get, and a description of it."""
        layout, dropout = shared_layout([self.query.kernel]), training and self.dropout > 0
        device, head_dim = layout.mesh.devices.flat[0], self.query.kernel.shape[-1]
        return kernels.choose(self.wanted_kernel, device, layout.dtype, seq, head_dim, dropout=dropout)


def positions(seq: int, segments: kernels.Segments) -> Int[Array, "#batch seq"]:
    """Positions count from 0 again wherever the segment changes."""
    index = jnp.arange(seq)[None]
    if segments is None:
        return index
    return index - lax.cummax(jnp.where(segments != jnp.roll(segments, 1, axis=1), index, 0), axis=1)


def _head_axes(layer: Linear) -> Axes:
    cut = to_cuts(layer.kernel.get_metadata("placement").compute)[-2]
    return live(shared_layout([layer.kernel]), set(cut) & {"tp"})


def _own_heads(x: jax.Array, queries: int, axes: Axes) -> jax.Array:
    """Of all key or value heads, those that this device's `queries` heads use."""
    group = queries * lax.axis_size(axes) // x.shape[2]
    if group % queries == 0:
        return lax.dynamic_slice_in_dim(x, lax.axis_index(axes) * queries // group, 1, axis=2)
    return lax.dynamic_slice_in_dim(jnp.repeat(x, group, axis=2), lax.axis_index(axes) * queries, queries, axis=2)
