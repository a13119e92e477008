"""Causal self-attention, split by whole heads."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from zoo.errors import ZooError
from zoo.layers import cache, kernels
from zoo.layers.cache import Cache
from zoo.layers.linear import Linear, project
from zoo.layers.ring import ring
from zoo.layers.rotary import Rotary
from zoo.sharding.collectives import Split, all_gather, dividing, live, on_shards, token_cuts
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
        size, length, _ = x.shape
        kernel, _ = self.choose_kernel(length, training=key is not None)
        (batch, heads), seq = self._cuts(x), ("cp",) if kernel is ring else ()

        def attend(q: jax.Array, k: jax.Array, v: jax.Array, where: jax.Array, segments: Any, *keep: Any) -> list[Any]:
            return [kernel(*self._rotated(q, k, where), v, segments, *keep)]

        where = Split(positions(length, segments), (() if segments is None else batch, seq))
        ids = None if segments is None else Split(segments, (batch, seq))
        if key is None or not self.dropout:
            return self.out(self._on_heads(x, attend, where, ids, seq=seq)[0])
        keep = jax.random.bernoulli(key, 1 - self.dropout, (size, self.query.kernel.shape[-2], length, length))
        return self.out(
            self._on_heads(x, attend, where, ids, Split(keep, (batch, heads, (), ())))[0] / (1 - self.dropout)
        )

    def begin(self, x: jax.Array, segments: jax.Array, slots: int) -> tuple[jax.Array, Cache]:
        """The layer's output, and a cache of `slots` that starts with these tokens."""
        kernel, _ = self._local_kernel(x.shape[1], training=False)

        def attend(q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array) -> list[jax.Array]:
            q, k = self._rotated(q, k, positions(q.shape[1], segments))
            return [kernel(q, k, v, segments), *cache.filled(k, v, slots)]

        y, *stored = self._on_heads(x, attend, Split(segments, (self._cuts(x)[0], ())), cached=True)
        return self.out(y), Cache(*stored)

    def extend(self, x: jax.Array, past: Cache, first: jax.Array, slot: jax.Array) -> tuple[jax.Array, Cache]:
        """The output for one more token in each row, and the cache with that token at `slot`."""
        batch, heads = self._cuts(x)

        def attend(q: jax.Array, k: jax.Array, v: jax.Array, past: Cache, first: Any, slot: Any) -> list[jax.Array]:
            y, past = cache.attend(*self._rotated(q, k, (slot - first)[:, None]), v, past, first, slot)
            return [y, *past]

        halves = Cache(*(Split(half, (batch, heads, (), ())) for half in past))  # type: ignore[arg-type]
        y, *stored = self._on_heads(x, attend, halves, Split(first, (batch,)), Split(slot, ()), cached=True)
        return self.out(y), Cache(*stored)

    def choose_kernel(self, seq: int, *, training: bool = True) -> tuple[Callable, str]:
        """The kernel that sequences of this length get, and a description of it."""
        layout = shared_layout([self.query.kernel])
        if (devices := layout.size("cp")) == 1:
            return self._local_kernel(seq, training)
        if training and self.dropout:
            raise ZooError("Ring attention has no dropout. Set attention_dropout=0, or use a preset without cp.")
        if dividing(layout, seq, ["cp"]):
            return ring, f"ring over {devices} devices"
        kernel, name = self._local_kernel(seq, training)
        return kernel, f"{name}, repeated on each of cp's devices: {seq} is no multiple of {2 * devices}"

    def _local_kernel(self, seq: int, training: bool) -> tuple[Callable, str]:
        layout, dropout = shared_layout([self.query.kernel]), training and self.dropout > 0
        device, head_dim = layout.mesh.devices.flat[0], self.query.kernel.shape[-1]
        return kernels.choose(self.wanted_kernel, device, layout.dtype, seq, head_dim, dropout=dropout)

    def _on_heads(
        self, x: jax.Array, attend: Callable[..., Any], *args: Any, seq: Axes = (), cached: bool = False
    ) -> list[jax.Array]:
        """Run `attend(q, k, v, *args)` on each device's rows and heads, and its stretch of `seq`."""
        layout, (batch, heads) = shared_layout([self.query.kernel]), self._cuts(x)
        q, k, v = project(x, self.query, self.key, self.value)
        kv_heads = _head_axes(self.key) if heads else ()
        shares_heads = heads and not kv_heads  # too few to split: each device has projected some of the positions
        kv_seq = token_cuts(layout, x.shape[:2])[1][len(seq) :] if shares_heads else ()

        def local(q: jax.Array, k: jax.Array, v: jax.Array, *args: Any) -> Any:
            if shares_heads:
                k, v = (_own_heads(all_gather(a, kv_seq, 1), q.shape[2], heads) for a in (k, v))
            return attend(q, k, v, *args)

        cuts, kv_cuts = (batch, seq, heads, ()), (batch, seq + kv_seq, kv_heads, ())
        out: list[Any] = [cuts, *[(batch, heads, (), ())] * (2 * cached)]
        return on_shards(layout, local, out, Split(q, cuts), Split(k, kv_cuts), Split(v, kv_cuts), *args)

    def _cuts(self, x: jax.Array) -> tuple[Axes, Axes]:
        """Of the rows and of the heads."""
        return token_cuts(shared_layout([self.query.kernel]), x.shape[:1])[0], _head_axes(self.query)

    def _rotated(self, q: jax.Array, k: jax.Array, where: jax.Array) -> tuple[jax.Array, jax.Array]:
        return (self.rotary(q, where), self.rotary(k, where)) if self.rotary else (q, k)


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
