"""How the routers' losses get past code that does not know of them: a subclass's `__call__`, or a user's loss."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import jax

T = TypeVar("T")


@dataclasses.dataclass
class Request:
    """Asks the decoder, when it is next run, to count these `weights` in its routers' sums and leave those here."""

    weights: jax.Array | None = None
    by_row: bool = False
    sums: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Usage:
    """Whether a model with router losses has been run, and whether anyone has asked for those losses."""

    routed: bool = False
    taken: bool = False


class _Scope(Generic[T]):
    """A record that is current within a `with` block. Outside any, there is a new one each time, which nobody reads."""

    def __init__(self, kind: type[T]) -> None:
        self._kind = kind
        self._current: contextvars.ContextVar[T | None] = contextvars.ContextVar(kind.__name__, default=None)

    def current(self) -> T:
        return self._current.get() or self._kind()

    @contextlib.contextmanager
    def opened(self, record: T) -> Iterator[T]:
        token = self._current.set(record)
        try:
            yield record
        finally:
            self._current.reset(token)


REQUEST = _Scope(Request)
USAGE = _Scope(Usage)
