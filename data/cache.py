"""Tokenizing once: a prepared folder is known by a key of its input, and built by one of those who ask together."""

import contextlib
import dataclasses
import hashlib
import json
import shutil
from pathlib import Path

import filelock

from zoo.data.building import Job, build
from zoo.data.finding import form
from zoo.data.prepared import FORMAT, Prepared
from zoo.data.remote.paths import File, Remote
from zoo.errors import ZooError
from zoo.files import cache_dir

REMEMBER_FROM = 2**26  # bytes; a larger file is hashed again only when its size or times change


def cached(job: Job) -> Prepared:
    hashes = [content_hash(path) for path in job.files.paths]
    folder = cache_dir() / "tokens" / f"v{FORMAT}-{key_of(job, hashes)[:32]}"
    return once(folder, job, hashes, replaces=True)


def once(folder: Path, job: Job, hashes: list[str], replaces: bool = False) -> Prepared:
    """Of processes that start together, one builds the folder and the others wait for it."""
    if found := existing(folder, job, hashes):
        return found
    partial, lock = (folder.with_name(f".{folder.name}.{suffix}") for suffix in ("partial", "lock"))
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(lock), contextlib.ExitStack() as cleanup:
            if not replaces:  # in the cache it stays, so that all who wait do so on one file
                cleanup.callback(lock.unlink, missing_ok=True)
            if found := existing(folder, job, hashes):
                return found
            if not replaces and folder.exists() and (folder.is_file() or any(folder.iterdir())):
                raise ZooError(f"{folder} exists already and will not be overwritten. Choose another --out.")
            damaged = replaces and folder.exists()
            for stale in (partial, folder):
                shutil.rmtree(stale, ignore_errors=True)
            cleanup.callback(shutil.rmtree, partial, ignore_errors=True)
            build(partial, job, {"key": key_of(job, hashes), "training_hashes": hashes[: len(job.files.training)]})
            partial.rename(folder)
    except OSError as error:
        remedy = " Set ZOO_CACHE to a folder with room." if replaces else ""
        raise ZooError(f"Cannot tokenize {job.files.name} into {folder}: {error}.{remedy}") from None
    return dataclasses.replace(Prepared.open(folder), rebuilt=damaged)


def existing(folder: File, job: Job, hashes: list[str]) -> Prepared | None:
    """The folder that this job has made, with this release or an earlier one."""
    with contextlib.suppress(ZooError):
        found = Prepared.open(folder)
        if found.manifest["key"] == key_of(job, hashes, found.manifest["format"]):
            return found
    return None


def key_of(job: Job, hashes: list[str], version: int = FORMAT) -> str:
    """`hashes` are those of the job's files."""
    reading = job.reading
    contents = [[form(path), digest] for path, digest in zip(job.files.paths, hashes, strict=True)]
    facts = [contents, job.files.held_out, job.tokenizer.digest, [reading.field, reading.encoding, reading.skip_broken]]
    if version > 1:
        facts.append(version)
    if job.examples:
        facts.append(job.tokenizer.chat_digest)
    if reading.pairs:
        facts.append("pairs")
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def content_hash(path: File) -> str:
    """That of an object comes from the checksum that its bucket keeps, so it is not fetched for this."""
    if isinstance(path, Remote):
        return hashlib.sha256(f"{path.stat().st_size} {path.stat().checksum}".encode()).hexdigest()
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
