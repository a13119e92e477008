"""Batches for next-token prediction: a corpus cut into windows."""

import functools
from pathlib import Path

import numpy as np

from zoo.data.batch import Batch
from zoo.data.batches import Batches, check_request
from zoo.data.corpus import Corpus
from zoo.data.documents import Paths, find_files, name_of
from zoo.data.examples import Examples
from zoo.data.records import SUFFIXES
from zoo.data.tokenizer import Tokenizer
from zoo.errors import ZooError, check_int
from zoo.files import PathLike
from zoo.sharding.layout import Layout

MOST_HELD_OUT = 2**21  # tokens


def text(
    source: Paths | Corpus | Examples,
    layout: Layout,
    *,
    seq_len: int,
    batch_size: int,
    tokenizer: PathLike | Tokenizer | None = None,
    split: str = "train",
    seed: int = 0,
    repeat: bool | None = None,
) -> Batches:
    """Global batches of `inputs` and `targets` from text files (bytes by default) or uint16 .bin token files.

    `split` is "val" (the last 10%, at most 2**21 tokens), "train" (all before that) or "all". With `repeat`, the
    default except for "val", the batches are shuffled and endless. Without it they cover each target once.
    """
    check_request(layout, batch_size, split)
    check_int("seq_len", seq_len)
    corpus = source if isinstance(source, Corpus | Examples) else open_text(find_files(source), tokenizer)
    repeat = split != "val" if repeat is None else repeat
    if isinstance(corpus, Examples):
        return _packed(corpus, layout, seq_len, batch_size, split, seed if repeat else None)
    total = len(corpus)
    boundary = max(total * 9 // 10, total - MOST_HELD_OUT)
    corpus = corpus.slice(boundary if split == "val" else 0, boundary if split == "train" else total)
    needed = batch_size * seq_len + 1 if repeat else 2
    if len(corpus) < needed:
        raise ZooError(
            f"{corpus.name} is too short: the split {split!r} has {len(corpus):,} of its {total:,} tokens, and one "
            f"batch of {batch_size} x {seq_len} needs {needed:,}. Use more text, a smaller batch or shorter sequences."
        )
    windows = (len(corpus) - 1) // seq_len if repeat else -(-(len(corpus) - 1) // seq_len)
    collate = functools.partial(_collate, corpus, seq_len, not repeat)
    identity = {"corpus": corpus.fingerprint(), "seq_len": int(seq_len)}
    return Batches(windows, collate, layout, batch_size, seed if repeat else None, identity, tokenizer=corpus.tokenizer)


def open_text(files: list[Path], tokenizer: PathLike | Tokenizer | None) -> Corpus | Examples:
    if not any(file.suffix.lower() in SUFFIXES for file in files):
        return Corpus.open(files, tokenizer)
    return Examples.read(name_of(files), files, Tokenizer.load("bytes" if tokenizer is None else tokenizer))


def _packed(examples: Examples, layout: Layout, seq_len: int, batch_size: int, split: str, seed: int | None) -> Batches:
    total = len(examples)
    boundary = max(
        total * 9 // 10, min(total - 1, int(np.searchsorted(examples.bounds, examples.bounds[-1] - MOST_HELD_OUT)))
    )
    examples = examples.slice(boundary if split == "val" else 0, boundary if split == "train" else total)
    if not (rows := examples.pack(seq_len)):
        raise ZooError(
            f"The split {split!r} of {examples.name} has {len(examples)} of its {total} examples, and none with an "
            f"answer in its first {seq_len} tokens. Use more examples or longer sequences."
        )
    collate, identity = functools.partial(examples.collate, rows, seq_len), {"corpus": examples.fingerprint()}
    return Batches(
        len(rows),
        collate,
        layout,
        batch_size,
        seed,
        {**identity, "seq_len": int(seq_len)},
        tokenizer=examples.tokenizer,
    )


def _collate(corpus: Corpus, seq_len: int, weighted: bool, windows: np.ndarray, places: list[int]) -> Batch:
    """Neighbouring windows share one token, so every token but the first is a target exactly once."""
    tokens, lengths = np.zeros((len(windows), seq_len + 1), np.int32), np.zeros((len(windows), 1), np.int32)
    for row, window in enumerate(windows.tolist()):
        if window >= 0:
            ids = np.concatenate(corpus.cut(window * seq_len, (window + 1) * seq_len + 1))
            tokens[row, : len(ids)], lengths[row] = ids, len(ids)
    batch = {"inputs": tokens[:, :-1], "targets": tokens[:, 1:]}
    return {**batch, "weights": (np.arange(1, seq_len + 1) < lengths).astype(np.float32)} if weighted else batch
