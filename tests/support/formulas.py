"""Attention as the papers write it."""

import jax
import jax.numpy as jnp
import numpy as np
from helpers import attention_inputs, relative_error

SINKS = np.array([-1, 0.5, 2, 4], np.float32)
SCALE = 0.3


def formula(q, k, v, segments, *, mask, scale, sinks, softcap=None):
    k, v = (jnp.repeat(x, 2, axis=2) for x in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * scale
    scores = scores if softcap is None else softcap * jnp.tanh(scores / softcap)
    behind = np.subtract.outer(np.arange(q.shape[1]), np.arange(q.shape[1]))
    seen = (abs(behind) < (mask.window or np.inf)) & ((behind >= 0) | (not mask.causal))
    seen = seen if segments is None else seen & (segments[:, None, :, None] == segments[:, None, None, :])
    mass = jnp.where(seen, jnp.exp(scores), 0)
    return jnp.einsum("bhqk,bkhd->bqhd", mass / (mass.sum(-1, keepdims=True) + jnp.exp(sinks)[:, None, None]), v)


def assert_matches_the_formula(kernel, seq, packed, **scoring):
    """In its output and its gradients, with shared heads, sinks, and values that are narrower than the keys."""
    q, k, v, dy, segments = attention_inputs(seq, packed=True)

    def both_ways(attend):
        def call(q, k, v, sinks):
            return attend(q, k, v, segments if packed else None, scale=SCALE, sinks=sinks, **scoring)

        out, back = jax.vjp(call, q, k, v[..., :12], SINKS)
        return out, *back(dy[..., :12])

    for got, want in zip(jax.jit(lambda: both_ways(kernel))(), jax.jit(lambda: both_ways(formula))(), strict=True):
        assert relative_error(got, want) < 1e-5
