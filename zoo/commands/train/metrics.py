"""From each step's metrics on the devices to lines of metrics.jsonl, the sinks and the progress display."""

import collections
import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from zoo.commands.train.display import Display
from zoo.commands.train.folder import Row
from zoo.commands.train.setup import Setup
from zoo.commands.train.sinks import Sinks
from zoo.errors import ZooError
from zoo.runtime.lockstep import on_first

MOST_AHEAD = 2  # steps that may be queued on the devices, and so must end before a run can stop
RATE_WINDOW = 50  # steps
RATE_AFTER = 4  # steps


class MetricsLog:
    """Fetches each step's metrics a little late, so that the devices never wait for the host. Process 0 writes."""

    def __init__(self, setup: Setup, display: Display, done: int) -> None:
        self._setup = setup
        self._display = display
        self._pending: collections.deque[tuple[int, dict[str, Any]]] = collections.deque()
        self._times: collections.deque[float] = collections.deque(maxlen=RATE_WINDOW)
        self._rows: list[Row] = []
        self._idle = 0.0
        self._sinks: Sinks | None = None
        self._failure: ZooError | None = None

        def begin() -> Row:
            last = setup.folder.begin(setup.record, done)
            self._sinks = Sinks(setup.folder, setup.options, done, display.warn)
            return last or {}

        last = on_first(begin)
        self.step = done  # the last one fetched
        self.skipped_in_a_row = last.get("skipped", 0)
        self._skipped = last.get("skipped_total", 0)

    def add(self, step: int, metrics: dict[str, Any]) -> None:
        self._pending.append((step, metrics))
        if len(self._pending) > MOST_AHEAD:
            self._fetch()
            self.write()

    def drain(self) -> None:
        while self._pending:
            self._fetch()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Time spent in here does not count against tokens/s."""
        start = time.perf_counter()
        yield
        self._idle += time.perf_counter() - start

    def write(self, last: Mapping[str, float] | None = None) -> None:
        rows = self._rows
        self._rows = []
        if not rows or self._sinks is None:
            return
        rows[-1].update(last or {})
        self._append(rows)
        unit, per_step = self._setup.unit
        for row in rows:
            self._sinks.send(row)
            rate = row.get(f"{unit}_per_s")
            self._display.update(row, rate and (self._setup.options.steps - row["step"]) * per_step / rate)

    def check(self) -> None:
        """`write` keeps its failure for this call, because the other processes would not learn of it there."""
        if self._failure:
            raise self._failure
        if self._setup.folder.moved:
            raise ZooError(f"{self._moved()} The run has stopped.")

    def commit(self) -> None:
        if self._sinks:
            self._append([], durable=True)
        if self._failure:
            raise self._failure

    def close(self) -> None:
        if self._sinks:
            self._append([], durable=True)
            self._sinks.close()
        if self._setup.folder.moved and self.step == self._setup.options.steps:
            self._display.warn(self._moved())

    def _moved(self) -> str:
        return (
            f"{self._setup.folder.name} was moved or deleted during the run, with the checkpoints and metrics so far. "
            "A new folder of that name has what came after."
        )

    def _append(self, rows: list[Row], durable: bool = False) -> None:
        try:
            if not self._failure:  # the file may end in half a line
                self._setup.folder.append(rows, durable)
        except ZooError as error:
            self._failure = error

    def _fetch(self) -> None:
        self.step, metrics = self._pending.popleft()
        row = {"step": self.step, **{name: _plain(value) for name, value in jax.device_get(metrics).items()}}
        skipped = bool(row.pop("skipped"))
        self.skipped_in_a_row = (self.skipped_in_a_row + 1) * skipped
        self._skipped = self._skipped + skipped
        row.update({name: n for name, n in (("skipped", self.skipped_in_a_row), ("skipped_total", self._skipped)) if n})
        self._times.append(time.perf_counter() - self._idle)
        if len(self._times) > RATE_AFTER:
            unit, per_step = self._setup.unit
            row[f"{unit}_per_s"] = round((len(self._times) - 1) * per_step / (self._times[-1] - self._times[0]), 1)
        self._rows.append(row)


def _plain(value: np.ndarray) -> Any:
    """A scalar in full; a table, such as the experts' load, to five places."""
    return value.astype(float).round(5).tolist() if value.ndim else float(value)
