"""Routers' balancing biases. The optimizer never moves them: their gradient only tells their experts' excess load."""

import jax
import jax.numpy as jnp
from flax import nnx

from zoo.sharding.traits import Role, traits_of
from zoo.sharding.variables import variables
from zoo.training.gradients import Arrays

# Within this much of an even share, the step shrinks to nothing, so that rounding cannot decide its direction.
NEARLY_EVEN = 1e-2


def balance_rates(model: nnx.Module) -> dict[str, float]:
    """By the path of each balancing bias."""
    traits = {path: traits_of(param) for path, param in variables(model, nnx.Param).items()}
    return {path: own.balance_rate for path, own in traits.items() if own.role is Role.BALANCE}


def take_loads(grads: Arrays, rates: dict[str, float]) -> tuple[Arrays, Arrays]:
    """The gradients with zeros for these biases, and what those were."""
    loads = {path: grads[path] for path in rates if path in grads}
    return {**grads, **jax.tree.map(jnp.zeros_like, loads)}, loads


def balanced(params: Arrays, loads: Arrays, rates: dict[str, float], finite: jax.Array) -> Arrays:
    """Each bias a step lower if its expert had more than an even share, and a step higher if less."""
    steps = {path: rates[path] * jnp.clip(load / NEARLY_EVEN, -1, 1) for path, load in loads.items()}
    return {path: params[path] - jnp.where(finite, step, 0) for path, step in steps.items()}
