"""Where the caches live, reading a settings file, and writing a small file whole or not at all."""

import io
import json
import os
import tomllib
from pathlib import Path
from typing import Any

from zoo.errors import ZooError

PathLike = str | os.PathLike[str]


def cache_dir() -> Path:
    """`ZOO_CACHE`, or `nnx-zoo` in the user's cache folder. Everything in it can be made again."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "nnx-zoo"
    return Path(os.environ.get("ZOO_CACHE") or default).expanduser()


def read_text(path: Path, kind: str) -> str:
    """A small file in UTF-8, or in the encoding that its byte-order mark names, with Unix line ends."""
    try:
        content = path.read_bytes()
        return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    except (OSError, ValueError) as error:
        raise ZooError(f"Cannot read the {kind} file {path}: {error}") from None


def read_toml(path: Path, kind: str) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, kind))
    except tomllib.TOMLDecodeError as error:
        raise ZooError(f"Cannot read the {kind} file {path}: {error}") from None


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
