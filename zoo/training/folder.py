"""A run folder: its resolved config, its metrics, and the check that a command belongs to it."""

import contextlib
import json
import os
import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath

from zoo.checkpoints.folders import absolute, is_remote, refresh, saved_steps
from zoo.errors import ZooError
from zoo.files import PathLike, write_atomically
from zoo.training.lock import locked

FORMAT = 1
UPLOAD_EVERY_S = 60  # a bucket cannot append, so there the metrics are written whole, now and then

Row = dict[str, Any]


class RunFolder:
    """Any process may read it. One writes to it, and only while it has `claimed` it."""

    def __init__(self, path: PathLike) -> None:
        self.name, self.path = os.path.expanduser(path), absolute(path)
        self._config, self._metrics = self.path / "config.json", self.path / "metrics.jsonl"
        self._lines: list[str] = []  # in a bucket, all of them
        self._uploaded = 0.0
        if not is_remote(self.path):
            nearest = next(folder for folder in (self.path, *self.path.parents) if folder.exists())
            if not nearest.is_dir() or not os.access(nearest, os.W_OK):
                raise ZooError(
                    f"Cannot write to {self.name}: {nearest} is a file, or is read-only. Choose another --out."
                )
        self.stored = self._read_config()

    def check_same_run(self, identity: Mapping[str, Any]) -> None:
        if self.stored and (changes := differences(self.stored["identity"], identity)):
            raise ZooError(
                f"{self.name} holds a different run: {changes}.\nRepeat its command to resume it, or choose another "
                f"--out. To fine-tune it instead, give it as SOURCE: zoo train {self.name} --out NEW ..."
            )

    @contextlib.contextmanager
    def claimed(self, identity: Mapping[str, Any]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with self._writing():
                self.path.mkdir(parents=True, exist_ok=True)
                stack.enter_context(locked(self.path))
            self.stored = self._read_config()  # another run may have come and gone meanwhile
            self.check_same_run(identity)
            yield

    def begin(self, config: Mapping[str, Any], step: int) -> Row | None:
        """Record the config, and drop the metrics after `step`, which are about to be taken again. Gives the last."""
        run = self.stored["id"] if self.stored and step else uuid.uuid4().hex
        text = json.dumps({"format": FORMAT, "id": run, **config}, indent=2, default=str) + "\n"
        rows = [row for row in self.rows() if row["step"] <= step]
        with self._writing():
            _replace(self._config, text)
            self._replace_rows(rows)
        self.stored = json.loads(text)
        return rows[-1] if rows else None

    def append(self, rows: list[Row], durable: bool = False) -> None:
        with self._writing():
            if is_remote(self.path):
                self._lines += map(_line, rows)
                if durable or time.monotonic() > self._uploaded + UPLOAD_EVERY_S:
                    _replace(self._metrics, "".join(self._lines))
                    self._uploaded = time.monotonic()
                return
            with open(self._metrics, "a", encoding="utf-8") as file:
                file.write("".join(map(_line, rows)))
                if durable:
                    file.flush()
                    os.fsync(file.fileno())

    def amend_last_row(self, scores: Mapping[str, float]) -> None:
        *rows, last = self.rows()
        with self._writing():
            self._replace_rows([*rows, {**last, **scores}])

    def last_row(self) -> Row | None:
        return next(reversed(self.rows()), None)

    def rows(self) -> list[Row]:
        refresh(self.path)
        text = self._metrics.read_bytes() if self._metrics.exists() else b""
        try:  # a kill may have cut the last line
            return sorted((json.loads(x) for x in text.split(b"\n")[:-1] if x.strip()), key=lambda x: int(x["step"]))
        except (ValueError, KeyError, TypeError) as error:
            raise ZooError(f"{self._metrics} is damaged ({error}). Mend it, or move it away to go on.") from None

    def _replace_rows(self, rows: list[Row]) -> None:
        lines = list(map(_line, rows))
        _replace(self._metrics, "".join(lines))
        self._lines = lines if is_remote(self.path) else []

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ZooError(
                f"Cannot write to the run folder {self.name}: {error}. Its checkpoints are intact."
            ) from None

    def _read_config(self) -> dict[str, Any] | None:
        """None if the folder holds nothing worth keeping: it is new, or its run failed before the first step."""
        refresh(self.path)
        if not self.path.exists() or (self.path.is_dir() and all(p.name[0] == "." for p in self.path.iterdir())):
            return None
        if (config := read_config(self.path)) is None:
            raise ZooError(f"{self.name} exists and is not a run of `zoo train`. Choose another --out.")
        return config if saved_steps(self.path) or self.rows() else None


def read_config(run: epath.Path) -> dict[str, Any] | None:
    try:
        config = json.loads((run / "config.json").read_bytes())
        if config["format"] > FORMAT:
            raise ZooError(f"{run} has run format {config['format']}; this release reads {FORMAT}. Upgrade nnx-zoo.")
        return config if {"id", "identity", "options"} <= set(config) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def differences(was: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    now = json.loads(json.dumps(now))
    changed = [name for name in {**now, **was} if was.get(name) != now.get(name)]
    return "; ".join(f"{name} was {was.get(name)}, now {now.get(name)}" for name in changed)


def _replace(path: epath.Path, text: str) -> None:
    if is_remote(path):
        path.write_text(text)  # an object appears whole or not at all
    else:
        write_atomically(Path(path), text)


def _line(row: Mapping[str, Any]) -> str:
    finite = {name: value if value is None or np.isfinite(value).all() else None for name, value in row.items()}
    return json.dumps(finite) + "\n"
