"""The model that a run trains, with the defaults that change when it starts from trained weights."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from zoo.commands.loading import find
from zoo.commands.options import UpdateOptions
from zoo.sources.lookup import SourceLike
from zoo.sources.source import Source

Options = TypeVar("Options", bound=UpdateOptions)

# As shares of the recipe's.
FINE_TUNING_RATE = 0.1
FINE_TUNING_BATCH = 0.25
FINE_TUNING_LENGTH = 1024


def for_training(
    name: SourceLike,
    options: Options,
    overrides: Mapping[str, Any],
    lora_alpha: float | None = None,
    only_planned: bool = False,
) -> tuple[Source, Options]:
    """A run that is `only_planned` may have LoRA on a bare name, as if its weights were there."""
    source = find(name, overrides, options).adapted(options.lora, lora_alpha, needs_weights=not only_planned)
    if not source.checkpoint and not source.lora:
        return source, options
    source = source.for_fine_tuning()
    recipe = source.recipe
    lr = recipe.lr * (1 if source.lora else FINE_TUNING_RATE)
    batch_size = int(recipe.batch_size * FINE_TUNING_BATCH)
    recipe = dataclasses.replace(recipe, lr=lr, batch_size=max(batch_size, min(recipe.batch_size, 8)))
    if options.seq_len is None and getattr(source.config, "seq_len", 0) > FINE_TUNING_LENGTH:
        options = dataclasses.replace(options, seq_len=FINE_TUNING_LENGTH)
    return dataclasses.replace(source, recipe=recipe), options
