"""One run at a time in a folder. Neither kind of lock outlives a killed run."""

import contextlib
import itertools
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator

import filelock
from etils import epath

from zoo.checkpoints.folders import is_remote, refresh
from zoo.errors import ZooError

RENEW_S = 10
EXPIRY_S = 35
SETTLE_S = 2


@contextlib.contextmanager
def locked(folder: epath.Path) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            on_disk = filelock.FileLock(folder / ".lock", timeout=0, fallback_to_soft=False)
            stack.enter_context(_lease(folder) if is_remote(folder) else on_disk)
        except filelock.Timeout:
            raise _in_use(folder, "another run") from None
        except OSError:  # a file system without locks
            stack.enter_context(_lease(folder))
        yield


@contextlib.contextmanager
def _lease(folder: epath.Path) -> Iterator[None]:
    """A file that its holder keeps changing. Watching for a change needs no clock that the hosts agree on."""
    file = folder / ".lease"
    holder = f"process {os.getpid()} on {socket.gethostname()}, {uuid.uuid4().hex}"

    def read() -> str | None:
        refresh(file)
        try:
            return file.read_text()
        except FileNotFoundError:
            return None

    def watch(text: str | None, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while text is not None and time.monotonic() < deadline:
            time.sleep(RENEW_S / 10)
            if (now := read()) not in (text, None, ""):
                raise _in_use(folder, str(now).partition(",")[0])

    def renew() -> None:
        for count in itertools.count():
            if released.wait(RENEW_S):
                return
            with contextlib.suppress(Exception):  # a bucket's client has errors of its own, and the next try may work
                file.write_text(f"{holder}, {count}")

    watch(read(), EXPIRY_S)
    file.write_text(holder)
    watch(holder, SETTLE_S)  # of two runs that start together, the later write wins
    released = threading.Event()
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join()
        with contextlib.suppress(OSError):
            file.unlink()


def _in_use(folder: epath.Path, holder: str) -> ZooError:
    return ZooError(f"{folder} is in use by {holder}. Stop that one first, or choose another --out.")
