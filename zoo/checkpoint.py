"""The checkpoint format, on top of Orbax. docs/checkpoints.md describes it."""

import contextlib
import dataclasses
import json
import os
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath
from flax import nnx, traverse_util

from zoo.data.tokenizer import Tokenizer
from zoo.errors import ZooError
from zoo.files import PathLike
from zoo.models.registry import describe_model
from zoo.sharding.variables import is_key, layout_of, values

FORMAT = 1
STEPS = "checkpoints"  # the folder of a run that holds one checkpoint per saved step

Arrays = Mapping[str, Any]  # by path
Shapes = Mapping[str, Sequence[int]]


def _is_random(path: Any, variable: Any) -> bool:
    return isinstance(variable, nnx.RngState) or (hasattr(variable, "dtype") and is_key(variable))


RANDOM, WEIGHTS = _is_random, nnx.Not(_is_random)  # a model's variables, by the item that they are saved in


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
        self._orbax: ocp.AsyncCheckpointer | None = None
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
        meta = {
            "format": FORMAT,
            "model": describe_model(model),
            "shapes": {"weights": weight_shapes(model), **shapes},
            **facts,
        }
        items: dict[str, Any] = {"meta": ocp.args.JsonSave(meta)}
        if tokenizer:
            items["tokenizer"] = ocp.args.JsonSave(dataclasses.asdict(tokenizer))
        for name, arrays in {"weights": values(model, WEIGHTS), **groups}.items():
            items[name] = ocp.args.StandardSave(traverse_util.unflatten_dict(dict(arrays), sep="/"))
        self._path = path
        with self._writing():
            path.parent.mkdir(parents=True, exist_ok=True)
            self._orbax = self._orbax or ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())
            self._orbax.save(path, args=ocp.args.Composite(**items))
            _UNFINISHED.add(self)

    def wait(self) -> None:
        _UNFINISHED.discard(self)
        if self._orbax:
            with self._writing():
                self._orbax.wait_until_finished()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a failed write as a ValueError
            self._orbax = None  # the next save starts afresh
            self._discard()
            raise ZooError(f"Could not write the checkpoint {self._path}: {error!s:.500}") from error

    def _discard(self) -> None:
        """Remove what a failed save left. Its writes may still be landing, and must not land in the next attempt."""
        if self._path is None or jax.process_index() != 0:
            return
        partial = self._path.with_name(self._path.name + ocp.utils.TMP_DIR_SUFFIX)
        for _ in range(20):
            time.sleep(0.25)
            with contextlib.suppress(OSError):
                if not partial.exists():
                    return
                partial.rmtree()


_UNFINISHED: set[Writer] = set()


def _finish_saves() -> None:
    while _UNFINISHED:
        _UNFINISHED.pop().wait()


# Orbax writes through thread pools, which Python closes before `atexit` handlers run. These hooks run last in, first
# out, so this one comes before that of `concurrent.futures`, which Orbax has imported.
threading._register_atexit(_finish_saves)  # type: ignore[attr-defined]
FINISHES_AT_EXIT = not (3, 12) <= sys.version_info < (3, 12, 3)  # those refuse to start Orbax's threads by then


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

    @staticmethod
    def is_at(source: PathLike) -> bool:
        path = absolute(source)
        return (path / "meta").is_dir() or any((step_path(path, step) / "meta").is_dir() for step in saved_steps(path))

    def classes(self) -> tuple[str, ...] | None:
        return tuple(self.meta.get("classes") or ()) or None

    def tokenizer(self) -> Tokenizer | None:
        folder = self.path / "tokenizer"
        return Tokenizer(**_read_json(folder)) if folder.exists() else None

    def check(self, group: str, shapes: Shapes) -> None:
        check_shapes(self.path, group, self.meta["shapes"].get(group, {}), shapes)

    def check_weights(self, model: nnx.Module, fresh: tuple[str, ...] = ()) -> None:
        """Those in `fresh` will not be read, so they may differ."""
        shapes = weight_shapes(model)
        saved = {**self.meta["shapes"].get("weights", {}), **{path: shapes[path] for path in fresh}}
        check_shapes(self.path, "weights", saved, shapes)

    def read_weights(self, model: nnx.Module, like: Arrays) -> dict[str, jax.Array]:
        return self.read("weights", like)

    def read(self, group: str, like: Arrays) -> dict[str, jax.Array]:
        """The arrays of one group, each read straight into the sharding of its counterpart in `like`."""
        return read_tree(self.path / group, {tuple(path.split("/")): x for path, x in like.items()}) if like else {}


def read_tree(path: epath.Path, like: Mapping[tuple[str, ...], Any]) -> dict[str, jax.Array]:
    """Some leaves of an Orbax tree, by path. Each device reads only its shards."""
    leaves = {keys: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for keys, x in like.items()}
    tree = traverse_util.unflatten_dict(leaves)
    how = ocp.args.PyTreeRestore(tree, ocp.checkpoint_utils.construct_restore_args(tree), partial_restore=True)
    with reading(path), ocp.PyTreeCheckpointer() as orbax:
        arrays = traverse_util.flatten_dict(orbax.restore(path, args=how), sep="/")
    if missing := [name for name, x in arrays.items() if not isinstance(x, jax.Array)]:
        raise ZooError(f"{path} lacks {missing[0]}; it may be damaged.")
    return arrays


@contextlib.contextmanager
def reading(path: epath.Path) -> Iterator[None]:
    try:
        yield
    except jax.errors.JaxRuntimeError:
        raise
    except Exception as error:  # Orbax raises a bare Exception for a file that it cannot read
        raise ZooError(f"Could not read {path}; it may be damaged. Orbax says: {error!s:.300}") from error


def check_shapes(where: epath.Path, group: str, saved: Shapes, shapes: Shapes) -> None:
    """Refuse a tensor that is missing, left over or of another shape."""
    there, here = ({path: tuple(shape) for path, shape in side.items()} for side in (saved, shapes))
    wrong = [
        f"\n  {path}: {there.get(path, 'absent')} in the checkpoint, {here.get(path, 'absent')} here"
        for path in sorted({*there, *here})
        if there.get(path) != here.get(path)
    ]
    if wrong:
        listed = "".join(wrong[:4]) + (f"\n  and {len(wrong) - 4} more" if len(wrong) > 4 else "")
        remedy = "It must hold each parameter and statistic of this model, in the same shape, and no other."
        if group != "weights":
            remedy = "To resume, use the same optimizer and dropout; to start from its weights alone, use zoo.load."
        raise ZooError(f"The checkpoint {where} does not fit ({group}):{listed}\n{remedy}")


def _read_json(item: epath.Path) -> dict[str, Any]:
    try:
        return dict(json.loads((item / "metadata").read_text()))
    except (OSError, ValueError, TypeError) as error:
        raise ZooError(f"Could not read {item}; the checkpoint may be damaged: {error}") from None
