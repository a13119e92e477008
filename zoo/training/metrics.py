"""From each step's metrics on the devices to lines of metrics.jsonl and the progress display."""

import collections
import contextlib
import time
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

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
        if not rows:
            return
        rows[-1].update(last or {})
        if jax.process_index() == 0:
            self._setup.folder.append(rows)
        unit, per_step = self._setup.unit
        rate = rows[-1].get(f"{unit}_per_s")
        self._display.update(rows[-1], rate and (options.steps - rows[-1]["step"]) * per_step / rate)
        for row in rows:
            if not np.isfinite([row["loss"], row["grad_norm"], row.get("val_loss", 0)]).all():
                raise ZooError(
                    f"Training diverged at step {row['step']}: loss {row['loss']}, gradient norm {row['grad_norm']}. "
                    "Nothing was saved from that step on. Try a lower --lr in another --out."
                )

    def _fetch(self) -> None:
        step, metrics = self._pending.popleft()
        row = {"step": step, **{name: _plain(value) for name, value in jax.device_get(metrics).items()}}
        self._times.append(time.perf_counter() - self._idle)
        if len(self._times) > MOST_AHEAD:
            unit, per_step = self._setup.unit
            row[f"{unit}_per_s"] = round((len(self._times) - 1) * per_step / (self._times[-1] - self._times[0]), 1)
        self._rows.append(row)


def _plain(value: np.ndarray) -> Any:
    """A scalar in full; a table, such as the experts' load, to five places."""
    return value.astype(float).round(5).tolist() if value.ndim else float(value)
