"""Local processes that stand in for hosts. Does not import JAX."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from typing import IO

from zoo.runtime.signals import stop_signals

LIFELINE = "ZOO_SIMULATED_HOST"  # set for a process whose standard input is a pipe from its launcher
GRACE_S = 15


def run_as_hosts(arguments: Sequence[str], hosts: int, devices: int) -> int:
    """Run a `zoo` command as a job on this machine, pass signals on to it, and return its exit status."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        flags = ["--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--num-processes", str(hosts)]
    command = [sys.executable, "-P", "-m", "zoo", *arguments, "--simulate", str(devices), *flags, "--process-id"]
    children: list[subprocess.Popen[bytes]] = []

    def pass_on(number: int, _: object) -> None:
        for child in children:
            child.send_signal(number)

    with contextlib.ExitStack() as stack:
        logs: list[IO[bytes] | None] = [None, *(stack.enter_context(tempfile.TemporaryFile()) for _ in range(1, hosts))]
        for index, log in enumerate(logs):
            # A session of its own, or Ctrl-C would reach it twice.
            child = subprocess.Popen(
                [*command, str(index)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env={**os.environ, LIFELINE: "1"},
                start_new_session=True,
            )
            children.append(stack.enter_context(child))
            stack.callback(child.kill)
        for number in stop_signals():
            stack.callback(signal.signal, number, signal.signal(number, pass_on))
        statuses = _wait(children)
        for index, (log, status) in enumerate(zip(logs, statuses, strict=True)):
            if log and status not in (0, None, statuses[0]):  # otherwise process 0 has said it all
                log.seek(0)
                print(f"process {index} ended with status {status}", file=sys.stderr)
                sys.stderr.write(log.read().decode(errors="replace"))
    status = next((status for status in statuses if status), 0 if None not in statuses else 1)
    return 128 - status if status < 0 else status


def _wait(children: Sequence[subprocess.Popen[bytes]]) -> list[int | None]:
    """Until all have ended, or for a while after the first has failed."""
    deadline = float("inf")
    while None in (statuses := [child.poll() for child in children]) and time.monotonic() < deadline:
        if any(statuses):
            deadline = min(deadline, time.monotonic() + GRACE_S)
        time.sleep(0.05)
    return statuses


def end_with_launcher() -> None:
    """The pipe closes however the launcher ends, by SIGKILL too."""

    def watch() -> None:
        os.read(0, 1)
        os._exit(1)

    if os.environ.pop(LIFELINE, None):
        threading.Thread(target=watch, daemon=True).start()
