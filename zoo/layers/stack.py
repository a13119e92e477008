"""Identical blocks whose parameters are stacked along a `layers` axis, and run scanned or unrolled."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from zoo.errors import unknown
from zoo.layers.base import split_key
from zoo.sharding.variables import variables

M = TypeVar("M", bound=nnx.Module)

_named = jax.checkpoint_policies.save_only_these_names("matmul", "attention")


def _matmuls(primitive: Any, *args: Any, **params: Any) -> bool:
    # cuDNN's softmax statistics cannot be given a name from outside, so its forward kernel is matched instead.
    return primitive.name.startswith("dot_product_attention_fwd") or _named(primitive, *args, **params)


POLICIES = {"none": None, "matmuls": _matmuls, "full": jax.checkpoint_policies.nothing_saveable}


def stack(make: Callable[[nnx.Rngs], M], count: int, rngs: nnx.Rngs) -> M:
    """`count` blocks from `make`, each with its own initial values, as one block with a leading `layers` axis."""
    blocks = nnx.vmap(lambda key: make(nnx.Rngs(key)))(jax.random.split(rngs.params(), count))
    for variable in variables(blocks).values():
        axes = variable.get_metadata("out_sharding", None) or (None,) * (variable.ndim - 1)
        variable.set_metadata(out_sharding=("layers", *axes))
    return blocks


def run_stack(
    blocks: nnx.Module, x: jax.Array, *args: Any, key: jax.Array | None = None, remat: str = "none", scan: bool = True
) -> jax.Array:
    """Apply `x = block(x, *args, key)` for each layer, each with a key of its own. Blocks must not change state."""
    if remat not in POLICIES:
        raise unknown("remat policy", remat, POLICIES)
    if remat != "none":  # The recomputation gathers the weights, and the block's backward pass reuses them.
        blocks = nnx.clone(blocks)
        for variable in variables(blocks).values():
            variable.set_metadata(keep_gathered=True)
    graph, state = nnx.split(blocks)
    stacked, tree = jax.tree.flatten(state)

    def layer(x: jax.Array, arrays: list[jax.Array], key: jax.Array | None, args: tuple[Any, ...]) -> jax.Array:
        return nnx.merge(graph, jax.tree.unflatten(tree, arrays))(x, *args, key)

    apply = layer if remat == "none" else jax.checkpoint(layer, policy=POLICIES[remat], prevent_cse=not scan)
    count = len(stacked[0])
    if scan:
        keys = None if key is None else jax.random.split(key, count)
        return jax.lax.scan(lambda x, own: (apply(x, *own, args), None), x, (stacked, keys))[0]
    apply = jax.jit(apply)  # traced once for all layers
    for *arrays, own_key in zip(*map(jnp.unstack, stacked), split_key(key, count), strict=True):
        x = apply(x, arrays, own_key, args)
    return x
