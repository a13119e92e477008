"""Finding data files and reading text from them."""

import codecs
import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from zoo.errors import ZooError
from zoo.files import PathLike

Paths = PathLike | Sequence[PathLike]

BLOCK = 2**20  # characters read at a time
# Read as plain text, these would train on their syntax or on compressed bytes.
NOT_TEXT = (".json", ".csv", ".tsv", ".parquet", ".npy", ".npz", ".gz", ".zst", ".zip", ".pkl")
MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def find_files(paths: Paths) -> list[Path]:
    """The files that `paths` name: files, globs, or folders, of which the .txt files count."""
    files: list[Path] = []
    for given in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = Path(given).expanduser()
        if path.is_dir():
            visible = (Path(found) for found in glob.glob(f"{glob.escape(str(path))}/**", recursive=True))
            matches = [file for file in visible if file.suffix.lower() == ".txt" and file.is_file()]
            problem = f"The folder {given} holds no .txt file. Name the files, or use a glob."
        else:
            found = [path] if path.exists() else map(Path, glob.glob(str(path), recursive=True))
            matches = [file for file in found if file.is_file()]
            problem = f"{given} is not a regular file." if path.exists() else f"The data file {given} does not exist."
        if not matches:
            raise ZooError(problem)
        files += sorted(matches)
    for file in files:
        if file.suffix.lower() in NOT_TEXT:
            raise ZooError(f"Cannot read {file}: data must be plain text, or uint16 tokens in a .bin file.")
        if not os.access(file, os.R_OK):
            raise ZooError(f"There is no permission to read {file}.")
        if not file.stat().st_size:
            raise ZooError(f"The data file {file} is empty.")
    if not files:
        raise ZooError("The list of data files is empty.")
    return files


def name_of(files: Sequence[Path]) -> str:
    return str(files[0]) + (f" and {len(files) - 1} more" if len(files) > 1 else "")


def read_text(path: Path) -> Iterator[str]:
    """A file's text in blocks, with no byte-order mark and with Unix line ends."""
    with path.open("rb") as raw:
        start = raw.read(4)
    encoding = next((name for mark, name in MARKS if start.startswith(mark)), "utf-8-sig")
    line = 1
    # Undecodable UTF-8 is let through as surrogates, so that its line can be named.
    with path.open(encoding=encoding, errors="surrogateescape") as file:
        try:
            while block := file.read(BLOCK):
                if (bad := _first_bad(block)) is not None:
                    line += block.count("\n", 0, bad)
                    raise ZooError(
                        f"{path} is not UTF-8 text: line {line} has the byte 0x{ord(block[bad]) & 0xFF:02X}. "
                        "Save it as UTF-8. A file of uint16 tokens must end in .bin."
                    )
                line += block.count("\n")
                yield block
        except UnicodeError as error:
            raise ZooError(f"{path} starts like {encoding} text but is not: {error}. Save it as UTF-8.") from None


def _first_bad(block: str) -> int | None:
    try:
        block.encode()
    except UnicodeEncodeError as error:
        return error.start
    return block.index("\0") if "\0" in block else None
