"""From the options of `zoo train` to everything that a run needs, checked before anything is compiled or written."""

import dataclasses
import os
import pydoc_data.topics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import optax

from zoo.checkpoint import absolute, weight_shapes
from zoo.data.batches import Batches
from zoo.data.corpus import Corpus, holds_tokens
from zoo.data.documents import find_files
from zoo.data.tokenizer import Tokenizer
from zoo.data.windows import text
from zoo.errors import ZooError
from zoo.files import PathLike
from zoo.loading import Source
from zoo.options import TrainOptions
from zoo.sharding.variables import abstract_model, layout_of
from zoo.training.folder import RunFolder

FINE_TUNING_RATE = 0.1  # of the recipe's
FINAL_RATE = 0.1  # of the peak


@dataclasses.dataclass(frozen=True)
class Setup:
    source: Source
    model: Any  # still abstract
    options: Any  # TrainOptions with no default left open
    batches: Batches
    validation: Batches
    folder: RunFolder
    record: dict[str, Any]  # the run folder's config.json
    notes: list[str]

    def schedule(self) -> optax.Schedule:
        """Linear warm-up, then a cosine down to a tenth."""
        peak, warmup, steps = self.options.lr, self.options.warmup, self.options.steps
        first = peak / (warmup + 1)
        return optax.warmup_cosine_decay_schedule(first, peak, warmup, max(steps, warmup + 1), peak * FINAL_RATE)


def prepare(name: PathLike, options: TrainOptions, overrides: Mapping[str, Any]) -> Setup:
    source = Source.find(name, overrides)
    recipe, notes = source.recipe, []
    folder = RunFolder(options.out or _default_out(name, source))
    if source.checkpoint and source.checkpoint.path.is_relative_to(absolute(folder.path)):
        raise ZooError(
            f"{folder.path} is both SOURCE and --out. To resume, repeat the first command; else change --out."
        )
    seq_len = options.seq_len or source.config.seq_len
    source.config.check_length(seq_len)

    files = None if options.data is None else find_files(options.data)
    tokenizer = _tokenizer(source, options, needed=not (files and holds_tokens(files)))
    if tokenizer and tokenizer.vocab_size > source.config.vocab_size:
        if source.checkpoint or "vocab_size" in overrides:
            raise ZooError(
                f"The tokenizer {tokenizer.name} has {tokenizer.vocab_size} tokens, but the model's vocabulary has "
                f"{source.config.vocab_size}. Use the model's own tokenizer, or a new model with a larger vocab_size."
            )
        source = Source(source.config.override({"vocab_size": tokenizer.vocab_size}), recipe)
        notes.append(f"vocab_size is raised to {tokenizer.vocab_size:,} for the tokenizer {tokenizer.name}")

    model = abstract_model(source.factory(options.seed), options.preset, dtype=options.dtype)
    layout = layout_of(model)
    if source.checkpoint:
        source.checkpoint.check("weights", weight_shapes(model))
    # A resumed run keeps its batch size, which would otherwise be rounded for today's devices.
    usual = folder.stored and folder.stored["options"]["batch_size"]
    batch_size = options.batch_size or usual or recipe.batch_for(layout.replicas * options.microbatches)
    layout.check_batch(batch_size, options.microbatches)

    corpus = Corpus.open(files, tokenizer) if files else _reference_text(tokenizer or Tokenizer())
    held_out = corpus if options.val_data is None else Corpus.open(options.val_data, _same(tokenizer, options.val_data))
    shape: dict[str, Any] = {"seq_len": seq_len, "batch_size": batch_size, "seed": options.seed}
    batches = text(corpus, layout, split="train" if held_out is corpus else "all", **shape)
    validation = text(held_out, layout, split="val" if held_out is corpus else "all", repeat=False, **shape)
    notes.insert(0, f"{corpus.name}, {len(corpus):,} tokens" + (f" ({tokenizer.name})" if tokenizer else ""))

    steps = options.steps or recipe.steps
    options = dataclasses.replace(
        options,
        **shape,
        steps=steps,
        warmup=min(steps // 20, 2000) if options.warmup is None else options.warmup,
        lr=recipe.lr * (FINE_TUNING_RATE if source.checkpoint else 1) if options.lr is None else options.lr,
        dtype=layout.dtype.name,
        preset=layout.preset,
        tokenizer=tokenizer.name if tokenizer else None,
        out=str(folder.path),
    )
    config = dataclasses.asdict(source.config)
    origin = str(absolute(name)) if source.checkpoint else name
    identity = {
        "source": origin,
        **{f"model.{key}": value for key, value in config.items() if key not in source.config.tuning},
        "corpus": batches.get_state()["corpus"],
        **{key: getattr(options, key) for key in (*shape, "lr", "weight_decay", "clip")},
    }
    folder.check_same_run(identity)
    record = {"source": origin, "model": config, "options": dataclasses.asdict(options), "identity": identity}
    return Setup(source, model, options, batches, validation, folder, record, notes)


def _default_out(name: PathLike, source: Source) -> Path:
    return Path("runs", f"{absolute(name).name}-tuned" if source.checkpoint else os.fspath(name))


def _tokenizer(source: Source, options: TrainOptions, needed: bool) -> Tokenizer | None:
    """The one asked for, the checkpoint's, or the recipe's. Token files need none."""
    saved = source.checkpoint.tokenizer() if source.checkpoint else None
    if options.tokenizer is not None:
        asked = Tokenizer.load(options.tokenizer)
        if saved and saved.digest != asked.digest:
            raise ZooError(
                f"The checkpoint was trained with the tokenizer {saved.name}, not {asked.name}. Leave it out."
            )
        return asked
    if saved or not needed:
        return saved
    if source.checkpoint and source.config.vocab_size != Tokenizer().vocab_size:
        raise ZooError("The checkpoint holds no tokenizer. Name the one that it was trained with in --tokenizer.")
    return Tokenizer.load("bytes" if source.checkpoint else source.recipe.tokenizer)


def _same(tokenizer: Tokenizer | None, val_data: str) -> Tokenizer | None:
    if tokenizer is None and not holds_tokens(find_files(val_data)):
        raise ZooError(f"--data holds tokens and {val_data} holds text. Name the tokens' tokenizer in --tokenizer.")
    return tokenizer


def _reference_text(tokenizer: Tokenizer) -> Corpus:
    """The default data, which every Python installation has. Some topics share one text."""
    documents = tokenizer.encode_batch(list(dict.fromkeys(pydoc_data.topics.topics.values())))
    tokens = np.concatenate([np.append(ids, tokenizer.eot) for ids in documents])
    return Corpus("Python's reference text (pydoc_data)", (tokens,), tokenizer)
