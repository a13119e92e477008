"""What the layers share: declaring a parameter, and the mixed-precision pieces."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from zoo.sharding.weights import Held

Dims = Mapping[str, int]  # logical axis -> length, in order


def param(value: jax.Array, axes: Iterable[str], **metadata: Any) -> nnx.Param:
    return nnx.Param(value, out_sharding=tuple(axes), eager_sharding=False, gathered_in_layer=True, **metadata)


def normal(rngs: nnx.Rngs, shape: tuple[int, ...], std: float) -> jax.Array:
    return std * jax.random.normal(rngs.params(), shape, jnp.float32)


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


def keep_inputs_only(fn: Callable[..., Any], *args: Any, barrier: bool = False) -> Any:
    """`fn(*args)`, of which the backward pass keeps the arguments and computes again whatever else it needs.

    `barrier` stops the compiler from merging that work with the forward pass's. Unlike `jax.checkpoint`'s barrier it
    does not wait for the incoming gradient, so a gather in the backward pass can start early.
    """

    def backward(saved: tuple[Any, ...], dy: Any) -> Any:
        return jax.vjp(fn, *(_fenced(saved) if barrier else saved))[1](dy)

    wrapped = jax.custom_vjp(fn)
    wrapped.defvjp(lambda *inputs: (fn(*inputs), inputs), backward)
    return wrapped(*args)


def _fenced(tree: Any) -> Any:
    """A `Held` weight's gradient carrier stays outside the barrier, which would make the compiler form it."""
    leaves, structure = jax.tree.flatten(tree, lambda node: isinstance(node, Held))
    fenced = lax.optimization_barrier([x.value if isinstance(x, Held) else x for x in leaves])
    pairs = zip(leaves, fenced, strict=True)
    return jax.tree.unflatten(
        structure, [dataclasses.replace(x, value=y) if isinstance(x, Held) else y for x, y in pairs]
    )


def swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    return (jax.nn.silu(gate.astype(jnp.float32)) * up).astype(up.dtype)


def dropout(x: jax.Array, rate: float, key: jax.Array | None) -> jax.Array:
    """Zero each element with probability `rate`. Without a key, as outside training, it returns `x`."""
    if key is None or not rate:
        return x
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)


def split_key(key: jax.Array | None, count: int) -> list[Any]:
    return [None] * count if key is None else list(jax.random.split(key, count))
