"""Putting off SIGTERM and Ctrl-C until every process can stop at the same place."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def deferred_signals(say: Callable[[str], None]) -> Iterator[Callable[[], int]]:
    """Gives a function that returns the signal received, or 0. A second Ctrl-C is not put off."""
    received = 0

    def note(number: int, _: object) -> None:
        nonlocal received
        if number == received == signal.SIGINT:
            raise KeyboardInterrupt
        received = number
        if number == signal.SIGINT:
            with contextlib.suppress(RuntimeError):  # the signal may have come in the middle of a print
                say("Saving before the run stops. Another Ctrl-C stops it at once.")

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, note) or signal.SIG_DFL)
        yield lambda: received
