"""Choosing the next token."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from zoo.errors import ZooError, check_int, check_number


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Temperature, then top-k, then top-p, as in transformers. A temperature of 0 is greedy."""

    temperature: float
    top_k: int | None
    top_p: float | None

    @classmethod
    def of(cls, temperature: float | None, top_k: int | None, top_p: float | None) -> "Sampler":
        if temperature is None:
            temperature = 0.0 if top_k is None and top_p is None else 1.0
        check_number("The temperature", temperature)
        if top_p is not None and not (isinstance(top_p, int | float) and 0 < top_p <= 1):
            raise ZooError(f"top_p must be above 0 and at most 1, not {top_p!r}.")
        return cls(temperature, None if top_k is None else check_int("top_k", top_k), top_p)

    def __call__(self, logits: Float[Array, " vocab"], key: PRNGKeyArray) -> Int[Array, ""]:
        if not self.temperature:
            return jnp.argmax(logits)
        logits = (logits - logits.max()) / max(self.temperature, 1e-30)
        if self.top_k is None and self.top_p in (None, 1):
            return jax.random.categorical(key, logits)
        best, ids = jax.lax.top_k(logits, min(self.top_k or len(logits), len(logits)))
        if self.top_p not in (None, 1):
            probs = jax.nn.softmax(best)
            best = jnp.where(jnp.cumsum(probs) - probs < self.top_p, best, -jnp.inf)
        return ids[jax.random.categorical(key, best)]
