"""Where the caches live, and writing a small file whole or not at all."""

import os
from pathlib import Path

PathLike = str | os.PathLike[str]


def cache_dir() -> Path:
    """`ZOO_CACHE`, or `nnx-zoo` in the user's cache folder. Everything in it can be made again."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "nnx-zoo"
    return Path(os.environ.get("ZOO_CACHE") or default).expanduser()


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
