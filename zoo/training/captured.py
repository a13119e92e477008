"""Arrays that a loss reads without being given them. They are compiled in as constants, so they must never change.

They are found in the traced loss, so it does not matter by which way its code reaches them.
"""

import gc
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.extend import core

from zoo.errors import ZooError
from zoo.sharding.variables import is_key

PATIENCE = 8  # the loss is traced again after this fraction of the calls so far: about 90 times in 100,000 steps

OUTER_MODEL = (
    "The loss computes with a model from outside itself, and not with the one that it is given, so that part has no "
    "gradient. In loss(model, batch), use only that argument. A frozen second model goes in companions={'name': ...}."
)


class Captured:
    """Watches the constants of one compiled loss. `trace()` traces that loss anew."""

    def __init__(self) -> None:
        self._arrays: list[jax.Array] | None = None
        self._holders: list[tuple[nnx.Variable, jax.Array]] = []
        self._calls = 0
        self._due = 0

    @property
    def is_known(self) -> bool:
        return self._arrays is not None

    def begin(self, arrays: Sequence[jax.Array]) -> None:
        """`arrays` are the constants of the loss that is being compiled."""
        self._arrays = list(arrays)
        ids = set(map(id, arrays))
        everything = gc.get_objects() if arrays else ()
        variables = [x for x in everything if nnx.Variable in type(x).__mro__]
        self._holders = [(x, x.get_raw_value()) for x in variables if id(x.get_raw_value()) in ids]

    def check(self, trace: Callable[[], core.ClosedJaxpr], now: bool = False) -> None:
        """A variable that was assigned to shows at once. A name that was bound to another model needs a new trace."""
        if not self._arrays:
            return
        self._calls += 1
        kept = [(variable, array) for variable, array in self._holders if variable.get_raw_value() is array]
        if not now and len(kept) == len(self._holders) and self._calls < self._due:
            return
        arrays = constants(trace())
        if len(arrays) != len(self._arrays) or not all(map(_equal, arrays, self._arrays)):
            raise ZooError(
                "The loss reads a model or an array that it is not given, and that has changed since the loss was "
                "compiled with its old values. Pass a model as companions={'teacher': teacher}, and take it as in "
                "loss(model, batch, teacher). Put any other array that changes in the batch."
            )
        if list(map(id, arrays)) == list(map(id, self._arrays)):
            self._holders = kept
        else:
            self.begin(arrays)
        self._due = self._calls + self._calls // PATIENCE


def checked_constants(trace: Callable[[], core.ClosedJaxpr], changing: Collection[Any], params: int) -> list[jax.Array]:
    """Those of a loss that trains. It must not read the variables that a step changes, and must read its first inputs,
    which are `params` trained arrays."""
    traced = trace()
    if shared := _holding(changing, constants(traced)):
        for variable in shared:  # a clone holds the same arrays, and may be read; it does not follow to the copies
            variable.set_raw_value(jnp.copy(variable.get_raw_value()))
        traced = trace()
    arrays = constants(traced)
    if _holding(changing, arrays) or (arrays and not any(inputs_read(traced.jaxpr)[:params])):
        raise ZooError(OUTER_MODEL)
    return arrays


def constants(traced: core.ClosedJaxpr) -> list[jax.Array]:
    """The device arrays in it, each once."""
    found = _constants(traced, set())
    return list({id(x): x for x in found if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)}.values())


def inputs_read(jaxpr: core.Jaxpr) -> list[bool]:
    """For each input, whether the outputs may depend on it."""
    needed = set(map(id, jaxpr.outvars))
    for equation in reversed(jaxpr.eqns):
        if needed.intersection(map(id, equation.outvars)):
            needed.update(map(id, equation.invars))
    return [id(var) in needed for var in jaxpr.invars]


def _constants(node: Any, seen: set[int]) -> Iterator[Any]:
    if isinstance(node, tuple):
        for each in node:
            yield from _constants(each, seen)
    elif isinstance(node, core.ClosedJaxpr | core.Jaxpr) and id(node) not in seen:
        seen.add(id(node))
        yield from getattr(node, "consts", ())
        for equation in node.eqns:
            yield from (var.val for var in equation.invars if isinstance(var, core.Literal))
            yield from _constants(tuple(equation.params.values()), seen)


def _holding(variables: Collection[Any], arrays: Sequence[jax.Array]) -> list[Any]:
    ids = set(map(id, arrays))
    return [variable for variable in variables if id(variable.get_raw_value()) in ids]


def _equal(new: jax.Array, old: jax.Array) -> bool:
    if new is old:
        return True
    if old.is_deleted() or (new.shape, new.dtype) != (old.shape, old.dtype):
        return False
    return bool((new == old).all() if is_key(new) else jnp.array_equal(new, old, equal_nan=True))
