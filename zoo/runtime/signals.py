"""Putting off SIGTERM, SIGHUP and Ctrl-C until every process can stop at the same place."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


def stop_signals() -> list[signal.Signals]:
    """Those that ask a run to stop. A hang-up does not if it is being ignored, as under nohup."""
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGINT, signal.SIGTERM, *hangup]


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
            for number in stop_signals():
                stack.callback(signal.signal, number, signal.signal(number, note) or signal.SIG_DFL)
        yield lambda: received
