"""Real processes on 127.0.0.1."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

import zoo

ZOO = [sys.executable, "-m", "zoo"]
SMALL = ["--set", "layers=1", "width=32", "seq_len=16", "--batch-size", "8"]


def train(corpus, out, *more, steps=30):
    return ["train", "gpt-nano", *SMALL, "--data", str(corpus), "--out", str(out), "--steps", str(steps), *more]


def metrics(run):
    file = Path(run, "metrics.jsonl")
    return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []


def saved(run):
    return sorted(int(path.name) for path in Path(run).glob("checkpoints/*") if path.name.isdecimal())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@contextlib.contextmanager
def before_steps(action, *steps):
    """`action(batch)` runs before these steps, and may give another batch."""
    step = zoo.Trainer.step
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(zoo.Trainer, "step", lambda self, x: step(self, (self.steps + 1 in steps and action(x)) or x))
        yield


def until(condition, *processes, seconds=200):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        for process in processes:
            assert process.poll() is None, process.finish()
        time.sleep(0.02)


class Process(subprocess.Popen):
    """Killed at the end of a `with` block."""

    def __init__(self, command, **env):
        self.logs = [tempfile.TemporaryFile("w+") for _ in range(2)]  # noqa: SIM115
        env = {**os.environ, "PYTHONPATH": str(Path(__file__).parent), **env}
        super().__init__(list(map(str, command)), stdout=self.logs[0], stderr=self.logs[1], env=env)

    def finish(self, seconds=300):
        """The exit status, the standard output and the standard error."""
        self.wait(seconds)
        return self.returncode, *(log.seek(0) or log.read() for log in self.logs)

    def __exit__(self, *error):
        self.kill()
        super().__exit__(*error)
        for log in self.logs:
            log.close()


def succeed(*arguments, **env):
    with Process([*ZOO, *arguments], **env) as process:
        status, out, err = process.finish()
    assert status == 0, err
    return out, err


@contextlib.contextmanager
def hosts(command, *own):
    """Two processes of two devices, as a user starts them. `own` are further arguments for each."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        flags = ["--simulate", 2, "--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--num-processes", 2]
    with contextlib.ExitStack() as stack:
        commands = [[*command, *(own[index] if own else ()), *flags, "--process-id", index] for index in range(2)]
        yield [stack.enter_context(Process(command)) for command in commands]
