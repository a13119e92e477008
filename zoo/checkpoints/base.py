"""A LoRA checkpoint leaves out the frozen weights, and names the base that has them."""

import contextlib
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
from etils import epath
from flax import nnx

from zoo.checkpoints import folders
from zoo.checkpoints.checksums import checksums
from zoo.cluster.lockstep import spans_hosts, together
from zoo.errors import ZooError
from zoo.models.provenance import provenance_of
from zoo.sharding.variables import values, variables

Reader = Callable[[Mapping[str, Any]], dict[str, jax.Array]]


def open_base(address: str, model: nnx.Module) -> Reader:
    from zoo.checkpoints.reader import Checkpoint  # both of these import this module
    from zoo.hub.importing import Pretrained

    params, frozen = values(model, nnx.Param), _frozen(model)
    with together(spans_hosts(params)):
        base = Pretrained.open(address) if Pretrained.is_at(address) else Checkpoint.open(address)
        base.check_weights(model, tuple(path for path in params if path not in frozen))
    return lambda like: base.read_weights(model, like)


class Base:
    """Which frozen weights a save may leave out: those that were seen, once, to come back from the base as they are."""

    def __init__(self) -> None:
        self._checksums: dict[str, dict[str, int]] = {}  # by address and path

    def holds(self, model: nnx.Module, found: Mapping[str, int], checkpoint: epath.Path) -> dict[str, Any] | None:
        address, frozen = provenance_of(model).address, _frozen(model)
        if not address or not frozen:
            return None
        if address not in self._checksums:
            known = self._checksums.setdefault(address, {})
            with contextlib.suppress(ZooError):  # the base is gone, so the save holds everything
                read = open_base(address, model)
                for path, x in frozen.items():
                    known |= checksums(read({path: x}))[0]
        if not (paths := [path for path in frozen if self._checksums[address].get(path) == found[path]]):
            return None
        folders.pin(address)
        local = os.path.isabs(address) and not folders.is_remote(checkpoint)
        return {"address": address, "relative": os.path.relpath(address, checkpoint) if local else None, "paths": paths}


def locate(base: Mapping[str, Any], checkpoint: epath.Path) -> str:
    """Beside the checkpoint if the two were moved together, and otherwise where it was."""
    moved = base["relative"] and os.path.normpath(checkpoint / base["relative"])
    return moved if moved and os.path.exists(moved) else base["address"]


def _frozen(model: nnx.Module) -> dict[str, Any]:
    return {
        path: x.get_raw_value() for path, x in variables(model, nnx.Param).items() if x.get_metadata("frozen", False)
    }
