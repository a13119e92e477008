"""Printing that cannot end a run, and cannot send a terminal commands."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from typing import Any, TextIO

CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tabs and line ends


def printable(text: object) -> str:
    """With control characters spelt out, since names and paths come from strangers' files."""
    return CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", str(text))


@contextlib.contextmanager
def forgiving_output() -> Iterator[None]:
    """In here, an output that can no longer be written, like a closed pipe or a lost terminal, goes quiet."""
    out = _Forgiving(sys.stdout)
    err = _Forgiving(sys.stderr)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            yield
        finally:
            out.flush()
            err.flush()


class _Forgiving:
    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream or open(os.devnull, "w")  # noqa: SIM115  # None if the process began without it

    def write(self, text: str) -> int:
        with self._quiet_after_failure():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._quiet_after_failure():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextlib.contextmanager
    def _quiet_after_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            # The descriptor itself is replaced, or Python would fail again as it flushes at exit.
            with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
