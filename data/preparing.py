"""`zoo.data.prepare`: files to a prepared folder, and a look at what the model will see of them."""

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from zoo.data import cache, framing, uploading
from zoo.data.building import Job
from zoo.data.chats.records import is_alpaca
from zoo.data.documents import Reader
from zoo.data.example_files import ExampleReader
from zoo.data.finding import Files, Paths, find_files
from zoo.data.formats.base import Reading
from zoo.data.prepared import EXAMPLES_REPORT, REPORT, Prepared
from zoo.data.remote.datasets import is_dataset
from zoo.data.remote.paths import Remote, is_url
from zoo.data.tokenizer import BYTE_EOT, Tokenizer
from zoo.data.tokenizing import tokenize
from zoo.errors import ZooError, check_int
from zoo.files import PathLike, read_text

SHOWN_TOKENS = 500  # of a document


def prepare(
    source: Paths,
    out: PathLike | None = None,
    tokenizer: PathLike | Tokenizer = "bytes",
    *,
    field: str | None = None,
    encoding: str | None = None,
    skip_broken: bool = False,
    split_by_name: bool = True,
    val_data: Paths = (),
    chat_template: PathLike | None = None,
    add_tokens: Sequence[str] = (),
    show: int = 0,
    pairs: bool = False,
) -> dict[str, Any]:
    """Tokenize `source` into the new folder `out`, and return its `tokens`, `digest` and other counts.

    With `show`, `shown` has that many examples or documents, each as a list of (text, whether it is learned). Then
    `out` may be left out, and `source` may be a prepared folder. With `pairs`, each record gives two examples: its
    `chosen` answer and its `rejected` one.
    """
    check_int("show", show, least=0)
    if out is None and not show:
        raise ZooError("Name the folder to create with --out, or look at the first examples with --show N.")
    if out is not None and is_dataset(out):
        raise ZooError(f"Prepare into a local folder, gs:// or s3://, not {out}.")
    bucket = Remote.at(out) if out is not None and is_url(out) else None
    reading = Reading(field, encoding, skip_broken, split_by_name, pairs=pairs)
    tokenizer = adjusted(Tokenizer.load(tokenizer), chat_template, add_tokens)
    files = _files(source, val_data, reading)
    if files.kind == "prepared" and out is None:
        return _report(Prepared.open(files.paths[0].parent), files.name, None, show)
    if files.kind != "documents":
        raise ZooError(f"{files.name} holds tokens already. Give it to --data as it is.")
    form = Reader(reading).example_form(files.paths)
    job = Job(files, fitted(tokenizer, form), reading, examples=form is not None)
    if out is None:
        first = _first(job, show * (2 if pairs else 1))
        if not first:
            raise ZooError(f"{files.name} has nothing to show: it is empty, or all its records are left out.")
        return {"shown": [_stretches(job.tokenizer, *example) for example in first]}
    hashes = [cache.content_hash(path) for path in files.paths]
    if bucket:
        with uploading.once(bucket, job, hashes) as uploaded:
            return _report(uploaded, out, files, show)
    return _report(cache.once(Path(out).expanduser().resolve(), job, hashes), out, files, show)


def adjusted(tokenizer: Tokenizer, chat_template: PathLike | None, add_tokens: Sequence[str]) -> Tokenizer:
    if chat_template:
        tokenizer = tokenizer.with_chat_template(read_text(Path(chat_template).expanduser(), "chat template"))
    return tokenizer.with_tokens(add_tokens)


def fitted(tokenizer: Tokenizer, form: str | None) -> Tokenizer:
    """With the plain chat template, if examples of this `form` need it. It is then saved with the model."""
    needs_one = is_alpaca(form) and tokenizer.chat_template() is None
    return framing.with_plain_template(tokenizer) if needs_one else tokenizer


def _files(source: Paths, val_data: Paths, reading: Reading) -> Files:
    if not val_data:
        return find_files(source, reading)
    validation = find_files(val_data, reading).paths
    own = find_files(source, reading, validation).without_validation()
    return Files(own.name, (*own.paths, *validation), len(validation), own.passed_over, own.notes)


def _report(prepared: Prepared, out: PathLike, files: Files | None, show: int) -> dict[str, Any]:
    manifest = prepared.manifest
    report = {name: manifest[name] for name in ("pairs", *EXAMPLES_REPORT, *REPORT, "files") if name in manifest}
    notes = [f"{files.name} is read {note}" for note in files.notes] if files else []
    passed_over = list(files.passed_over) if files else []
    report |= {"notes": [*notes, *prepared.notes], "passed_over": passed_over, "out": os.fspath(out)}
    if show:
        examples = itertools.islice(_stored(prepared), show * (2 if prepared.holds_pairs else 1))
        report["shown"] = [_stretches(prepared.tokenizer, *example) for example in examples]
    return report


def _first(job: Job, count: int) -> list[framing.Example]:
    """No more of the files is read than that takes."""
    reader = Reader(job.reading)
    if job.examples:
        examples = ExampleReader(reader, job.tokenizer, job.reading)
        texts = (text for path in job.files.paths for text in examples.texts(path))
        return framing.examples(job.tokenizer, list(itertools.islice(texts, count)))
    documents = (blocks for path in job.files.paths for blocks in reader.documents(path))
    starts = [next(iter(blocks))[: SHOWN_TOKENS * 100] for blocks in itertools.islice(documents, count)]
    return [_all_learned(next(tokenize([[start]], job.tokenizer)).ids) for start in starts]


def _stored(prepared: Prepared) -> Iterator[framing.Example]:
    tokens = prepared.arrays["tokens"]
    if prepared.holds_examples:
        for start, stop in itertools.pairwise(prepared.arrays["bounds"].map()):
            yield tokens.read(start, stop), prepared.arrays["learned"].read(start, stop) > 0
        return
    start = 0
    for block in range(0, len(tokens), 2**20):
        ids = tokens.read(block, min(block + 2**20, len(tokens)))
        for stop in (block + 1 + np.flatnonzero(ids == prepared.tokenizer.eot)).tolist():
            yield _all_learned(tokens.read(start, min(stop, start + SHOWN_TOKENS)))
            start = stop


def _all_learned(ids: np.ndarray) -> framing.Example:
    return ids[:SHOWN_TOKENS], np.ones(min(len(ids), SHOWN_TOKENS), bool)


def _stretches(tokenizer: Tokenizer, ids: np.ndarray, learned: np.ndarray) -> list[tuple[str, bool]]:
    if tokenizer.definition is None:  # there end-of-text has no spelling
        tokenizer = Tokenizer(tokenizer.name, BYTE_EOT, tokenizer.files()["tokenizer.json"])
    edges = [0, *(np.flatnonzero(np.diff(learned)) + 1).tolist(), len(ids)]
    return [
        (framing.continuation(tokenizer, ids[start:stop].tolist(), after_text=start > 0), bool(learned[start]))
        for start, stop in itertools.pairwise(edges)
    ]
