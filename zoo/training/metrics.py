"""From each step's metrics on the devices to lines of metrics.jsonl and the progress display."""

import collections
import contextlib
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from zoo.errors import ZooError
from zoo.training.display import Display
from zoo.training.setup import Setup

MOST_AHEAD = 4  # steps that may be queued on the devices
RATE_WINDOW = 50  # steps


class MetricsLog:
    """Fetches each step's metrics a few steps late, so that the devices never wait for the host."""

    def __init__(self, setup: Setup, display: Display) -> None:
        self._setup, self._display = setup, display
        self._pending: collections.deque[tuple[int, dict[str, Any]]] = collections.deque()
        self._times: collections.deque[float] = collections.deque(maxlen=RATE_WINDOW)
        self._rows: list[dict[str, Any]] = []
        self._idle = 0.0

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
        rows, self._rows, options = self._rows, [], self._setup.options
        rows[-1].update(last or {})
        if jax.process_index() == 0:
            self._setup.folder.append(rows)
        rate = rows[-1].get("tokens_per_s")
        tokens_left = (options.steps - rows[-1]["step"]) * options.batch_size * options.seq_len
        self._display.update(rows[-1], rate and tokens_left / rate)
        for row in rows:
            if not all(map(math.isfinite, row.values())):
                raise ZooError(
                    f"Training diverged at step {row['step']}: loss {row['loss']}, gradient norm {row['grad_norm']}. "
                    "Nothing was saved from that step on. Try a lower --lr in another --out."
                )

    def _fetch(self) -> None:
        step, metrics = self._pending.popleft()
        row = {"step": step, **{name: float(value) for name, value in jax.device_get(metrics).items()}}
        self._times.append(time.perf_counter() - self._idle)
        if len(self._times) > MOST_AHEAD:
            tokens = (len(self._times) - 1) * self._setup.options.batch_size * self._setup.options.seq_len
            row["tokens_per_s"] = round(tokens / (self._times[-1] - self._times[0]), 1)
        self._rows.append(row)
