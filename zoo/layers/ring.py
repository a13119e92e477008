"""Ring attention: each of n devices has a stretch of the sequence, and keys and values go round between neighbours.

Under a causal mask a late stretch has far more to do than an early one. So the sequence is first dealt out again in 2n
halves, with halves r and 2n - 1 - r on device r. Then every device has two whole blocks to do at each hop.

Under a window the work is even as it is, and each device fetches only the keys that its window reaches.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from zoo.kernels.masks import CAUSAL, TILE, Mask, neighbours_suffice
from zoo.kernels.tiled import (
    NOWHERE,
    Heads,
    Keys,
    Mix,
    Queries,
    Segments,
    Sinks,
    Tile,
    gradients,
    in_groups,
    part,
    tiled,
)

AXIS = "cp"


def ring(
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
    """`mask` must be causal: the blocks that lie ahead of a query are never visited."""
    length = q.shape[1]
    segments = jnp.zeros(q.shape[:2], jnp.int32) if segments is None else segments.astype(jnp.int32)
    if mask.window and neighbours_suffice(mask, length * lax.axis_size(AXIS)):
        reach = mask.window - 1
        keys = _with_earlier(k, reach, 0), _with_earlier(v, reach, 0), _with_earlier(segments, reach, NOWHERE)
        return tiled(q, *keys, mask=mask, scale=scale, softcap=softcap, sinks=sinks)
    place = lax.axis_index(AXIS) * length + jnp.arange(length)[None]
    groups, sinks = in_groups(q, k, scale, sinks)
    groups, k, v, segments, place = map(_deal, (groups, k, v, segments, place))
    out = _attend(Tile(mask, softcap), Queries(groups, segments, place), Keys(k, v, segments, place), sinks)
    return _deal(out, back=True).reshape(*q.shape[:3], -1)


def _with_earlier(x: jax.Array, count: int, padding: int) -> jax.Array:
    """This device's stretch, after the `count` positions before it."""
    devices = lax.axis_size(AXIS)
    length = x.shape[1]
    pieces = [x]
    for distance, fetched in enumerate(range(0, count, length), 1):
        route = [(r, r + distance) for r in range(devices - distance)]
        piece = lax.ppermute(x[:, -min(length, count - fetched) :], AXIS, route)
        pieces.insert(0, jnp.where(lax.axis_index(AXIS) >= distance, piece, padding))
    return jnp.concatenate(pieces, 1)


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
        own = block(part(queries, q_half), part(keys, k_half))
        merged = merge(part(totals[0], q_half), own[0])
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


def _by_tile(work: Any, total: Any, queries: Queries) -> Any:
    """`work(queries)` gives results for those queries, and a term to add to `total`."""
    length = queries.q.shape[1]
    size = max(n for n in range(1, min(TILE, length) + 1) if length % n == 0)

    def tile(total: Any, some: Queries) -> Any:
        results, term = work(some)
        return jax.tree.map(jnp.add, total, term), results

    tiles = jax.tree.map(lambda x: x.reshape(len(x), -1, size, *x.shape[2:]).swapaxes(0, 1), queries)
    total, results = lax.scan(tile, total, tiles)
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(x.shape[1], length, *x.shape[3:]), results), total


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(tile: Tile, queries: Queries, keys: Keys, sinks: jax.Array | None) -> jax.Array:
    return _forward(tile, queries, keys, sinks)[0]


def _forward(tile: Tile, queries: Queries, keys: Keys, sinks: jax.Array | None) -> tuple[jax.Array, Any]:
    def block(queries: Queries, keys: Keys) -> Any:
        return _by_tile(lambda some: (tile.forward(some, keys), None), None, queries)

    mix, _ = _around(block, Mix.merge, queries, keys, Mix.empty(queries.q, keys.v, sinks), None)
    mix = mix.finished(queries.q.dtype)
    return mix.out, (queries, keys, sinks, mix)


def _backward(tile: Tile, saved: Any, d_out: jax.Array) -> tuple[Any, ...]:
    queries, keys, sinks, mix = saved
    queries = queries.for_backward(mix, d_out)

    def block(queries: Queries, keys: Keys) -> Any:
        return _by_tile(lambda some: tile.backward(some, keys), keys.zero_gradients(), queries)

    zeros = jnp.zeros(queries.q.shape, jnp.float32), keys.zero_gradients()
    return gradients(queries, keys, sinks, *_around(block, jnp.add, queries, keys, *zeros))


_attend.defvjp(_forward, _backward)
