"""Arrays that a module holds outside any variable, such as a mask or a table of constants."""

import dataclasses
import functools
from collections.abc import Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

import numpy as np
from flax import nnx


@dataclasses.dataclass(frozen=True)
class Bare:
    """A bare array, made to look like a variable."""

    model: nnx.Module
    keys: tuple[Any, ...]

    def get_raw_value(self) -> Any:
        return functools.reduce(_child, self.keys, self.model)

    def set_raw_value(self, array: Any) -> None:
        _put(self.model, self.keys, array)


class Pending(np.ndarray):
    """An abstract bare array. It takes no memory; a `ShapeDtypeStruct` in a tuple or dict would be static to Flax."""

    sharding: Any

    @classmethod
    def like(cls, x: Any) -> Any:
        return x if not isinstance(x.dtype, np.dtype) else np.broadcast_to(np.zeros((), x.dtype), x.shape).view(cls)


def _put(node: Any, keys: tuple[Any, ...], array: Any) -> Any:
    """`node` with the array at `keys` replaced. Tuples on the way are rebuilt."""
    if not keys:
        return array
    key = keys[0]
    child = _put(_child(node, keys[0]), keys[1:], array)
    if child is _child(node, key):
        return node
    if isinstance(node, tuple):
        index = node._fields.index(key) if isinstance(key, str) else key  # type: ignore[attr-defined]
        return getattr(node, "_make", tuple)(child if i == index else item for i, item in enumerate(node))
    if isinstance(node, MutableMapping | MutableSequence):
        node[key] = child
    else:
        object.__setattr__(node, str(key), child)
    return node


def _child(node: Any, key: Any) -> Any:
    by_index = isinstance(node, Mapping) or (isinstance(node, Sequence) and not isinstance(key, str))
    return node[key] if by_index else getattr(node, str(key))
