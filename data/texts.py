"""Batches for next-token prediction, from any form of text, tokens or examples, or a mix of them."""

import functools
import warnings

from zoo.data import blocks, rows
from zoo.data.batches import Batches, check_request
from zoo.data.finding import Sources
from zoo.data.formats.base import Reading
from zoo.data.mix import Mix
from zoo.data.tokenizer import Tokenizer
from zoo.errors import ZooError, check_int
from zoo.files import PathLike
from zoo.sharding.layout import Layout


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
    split_by_name: bool = True,
    pairs: bool = False,
) -> Batches:
    """Global batches of `inputs` and `targets` from files, folders or globs, or a `{source: weight}` mix of them.

    `tokenizer` defaults to the model's, or bytes. `split` is "val" (the data's own, or a tenth), "train" or "all".
    With `repeat`, the default except for "val", the batches are shuffled and endless; without, each target comes once.
    With `pairs` the records have a `chosen` and a `rejected` answer, and each array is `[batch, 2, seq_len]`.
    """
    check_request(layout, batch_size, split)
    check_int("seq_len", seq_len)
    repeat = split != "val" if repeat is None else repeat
    if isinstance(source, Mix):
        return _batches(source, layout, seq_len, batch_size, split, seed, repeat)
    tokenizer = chosen_tokenizer(tokenizer, layout.tokenizer)
    mix = Mix.open(source, tokenizer, Reading(field, encoding, skip_broken, split_by_name, pairs))
    batches = _batches(mix, layout, seq_len, batch_size, split, seed, repeat)
    for cuts in mix.cuts(seq_len):
        warnings.warn(cuts, stacklevel=2)
    return batches


def _batches(
    source: Mix, layout: Layout, seq_len: int, batch_size: int, split: str, seed: int, repeat: bool
) -> Batches:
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
        threads=blocks.BATCHES_AHEAD if any(part.block for part in parts) else 0,
        recuts=[functools.partial(each.recut, split) for each in source.sources],
        block_sizes=[part.block for part in parts],
    )


def chosen_tokenizer(asked: PathLike | Tokenizer | None, trained_with: Tokenizer | None) -> Tokenizer | None:
    if asked is None:
        return trained_with
    asked = Tokenizer.load(asked)
    if trained_with and asked.extends(trained_with):
        return asked
    if trained_with and not asked.gives_ids_of(trained_with):
        raise ZooError(f"The model was trained with the tokenizer {trained_with.name}, not {asked.name}. Leave it out.")
    return trained_with if trained_with and trained_with.eot == asked.eot and not asked.chat_template() else asked
