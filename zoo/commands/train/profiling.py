"""`--profile`: a JAX trace of a few steps, from process 0."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax

from zoo.commands.train.display import Display
from zoo.commands.train.metrics import MetricsLog
from zoo.commands.train.setup import Setup

WARM_UP = 2  # steps
TRACED = 3  # steps


class Profile:
    def __init__(self, setup: Setup, done: int, display: Display) -> None:
        self._folder = setup.folder
        self._display = display
        last = min(done + WARM_UP + TRACED, setup.options.steps)
        self._steps = range(max(done, last - TRACED) + 1, last + 1) if setup.options.profile else range(0)
        self._tracing = contextlib.ExitStack()

    @contextlib.contextmanager
    def around(self, step: int, log: MetricsLog) -> Iterator[None]:
        if step not in self._steps:
            yield
            return
        if step == self._steps[0]:
            log.drain()
            if jax.process_index() == 0:
                scratch = self._tracing.enter_context(tempfile.TemporaryDirectory())  # JAX may not write to a bucket
                self._tracing.callback(self._store, Path(scratch))
                self._tracing.enter_context(jax.profiler.trace(scratch))
        with jax.profiler.StepTraceAnnotation("train", step_num=step):
            yield
        if step == self._steps[-1]:
            log.drain()
            with log.paused():
                self.close()

    def close(self) -> None:
        self._tracing.close()

    def _store(self, scratch: Path) -> None:
        try:
            for file in filter(Path.is_file, scratch.rglob("*")):
                copy = self._folder.path / "profile" / file.relative_to(scratch).as_posix()
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(file.read_bytes())
            self._display.say("profile", f"steps {self._steps[0]} to {self._steps[-1]}, in {self._folder.name}/profile")
        except OSError as error:
            self._display.warn(f"The profile could not be written: {error}")
