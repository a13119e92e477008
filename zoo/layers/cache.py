"""Decoding with a cache. It runs the model's own `__call__`, and each layer that looks back asks here for its past.

Rows are padded on the left, so that all of them write to one slot.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from zoo.kernels.attention import Heads, scaled
from zoo.kernels.masks import Mask

Slots = Float[Array, "batch kv_heads slots head_dim"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class DecodingStep:
    """One call of a model: on the prompts if there is no `past`, and otherwise on one more token for each row.

    A layer calls `recall()` and then `keep(state)`, once each. Its state is any tree of arrays of fixed shapes.
    """

    first: Int[Array, " batch"]  # each row's first slot that is not padding
    slot: Int[Array, ""]  # of the last token in this call
    slots: int = dataclasses.field(metadata={"static": True})  # how many there will be in the end
    past: list[Any] | None = None
    kept: list[Any] = dataclasses.field(default_factory=list)

    def recall(self) -> Any:
        """What this layer kept in the call before, or None on the prompts."""
        return None if self.past is None else self.past[len(self.kept)]

    def keep(self, state: Any) -> None:
        self.kept.append(state)

    def positions(self, length: int) -> Int[Array, "batch seq"]:
        """Of the `length` tokens in this call. Padding's are negative."""
        return self.slot + 1 - length + jnp.arange(length) - self.first[:, None]


_STEP: contextvars.ContextVar[DecodingStep | None] = contextvars.ContextVar("decoding step", default=None)


def decoding_step() -> DecodingStep | None:
    """The step of cached decoding that the model is being called for, if it is."""
    return _STEP.get()


@contextlib.contextmanager
def decoding(step: DecodingStep) -> Iterator[DecodingStep]:
    token = _STEP.set(step)
    try:
        yield step
    finally:
        _STEP.reset(token)


class Cache(NamedTuple):
    """One attention layer's."""

    keys: Slots
    values: Slots


def filled(k: Heads, v: Heads, slots: int) -> Cache:
    return Cache(*(jnp.pad(x.swapaxes(1, 2), [(0, 0), (0, 0), (0, slots - x.shape[1]), (0, 0)]) for x in (k, v)))


def attend(
    q: Heads, k: Heads, v: Heads, cache: Cache, first: jax.Array, slot: jax.Array, mask: Mask, scale: float | None
) -> tuple[Heads, Cache]:
    """On one device: store one token at `slot`, and let it attend to what it sees from each row's `first` to there."""
    keys, values = (
        lax.dynamic_update_slice_in_dim(old, x.swapaxes(1, 2), slot, 2) for old, x in zip(cache, (k, v), strict=True)
    )
    groups = scaled(q, scale).reshape(*keys.shape[:2], -1, q.shape[-1])
    scores = jnp.einsum("bhgd,bhsd->bhgs", groups, keys, preferred_element_type=jnp.float32)
    query = slot - first[:, None]
    stored = jnp.arange(keys.shape[2]) - first[:, None]
    visible = (stored >= 0) & (stored <= query) & mask.visible(query, stored)
    probs = jax.nn.softmax(jnp.where(visible[:, None, None], scores, -jnp.inf)).astype(v.dtype)
    return jnp.einsum("bhgs,bhsd->bhgd", probs, values).reshape(q.shape), Cache(keys, values)
