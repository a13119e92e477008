"""The data of a run, text or images, and how a new model is fitted to it."""

import dataclasses
import pydoc_data.topics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from zoo.data.batches import Batches
from zoo.data.corpus import Corpus, holds_tokens
from zoo.data.documents import find_files, read_text
from zoo.data.examples import Examples
from zoo.data.tokenizer import Tokenizer
from zoo.data.windows import open_text, text
from zoo.errors import ZooError
from zoo.models.config import DecoderConfig, MixerConfig
from zoo.options import TrainOptions
from zoo.sharding.layout import Layout
from zoo.sources import HEAD, Inputs, Source


@dataclasses.dataclass(frozen=True)
class Feed:
    """`source` is the model as fitted to the data, and `notes` say how. `read` is `zoo.data.text` or `images`."""

    source: Source
    inputs: Inputs
    read: Callable[..., Batches]
    data: Any
    val_data: Any
    settings: dict[str, Any]
    notes: list[str]

    def batches(self, layout: Layout, batch_size: int, seed: int) -> tuple[Batches, Batches]:
        """For training and for validation."""
        layout = self._bounded(layout)
        shared = {"batch_size": batch_size, "seed": seed, **self.settings}
        if self.val_data is None:
            return self.read(self.data, layout, **shared), self.read(self.data, layout, split="val", **shared)
        shared["split"] = "all"
        return self.read(self.data, layout, **shared), self.read(self.val_data, layout, repeat=False, **shared)

    def once(self, layout: Layout, batch_size: int, split: str) -> Batches:
        settings = {"batch_size": batch_size, "split": split, "repeat": False, **self.settings}
        return self.read(self.data, self._bounded(layout), **settings)

    def _bounded(self, layout: Layout) -> Layout:
        """A layout by which ids are checked even if the model names no axis."""
        limit = {"classes" if self.inputs.image_size else "vocab": self.inputs.outputs}
        return dataclasses.replace(layout, lengths={**layout.lengths, **limit})


def open_feed(source: Source, options: TrainOptions, overrides: Mapping[str, Any] | None) -> Feed:
    """`overrides` are the fields that must not be fitted to the data. With None, the whole model stays as it is."""
    inputs = source.inputs(options.seq_len)
    return (_images if inputs.image_size else _text)(source, inputs, options, overrides)


def _text(source: Source, inputs: Inputs, options: TrainOptions, overrides: Mapping[str, Any] | None) -> Feed:
    files, val_files = (None if path is None else find_files(path) for path in (options.data, options.val_data))
    tokenizer, notes = _tokenizer(source, inputs, options, needed=not (files and holds_tokens(files))), []
    if tokenizer and options.chat_template:
        tokenizer = tokenizer.with_chat_template("".join(read_text(Path(options.chat_template).expanduser())))
    if tokenizer is None and val_files and not holds_tokens(val_files):
        raise ZooError(f"--data holds tokens and {options.val_data} holds text. Name the tokenizer in --tokenizer.")
    if tokenizer and tokenizer.vocab_size > inputs.outputs:
        if source.checkpoint or "vocab_size" in (overrides or {}) or not isinstance(source.config, DecoderConfig):
            raise ZooError(
                f"The tokenizer {tokenizer.name} has {tokenizer.vocab_size} tokens, but the model's vocabulary has "
                f"{inputs.outputs}. Use the model's own tokenizer, or a new model with a larger vocab_size."
            )
        source = source.override({"vocab_size": tokenizer.vocab_size})
        inputs = source.inputs(options.seq_len)
        notes.append(f"vocab_size is raised to {tokenizer.vocab_size:,} for the tokenizer {tokenizer.name}")
    corpus = open_text(files, tokenizer) if files else _reference_text(tokenizer or Tokenizer())
    held_out = open_text(val_files, tokenizer) if val_files else None
    for data in filter(None, (held_out, corpus)):
        about = (
            data.describe(inputs.seq_len or 0) if isinstance(data, Examples) else f"{data.name}, {len(data):,} tokens"
        )
        notes.insert(0, about + (f" ({tokenizer.name})" if tokenizer else ""))
    return Feed(source, inputs, text, corpus, held_out, {"seq_len": inputs.seq_len}, notes)


def _tokenizer(source: Source, inputs: Inputs, options: TrainOptions, needed: bool) -> Tokenizer | None:
    """The one asked for, the checkpoint's, or the recipe's. Token files need none."""
    saved = source.checkpoint.tokenizer() if source.checkpoint else None
    if options.tokenizer is not None:
        asked = Tokenizer.load(options.tokenizer)
        if saved and saved.digest != dataclasses.replace(asked, eot=saved.eot).digest:
            raise ZooError(
                f"The checkpoint was trained with the tokenizer {saved.name}, not {asked.name}. Leave it out."
            )
        return asked
    if saved or not needed:
        return saved
    if source.checkpoint and inputs.outputs != Tokenizer().vocab_size:
        raise ZooError("The checkpoint holds no tokenizer. Name the one that it was trained with in --tokenizer.")
    return Tokenizer.load("bytes" if source.checkpoint else source.recipe.tokenizer)


def _reference_text(tokenizer: Tokenizer) -> Corpus:
    """The default data, which every Python installation has. Some topics share one text."""
    documents = tokenizer.encode_batch(list(dict.fromkeys(pydoc_data.topics.topics.values())))
    tokens = np.concatenate([np.append(ids, tokenizer.eot) for ids in documents])
    return Corpus("Python's reference text (pydoc_data)", (tokens,), tokenizer)


def _images(source: Source, inputs: Inputs, options: TrainOptions, overrides: Mapping[str, Any] | None) -> Feed:
    from zoo.data.labelled import ImageSet, images  # needs Pillow

    if options.data is None or options.tokenizer is not None:
        raise ZooError(
            f"{source.name} takes images: give --data a folder of class folders or an .npz, and no tokenizer."
        )
    found = ImageSet.open(options.data)
    held_out = None if options.val_data is None else ImageSet.open(options.val_data).with_classes(found.classes)
    notes = [f"{found.name}, {len(found.labels):,} images in {len(found.classes)} classes"]
    if overrides is None:
        found = found.with_classes((source.checkpoint and source.checkpoint.classes()) or found.classes)
    elif isinstance(source.config, MixerConfig):
        source = source.override({"classes": overrides.get("classes", len(found.classes))})
        inputs = source.inputs()
        if source.checkpoint and source.checkpoint.classes() not in (None, found.classes):
            source = dataclasses.replace(source, fresh=HEAD)
        if source.fresh:
            notes.append(f"the checkpoint has other classes, so its head is replaced by a new one for {inputs.outputs}")
    elif source.checkpoint and source.checkpoint.classes() not in (None, found.classes):
        notes.append(
            "the checkpoint has other classes; its head is kept, because the zoo cannot tell which layer it is"
        )
    settings = {"image_size": inputs.image_size, "crop": options.crop, "flip": options.flip}
    return Feed(source, inputs, images, found, held_out, settings, notes)
