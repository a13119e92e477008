"""Batches for next-token prediction, from any form of text, tokens or examples, or a mix of them."""

import dataclasses
import functools
from collections.abc import Sequence

from zoo.data import rows
from zoo.data.batches import Batches, check_request
from zoo.data.corpus import Corpus
from zoo.data.documents import Reader, Tally
from zoo.data.examples import Examples
from zoo.data.finding import Files, Sources, find_files, weighted
from zoo.data.formats.base import Reading
from zoo.data.formats.tokens import open_tokens
from zoo.data.prepared import Prepared, cached
from zoo.data.tokenizer import Tokenizer
from zoo.errors import ZooError, check_int
from zoo.files import PathLike
from zoo.sharding.layout import Layout


@dataclasses.dataclass(frozen=True)
class Mix:
    """Opened sources with their weights. `tokenizer` is None for token files whose tokenizer was not named."""

    sources: Sequence[Corpus | Examples]
    weights: Sequence[float]
    tokenizer: Tokenizer | None

    @classmethod
    def open(
        cls, sources: Sources, tokenizer: Tokenizer | None, reading: Reading, default: PathLike = "bytes"
    ) -> "Mix":
        """Without a `tokenizer` it takes that of any prepared data, or else the `default` if there is text."""
        paths, weights = zip(*weighted(sources), strict=True)
        found = list(map(find_files, paths))
        ready = {files: Prepared.open(files.paths[0].parent) for files in found if files.kind == "prepared"}
        for files, prepared in ready.items():
            if not (tokenizer := tokenizer or prepared.tokenizer).gives_ids_of(prepared.tokenizer):
                raise ZooError(
                    f"{files.name} was prepared with the tokenizer {prepared.tokenizer.name}, and the model's is "
                    f"{tokenizer.name}. Prepare it again with that one."
                )
        if tokenizer is None and any(files.kind == "documents" for files in found):
            if any(files.kind == "tokens" for files in found):
                raise ZooError("The data mixes text and token files. Name the tokens' tokenizer in --tokenizer.")
            tokenizer = Tokenizer.load(default)
        return cls([_open(files, ready.get(files), tokenizer, reading) for files in found], weights, tokenizer)

    @property
    def name(self) -> str:
        return " + ".join(source.name for source in self.sources)

    def describe(self, seq_len: int) -> list[str]:
        mixed = len(self.weights) > 1
        shares = [f"{weight / sum(self.weights):.1%} from " if mixed else "" for weight in self.weights]
        tokenizer = f" ({self.tokenizer.name})" if self.tokenizer else ""
        return [
            share + source.describe(seq_len) + tokenizer for share, source in zip(shares, self.sources, strict=True)
        ]


def text(
    source: Sources | Mix,
    layout: Layout,
    *,
    seq_len: int,
    batch_size: int,
    tokenizer: PathLike | Tokenizer | None = None,
    split: str = "train",
    seed: int = 0,
    repeat: bool | None = None,
    field: str | None = None,
    encoding: str | None = None,
    skip_broken: bool = False,
) -> Batches:
    """Global batches of `inputs` and `targets` from files, folders or globs, or a `{source: weight}` mix of them.

    `tokenizer` defaults to the model's, or bytes. `split` is "val" (the data's own, or its last 10%), "train" or "all".
    With `repeat`, the default except for "val", the batches are shuffled and endless; without, each target comes once.
    """
    check_request(layout, batch_size, split)
    check_int("seq_len", seq_len)
    if not isinstance(source, Mix):
        source = Mix.open(source, chosen_tokenizer(tokenizer, layout.tokenizer), Reading(field, encoding, skip_broken))
    repeat = split != "val" if repeat is None else repeat
    least = (batch_size if len(source.sources) == 1 else 1) if repeat else None
    parts = [each.rows(split, seq_len, least) for each in source.sources]
    identity: dict[str, object] = {"corpus": " + ".join(part.fingerprint for part in parts), "seq_len": int(seq_len)}
    if len(parts) > 1 and repeat:
        identity["mix"] = [round(weight / sum(source.weights), 9) for weight in source.weights]
    return Batches(
        [part.count for part in parts],
        functools.partial(rows.collate, parts),
        layout,
        batch_size,
        seed if repeat else None,
        identity,
        shares=source.weights,
        tokenizer=source.tokenizer,
    )


def chosen_tokenizer(asked: PathLike | Tokenizer | None, trained_with: Tokenizer | None) -> Tokenizer | None:
    if asked is None:
        return trained_with
    asked = Tokenizer.load(asked)
    if trained_with and not asked.gives_ids_of(trained_with):
        raise ZooError(f"The model was trained with the tokenizer {trained_with.name}, not {asked.name}. Leave it out.")
    return trained_with if trained_with and trained_with.eot == asked.eot and not asked.chat[0] else asked


def _open(files: Files, prepared: Prepared | None, tokenizer: Tokenizer | None, reading: Reading) -> Corpus | Examples:
    others = files.passed_over
    more = f" and {len(others) - 3} more" if len(others) > 3 else ""
    notes = [f"passed over: {', '.join(others[:3])}{more}"] if others else []
    if files.kind == "tokens" or tokenizer is None:
        parts = list(map(open_tokens, files.paths))
        if not any(map(len, parts)):
            raise ZooError(f"{files.name} is empty.")
        held_out = sum(map(len, parts[len(parts) - files.held_out :]))
        if files.held_out and not held_out:
            raise ZooError(f"The validation file {files.paths[-1]} is empty.")
        return Corpus(files.name, parts, tokenizer, held_out=held_out, notes=notes)
    if prepared is None and Reader(reading).holds_examples(files.paths[0]):
        return Examples.read(files, tokenizer, reading)
    prepared = prepared or cached(files, tokenizer, reading)
    about = prepared.manifest
    tally = Tally(*(about[field.name] for field in dataclasses.fields(Tally)))
    notes = [str(tally)] * (tally != Tally(1)) + notes
    if prepared.rebuilt:
        notes.append("tokenized again, because the cache was damaged")
    return Corpus(
        files.name,
        [prepared.tokens],
        tokenizer,
        held_out=about["validation_tokens"],
        digest=about["digest"],
        notes=notes,
    )
