"""The zoo's names, each with a config and a recipe for training it from scratch."""

import dataclasses
import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from zoo.errors import ZooError
from zoo.models.config import Config, DecoderConfig, MixerConfig
from zoo.models.custom import ORIGIN, CustomConfig


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What `zoo train` uses where it is told nothing."""

    batch_size: int = 32
    steps: int = 2000
    lr: float = 1e-3
    tokenizer: str = "bytes"

    def batch_for(self, unit: int) -> int:
        """The batch size, rounded up to a multiple of `unit`."""
        return -(-self.batch_size // unit) * unit


@dataclasses.dataclass(frozen=True)
class Entry:
    config: Any
    recipe: Recipe = Recipe()


def _gpt(layers: int, width: int, heads: int, vocab_size: int, seq_len: int, **parts: Any) -> DecoderConfig:
    return DecoderConfig(layers=layers, width=width, heads=heads, vocab_size=vocab_size, seq_len=seq_len, **parts)


def _llama(*shape: int, **parts: Any) -> DecoderConfig:
    return _gpt(*shape, norm="rms", activation="swiglu", positions="rotary", bias=False, **parts)


def _mixer(layers: int, width: int, image_size: int, patch_size: int, classes: int, **parts: Any) -> MixerConfig:
    return MixerConfig(
        layers=layers, width=width, image_size=image_size, patch_size=patch_size, classes=classes, **parts
    )


_NANO = Recipe(12, 2000, 3e-3)
_LARGE: dict[str, Any] = {"kv_heads": 8, "mlp_width": 14336, "tied": False, "remat": "full"}

MODELS = {
    "gpt-nano": Entry(_gpt(4, 128, 4, 256, 64), _NANO),
    "gpt-mini": Entry(_gpt(6, 384, 6, 256, 256)),
    "gpt-small": Entry(_gpt(12, 768, 12, 50257, 1024, remat="matmuls"), Recipe(32, 10_000, 6e-4, "gpt2")),
    "gpt-medium": Entry(_gpt(24, 1024, 16, 50257, 1024, remat="matmuls"), Recipe(32, 10_000, 3e-4, "gpt2")),
    "gpt-large": Entry(_gpt(36, 1280, 20, 50257, 1024, remat="full"), Recipe(32, 10_000, 2.5e-4, "gpt2")),
    "gpt-xl": Entry(_gpt(48, 1600, 25, 50257, 1024, remat="full"), Recipe(32, 10_000, 2e-4, "gpt2")),
    "llama-nano": Entry(_llama(4, 128, 4, 256, 64, kv_heads=2, mlp_width=256), _NANO),
    "llama-135m": Entry(
        _llama(30, 576, 9, 49152, 8192, kv_heads=3, mlp_width=1536, rope_theta=1e5, remat="matmuls"),
        Recipe(4, 10_000, 1e-3, "HuggingFaceTB/SmolLM2-135M"),
    ),
    "llama-8b": Entry(
        _llama(32, 4096, 32, 128256, 8192, rope_theta=5e5, **_LARGE),
        Recipe(32, 10_000, 3e-4, "meta-llama/Meta-Llama-3-8B"),
    ),
    "moe-nano": Entry(_llama(4, 128, 4, 256, 64, kv_heads=2, mlp_width=128, experts=8), Recipe(12, 2000, 1.5e-3)),
    "moe-small": Entry(
        _llama(12, 768, 12, 50257, 1024, mlp_width=1024, experts=8, remat="matmuls"), Recipe(32, 10_000, 6e-4, "gpt2")
    ),
    "moe-8x7b": Entry(
        _llama(32, 4096, 32, 32000, 32768, rope_theta=1e6, experts=8, **_LARGE),
        Recipe(32, 10_000, 3e-4, "mistralai/Mixtral-8x7B-v0.1"),
    ),
    "mixer-nano": Entry(_mixer(4, 64, 32, 8, 10), Recipe(64, 1000, 3e-3)),
    "mixer-s16": Entry(_mixer(8, 512, 224, 16, 1000), Recipe(256, 10_000, 1e-3)),
    "mixer-b16": Entry(_mixer(12, 768, 224, 16, 1000, remat="matmuls"), Recipe(256, 10_000, 1e-3)),
    "mixer-l16": Entry(_mixer(24, 1024, 224, 16, 1000, remat="full"), Recipe(256, 10_000, 5e-4)),
}

PRETRAINED = {
    "gpt-small": "openai-community/gpt2",
    "gpt-medium": "openai-community/gpt2-medium",
    "gpt-large": "openai-community/gpt2-large",
    "gpt-xl": "openai-community/gpt2-xl",
    "llama-135m": "HuggingFaceTB/SmolLM2-135M",
    "llama-8b": "meta-llama/Meta-Llama-3-8B",
    "moe-8x7b": "mistralai/Mixtral-8x7B-v0.1",
    "mixer-b16": "timm/mixer_b16_224.goog_in21k_ft_in1k",
    "mixer-l16": "timm/mixer_l16_224.goog_in21k_ft_in1k",
}

FAMILIES: dict[str, Any] = {config.family: config for config in (DecoderConfig, MixerConfig)}


def list_models() -> list[str]:
    """The names that `zoo.load` knows."""
    return list(MODELS)


def register(
    name: str,
    factory: Callable[..., Any],
    *,
    rules: Mapping[str, str | None] | None = None,
    loss: Callable[..., Any] | None = None,
) -> None:
    """Give a model of your own a name for `load`, `train`, `bench` and `verify`, in this process.

    `factory` gets `rngs` if it has that parameter, and config overrides as keywords. `rules` place new logical axes.
    `loss` is what the commands train it with.
    """
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name) or not callable(factory):
        raise ZooError("zoo.register takes a name like 'my-model' and a function that builds the model.")
    if name in MODELS and isinstance(MODELS[name].config, Config):
        raise ZooError(f"{name} is one of the zoo's own models. Choose another name.")
    MODELS[name] = Entry(CustomConfig(name, factory, rules, loss, registered=True))


def nearest(config: Config) -> Entry:
    """For a checkpoint: the zoo's model of that family that is closest to it in width."""
    family = (entry for entry in MODELS.values() if type(entry.config) is type(config))
    return min(family, key=lambda entry: abs(math.log(entry.config.width / config.width)))


def is_zoo_model(model: Any) -> bool:
    """Whether the model's config alone rebuilds it. A user's model may well have one of our configs."""
    return type(model).__module__.startswith("zoo.models.")


def describe_model(model: Any) -> dict[str, Any] | None:
    """What a checkpoint records in order to build the model again."""
    if is_zoo_model(model):
        return {"family": model.config.family, "config": model.config.fields()}
    origin = getattr(model, ORIGIN, None)
    return origin and {"name": origin.name, "config": json.loads(origin.arguments)}
