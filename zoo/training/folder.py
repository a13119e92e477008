"""A run folder: its resolved config, its metrics, and the check that a command belongs to it."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from zoo.checkpoint import saved_steps
from zoo.errors import ZooError
from zoo.files import PathLike, write_atomically

FORMAT = 1


class RunFolder:
    """Nothing is written before `begin`."""

    def __init__(self, path: PathLike) -> None:
        if "://" in os.fspath(path):
            raise ZooError(f"The run folder must be a local path, not {path}.")
        self.path = Path(path).expanduser()
        self._config, self._metrics = self.path / "config.json", self.path / "metrics.jsonl"
        nearest = next(folder for folder in (self.path, *self.path.absolute().parents) if folder.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise ZooError(f"Cannot write to {self.path}: {nearest} is a file, or is read-only. Choose another --out.")
        self.stored = self._read_config()

    def check_same_run(self, identity: Mapping[str, Any]) -> None:
        if self.stored is None:
            return
        was, now = self.stored["identity"], json.loads(json.dumps(identity))
        changed = [name for name in {**now, **was} if was.get(name) != now.get(name)]
        changes = [f"{name} was {was.get(name)}, now {now.get(name)}" for name in changed]
        if changes:
            raise ZooError(
                f"{self.path} holds a different run: {'; '.join(changes)}.\n"
                f"Repeat its command to resume it, or choose another --out. To fine-tune it, give it as SOURCE."
            )

    def begin(self, config: Mapping[str, Any], step: int) -> None:
        """Record the config, and drop the metrics of steps after `step`, which are about to be taken again."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            write_atomically(self._config, json.dumps({"format": FORMAT, **config}, indent=2, default=str) + "\n")
            write_atomically(self._metrics, "".join(_line(row) for row in self.rows() if row["step"] <= step))
        except OSError as error:
            raise ZooError(f"Cannot write to the run folder {self.path}: {error}.") from None

    def append(self, rows: list[dict[str, Any]]) -> None:
        with self._metrics.open("a", encoding="utf-8") as file:
            file.write("".join(map(_line, rows)))

    def rows(self) -> list[dict[str, Any]]:
        lines = (
            self._metrics.read_bytes().split(b"\n")[:-1] if self._metrics.exists() else []
        )  # a kill may cut the last
        try:
            return sorted((json.loads(line) for line in lines if line.strip()), key=lambda row: int(row["step"]))
        except (ValueError, KeyError, TypeError) as error:
            raise ZooError(f"{self._metrics} is damaged ({error}). Mend it, or move it away to go on.") from None

    def _read_config(self) -> dict[str, Any] | None:
        """None if the folder holds nothing worth keeping: it is new, or its run failed before the first step."""
        if not self.path.exists() or (self.path.is_dir() and all(p.name[0] == "." for p in self.path.iterdir())):
            return None
        try:
            config = json.loads(self._config.read_text(encoding="utf-8"))
            newer, _ = config["format"] > FORMAT, config["identity"]
        except (OSError, ValueError, KeyError, TypeError):
            raise ZooError(f"{self.path} exists and is not a run of `zoo train`. Choose another --out.") from None
        if newer:
            raise ZooError(f"{self.path} has run format {config['format']}; this release reads {FORMAT}. Upgrade it.")
        return config if saved_steps(self.path) or self.rows() else None


def _line(row: Mapping[str, Any]) -> str:
    return json.dumps({name: value if np.isfinite(value).all() else None for name, value in row.items()}) + "\n"
