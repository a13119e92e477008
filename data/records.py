"""The records of a JSON Lines file."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from zoo.data.documents import read_text
from zoo.errors import ZooError

SUFFIXES = (".jsonl", ".ndjson")


def read_records(path: Path) -> Iterator[tuple[str, Any]]:
    """Each record, with words for where it is."""
    for number, line in enumerate(_lines(path), 1):
        if line.strip():
            try:
                record = json.loads(line)
                json.dumps(record, ensure_ascii=False).encode()  # half a surrogate pair is no text
            except (ValueError, RecursionError) as error:
                raise ZooError(f"{path}, line {number} is not valid JSON: {getattr(error, 'msg', error)}.") from None
            yield f"{path}, line {number}", record


def _lines(path: Path) -> Iterator[str]:
    rest = ""
    for block in read_text(path):
        *lines, rest = (rest + block).split("\n")
        yield from lines
    yield rest
