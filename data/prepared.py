"""Text that has been tokenized: the folder that `zoo prepare` writes, and the cache, which is made of such folders."""

import contextlib
import dataclasses
import hashlib
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import rich.console
import rich.progress

from zoo.data.documents import Reader
from zoo.data.finding import MANIFEST, Files, Paths, find_files, form
from zoo.data.formats.base import Reading
from zoo.data.formats.tokens import TokenFile
from zoo.data.tokenizer import Tokenizer
from zoo.data.tokenizing import tokenize
from zoo.errors import ZooError
from zoo.files import PathLike, cache_dir, write_atomically

FORMAT = 1
TOKENS = "tokens.raw"
TOKENIZER = "tokenizer.zoo"
REPORT = ("documents", "tokens", "digest", "empty", "broken", "first_broken", "field", "validation_tokens")
SAMPLES = 1024  # the blocks that each start checks; up to 16 million tokens, that is all
SAMPLE_TOKENS = 2**14
REMEMBER_FROM = 2**26  # bytes; a larger file is hashed again only when its size or times change


@dataclasses.dataclass(frozen=True)
class Prepared:
    manifest: dict[str, Any]
    tokens: TokenFile
    tokenizer: Tokenizer
    rebuilt: bool = False  # whether it took the place of a damaged one

    @classmethod
    def open(cls, folder: Path) -> "Prepared":
        try:
            manifest = json.loads((folder / MANIFEST).read_bytes())
            if manifest["format"] > FORMAT:
                raise ZooError(
                    f"{folder} has format {manifest['format']}; this release reads {FORMAT}. Upgrade nnx-zoo."
                )
            tokenizer = Tokenizer(**json.loads((folder / TOKENIZER).read_bytes()))
            if not {*REPORT, "key"} <= set(manifest) or tokenizer.digest != manifest["tokenizer"]:
                raise ValueError("its manifest does not fit its other files")
            tokens = TokenFile.sized(folder / TOKENS, manifest["dtype"], 0, manifest["tokens"])
            if not _is_sound(tokens, manifest):
                raise ValueError(f"{TOKENS} does not match its checksum")
            return cls(manifest, tokens, tokenizer)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ZooError(
                f"The prepared data in {folder} is damaged: {error}. Delete it and prepare it again."
            ) from None


def _samples(tokens: TokenFile) -> Iterator[np.ndarray]:
    for start in range(0, len(tokens), max(SAMPLE_TOKENS, len(tokens) // SAMPLES)):
        yield tokens.read(start, min(start + SAMPLE_TOKENS, len(tokens)))


def _sample_digest(tokens: TokenFile) -> str:
    digest = hashlib.sha256()
    for block in _samples(tokens):
        digest.update(block.astype("<u4").data)
    return digest.hexdigest()


def _is_sound(tokens: TokenFile, manifest: dict[str, Any]) -> bool:
    expected = manifest["digest"] if len(tokens) <= SAMPLES * SAMPLE_TOKENS else manifest.get("sample_digest")
    if expected is None:  # the key is optional; what a crash or a bad copy leaves is zeros
        return all(block.any() for block in _samples(tokens) if len(block) == SAMPLE_TOKENS)
    return _sample_digest(tokens) == expected


def prepare(
    source: Paths,
    out: PathLike,
    tokenizer: PathLike | Tokenizer = "bytes",
    *,
    field: str | None = None,
    encoding: str | None = None,
    skip_broken: bool = False,
) -> dict[str, Any]:
    """Tokenize `source` into the new folder `out`, and return its `documents`, `tokens`, `digest` and other counts."""
    files = find_files(source)
    reading = Reading(field, encoding, skip_broken)
    if files.kind != "documents":
        raise ZooError(f"{files.name} holds tokens already. Give it to --data as it is.")
    if "://" in os.fspath(out):
        raise ZooError(f"Prepare into a local folder, not {out}.")
    folder = Path(out).expanduser().resolve()
    tokenizer = Tokenizer.load(tokenizer)
    manifest = _once(folder, _key(files, tokenizer, reading), files, tokenizer, reading).manifest
    return {**{name: manifest[name] for name in REPORT}, "passed_over": list(files.passed_over), "out": os.fspath(out)}


def cached(files: Files, tokenizer: Tokenizer, reading: Reading) -> Prepared:
    key = _key(files, tokenizer, reading)
    return _once(cache_dir() / "tokens" / f"v{FORMAT}-{key[:32]}", key, files, tokenizer, reading, replaces=True)


def _once(
    folder: Path, key: str, files: Files, tokenizer: Tokenizer, reading: Reading, replaces: bool = False
) -> Prepared:
    """Of processes that start together, one builds the folder and the others wait for it."""

    def existing() -> Prepared | None:
        with contextlib.suppress(ZooError):
            if (found := Prepared.open(folder)).manifest["key"] == key:
                return found
        return None

    if found := existing():
        return found
    partial, lock = (folder.with_name(f".{folder.name}.{suffix}") for suffix in ("partial", "lock"))
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(lock), contextlib.ExitStack() as cleanup:
            if not replaces:  # in the cache it stays, so that all who wait do so on one file
                cleanup.callback(lock.unlink, missing_ok=True)
            if found := existing():
                return found
            if not replaces and folder.exists() and (folder.is_file() or any(folder.iterdir())):
                raise ZooError(f"{folder} exists already and will not be overwritten. Choose another --out.")
            damaged = replaces and folder.exists()
            for stale in (partial, folder):
                shutil.rmtree(stale, ignore_errors=True)
            cleanup.callback(shutil.rmtree, partial, ignore_errors=True)
            _build(partial, key, files, tokenizer, reading)
            partial.rename(folder)
    except OSError as error:
        remedy = " Set ZOO_CACHE to a folder with room." if replaces else ""
        raise ZooError(f"Cannot tokenize {files.name} into {folder}: {error}.{remedy}") from None
    return dataclasses.replace(Prepared.open(folder), rebuilt=damaged)


def _build(folder: Path, key: str, files: Files, tokenizer: Tokenizer, reading: Reading) -> None:
    folder.mkdir()
    reader = Reader(reading)
    digest = hashlib.sha256()
    counts = []
    dtype = np.min_scalar_type(tokenizer.vocab_size - 1).newbyteorder("<")
    split = len(files.paths) - files.held_out
    with (folder / TOKENS).open("wb") as out, _progress(files) as show:
        for paths in (files.paths[:split], files.paths[split:]):
            counts.append(0)
            for ids in tokenize((blocks for path in paths for blocks in reader.documents(path)), tokenizer):
                out.write(ids.astype(dtype).data)
                digest.update(ids.astype("<u4").data)
                counts[-1] += len(ids)
                show(reader.bytes_read)
        out.flush()
        os.fsync(out.fileno())
    if not reader.tally.documents:
        raise ZooError(f"{files.name} is empty: {reader.tally}.")
    manifest = {
        "format": FORMAT,
        **dataclasses.asdict(reader.tally),
        "tokens": sum(counts),
        "validation_tokens": counts[1],
        "dtype": dtype.str,
        "digest": digest.hexdigest(),
        "sample_digest": _sample_digest(TokenFile(folder / TOKENS, dtype, 0, sum(counts))),
        "tokenizer": tokenizer.digest,
        "key": key,
    }
    write_atomically(folder / TOKENIZER, json.dumps(dataclasses.asdict(tokenizer)))
    write_atomically(folder / MANIFEST, json.dumps(manifest, indent=2) + "\n")


@contextlib.contextmanager
def _progress(files: Files) -> Iterator[Callable[[int], None]]:
    columns = (*rich.progress.Progress.get_default_columns(), rich.progress.TransferSpeedColumn())
    console = rich.console.Console(stderr=True)
    bar = rich.progress.Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task = bar.add_task("tokenizing", total=sum(path.stat().st_size for path in files.paths))
    with bar if sys.stderr.isatty() else contextlib.nullcontext():
        yield lambda done: bar.update(task, completed=done)


def _key(files: Files, tokenizer: Tokenizer, reading: Reading) -> str:
    contents = [[form(path), _content_hash(path)] for path in files.paths]
    return hashlib.sha256(
        json.dumps([contents, files.held_out, tokenizer.digest, dataclasses.astuple(reading)]).encode()
    ).hexdigest()


def _content_hash(path: Path) -> str:
    stat = path.stat()
    facts = repr((path.resolve(), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode(errors="replace")
    note = cache_dir() / "hashes" / hashlib.sha256(facts).hexdigest()
    with contextlib.suppress(OSError):
        known = note.read_text() if stat.st_size >= REMEMBER_FROM else ""
        if len(known) == 64:
            return known
    with path.open("rb") as raw:
        digest = hashlib.file_digest(raw, "sha256").hexdigest()
    with contextlib.suppress(OSError):
        if stat.st_size >= REMEMBER_FROM:
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(digest)
    return digest
