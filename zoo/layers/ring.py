"""Ring attention: each of n devices has a stretch of the sequence, and keys and values go round between neighbours.

Under a causal mask a late stretch has far more to do than an early one. So the sequence is first dealt out again in 2n
halves, with halves r and 2n - 1 - r on device r. Then every device has two whole blocks to do at each hop.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from zoo.kernels.attention import Heads, Segments, scaled
from zoo.kernels.masks import CAUSAL, Mask
from zoo.layers.specs import RING_TILE

AXIS = "cp"
HIDDEN = -1e30  # finite, so that a query which sees nothing of a block gives no NaN


class Queries(NamedTuple):
    """All are `[batch, seq, ...]`, with the heads as `[kv_heads, group]`. The backward pass fills in the last three."""

    q: jax.Array
    segments: jax.Array
    place: jax.Array  # in the whole sequence
    lse: Any = None
    d_out: Any = None
    delta: Any = None


class Keys(NamedTuple):
    k: jax.Array
    v: jax.Array
    segments: jax.Array
    place: jax.Array


def ring(q: Heads, k: Heads, v: Heads, segments: Segments, *, mask: Mask = CAUSAL, scale: float | None = None) -> Heads:
    """`mask` must be causal: the blocks that lie ahead of a query are never visited."""
    length = q.shape[1]
    segments = jnp.zeros(q.shape[:2], jnp.int32) if segments is None else segments
    place = lax.axis_index(AXIS) * length + jnp.arange(length)[None]
    groups = scaled(q, scale).reshape(*k.shape[:3], -1, q.shape[-1])
    return _deal(_attend(mask, *map(_deal, (groups, k, v, segments, place))), back=True).reshape(q.shape)


def _deal(x: jax.Array, back: bool = False) -> jax.Array:
    """From `[batch, seq, ...]` to the early and the late half, `[2, batch, seq / 2, ...]`, or `back`."""
    count = lax.axis_size(AXIS)
    even = lax.axis_index(AXIS) % 2 == 0
    routes = [
        [(r, min(2 * r + i, 2 * count - 1 - 2 * r - i))[:: -1 if back else 1] for r in range(count)] for i in (0, 1)
    ]
    if back:
        halves = jnp.where(even, x, x[::-1])
        return jnp.concatenate([lax.ppermute(half, AXIS, route) for half, route in zip(halves, routes, strict=True)], 1)
    halves = jnp.stack(
        [lax.ppermute(half, AXIS, route) for half, route in zip(jnp.split(x, 2, 1), routes, strict=True)]
    )
    return jnp.where(even, halves, halves[::-1])


def _around(block: Any, merge: Any, queries: Queries, keys: Keys, for_queries: Any, for_keys: Any) -> Any:
    """Every block that the mask leaves, once. `for_keys` are added up, and travel with their keys."""
    count = lax.axis_size(AXIS)
    me = lax.axis_index(AXIS)
    send = functools.partial(lax.ppermute, axis_name=AXIS, perm=[(r, (r + 1) % count) for r in range(count)])

    def visit(totals: Any, keys: Keys, q_half: Any, k_half: Any) -> Any:
        own = block(_half(queries, q_half), _half(keys, k_half))
        merged = merge(_half(totals[0], q_half), own[0])
        return (
            jax.tree.map(lambda x, new: x.at[q_half].set(new), totals[0], merged),
            jax.tree.map(lambda x, new: x.at[k_half].add(new), totals[1], own[1]),
        )

    def hop(carry: Any, distance: jax.Array) -> Any:
        (for_queries, for_keys), keys = carry
        half = (distance > me).astype(jnp.int32)  # keys from an earlier device: our early half sees their early half
        keys = send(keys)
        return (visit(visit((for_queries, send(for_keys)), keys, 1, 0), keys, half, half), keys), None

    totals = visit(visit(visit((for_queries, for_keys), keys, 0, 0), keys, 1, 1), keys, 1, 0)
    ((for_queries, for_keys), _), _ = lax.scan(hop, (totals, keys), jnp.arange(1, count))
    return for_queries, send(for_keys)


def _half(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda x: x[index], tree)


def _by_tile(work: Any, total: Any, queries: Queries, keys: Keys, mask: Mask) -> Any:
    """`work(queries, scores)` gives results for those queries, and a term to add to `total`."""
    length = queries.q.shape[1]
    size = max(n for n in range(1, min(RING_TILE, length) + 1) if length % n == 0)

    def tile(total: Any, part: Queries) -> Any:
        scores = jnp.einsum("bqhgd,bkhd->bqhgk", part.q, keys.k, preferred_element_type=jnp.float32)
        visible = part.segments[:, :, None] == keys.segments[:, None]
        visible &= mask.visible(part.place[:, :, None], keys.place[:, None])
        results, term = work(part, jnp.where(visible[:, :, None, None], scores, HIDDEN))
        return jax.tree.map(jnp.add, total, term), results

    tiles = jax.tree.map(lambda x: x.reshape(len(x), -1, size, *x.shape[2:]).swapaxes(0, 1), queries)
    total, results = lax.scan(tile, total, tiles)
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(x.shape[1], length, *x.shape[3:]), results), total


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(mask: Mask, q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array, place: jax.Array) -> jax.Array:
    return _forward(mask, q, k, v, segments, place)[0]


def _forward(
    mask: Mask, q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array, place: jax.Array
) -> tuple[jax.Array, Any]:
    def block(queries: Queries, keys: Keys) -> Any:
        def work(_: Queries, scores: jax.Array) -> Any:
            lse = jax.nn.logsumexp(scores, -1, keepdims=True)
            probs = jnp.exp(scores - lse).astype(v.dtype)
            return (jnp.einsum("bqhgk,bkhd->bqhgd", probs, keys.v, preferred_element_type=jnp.float32), lse), None

        return _by_tile(work, None, queries, keys, mask)

    def merge(old: Any, new: Any) -> Any:
        lse = jnp.logaddexp(old[1], new[1])
        return old[0] * jnp.exp(old[1] - lse) + new[0] * jnp.exp(new[1] - lse), lse

    start = jnp.zeros(q.shape, jnp.float32), jnp.full((*q.shape[:-1], 1), HIDDEN, jnp.float32)
    (out, lse), _ = _around(block, merge, Queries(q, segments, place), Keys(k, v, segments, place), start, None)
    out = checkpoint_name(out.astype(q.dtype), "attention")
    lse = checkpoint_name(lse, "attention")
    return out, (q, k, v, segments, place, out, lse)


def _backward(mask: Mask, saved: Any, d_out: jax.Array) -> tuple[Any, ...]:
    q, k, v, segments, place, out, lse = saved
    product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)

    def block(queries: Queries, keys: Keys) -> Any:
        def work(part: Queries, scores: jax.Array) -> Any:
            probs = jnp.exp(scores - part.lse)
            d_scores = (probs * (product("bqhgd,bkhd->bqhgk", part.d_out, keys.v) - part.delta)).astype(q.dtype)
            d_v = product("bqhgk,bqhgd->bkhd", probs.astype(q.dtype), part.d_out)
            return product("bqhgk,bkhd->bqhgd", d_scores, keys.k), (product("bqhgk,bqhgd->bkhd", d_scores, part.q), d_v)

        return _by_tile(work, (jnp.zeros(keys.k.shape, jnp.float32),) * 2, queries, keys, mask)

    delta = jnp.sum(out.astype(jnp.float32) * d_out, -1, keepdims=True)
    zeros = jnp.zeros(q.shape, jnp.float32), (jnp.zeros(k.shape, jnp.float32),) * 2
    d_q, (d_k, d_v) = _around(
        block, jnp.add, Queries(q, segments, place, lse, d_out, delta), Keys(k, v, segments, place), *zeros
    )
    return d_q.astype(q.dtype), d_k.astype(k.dtype), d_v.astype(v.dtype), None, None


_attend.defvjp(_forward, _backward)
