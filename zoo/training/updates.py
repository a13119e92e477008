"""An optimizer's update, with its state where the layout wants it: perhaps on the host, perhaps with master weights."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from zoo.sharding.layout import Layout
from zoo.sharding.stages import live_places
from zoo.sharding.variables import path_of
from zoo.training.gradients import Arrays, in_update_layout


class WithMaster(NamedTuple):
    """The state of an optimizer for bfloat16 weights: their float32 values, by path, and Optax's own state."""

    master: Arrays
    inner: optax.OptState


def split_state(state: Any) -> tuple[Arrays, optax.OptState]:
    return state if isinstance(state, WithMaster) else ({}, state)


def join_state(master: Arrays, inner: optax.OptState) -> Any:
    """Without master weights, the state is Optax's own."""
    return WithMaster(master, inner) if master else inner


def with_edits(master: Arrays, params: Arrays, narrow: Any) -> tuple[Arrays, Arrays]:
    """Both, after `params` were edited. A number that was left as it was keeps the digits that only `master` has."""
    master = jax.device_put(master, jax.memory.Space.Device)
    # Without the barrier, a compiler may drop the pair of casts.
    rounded = jax.lax.optimization_barrier({path: x.astype(narrow) for path, x in master.items()})
    master = {path: jnp.where(rounded[path] == x, master[path], x).astype(jnp.float32) for path, x in params.items()}
    return master, {path: x.astype(narrow) for path, x in master.items()}


class Updater:
    """`as_tree` gives arrays the structure that `nnx.Optimizer` would hand the transformation."""

    def __init__(
        self,
        tx: optax.GradientTransformation,
        layout: Layout,
        as_tree: Callable[[Arrays], Any],
        frozen_layers: Mapping[str, Sequence[int]],
    ) -> None:
        self._tx = optax.with_extra_args_support(tx)  # some, like reduce_on_plateau, want the loss
        self._layout = layout
        self._as_tree = lambda arrays: as_tree(in_update_layout(layout, arrays))
        self._trains = {path: _trained_layers(layout, path, layers) for path, layers in frozen_layers.items()}

    def without_frozen_layers(self, arrays: Arrays, instead: Arrays | None = None) -> Arrays:
        """Where only some layers of a stack train, the others get zeros, or what `instead` has."""
        masked = {p: jnp.where(trains, arrays[p], instead[p] if instead else 0) for p, trains in self._trains.items()}
        return {**arrays, **masked}

    def init(self, params: Arrays) -> Any:
        master = in_update_layout(self._layout, widened(self._layout, params))
        inner = self._tx.init(self._as_tree({**params, **master}))
        return join_state(master, inner)

    def update(
        self, grads: Arrays, state: Any, params: Arrays, loss: jax.Array, finite: jax.Array
    ) -> tuple[Arrays, Any]:
        """Unless `finite`, nothing changes."""
        state = jax.device_put(state, jax.memory.Space.Device) if self._layout.offload else state
        master, inner = split_state(state)
        # Added up in the update layout, so that what is gathered back is the new weights and nothing more.
        shards = self._as_tree({**params, **master})
        updates, new_inner = self._tx.update(self._as_tree(grads), inner, shards, value=loss)
        new = optax.apply_updates(shards, updates), new_inner
        shards, inner = jax.tree.map(lambda new, old: jnp.where(finite, new, old), new, (shards, inner))
        exact = {path_of(keys): x for keys, x in jax.tree.leaves_with_path(shards)}
        exact = self.without_frozen_layers(exact, instead={**params, **master})  # or they would decay
        stored = in_update_layout(self._layout, {path: x.astype(params[path].dtype) for path, x in exact.items()})
        return stored, join_state({path: exact[path] for path in master}, inner)


def _trained_layers(layout: Layout, path: str, frozen: Sequence[int]) -> np.ndarray:
    """A mask over the live array, which broadcasts."""
    placement = layout.params[path]
    depth = placement.shape[0]
    places = live_places(layout, depth)[list(frozen)] if placement.pipelined else frozen
    return np.isin(np.arange(depth), places, invert=True).reshape(depth, *[1] * (len(placement.shape) - 1))


def widened(layout: Layout, params: Arrays) -> Arrays:
    """In float32, those that `param_dtype` has narrowed."""
    narrow = layout.param_dtype != "float32"
    return {path: x.astype(jnp.float32) for path, x in params.items() if narrow and x.dtype == layout.param_dtype}
