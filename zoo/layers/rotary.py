"""Rotary positions, in transformers' layout: dimension i turns together with dimension i + head_dim / 2.

Importing it does not import JAX, since configs hold these.
"""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int


@dataclasses.dataclass(frozen=True)
class Rotary:
    """With a `factor`, Llama 3's scaling: waves too long to repeat `low` times in `original_len` are slowed by it,
    those that repeat `high` times or more are kept, and those between are blended. With `linear`, all are slowed."""

    theta: float = 10_000.0
    factor: float = 1.0
    low: float = 1.0
    high: float = 4.0
    original_len: int = 8192
    linear: bool = False

    def __call__(
        self, x: 'Float[Array, "batch seq heads head_dim"]', positions: 'Int[Array, "#batch seq"]'
    ) -> 'Float[Array, "batch seq heads head_dim"]':
        import jax.numpy as jnp

        rates = self.theta ** -(np.arange(0, x.shape[-1], 2) / x.shape[-1])
        repeats = self.original_len * rates / (2 * np.pi)
        kept = 0 if self.linear else np.clip((repeats - self.low) / (self.high - self.low), 0, 1)
        angles = positions[:, :, None, None] * (rates * (kept + (1 - kept) / self.factor)).astype(np.float32)
        cos = jnp.cos(angles)
        sin = jnp.sin(angles)
        first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)
