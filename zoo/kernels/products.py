"""Matrix products in the compute type, whose weights get float32 gradients."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def contract(a: jax.Array, b: jax.Array, dims: tuple[int, int], dtype: Any) -> jax.Array:
    """The product of two matrices over dimension `dims[0]` of `a` and `dims[1]` of `b`."""
    return lax.dot_general(a, b, (((dims[0],), (dims[1],)), ((), ())), preferred_element_type=dtype)


# Autodiff would round a weight's gradient to the compute type before it is summed over rows and devices.
# These two keep it in the weight's own type.


@jax.custom_vjp
def matmul(x: jax.Array, w: jax.Array) -> jax.Array:
    return contract(x, w.astype(x.dtype), (1, 0), x.dtype)


def _matmul_backward(saved: tuple[jax.Array, jax.Array], dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, w = saved
    return contract(dy, w.astype(x.dtype), (1, 1), x.dtype), contract(x, dy, (0, 0), jnp.float32).astype(w.dtype)


@jax.custom_vjp
def add_bias(x: jax.Array, bias: jax.Array) -> jax.Array:
    return x + bias.astype(x.dtype)


def _add_bias_backward(bias: jax.Array, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    return dy, jnp.sum(dy, axis=range(dy.ndim - bias.ndim), dtype=jnp.float32).astype(bias.dtype)


matmul.defvjp(lambda x, w: (matmul(x, w), (x, w)), _matmul_backward)
add_bias.defvjp(lambda x, bias: (add_bias(x, bias), bias), _add_bias_backward)
