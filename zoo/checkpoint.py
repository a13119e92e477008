"""The checkpoint format, on top of Orbax. docs/checkpoints.md describes it."""

import dataclasses
import json
import os
from collections.abc import Mapping
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath
from flax import nnx, traverse_util

from zoo.data.tokenizer import Tokenizer
from zoo.errors import ZooError
from zoo.files import PathLike
from zoo.models.registry import FAMILIES, is_zoo_model
from zoo.sharding.variables import layout_of, values

FORMAT = 1
STEPS = "checkpoints"  # the folder of a run that holds one checkpoint per saved step

Arrays = Mapping[str, Any]  # by path
WEIGHTS = nnx.Not(nnx.RngState)


def absolute(path: PathLike) -> epath.Path:
    text = os.fspath(path)
    return epath.Path(text if "://" in text else os.path.abspath(os.path.expanduser(text)))


def saved_steps(run: PathLike) -> list[int]:
    """The steps of a run's whole checkpoints. Orbax gives a folder its final name only when it is complete."""
    folder = absolute(run) / STEPS
    found = [path for path in folder.iterdir() if path.name.isdecimal()] if folder.is_dir() else []
    return sorted(int(path.name) for path in found if ocp.utils.is_checkpoint_finalized(path))


def step_path(run: PathLike, step: int) -> epath.Path:
    return absolute(run) / STEPS / str(step)


def weight_shapes(model: nnx.Module) -> dict[str, tuple[int, ...]]:
    """Without padding, so that two vocabularies that pad to the same size are still told apart."""
    params = layout_of(model).params
    return {path: params[path].unpadded if path in params else x.shape for path, x in values(model, WEIGHTS).items()}


class Writer:
    """Writes one checkpoint at a time, in the background."""

    def __init__(self) -> None:
        self._orbax = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())
        self._path: epath.Path | None = None

    def start(
        self,
        path: epath.Path,
        model: nnx.Module,
        tokenizer: Tokenizer | None,
        training: Mapping[str, Arrays] | None = None,
        **facts: Any,
    ) -> None:
        """Return once the arrays have been copied off the devices."""
        self.wait()
        groups = {name: arrays for name, arrays in (training or {}).items() if arrays}
        shapes = {name: {path: x.shape for path, x in arrays.items()} for name, arrays in groups.items()}
        config: Any = getattr(model, "config", None)
        ours = is_zoo_model(model)
        meta = {
            "format": FORMAT,
            "model": {"family": config.family, "config": dataclasses.asdict(config)} if ours else None,
            "shapes": {"weights": weight_shapes(model), **shapes},
            **facts,
        }
        items: dict[str, Any] = {"meta": ocp.args.JsonSave(json.loads(json.dumps(meta, default=int)))}
        if tokenizer:
            items["tokenizer"] = ocp.args.JsonSave(dataclasses.asdict(tokenizer))
        for name, arrays in {"weights": values(model, WEIGHTS), **groups}.items():
            items[name] = ocp.args.StandardSave(traverse_util.unflatten_dict(dict(arrays), sep="/"))
        self._path = path
        try:
            self._orbax.save(path, args=ocp.args.Composite(**items))
        except OSError as error:
            raise ZooError(f"Could not write the checkpoint {path}: {error}") from error

    def wait(self) -> None:
        try:
            self._orbax.wait_until_finished()
        except (OSError, ValueError) as error:  # TensorStore reports a failed write as a ValueError
            raise ZooError(f"Could not write the checkpoint {self._path}: {error}") from error


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A checkpoint whose description has been read, and none of its arrays."""

    path: epath.Path
    meta: dict[str, Any]

    @classmethod
    def open(cls, source: PathLike) -> "Checkpoint":
        """The checkpoint at `source`, or the latest one if that is a run folder."""
        path = absolute(source)
        if steps := saved_steps(path):
            path = step_path(path, steps[-1])
        if not (path / "meta").is_dir():
            state = "holds no finished checkpoint" if path.exists() else "does not exist"
            raise ZooError(f"{os.fspath(source)} {state}. Give a run folder, or one of the folders in its {STEPS}/.")
        if not ocp.utils.is_checkpoint_finalized(path):
            raise ZooError(f"{path} is a save that was never finished. Give the run folder to get the last whole one.")
        meta = _read_json(path / "meta")
        if not isinstance(meta.get("format"), int) or not isinstance(meta.get("shapes"), dict):
            raise ZooError(f"{path} is not a zoo checkpoint: its description lacks a format version or the shapes.")
        if meta["format"] > FORMAT:
            raise ZooError(
                f"{path} has format {meta['format']}, and this release reads up to {FORMAT}. Upgrade nnx-zoo."
            )
        return cls(path, meta)

    def config(self) -> Any:
        model = self.meta.get("model")
        if not model:
            raise ZooError(f"{self.path} holds a model from outside the zoo. Use zoo.shard(factory, checkpoint=...).")
        try:
            return FAMILIES[model["family"]](**model["config"])
        except (KeyError, TypeError) as error:
            raise ZooError(f"{self.path} has a model config that this release cannot build: {error}.") from None

    def tokenizer(self) -> Tokenizer | None:
        folder = self.path / "tokenizer"
        return Tokenizer(**_read_json(folder)) if folder.exists() else None

    def check(self, group: str, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Refuse a tensor that is missing, left over or of another shape."""
        saved = {path: tuple(shape) for path, shape in self.meta["shapes"].get(group, {}).items()}
        wrong = [
            f"{path}: {saved.get(path, 'absent')} in the checkpoint, {shapes.get(path, 'absent')} here"
            for path in sorted({*saved, *shapes})
            if saved.get(path) != shapes.get(path)
        ]
        if wrong:
            listed = "".join(f"\n  {line}" for line in wrong[:4]) + (
                f"\n  and {len(wrong) - 4} more" * (len(wrong) > 4)
            )
            remedy = "Keep the config that it was saved with."
            if group != "weights":
                remedy = "To resume, use the same optimizer and dropout; to start from its weights alone, use zoo.load."
            raise ZooError(f"The checkpoint {self.path} does not fit ({group}):{listed}\n{remedy}")

    def read(self, group: str, like: Arrays) -> dict[str, jax.Array]:
        """The arrays of one group, each read straight into the sharding of its counterpart in `like`."""
        if not like:
            return {}
        target = {path: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for path, x in like.items()}
        try:
            with ocp.StandardCheckpointer() as orbax:
                tree = orbax.restore(self.path / group, traverse_util.unflatten_dict(target, sep="/"))
        except jax.errors.JaxRuntimeError:
            raise
        except Exception as error:  # Orbax raises a bare Exception for a file that it cannot read
            raise ZooError(f"Could not read {self.path / group}; it may be damaged. Orbax says: {error}") from error
        return traverse_util.flatten_dict(tree, sep="/")


def _read_json(item: epath.Path) -> dict[str, Any]:
    try:
        return dict(json.loads((item / "metadata").read_text()))
    except (OSError, ValueError, TypeError) as error:
        raise ZooError(f"Could not read {item}; the checkpoint may be damaged: {error}") from None
