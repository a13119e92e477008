"""From what the user gave as SOURCE to a registry entry, and the weights that go with it."""

import json
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from flax import nnx

from zoo.checkpoints.folders import absolute
from zoo.checkpoints.plain import PlainCheckpoint
from zoo.checkpoints.reader import Checkpoint
from zoo.errors import ZooError, unknown
from zoo.files import PathLike
from zoo.hub.importing import Pretrained
from zoo.models.custom import OBJECT, CustomConfig, import_module
from zoo.models.registry import FAMILIES, MODELS, PRETRAINED, Entry, nearest

SourceLike = PathLike | Callable[..., nnx.Module]
Weights = Checkpoint | PlainCheckpoint | Pretrained


def look_up(
    source: SourceLike, overrides: Mapping[str, Any], checkpoint: PathLike | None, pretrained: bool
) -> tuple[str, Entry, Weights | None]:
    entry, saved = _entry(source), None if checkpoint is None else _weights(checkpoint)
    if entry and pretrained and saved is None:
        if source not in PRETRAINED:
            raise ZooError(f"There are no pretrained weights for {source}, only for {', '.join(PRETRAINED)}.")
        saved = Pretrained.open(f"hf:{PRETRAINED[str(source)]}")
    name = name_of(source)
    if entry:
        return name, entry, saved
    if saved is not None:
        raise ZooError(f"{source} is a checkpoint itself. With another checkpoint, give a model's name as SOURCE.")
    saved = _weights(os.fspath(source))  # type: ignore[arg-type]
    if isinstance(saved, PlainCheckpoint):
        raise ZooError(
            f"{source} is a plain Orbax checkpoint, which does not say what model it holds. Name the model beside it: "
            f"zoo.shard(factory, checkpoint=...), or a name or package.module:factory with --checkpoint {source}"
        )
    return name, _imported_entry(saved) if isinstance(saved, Pretrained) else _saved_entry(saved, overrides), saved


def name_of(source: SourceLike) -> str:
    """What a run records as its source. No weights are opened for it."""
    if entry := _entry(source):
        return getattr(entry.config, "name", str(source))
    if not isinstance(source, str | os.PathLike):
        raise ZooError(f"A source is a model's name or a folder, not {source!r}. Your own model needs zoo.shard.")
    name = os.fspath(source)
    return name if name.startswith("hf:") else str(absolute(name))


def is_untrained(source: SourceLike) -> bool:
    """Whether it names a model, rather than weights."""
    return _entry(source) is not None


def _entry(source: SourceLike) -> Entry | None:
    """The entry for a name, a factory or "package.module:factory", or None for what must be a folder."""
    if callable(source) and not isinstance(source, nnx.Module):
        return _for_factory(source, f"{source.__module__}:{getattr(source, '__name__', 'factory')}")
    if not isinstance(source, str):
        return None
    if source in MODELS:
        return MODELS[source]
    if source.startswith("hf:") or "/" in source or absolute(source).exists():
        return None
    if not re.fullmatch(r"\w[\w.]*:[\w.-]+", source):
        raise unknown("model", source, MODELS, "A folder works too, or hf:org/name, or package.module:factory.")
    module, name = import_module(source)
    if callable(factory := getattr(module, name, None)):
        return _for_factory(factory, source)
    if name not in MODELS:  # importing the module may have registered it
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise unknown(f"factory in {module.__name__}:", name, own)
    return MODELS[name]


def _for_factory(factory: Callable[..., Any], name: str) -> Entry:
    registered = (entry for entry in MODELS.values() if getattr(entry.config, "factory", None) is factory)
    return next(registered, None) or Entry(CustomConfig(name, factory))


def _saved_entry(saved: Checkpoint, overrides: Mapping[str, Any]) -> Entry:
    """A checkpoint names a family or a registered model. It never causes an import."""
    model = saved.meta.get("model") or {}
    if model.get("name") in MODELS:
        entry = MODELS[model["name"]]
        for key, value in model["config"].items():
            if f'"{OBJECT}"' in json.dumps(value) and key not in overrides:
                raise ZooError(f"{saved.path} was built with {key}={value}, which it cannot hold. Pass {key} again.")
        return Entry(entry.config.override(model["config"]), entry.recipe)
    if "family" not in model:
        raise ZooError(
            f"{saved.path} holds a model from outside the zoo that is not registered, and a checkpoint never "
            "imports code. Use zoo.shard(factory, checkpoint=...), or package.module:factory with --checkpoint."
        )
    try:
        config = FAMILIES[model["family"]](**model["config"])
    except (KeyError, TypeError) as error:
        raise ZooError(f"{saved.path} has a model config that this release cannot build: {error}.") from None
    return Entry(config, nearest(config).recipe)


def _imported_entry(saved: Pretrained) -> Entry:
    like = nearest(saved.config)
    return Entry(saved.config.override({"remat": like.config.remat}), like.recipe)


def _weights(path: PathLike) -> Weights:
    if Pretrained.is_at(os.fspath(path)):
        return Pretrained.open(os.fspath(path))
    return (not Checkpoint.is_at(path) and PlainCheckpoint.find(path)) or Checkpoint.open(path)
