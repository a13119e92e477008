"""Matrix products on 8-bit operands. Scales come from the operands themselves, so there is no state.

Sums are wide, and so is the weight's gradient.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from zoo.kernels.products import contract

FORWARD = jnp.float8_e4m3fn
GRADIENT = jnp.float8_e5m2  # the wider range
LEAST_EXPONENT = -60  # of a scale, so that the product of two is a normal float32
INT8_TERMS = 2**31 // 127**2  # the most that an int32 can sum


class Scaled(NamedTuple):
    values: jax.Array
    scale: jax.Array


def to_fp8(x: jax.Array, dtype: Any) -> Scaled:
    """The scale is a power of two, so a value that does not underflow rounds alike beside any others."""
    top = jnp.max(jnp.abs(x)).astype(jnp.float32)
    exponent = jnp.maximum(jnp.frexp(top / float(jnp.finfo(dtype).max))[1], LEAST_EXPONENT)
    scale = _power_of_two(exponent)
    stored = jax.lax.optimization_barrier(x)  # or XLA keeps `x` in float32 while it finds the largest value
    values = (stored.astype(jnp.float32) * _power_of_two(-exponent)).astype(dtype)
    return Scaled(values, jnp.where(jnp.isfinite(top), scale, jnp.nan))


def _power_of_two(exponent: jax.Array) -> jax.Array:
    """Exactly, which `exp2` does not promise."""
    return jax.lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)


def _fp8_product(a: Scaled, b: Scaled, dims: tuple[int, int], dtype: Any) -> jax.Array:
    return contract(a.values, b.values, dims, dtype) * (a.scale * b.scale).astype(dtype)


@jax.custom_vjp
def fp8_matmul(x: jax.Array, w: jax.Array) -> jax.Array:
    return _fp8_product(to_fp8(x, FORWARD), to_fp8(w.astype(x.dtype), FORWARD), (1, 0), x.dtype)


def _fp8_backward(saved: tuple[jax.Array, jax.Array], dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, w = saved
    narrow = to_fp8(dy, GRADIENT)
    dx = _fp8_product(narrow, to_fp8(w.astype(x.dtype), FORWARD), (1, 1), x.dtype)
    return dx, _fp8_product(to_fp8(x, FORWARD), narrow, (0, 0), jnp.float32).astype(w.dtype)


def to_int8(x: jax.Array, summed: int) -> Scaled:
    """Integers have little range, so each line along the `summed` dimension has its own scale."""
    x = x.astype(jnp.float32)
    scale = jnp.maximum(jnp.max(jnp.abs(x), summed, keepdims=True) / 127, 2.0**LEAST_EXPONENT)
    return Scaled(jnp.round(x / scale).astype(jnp.int8), scale.squeeze(summed))


def _int8_product(a: jax.Array, b: jax.Array, dims: tuple[int, int]) -> jax.Array:
    assert a.shape[dims[0]] <= INT8_TERMS
    left = to_int8(a, dims[0])
    right = to_int8(b, dims[1])
    return (contract(left.values, right.values, dims, jnp.int32) * left.scale[:, None] * right.scale).astype(a.dtype)


@jax.custom_vjp
def int8_matmul(x: jax.Array, w: jax.Array) -> jax.Array:
    return _int8_product(x, w.astype(x.dtype), (1, 0))


def _int8_backward(saved: tuple[jax.Array, jax.Array], dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The weight's gradient is a sum over tokens, of which one scale would round most to zero. It stays as it is."""
    x, w = saved
    return _int8_product(dy, w.astype(x.dtype), (1, 1)), contract(x, dy, (0, 0), jnp.float32).astype(w.dtype)


fp8_matmul.defvjp(lambda x, w: (fp8_matmul(x, w), (x, w)), _fp8_backward)
int8_matmul.defvjp(lambda x, w: (int8_matmul(x, w), (x, w)), _int8_backward)

PRODUCTS: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {"fp8": fp8_matmul, "int8": int8_matmul}


def describe(name: str, device: Any) -> str:
    capability = float(getattr(device, "compute_capability", 0)) if device.platform == "gpu" else 0
    if name == "fp8":
        is_native = capability >= 8.9 or device.device_kind.startswith("TPU7")
    else:
        is_native = capability >= 7.5 or (device.platform == "tpu" and not device.device_kind.startswith("TPU7"))
    slow = "" if is_native else f"; {device.device_kind} has no fast {name} products, so expect no gain"
    return f"{name} in the blocks' linear layers, experts and adapters aside{slow}"
