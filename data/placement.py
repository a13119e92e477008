"""Moving batches between hosts and devices."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from zoo.data.batch import check_ranges
from zoo.sharding.layout import Layout


def host_rows(layout: Layout, batch_size: int) -> np.ndarray:
    """The rows of a global batch that this process's devices hold, in order."""
    layout.check_batch(batch_size)
    slices = layout.batch_sharding.addressable_devices_indices_map((batch_size,)).values()
    return np.unique(np.concatenate([np.arange(batch_size)[index] for index in slices]))


def host_to_global(tree: Any, layout: Layout) -> Any:
    """Global arrays, split by rows over the batch axes, from the rows that this process's devices hold.

    With one process those are all the rows. A scalar is copied to every device. A batch's ids are checked.
    """
    if isinstance(tree, Mapping) and all(hasattr(tree.get(name), "dtype") for name in ("inputs", "targets")):
        # A user's loss may take negative targets for "ignore". The zoo's losses turn them into NaN.
        check_ranges({**tree, "targets": np.maximum(tree["targets"], 0)}, layout.lengths)
    pieces_here = len(host_rows(layout, layout.replicas))

    def place(leaf: Any) -> jax.Array:
        rows = np.asarray(leaf)
        if rows.ndim == 0:
            return jax.make_array_from_process_local_data(layout.sharding(), rows)
        shape = (len(rows) * layout.replicas // pieces_here, *rows.shape[1:])
        layout.check_batch(shape[0])
        return jax.make_array_from_process_local_data(layout.batch_sharding, rows, shape)

    return jax.tree.map(place, tree)


def from_whole(batch: Any, layout: Layout) -> Any:
    """Global arrays from a batch that every process holds in full."""
    return host_to_global(jax.tree.map(lambda x: np.asarray(x)[host_rows(layout, len(x))], dict(batch)), layout)


def global_to_host(tree: Any) -> Any:
    """Whole NumPy arrays from global ones, on every process. All processes must call it."""

    def fetch(leaf: Any) -> np.ndarray:
        if getattr(leaf, "is_fully_addressable", True):
            return np.asarray(leaf)
        return multihost_utils.process_allgather(leaf, tiled=True)

    return jax.tree.map(fetch, tree)
