"""Checking a config's field against its annotation."""

import math
import numbers
import types
import typing
from typing import Any

from zoo.errors import ZooError

WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "a text", types.NoneType: "none"}


def conform(name: str, value: Any, annotation: Any) -> Any:
    """`value` in the annotated type. JSON and the command line have no tuples, so a list or "1,2" is taken for one."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    choices = typing.get_args(annotation) if is_union else (annotation,)
    if value is None and types.NoneType in choices:
        return None
    for kind in choices:
        if kind is tuple or typing.get_origin(kind) is tuple:
            return _as_tuple(name, value, typing.get_args(kind))
        if kind not in WORDS:  # the config's author knows what it may hold
            return value
        if _is(kind, value):
            return value.item() if hasattr(value, "item") else value  # JSON cannot hold NumPy's numbers
    raise ZooError(f"{name} must be {' or '.join(WORDS[kind] for kind in choices)}, not {value!r}.")


def _is(kind: type, value: Any) -> bool:
    if kind in (int, float):
        wanted = numbers.Integral if kind is int else numbers.Real
        return isinstance(value, wanted) and not isinstance(value, bool) and not math.isnan(value)
    return isinstance(value, kind)


def _as_tuple(name: str, value: Any, kinds: tuple[Any, ...]) -> tuple[Any, ...]:
    if isinstance(value, str):
        value = [from_text(item.strip()) for item in value.strip("()[]").split(",") if item.strip()]
    items = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not kinds or kinds[-1] is Ellipsis:
        kinds = (kinds[0] if kinds else Any,) * len(items)
    if len(kinds) != len(items):
        raise ZooError(f"{name} must have {len(kinds)} items, not {value!r}.")
    return tuple(conform(f"Each item of {name}", item, kind) for item, kind in zip(items, kinds, strict=True))


def from_text(text: str) -> Any:
    """A value as it is typed."""
    for read in (int, float):
        try:
            return read(text)
        except ValueError:
            pass
    return {"true": True, "false": False, "none": None}.get(text.lower(), text)
