"""Telling a read that failed from contents that are wrong. Only the second is damage."""

import re
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax

from zoo.errors import ZooError

T = TypeVar("T")

PAUSES_S = (0.2, 1, 4)
# TensorStore raises ValueError for everything, with a status in the text.
FAILED_STATUS = re.compile(
    r"os_error_code|UNAVAILABLE|DEADLINE_EXCEEDED|PERMISSION_DENIED|UNAUTHENTICATED|RESOURCE_EXHAUSTED|ABORTED"
)
BUCKET_CLIENTS = ("gcsfs", "aiohttp", "google", "requests")  # whose errors are not all OSErrors


def patiently(read: Callable[[], T], path: object) -> T:
    """`read()`, tried again after an error. A disk or network that keeps failing is a ZooError with the cause.

    Any other error is raised as it is, after a second try: `os.path.exists` takes a passing fault for a missing file,
    so a first error can look like anything.
    """
    pauses = iter(PAUSES_S)
    tried_before = False
    while True:
        try:
            return read()
        except (jax.errors.JaxRuntimeError, MemoryError):
            raise
        except Exception as error:  # Orbax raises a bare Exception for a file that it cannot read
            fault = _storage_fault(error)
            if fault is None and tried_before:
                raise
            pause = next(pauses, None)
            if pause is None:
                raise ZooError(
                    f"Could not read {path}, in {len(PAUSES_S) + 1} tries: {brief(fault or error)}\n"
                    "That is a fault of the disk or the network, and nothing was changed. Try again once it is mended."
                ) from error
            time.sleep(pause)
            tried_before = True


def brief(error: BaseException) -> str:
    """TensorStore appends its whole specification, in brackets."""
    return str(error).split(" [source locations")[0].split(" [tensorstore_spec")[0][:600]


def _storage_fault(error: BaseException) -> BaseException | None:
    for cause in _causes(error):
        if isinstance(cause, FileNotFoundError | NotADirectoryError | IsADirectoryError) or "NOT_FOUND" in str(cause):
            continue
        from_client = type(cause).__module__.partition(".")[0] in BUCKET_CLIENTS
        if isinstance(cause, OSError) or from_client or FAILED_STATUS.search(str(cause)):
            return cause
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
