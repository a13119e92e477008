"""The data of a run, text or images, and how a new model is fitted to it."""

import dataclasses
import os
import pydoc_data.topics
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from zoo.commands.options import TrainOptions
from zoo.data.batches import Batches
from zoo.data.corpus import Corpus
from zoo.data.formats.base import Reading
from zoo.data.texts import Mix, chosen_tokenizer, text
from zoo.data.tokenizer import Tokenizer
from zoo.errors import ZooError
from zoo.files import read_text
from zoo.models.classifier import Classifier
from zoo.models.config import DecoderConfig, ImageConfig
from zoo.sharding.layout import Layout
from zoo.sources.inputs import Inputs
from zoo.sources.source import Source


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
    reading = Reading(options.field, options.encoding, options.skip_broken)
    tokenizer = chosen_tokenizer(options.tokenizer, source.checkpoint.tokenizer() if source.checkpoint else None)
    default = "bytes" if source.checkpoint else source.recipe.tokenizer
    if options.chat_template:
        template = read_text(Path(options.chat_template).expanduser(), "chat template")
        tokenizer = (tokenizer or Tokenizer.load(default)).with_chat_template(template)
    guessed = tokenizer is None
    mix = (
        Mix.open(options.data, tokenizer, reading, default)
        if options.data
        else _reference_text(tokenizer or Tokenizer.load(default))
    )
    tokenizer = mix.tokenizer
    if guessed and source.checkpoint and tokenizer == Tokenizer() and inputs.outputs != Tokenizer().vocab_size:
        raise ZooError("The checkpoint holds no tokenizer. Name the one that it was trained with in --tokenizer.")
    held_out = Mix.open(options.val_data, tokenizer, reading) if options.val_data else None
    if held_out and held_out.tokenizer and tokenizer is None:
        raise ZooError(f"--data holds tokens and {held_out.name} holds text. Name the tokenizer in --tokenizer.")
    notes = [note for data in filter(None, (mix, held_out)) for note in data.describe(inputs.seq_len or 0)]
    if tokenizer and tokenizer.vocab_size > inputs.outputs:
        if source.checkpoint or "vocab_size" in (overrides or {}) or not isinstance(source.config, DecoderConfig):
            raise ZooError(
                f"The tokenizer {tokenizer.name} has {tokenizer.vocab_size} tokens, but the model's vocabulary has "
                f"{inputs.outputs}. Use the model's own tokenizer, or --set vocab_size={tokenizer.vocab_size}."
            )
        source = source.override({"vocab_size": tokenizer.vocab_size})
        inputs = source.inputs(options.seq_len)
        notes.append(f"vocab_size is raised to {tokenizer.vocab_size:,} for the tokenizer {tokenizer.name}")
    return Feed(source, inputs, text, mix, held_out, {"seq_len": inputs.seq_len}, notes)


def _reference_text(tokenizer: Tokenizer) -> Mix:
    """The default data, which every Python installation has. Some topics share one text."""
    documents = tokenizer.encode_batch(list(dict.fromkeys(pydoc_data.topics.topics.values())))
    tokens = np.concatenate([np.append(ids, tokenizer.eot) for ids in documents])
    return Mix([Corpus("Python's reference text (pydoc_data)", [tokens], tokenizer)], [1], tokenizer)


def _images(source: Source, inputs: Inputs, options: TrainOptions, overrides: Mapping[str, Any] | None) -> Feed:
    from zoo.data.labelled import ImageSet, images  # needs Pillow

    if not options.data or options.tokenizer is not None:
        raise ZooError(
            f"{source.name} takes images: give --data a folder of class folders or an .npz, and no tokenizer."
        )
    found = ImageSet.open(_one(options.data))
    held_out = ImageSet.open(_one(options.val_data)).with_classes(found.classes) if options.val_data else None
    notes = [f"{found.name}, {len(found.labels):,} images in {len(found.classes)} classes"]
    if overrides is None:
        found = found.with_classes((source.checkpoint and source.checkpoint.classes()) or found.classes)
    elif isinstance(source.config, ImageConfig):
        source = source.override({"classes": overrides.get("classes", len(found.classes))})
        inputs = source.inputs()
        if source.checkpoint and source.checkpoint.classes() not in (None, found.classes):
            source = dataclasses.replace(source, fresh=Classifier.class_head)
        if source.fresh:
            notes.append(f"the checkpoint has other classes, so its head is replaced by a new one for {inputs.outputs}")
    elif source.checkpoint and source.checkpoint.classes() not in (None, found.classes):
        notes.append(
            "the checkpoint has other classes; its head is kept, because the zoo cannot tell which layer it is"
        )
    settings = {"image_size": inputs.image_size, "crop": options.crop, "flip": options.flip, "resize": inputs.resize}
    return Feed(source, inputs, images, found, held_out, settings, notes)


def _one(paths: Any) -> Any:
    if isinstance(paths, list | tuple) and len(paths) == 1:
        return paths[0]
    if not isinstance(paths, str | os.PathLike):
        raise ZooError("Images come from one folder of class folders, or from one .npz file.")
    return paths
