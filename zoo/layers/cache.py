"""The key-value cache of one attention layer, on one device. Rows are padded on the left, so all write to one slot."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from zoo.layers.kernels import Heads

Slots = Float[Array, "batch kv_heads slots head_dim"]


class Cache(NamedTuple):
    keys: Slots
    values: Slots


def filled(k: Heads, v: Heads, slots: int) -> Cache:
    return Cache(*(jnp.pad(x.swapaxes(1, 2), [(0, 0), (0, 0), (0, slots - x.shape[1]), (0, 0)]) for x in (k, v)))


def attend(
    q: Heads, k: Heads, v: Heads, cache: Cache, first: Int[Array, " batch"], slot: Int[Array, ""]
) -> tuple[Heads, Cache]:
    """Store one token at `slot`, and let it attend to the slots from each row's `first` up to there."""
    keys, values = (
        lax.dynamic_update_slice_in_dim(old, x.swapaxes(1, 2), slot, 2) for old, x in zip(cache, (k, v), strict=True)
    )
    groups = (q * q.shape[-1] ** -0.5).reshape(*keys.shape[:2], -1, q.shape[-1])
    scores = jnp.einsum("bhgd,bhsd->bhgs", groups, keys, preferred_element_type=jnp.float32)
    slots = jnp.arange(keys.shape[2])
    visible = (slots >= first[:, None, None, None]) & (slots <= slot)
    probs = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)).astype(v.dtype)
    return jnp.einsum("bhgs,bhsd->bhgd", probs, values).reshape(q.shape), Cache(keys, values)
