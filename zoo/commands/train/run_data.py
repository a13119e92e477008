"""A run's batches for training and validation, from paths or from the user's loaders."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from zoo.commands.options import TrainOptions
from zoo.commands.train.feeds import Feed, open_feed
from zoo.commands.train.handed import Handed
from zoo.data.batches import Batches
from zoo.data.foreign import ForeignBatches
from zoo.data.texts import chosen_tokenizer
from zoo.errors import ZooError
from zoo.sharding.layout import Layout
from zoo.sources.source import Source

AnyBatches = Batches | ForeignBatches


@dataclasses.dataclass(frozen=True)
class RunData:
    """`validation` has each source of a mix apart, and nothing if the run does not validate."""

    training: AnyBatches
    names: list[str]  # of the training data's sources
    validation: Mapping[str, AnyBatches]
    validation_fingerprint: str | None
    notes: list[str]
    seq_len: int | None
    warnings: Sequence[str] = ()
    ignores_val_data: bool = False

    def close(self) -> None:
        for batches in (self.training, *self.validation.values()):
            batches.close()


def with_open_loaders(handed: Handed) -> Handed:
    """All processes must call this together."""
    data, val_data = handed.data, handed.val_data
    return dataclasses.replace(
        handed,
        data=None if data is None else as_batches("data", data, endless=True),
        val_data=None if val_data is None else as_batches("val_data", val_data, endless=False),
    )


def as_batches(name: str, loader: Any, endless: bool) -> AnyBatches:
    if not isinstance(loader, Batches):
        return ForeignBatches(name, loader, endless)
    if loader.endless != endless:
        raise ZooError(f"{name} must {'never end' if endless else 'end'}. Make these batches with repeat={endless}.")
    return loader


def shaped_by(loader: AnyBatches | None, options: TrainOptions, stated: Mapping[str, Any]) -> TrainOptions:
    """The options, with the batch size and the length that a loader has."""
    if loader is None:
        return options
    inputs = loader.peek().get("inputs", np.zeros(()))
    has_pairs = options.objective == "dpo"
    is_text = np.ndim(inputs) == (3 if has_pairs else 2) and np.issubdtype(inputs.dtype, np.integer)
    if has_pairs and not (is_text and inputs.shape[1] == 2 and {"weights", "segments"} <= loader.peek().keys()):
        raise ZooError("For DPO a batch has inputs, targets, weights and segments, each of [batch, 2, seq].")
    shape = {"batch_size": loader.identity()["batch_size"], "seq_len": inputs.shape[-1] if is_text else None}
    for name, value in shape.items():
        if stated.get(name, value) != value:
            raise ZooError(f"The loader's batches have a {name} of {value}, not {stated[name]}. Leave that option out.")
    return dataclasses.replace(options, **shape, data=())


def feed_for(source: Source, options: TrainOptions, overrides: Mapping[str, Any], handed: Handed) -> Feed | None:
    """Of the paths among the options, if the run reads any."""
    if handed.data is None:
        return open_feed(source, options, overrides)
    as_data = dataclasses.replace(options, data=options.val_data, val_data=())
    return open_feed(source, as_data, None) if options.val_data else None


def open_data(
    feed: Feed | None, handed: Handed, source: Source, layout: Layout, options: TrainOptions, batch_size: int
) -> RunData:
    notes = feed.summary() if feed else []
    for loader in (handed.data, handed.val_data):
        if isinstance(loader, ForeignBatches):
            loader.place(layout, chosen_tokenizer(options.tokenizer, source.tokenizer()))
    if feed and handed.data is None:
        training: AnyBatches = feed.training(layout, batch_size, options.seed)
        names = list(feed.apart("train"))
        notes += feed.describe("training", "train")
    else:
        training = handed.data
        names = ["the loader"]
        notes.append(f"training: {_described(training)}")
    validation, fingerprint, described = _validation(feed, handed, layout, batch_size)
    found = RunData(training, names, validation, fingerprint, [*notes, *described], options.seq_len)
    if not feed:
        return found
    return dataclasses.replace(
        found, seq_len=feed.inputs.seq_len, warnings=feed.cuts(), ignores_val_data=feed.ignores_val_data
    )


def _validation(
    feed: Feed | None, handed: Handed, layout: Layout, batch_size: int
) -> tuple[Mapping[str, AnyBatches], str | None, list[str]]:
    """Each source's batches, the fingerprint of them all, and words for them."""
    if (loader := handed.val_data) is not None:
        return {"": loader}, loader.identity()["corpus"], [f"validation: {_described(loader)}"]
    if not feed:
        return {}, None, ["validation: none; val_data takes a loader or paths"]
    split = "val" if handed.data is None else "all"
    whole = feed.once(layout, batch_size, split)
    parts = feed.apart(split)
    each = {name: part.once(layout, batch_size, split) if len(parts) > 1 else whole for name, part in parts.items()}
    return each, whole.identity()["corpus"], feed.describe("validation", split)


def _described(loader: AnyBatches) -> str:
    return loader.describe() if isinstance(loader, ForeignBatches) else f"batches of {loader.identity()['corpus']}"
