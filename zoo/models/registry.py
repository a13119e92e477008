"""The zoo's names, each with a config and a recipe for training it from scratch."""

import dataclasses
import math

from zoo.models.config import DecoderConfig


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What `zoo train` uses where it is told nothing."""

    tokenizer: str
    batch_size: int
    steps: int
    lr: float

    def batch_for(self, unit: int) -> int:
        """The batch size, rounded up to a multiple of `unit`."""
        return -(-self.batch_size // unit) * unit


@dataclasses.dataclass(frozen=True)
class Entry:
    config: DecoderConfig
    recipe: Recipe


def _gpt2(layers: int, width: int, heads: int, lr: float, remat: str) -> Entry:
    return Entry(DecoderConfig(layers, width, heads, 50257, 1024, remat=remat), Recipe("gpt2", 32, 10_000, lr))


MODELS = {
    "gpt-nano": Entry(DecoderConfig(4, 128, 4, 256, 64), Recipe("bytes", 12, 2000, 3e-3)),
    "gpt-mini": Entry(DecoderConfig(6, 384, 6, 256, 256), Recipe("bytes", 32, 2000, 1e-3)),
    "gpt-small": _gpt2(12, 768, 12, 6e-4, "matmuls"),
    "gpt-medium": _gpt2(24, 1024, 16, 3e-4, "matmuls"),
    "gpt-large": _gpt2(36, 1280, 20, 2.5e-4, "full"),
    "gpt-xl": _gpt2(48, 1600, 25, 2e-4, "full"),
}

FAMILIES = {DecoderConfig.family: DecoderConfig}


def list_models() -> list[str]:
    """The names that `zoo.load` knows."""
    return list(MODELS)


def nearest_recipe(config: DecoderConfig) -> Recipe:
    """For a checkpoint: the recipe of the zoo's model that is closest to it in width."""
    return min(MODELS.values(), key=lambda entry: abs(math.log(entry.config.width / config.width))).recipe


def is_zoo_model(model: object) -> bool:
    """Whether the model's config alone rebuilds it. A user's model may well have one of our configs."""
    return type(model).__module__.startswith("zoo.models.") and type(getattr(model, "config", 0)) in FAMILIES.values()
