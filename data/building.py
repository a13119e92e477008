"""Tokenizing files into a new prepared folder, as a stream."""

import contextlib
import dataclasses
import hashlib
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from zoo.data import prepared
from zoo.data.documents import Reader
from zoo.data.example_files import ExampleReader
from zoo.data.finding import MANIFEST, Files, form
from zoo.data.formats.base import Reading
from zoo.data.framing import Example
from zoo.data.held_out import new_hash
from zoo.data.progress import progress
from zoo.data.remote.paths import File
from zoo.data.tokenizer import Tokenizer
from zoo.data.tokenizing import tokenize, tokenize_examples
from zoo.errors import ZooError
from zoo.files import write_atomically


@dataclasses.dataclass(frozen=True)
class Job:
    """What to tokenize, and how."""

    files: Files
    tokenizer: Tokenizer
    reading: Reading
    examples: bool


class _Array:
    """A file that grows by blocks."""

    def __init__(self, stack: contextlib.ExitStack, path: Path, dtype: Any) -> None:
        self.count = 0
        self.digest = hashlib.sha256()
        self._dtype = dtype
        self._file = stack.enter_context(path.open("wb"))

    def add(self, values: Any) -> None:
        self._file.write(np.asarray(values).astype(self._dtype).data)
        self.digest.update(np.asarray(values).astype("<u4").data)
        self.count += len(values)

    def finish(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())


def build(folder: Path, job: Job, facts: dict[str, Any]) -> None:
    """`facts` go into the manifest."""
    folder.mkdir()
    reader = Reader(job.reading)
    dtype = np.min_scalar_type(job.tokenizer.vocab_size - 1).newbyteorder("<")
    types = {"tokens": dtype, **(prepared.EXAMPLE_TYPES if job.examples else {}), **prepared.RECORD_TYPES}
    with contextlib.ExitStack() as stack:
        arrays = {name: _Array(stack, folder / prepared.array_file(name), kind) for name, kind in types.items()}
        show = stack.enter_context(progress("tokenizing", sum(path.stat().st_size for path in job.files.paths)))
        write = _write_examples if job.examples else _write_documents
        arrays["bounds"].add([0])
        counts = write(job, reader, arrays, lambda: show(completed=reader.bytes_read))
        for array in arrays.values():
            array.finish()
    manifest = {
        "format": prepared.FORMAT,
        **dataclasses.asdict(reader.tally),
        "tokens": arrays["tokens"].count,
        **counts,
        "dtype": dtype.str,
        "digest": arrays["tokens"].digest.hexdigest(),
        "tokenizer": job.tokenizer.digest,
        "files": job.files.names(),
        **facts,
    }
    written = prepared.arrays_in(folder, manifest)
    manifest["sample_digest"] = prepared.sample_digest(written.pop("tokens"), as_stored=False)
    manifest["sample_digests"] = {name: prepared.sample_digest(x, as_stored=True) for name, x in written.items()}
    write_atomically(folder / prepared.TOKENIZER, json.dumps(dataclasses.asdict(job.tokenizer)))
    write_atomically(folder / MANIFEST, json.dumps(manifest, indent=2) + "\n")


def _write_documents(job: Job, reader: Reader, arrays: dict[str, _Array], show: Callable[[], None]) -> dict[str, Any]:
    tokens = arrays["tokens"]

    def write(paths: Sequence[File]) -> tuple[int, int]:
        """Gives the counts of documents and tokens."""
        before = arrays["hashes"].count, tokens.count
        documents = (blocks for path in paths for blocks in reader.documents(path))
        unfinished = new_hash()
        for ids, ends in tokenize(documents, job.tokenizer):
            *finished, rest = np.split(ids.astype("<u4"), ends)
            hashes = []
            for part in finished:
                unfinished.update(part.data)
                hashes.append(unfinished.digest())
                unfinished = new_hash()
            unfinished.update(rest.data)
            arrays["hashes"].add(_as_numbers(hashes))
            arrays["bounds"].add(tokens.count + np.array(ends, np.int64))
            tokens.add(ids)
            show()
        return arrays["hashes"].count - before[0], tokens.count - before[1]

    training, _ = write(job.files.training)
    validation, validation_tokens = write(job.files.validation)
    _check_splits(job, training, validation, str(reader.tally))
    return {
        "records": training + validation,
        "validation_records": validation,
        "validation_tokens": validation_tokens,
        "plain_text": all(form(path) in ("text", None) for path in job.files.paths),
        "notes": reader.notes,
    }


def _write_examples(job: Job, reader: Reader, arrays: dict[str, _Array], show: Callable[[], None]) -> dict[str, Any]:
    examples = ExampleReader(reader, job.tokenizer, job.reading)
    sides = 2 if job.reading.pairs else 1

    def write(paths: Sequence[File]) -> np.ndarray:
        """Gives the counts of examples, tokens and learned tokens."""
        counts = np.zeros(3, np.int64)
        for batch in tokenize_examples((text for path in paths for text in examples.texts(path)), job.tokenizer):
            records = [batch[start : start + sides] for start in range(0, len(batch), sides)]
            records = [record for record in records if all(learned.any() for _, learned in record)]
            kept = [example for record in records for example in record]
            examples.counts["unwanted"] += (len(batch) - len(kept)) // sides
            if kept:
                learned = np.concatenate([learned for _, learned in kept])
                arrays["bounds"].add(arrays["tokens"].count + np.cumsum([len(ids) for ids, _ in kept]))
                arrays["firsts"].add([learned.argmax() for _, learned in kept])
                arrays["tokens"].add(np.concatenate([ids for ids, _ in kept]))
                arrays["learned"].add(learned)
                arrays["hashes"].add(_as_numbers([_hash_of(record) for record in records]))
                counts += len(kept), len(learned), int(learned.sum())
            show()
        return counts

    training, _, learned = write(job.files.training).tolist()
    validation, validation_tokens, validation_learned = write(job.files.validation).tolist()
    _check_splits(job, training, validation, "; ".join(["no usable example", *examples.notes()]))
    digests = (arrays[name].digest.digest() for name in ("tokens", "learned", "bounds", "firsts"))
    return {
        **({"pairs": (training + validation) // sides} if job.reading.pairs else {}),
        "records": (training + validation) // sides,
        "validation_records": validation // sides,
        "examples": training + validation,
        "validation_examples": validation,
        "validation_tokens": validation_tokens,
        "learned_tokens": learned + validation_learned,
        "conversations": examples.counts["conversations"],
        "examples_digest": hashlib.sha256(b"".join(digests)).hexdigest(),
        "notes": examples.notes(),
    }


def _hash_of(record: Sequence[Example]) -> bytes:
    digest = new_hash()
    for ids, _ in record:
        digest.update(ids.astype("<u4").data)
    return digest.digest()


def _as_numbers(hashes: list[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(hashes), "<u8")


def _check_splits(job: Job, training: int, validation: int, why: str) -> None:
    if not training + validation:
        raise ZooError(f"{job.files.name} is empty: {why}.")
    if not training:
        raise ZooError(f"The training file {job.files.training[0]} is empty, or has nothing to learn from.")
    if job.files.held_out and not validation:
        raise ZooError(f"The validation file {job.files.validation[0]} is empty, or has nothing to learn from.")
