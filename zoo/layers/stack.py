"""Identical blocks whose parameters are stacked along a `layers` axis, and run scanned or unrolled."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from zoo.errors import ZooError, unknown
from zoo.sharding.collectives import constrain
from zoo.sharding.layout import to_cuts
from zoo.sharding.pipeline import Stage, run_pipeline
from zoo.sharding.stages import live_places
from zoo.sharding.variables import shared_layout, variables

M = TypeVar("M", bound=nnx.Module)

MOST_UNROLLED = 12

_named = jax.checkpoint_policies.save_only_these_names("matmul", "attention")


def _matmuls(primitive: Any, *args: Any, **params: Any) -> bool:
    # cuDNN's softmax statistics cannot be given a name from outside, so its forward kernel is matched instead.
    return primitive.name.startswith("dot_product_attention_fwd") or _named(primitive, *args, **params)


POLICIES = {"none": None, "matmuls": _matmuls, "full": jax.checkpoint_policies.nothing_saveable}


class StackCall(NamedTuple):
    stage: Stage
    stacked: list[jax.Array]
    x: jax.Array
    args: Any
    key: jax.Array | None


_HOOK: contextvars.ContextVar[Callable[[StackCall], Any] | None] = contextvars.ContextVar("hook", default=None)


@contextlib.contextmanager
def intercepted(hook: Callable[[StackCall], Any]) -> Iterator[None]:
    """While a model is traced in here, `hook` gives `run_stack`'s result."""
    token = _HOOK.set(hook)
    try:
        yield
    finally:
        _HOOK.reset(token)


def compiled(method: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit` for a method that calls `run_stack`. It stands aside for a hook, which needs the caller's values."""
    jitted = jax.jit(method)
    return functools.wraps(method)(lambda *args: (method if _HOOK.get() else jitted)(*args))


def stack(make: Callable[[nnx.Rngs], M], count: int, rngs: nnx.Rngs) -> M:
    """`count` blocks from `make`, each with its own initial values, as one block with a leading `layers` axis."""
    blocks = nnx.vmap(lambda key: make(nnx.Rngs(key)))(jax.random.split(rngs.params(), count))
    for variable in variables(blocks).values():
        axes = variable.get_metadata("out_sharding", None) or (None,) * (variable.ndim - 1)
        variable.set_metadata(out_sharding=("layers", *axes), stacked=True)
    return blocks


def run_stack(
    blocks: nnx.Module,
    x: jax.Array,
    *args: Any,
    key: jax.Array | None = None,
    remat: str = "none",
    scan: bool | None = None,
) -> Any:
    """Apply `x = block(x, *args, key)` for each layer, each with a key of its own.

    If a block returns `(x, extras)`, so does this, with the layers' extras stacked. A pipeline runs the rows in
    parts and adds up the extras, so each array in `args` starts with the batch's dimension, or with 1 if it is shared.
    """
    if remat not in POLICIES:
        raise unknown("remat policy", remat, POLICIES)
    if state := variables(blocks, nnx.Not(nnx.Param)):
        raise ZooError(f"Stacked blocks may hold only parameters: changes to {next(iter(state))} would be lost.")
    scan = _scans(blocks, remat, scan)
    if remat != "none":  # The recomputation gathers the weights, and the block's backward pass reuses them.
        blocks = nnx.clone(blocks)
        for variable in variables(blocks).values():
            variable.set_metadata(keep_gathered=True)
    graph, params = nnx.split(blocks)
    stacked, tree = jax.tree.flatten(params)

    def layer(x: jax.Array, arrays: list[jax.Array], key: jax.Array | None, args: Any) -> tuple[jax.Array, Any]:
        out = nnx.merge(graph, jax.tree.unflatten(tree, arrays))(x, *args, key)
        return out if isinstance(out, tuple) else (out, None)

    apply = layer if remat == "none" else jax.checkpoint(layer, policy=POLICIES[remat], prevent_cse=not scan)
    apply = apply if scan else jax.jit(apply)  # traced once for all layers

    def stage(stacked: list[jax.Array], x: jax.Array, args: Any, key: jax.Array | None) -> tuple[jax.Array, Any]:
        keys = None if key is None else jax.random.split(key, len(stacked[0]))
        if scan:
            return jax.lax.scan(lambda x, own: apply(x, own[0], own[1], args), x, (stacked, keys))
        each = []
        for index, arrays in enumerate(zip(*map(jnp.unstack, stacked), strict=True)):
            x, own = apply(x, list(arrays), None if keys is None else keys[index], args)
            each.append(own)
        return x, jax.tree.map(lambda *parts: jnp.stack(parts), *each)

    first = next(iter(variables(blocks).values()))
    if hook := _HOOK.get():
        x, extras = hook(StackCall(stage, stacked, x, args, key))
    elif (layout := first.get_metadata("layout", None)) and layout.size("pp") > 1:
        count = first.get_metadata("microbatches", None)
        x, extras = jax.jit(lambda stacked, x: run_pipeline(layout, stage, stacked, x, args, key, count))(stacked, x)
    else:
        x, extras = stage(stacked, x, args, key)
    return x if extras is None else (x, extras)


@jax.jit
def unstack(blocks: M) -> list[M]:
    """A copy of each layer on its own, with its matrices in the compute type.

    A step for a single token only reads the weights once, so slicing or casting them there would triple its cost.
    """
    layout, (stacked, tree) = shared_layout(variables(blocks).values()), jax.tree.flatten(blocks)
    layers = []
    for x, param in zip(stacked, jax.tree.leaves(blocks, lambda node: isinstance(node, nnx.Variable)), strict=True):
        placement = param.get_metadata("placement")
        x = x.astype(layout.dtype) if x.ndim > 2 and "routes" not in placement.axes else x
        layers.append(
            [constrain(layout, x[place], to_cuts(placement.storage)[1:]) for place in live_places(layout, len(x))]
        )
    return [jax.tree.unflatten(tree, arrays) for arrays in zip(*layers, strict=True)]


def describe_stack(blocks: nnx.Module, remat: str, scan: bool | None) -> str:
    return f"{'scanned' if _scans(blocks, remat, scan) else 'unrolled'}, remat {remat}"


def _scans(blocks: nnx.Module, remat: str, asked: bool | None) -> bool:
    """Unrolled layers run faster; scanned ones compile in constant time and gather strictly one block at a time."""
    if asked is not None:
        return asked
    params = list(variables(blocks).values())
    layout = shared_layout(params)
    looped = any("expert" in p.get_metadata("out_sharding", ()) for p in params)  # slow to compile, and loops anyway
    # Unrolled, jax 0.10's CPU compiler saves little memory by remat.
    by_platform = layout.platform == "tpu" or (layout.platform == "cpu" and remat != "none")
    return params[0].shape[0] > MOST_UNROLLED or looped or layout.splits_parameters or by_platform
