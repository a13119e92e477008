"""From a name, a checkpoint or a factory to a sharded model, and back to disk."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from flax import nnx

from zoo.checkpoints.folders import absolute
from zoo.checkpoints.writer import Writer
from zoo.cluster.lockstep import on_first
from zoo.errors import ZooError
from zoo.files import PathLike
from zoo.sharding.resolve import PresetLike
from zoo.sharding.variables import layout_of
from zoo.sources import Source

M = TypeVar("M", bound=nnx.Module)


def load(
    source: PathLike,
    preset: PresetLike = "ddp",
    *,
    pretrained: bool = False,
    seed: int = 0,
    dtype: Any = None,
    param_dtype: Any = None,
    devices: Sequence[Any] | None = None,
    selector: str | None = None,
    **config: Any,
) -> Any:
    """A zoo model whose weights are born sharded, with dropout off.

    `source` is a name from `list_models`, a run, checkpoint or Hugging Face folder, or "hf:org/name". `pretrained`
    gives a name its original's weights. `dtype` is the compute type, and `param_dtype` the stored one. `selector`
    replaces the hardware's name when `preset` is a list of rules. `config` overrides fields of the model's config.
    """
    found = Source.find(source, config, pretrained=pretrained)
    model = found.abstract(preset, devices=devices, dtype=dtype, param_dtype=param_dtype, selector=selector)
    if found.fresh:
        warnings.warn(f"{source} has other classes, so its head is replaced by a new one.", stacklevel=2)
    return found.fill(model, seed)


def shard(
    factory: Callable[[], M],
    preset: PresetLike = "ddp",
    *,
    checkpoint: PathLike | None = None,
    dtype: Any = None,
    param_dtype: Any = None,
    devices: Sequence[Any] | None = None,
    selector: str | None = None,
    rules: Mapping[str, str | None] | None = None,
) -> M:
    """What `load` does, for the NNX model that `factory()` builds. The factory is traced, never run on real arrays.

    `checkpoint` is one of the zoo's, or a plain Orbax checkpoint of that model's state. `rules` send new logical
    axes to "tp", "ep", "fsdp" or None.
    """
    if isinstance(factory, nnx.Module) or not callable(factory):
        raise ZooError("zoo.shard takes a function that builds the model: zoo.shard(lambda: MyModel(nnx.Rngs(0))).")
    found = Source.find(factory, {}, checkpoint)
    return found.fill(
        found.abstract(preset, devices=devices, dtype=dtype, param_dtype=param_dtype, selector=selector, rules=rules)
    )


def save(model: nnx.Module, path: PathLike) -> None:
    """Write the model's weights and config to the new folder `path`, for `zoo.load` or `zoo.shard`."""
    folder = absolute(path)

    def make_way() -> None:
        if folder.exists():
            if not folder.is_dir() or any(folder.iterdir()):
                raise ZooError(f"{os.fspath(path)} exists already and will not be overwritten. Choose another path.")
            folder.rmdir()

    on_first(make_way, layout_of(model).spans_hosts)
    writer = Writer()
    writer.start(folder, model, None)
    writer.wait()
