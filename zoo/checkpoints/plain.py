"""Weights from an Orbax checkpoint that was written without the zoo."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import jax
from etils import epath
from flax import nnx, traverse_util

from zoo.checkpoints.folders import absolute
from zoo.checkpoints.reader import RANDOM, WEIGHTS, check_shapes, read_tree, reading
from zoo.errors import ZooError
from zoo.files import PathLike
from zoo.models.provenance import Provenance
from zoo.sharding.variables import values

TREE = "_METADATA"  # the file that marks a tree of arrays
OPTIMIZER = re.compile(r"(^|/)(opt|opt_state|optim\w*|mu|nu|trace)/")  # holds trees shaped like the weights
COLLECTIONS = {"params", "batch_stats"}


@dataclasses.dataclass(frozen=True)
class PlainCheckpoint:
    """A model's state, with or without NNX's `value` level, and alone or beside other things such as an optimizer."""

    path: epath.Path

    @classmethod
    def find(cls, source: PathLike) -> "PlainCheckpoint | None":
        """The tree at `source`, or in the latest step of a `CheckpointManager`'s folder."""
        path = absolute(source)
        if not path.is_dir():
            return None
        if steps := [int(step.name) for step in path.iterdir() if step.name.isdecimal()]:
            path /= str(max(steps))
        items = [path] if (path / TREE).exists() else [item for item in path.iterdir() if (item / TREE).exists()]
        if len(items) > 1:
            raise ZooError(f"{path} holds several items: {', '.join(sorted(i.name for i in items))}. Give the model's.")
        return cls(items[0]) if items else None

    def tokenizer(self) -> None:
        return None

    def classes(self) -> None:
        return None

    def provenance(self) -> Provenance:
        return Provenance()

    def check_weights(self, model: nnx.Module, fresh: tuple[str, ...] = ()) -> None:
        self._match(model)

    def read_weights(self, model: nnx.Module, like: Mapping[str, Any]) -> dict[str, jax.Array]:
        keys = self._match(model)
        arrays = read_tree(self.path, {keys[path]: x for path, x in like.items()})
        return {path: arrays["/".join(keys[path])] for path in like}

    def _match(self, model: nnx.Module) -> dict[str, tuple[str, ...]]:
        """Where each of the model's weights is in the checkpoint. Anything missing or left over is refused."""
        with reading(self.path) as orbax:
            leaves = traverse_util.flatten_dict(orbax.metadata(self.path).item_metadata.tree)
        wanted, random = values(model, WEIGHTS), values(model, RANDOM)
        levels = COLLECTIONS - {key for path in wanted for key in path.split("/")}
        saved = {
            "/".join(str(key) for key in keys if key not in levels).removesuffix("/value"): keys for keys in leaves
        }
        prefixes = {name.removesuffix(path) for name in saved for path in wanted if f"/{name}".endswith(f"/{path}")}
        scores = {p: sum(p + path in saved for path in wanted) for p in prefixes if not OPTIMIZER.search(p)}
        best = sorted(prefix for prefix, score in scores.items() if score == max(scores.values())) or [""]
        if len(best) > 1 or len(saved) < len(leaves):
            raise ZooError(f"{self.path} holds this model more than once, under {best}. Save the one you want alone.")
        found = {name.removeprefix(best[0]): keys for name, keys in saved.items() if name.startswith(best[0])}
        shapes = {path: getattr(leaves[keys], "shape", ()) for path, keys in found.items() if path not in random}
        check_shapes(self.path, "weights", shapes, {path: x.shape for path, x in wanted.items()})
        return found
