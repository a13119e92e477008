"""The GPipe and interleaved schedules: microbatches go forward through the stages, and autodiff brings them back."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from zoo.errors import ZooError
from zoo.sharding.collectives import constrain, cut_rows, dividing, join_rows, live, token_cuts
from zoo.sharding.layout import Layout
from zoo.sharding.stages import last_tick, on_stages, pass_on, task

# From some layers' stacked arrays, x, the other arguments, a key and the number of that piece of the stack, to x and
# those layers' stacked extras.
Stage = Callable[[list[jax.Array], jax.Array, Any, jax.Array | None, Any], tuple[jax.Array, Any]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ByRow:
    """Marks a block's extra that starts with the batch's dimension. A pipeline joins these, and adds up the others."""

    array: jax.Array


def _is_by_row(extra: Any) -> bool:
    return isinstance(extra, ByRow)


def run_pipeline(
    layout: Layout, stage: Stage, stacked: list[jax.Array], x: jax.Array, args: Any, key: Any, microbatches: int | None
) -> tuple[jax.Array, Any]:
    """What `stage` gives for all layers and rows at once."""
    stages = layout.size("pp")
    chunks = layout.chunks
    rows = len(x)
    per_replica, uneven = divmod(rows, layout.size(*live(layout, layout.batch_axes)))
    count = 1 if uneven else math.gcd(per_replica, microbatches or stages)
    ticks = np.arange(last_tick(layout, count - 1) + 1)
    leaves, tree = jax.tree.flatten(args)
    _check_arguments(leaves, x)
    by_row = {i: cut_rows(layout, a, count) for i, a in enumerate(leaves) if np.shape(a)[:1] == (rows,)}
    whole = {i: a for i, a in enumerate(leaves) if i not in by_row and isinstance(a, jax.Array)}

    def local(stacked: list[jax.Array], xs: jax.Array, by_row: Any, whole: Any, key: Any) -> tuple[jax.Array, Any]:
        me = lax.axis_index("pp")
        stacked = [a.reshape(chunks, -1, *a.shape[1:]) for a in stacked]

        def work(x: jax.Array, microbatch: jax.Array, chunk: Any) -> tuple[jax.Array, Any]:
            own = {**whole, **{i: lax.dynamic_index_in_dim(a, microbatch, keepdims=False) for i, a in by_row.items()}}
            own_args = jax.tree.unflatten(tree, [own.get(i, a) for i, a in enumerate(leaves)])
            own_key = None if key is None else jax.random.fold_in(key, (microbatch * chunks + chunk) * stages + me)
            layers = [lax.dynamic_index_in_dim(a, chunk, keepdims=False) for a in stacked]
            return stage(layers, x, own_args, own_key, chunk * stages + me)

        def tick(previous: jax.Array, now: Any) -> tuple[jax.Array, Any]:
            number, entering = now
            microbatch, chunk = task(layout, number, me)
            x = jnp.where((me == 0) & (chunk == 0), entering, pass_on(previous))
            x = constrain(layout, x, token_cuts(layout, x.shape[:2]))
            if chunks == 1:
                y, extras = work(x, microbatch, 0)
            else:  # or the backward pass would keep a copy of the chunk's weights for every tick
                y, extras = jax.checkpoint(work, policy=_all_but_slices, prevent_cse=False)(x, microbatch, chunk)
            return y, (y, extras)

        # An idle stage works on real rows too, which cannot give a NaN where the others do not.
        entering = xs[np.minimum(task(layout, ticks, 0)[0], count - 1)]
        _, (ys, extras) = lax.scan(tick, xs[0], (ticks, entering))
        last = last_tick(layout, np.arange(count))
        # For each of this stage's chunks and each microbatch, the tick at which it did that work.
        busy = last + (np.arange(chunks)[:, None] * stages - chunks * stages + 1) + me

        def collect(extra: Any) -> Any:
            return ByRow(extra.array[busy].swapaxes(1, 2)) if _is_by_row(extra) else extra[busy].sum(1)

        return ys[last][None], jax.tree.map(collect, extras, is_leaf=_is_by_row)

    def by_layer(extra: Any) -> Any:
        merged = jax.tree.map(lambda e: e.reshape(-1, *e.shape[2:]), extra)
        return ByRow(jax.vmap(lambda parts: join_rows(layout, parts))(merged.array)) if _is_by_row(extra) else merged

    run = on_stages(layout, local, (P("pp"), P(), P(), P(), P()), (P("pp"), P(None, "pp")))
    ys, extras = run(stacked, cut_rows(layout, x, count), by_row, whole, key)
    # Every stage gets the last one's rows, and then keeps its share. XLA cannot do both in one move.
    cuts = ((), dividing(layout, ys.shape[2], layout.batch_axes), token_cuts(layout, x.shape)[1])
    return join_rows(layout, constrain(layout, ys[-1], cuts)), jax.tree.map(by_layer, extras, is_leaf=_is_by_row)


def _check_arguments(arguments: list[Any], x: jax.Array) -> None:
    rows = len(x)
    for shape in filter(None, map(np.shape, arguments)):
        by_position = rows == x.shape[1] and shape[1:2] not in ((1,), (rows,))  # it could be either
        if shape[0] != 1 and (shape[0] != rows or by_position):
            raise ZooError(
                f"A pipeline cannot tell how to cut run_stack's argument of shape {shape} for x of {x.shape}. Make it "
                "[1, ...] if all rows share it, and otherwise [batch, seq, ...] or [batch, 1, ...]."
            )


def _all_but_slices(primitive: Any, *_: Any, **__: Any) -> bool:
    return primitive.name not in ("dynamic_slice", "squeeze", "slice", "split", "unstack")
