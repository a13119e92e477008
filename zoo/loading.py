"""From a name, a checkpoint or a factory to a sharded model, and back to disk."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
from flax import nnx

from zoo.checkpoint import WEIGHTS, Checkpoint, Writer, absolute, weight_shapes
from zoo.errors import ZooError, check_seed, unknown
from zoo.files import PathLike
from zoo.models.registry import MODELS, Recipe, nearest_recipe
from zoo.sharding.resolve import PresetLike
from zoo.sharding.variables import abstract_model, assign, initialize, values

M = TypeVar("M", bound=nnx.Module)


@dataclasses.dataclass(frozen=True)
class Source:
    """What a SOURCE argument stands for: a config, a recipe, and the checkpoint that holds its weights, if any."""

    config: Any
    recipe: Recipe
    checkpoint: Checkpoint | None = None

    @classmethod
    def find(cls, source: PathLike, overrides: Mapping[str, Any]) -> "Source":
        if not isinstance(source, str | os.PathLike):
            raise ZooError(f"A source is a model's name or a folder, not {source!r}. Your own model needs zoo.shard.")
        if isinstance(source, str) and source in MODELS:
            return cls(MODELS[source].config.override(overrides), MODELS[source].recipe)
        if isinstance(source, str) and source.startswith("hf:"):
            raise ZooError(f"Cannot load {source}: this release does not read Hugging Face weights.")
        if isinstance(source, str) and "/" not in source and not absolute(source).exists():
            raise unknown("model", source, MODELS, "A run or checkpoint folder works too.")
        checkpoint = Checkpoint.open(source)
        config = checkpoint.config().override(overrides)
        return cls(config, nearest_recipe(config), checkpoint)

    def factory(self, seed: int = 0) -> Callable[[], Any]:
        check_seed(seed)
        return lambda: self.config.build(nnx.Rngs(seed))


def load(
    source: PathLike,
    preset: PresetLike = "ddp",
    *,
    pretrained: bool = False,
    seed: int = 0,
    dtype: Any = None,
    devices: Sequence[Any] | None = None,
    selector: str | None = None,
    **config: Any,
) -> Any:
    """A zoo model whose weights are born sharded, with dropout off.

    `source` is a name from `list_models`, or a run or checkpoint folder. `dtype` is the compute type. `selector`
    replaces the hardware's name when `preset` is a list of rules. `config` overrides fields of the model's config.
    """
    found = Source.find(source, config)
    if pretrained and not found.checkpoint:
        raise ZooError(f"This release has no pretrained weights for {source}. Load a run folder, or train one.")
    factory = found.factory(seed)
    model = abstract_model(factory, preset, devices=devices, dtype=dtype, selector=selector)
    return materialize(model, factory, found.checkpoint)


def shard(
    factory: Callable[[], M],
    preset: PresetLike = "ddp",
    *,
    checkpoint: PathLike | None = None,
    dtype: Any = None,
    devices: Sequence[Any] | None = None,
    selector: str | None = None,
) -> M:
    """What `load` does, for the NNX model that `factory()` builds. The factory is traced, never run on real arrays."""
    if isinstance(factory, nnx.Module) or not callable(factory):
        raise ZooError("zoo.shard takes a function that builds the model: zoo.shard(lambda: MyModel(nnx.Rngs(0))).")
    saved = None if checkpoint is None else Checkpoint.open(checkpoint)
    return materialize(abstract_model(factory, preset, devices=devices, dtype=dtype, selector=selector), factory, saved)


def materialize(model: M, factory: Callable[[], M], checkpoint: Checkpoint | None) -> M:
    """Fill an abstract model with a checkpoint's weights, or with initial values."""
    if checkpoint:
        checkpoint.check("weights", weight_shapes(model))
        assign(model, checkpoint.read("weights", values(model, WEIGHTS)))
    initialize(model, factory)
    return model


def save(model: nnx.Module, path: PathLike) -> None:
    """Write the model's weights and config to the new folder `path`, for `zoo.load` or `zoo.shard`."""
    folder = absolute(path)
    if folder.exists():
        if not folder.is_dir() or any(folder.iterdir()):
            raise ZooError(f"{os.fspath(path)} exists already and will not be overwritten. Choose another path.")
        if jax.process_index() == 0:
            folder.rmdir()
    writer = Writer()
    writer.start(folder, model, None)
    writer.wait()
