"""Attention a tile of scores at a time, forward and backward, so that its memory is linear in the length.

It is ordinary XLA, and takes soft caps and sinks on any device. The ring is made of the same tiles.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float, Int

from zoo.kernels.masks import CAUSAL, Mask, tile_size, visible_tiles

Heads = Float[Array, "batch seq heads head_dim"]
Segments = Int[Array, "batch seq"] | None
Sinks = Float[Array, " heads"] | None  # for each head, the score of a key that every query sees and that has no value

HIDDEN = -1e30  # finite, so that a query which sees nothing of a tile gives no NaN
NOWHERE = np.iinfo(np.int32).min  # the segment of padding

_product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


def scaled(q: Heads, scale: float | None) -> Heads:
    return q * (q.shape[-1] ** -0.5 if scale is None else scale)


def capped(scores: jax.Array, softcap: float | None) -> jax.Array:
    return scores if softcap is None else softcap * jnp.tanh(scores / softcap)


class Queries(NamedTuple):
    """All are `[batch, seq, ...]`, with the heads as `[kv_heads, group]`. The backward pass fills in the last three."""

    q: jax.Array
    segments: jax.Array
    place: jax.Array  # in the whole sequence
    lse: Any = None
    d_out: Any = None
    delta: Any = None

    def for_backward(self, so_far: "Mix", d_out: jax.Array) -> "Queries":
        delta = jnp.sum(so_far.out.astype(jnp.float32) * d_out, -1, keepdims=True)
        return self._replace(lse=so_far.lse, d_out=d_out, delta=delta)

    def sink_gradient(self, sinks: jax.Array | None) -> jax.Array | None:
        if sinks is None:
            return None
        each = -jnp.exp(sinks[..., None] - self.lse) * self.delta
        return each.reshape(-1, *sinks.shape).sum(0)


class Keys(NamedTuple):
    k: jax.Array
    v: jax.Array
    segments: jax.Array
    place: jax.Array

    def zero_gradients(self) -> tuple[jax.Array, jax.Array]:
        return jnp.zeros(self.k.shape, jnp.float32), jnp.zeros(self.v.shape, jnp.float32)


class Mix(NamedTuple):
    """The mix of the values that some queries have seen so far, and the log of its softmax's denominator."""

    out: jax.Array
    lse: jax.Array

    @classmethod
    def empty(cls, q: jax.Array, v: jax.Array, sinks: jax.Array | None) -> "Mix":
        """`sinks` are `[kv_heads, group]`."""
        lse = jnp.full((*q.shape[:-1], 1), HIDDEN if sinks is None else sinks[..., None], jnp.float32)
        return cls(jnp.zeros((*q.shape[:-1], v.shape[-1]), jnp.float32), lse)

    def merge(self, other: "Mix") -> "Mix":
        lse = jnp.logaddexp(self.lse, other.lse)
        return Mix(self.out * jnp.exp(self.lse - lse) + other.out * jnp.exp(other.lse - lse), lse)

    def finished(self, dtype: Any) -> "Mix":
        return Mix(checkpoint_name(self.out.astype(dtype), "attention"), checkpoint_name(self.lse, "attention"))


@dataclasses.dataclass(frozen=True)
class Tile:
    """The arithmetic between some queries and some keys."""

    mask: Mask
    softcap: float | None

    def forward(self, queries: Queries, keys: Keys) -> Mix:
        scores = self._hide(self._scores(queries, keys), queries, keys)
        lse = jax.nn.logsumexp(scores, -1, keepdims=True)
        return Mix(_product("bqhgk,bkhd->bqhgd", jnp.exp(scores - lse).astype(keys.v.dtype), keys.v), lse)

    def backward(self, queries: Queries, keys: Keys) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        """Its terms of the gradients of q, and of k and v."""
        dtype = queries.q.dtype
        scores = self._scores(queries, keys)
        probs = jnp.exp(self._hide(scores, queries, keys) - queries.lse)
        d_scores = probs * (_product("bqhgd,bkhd->bqhgk", queries.d_out, keys.v) - queries.delta)
        if self.softcap is not None:
            d_scores *= 1 - jnp.square(scores / self.softcap)
        d_scores = d_scores.astype(dtype)
        d_k = _product("bqhgk,bqhgd->bkhd", d_scores, queries.q)
        d_v = _product("bqhgk,bqhgd->bkhd", probs.astype(dtype), queries.d_out)
        return _product("bqhgk,bkhd->bqhgd", d_scores, keys.k), (d_k, d_v)

    def _scores(self, queries: Queries, keys: Keys) -> jax.Array:
        return capped(_product("bqhgd,bkhd->bqhgk", queries.q, keys.k), self.softcap)

    def _hide(self, scores: jax.Array, queries: Queries, keys: Keys) -> jax.Array:
        visible = queries.segments[:, :, None] == keys.segments[:, None]
        visible &= self.mask.visible(queries.place[:, :, None], keys.place[:, None])
        return jnp.where(visible[:, :, None, None], scores, HIDDEN)


def in_groups(q: Heads, k: Heads, scale: float | None, sinks: Sinks) -> tuple[jax.Array, jax.Array | None]:
    """The scaled queries and the sinks, with their heads as `[kv_heads, group]`."""
    groups = scaled(q, scale).reshape(*q.shape[:2], k.shape[2], -1, q.shape[-1])
    return groups, None if sinks is None else sinks.reshape(k.shape[2], -1)


def tiled(
    q: Heads,
    k: Heads,
    v: Heads,
    segments: Segments,
    *,
    mask: Mask = CAUSAL,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Sinks = None,
) -> Heads:
    """There may be more keys than queries, which are then the last of them. `segments` are the keys'."""
    seq = q.shape[1]
    size = tile_size(mask, seq)
    earlier = k.shape[1] - seq
    front = -earlier % size
    back = -seq % size

    def in_tiles(x: jax.Array, front: int, value: int = 0) -> jax.Array:
        x = jnp.pad(x, [(0, 0), (front, back), *[(0, 0)] * (x.ndim - 2)], constant_values=value)
        return x.reshape(len(x), -1, size, *x.shape[2:]).swapaxes(0, 1)

    segments = jnp.zeros(k.shape[:2], jnp.int32) if segments is None else segments.astype(jnp.int32)
    place = jnp.arange(-front - earlier, seq + back).reshape(-1, 1, size)
    keys = Keys(in_tiles(k, front), in_tiles(v, front), in_tiles(segments, front, NOWHERE), place)
    groups, sinks = in_groups(q, k, scale, sinks)
    first = (front + earlier) // size
    queries = Queries(in_tiles(groups, 0), keys.segments[first:], place[first:])
    out = _attend(Tile(mask, softcap), queries, keys, sinks)
    return out.swapaxes(0, 1).reshape(len(q), -1, q.shape[2], v.shape[-1])[:, :seq]


def part(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda x: x[index], tree)


def _over_tiles(tile: Tile, visit: Any, totals: Any, queries: Queries, keys: Keys) -> Any:
    """One loop of a known length, over the pairs of tiles that the mask leaves."""
    pairs = np.array(visible_tiles(tile.mask, queries.q.shape[2], len(queries.q), len(keys.k)))
    return lax.scan(lambda totals, pair: (visit(totals, pair[0], pair[1]), None), totals, pairs)[0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(tile: Tile, queries: Queries, keys: Keys, sinks: jax.Array | None) -> jax.Array:
    return _forward(tile, queries, keys, sinks)[0]


def _forward(tile: Tile, queries: Queries, keys: Keys, sinks: jax.Array | None) -> tuple[jax.Array, Any]:
    def visit(mix: Mix, row: jax.Array, column: jax.Array) -> Mix:
        merged = part(mix, row).merge(tile.forward(part(queries, row), part(keys, column)))
        return jax.tree.map(lambda x, new: x.at[row].set(new), mix, merged)

    mix = _over_tiles(tile, visit, Mix.empty(queries.q, keys.v, sinks), queries, keys).finished(queries.q.dtype)
    return mix.out, (queries, keys, sinks, mix)


def _backward(tile: Tile, saved: Any, d_out: jax.Array) -> tuple[Any, ...]:
    queries, keys, sinks, mix = saved
    queries = queries.for_backward(mix, d_out)

    def visit(totals: Any, row: jax.Array, column: jax.Array) -> Any:
        d_q, for_keys = tile.backward(part(queries, row), part(keys, column))
        return totals[0].at[row].add(d_q), jax.tree.map(lambda x, new: x.at[column].add(new), totals[1], for_keys)

    zeros = jnp.zeros(queries.q.shape, jnp.float32), keys.zero_gradients()
    return gradients(queries, keys, sinks, *_over_tiles(tile, visit, zeros, queries, keys))


def gradients(queries: Queries, keys: Keys, sinks: jax.Array | None, d_q: jax.Array, for_keys: Any) -> tuple[Any, ...]:
    """What a backward rule returns for `queries`, `keys` and `sinks`."""
    d_k, d_v = for_keys
    no_gradient: Any = None
    return (
        Queries(d_q.astype(queries.q.dtype), no_gradient, no_gradient),
        Keys(d_k.astype(keys.k.dtype), d_v.astype(keys.v.dtype), no_gradient, no_gradient),
        queries.sink_gradient(sinks),
    )


_attend.defvjp(_forward, _backward)
