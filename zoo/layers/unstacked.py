"""A stack as separate layers, for decoding.

A step for a single token only reads the weights once, so slicing or casting them there would triple its cost.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from zoo.layers.cache import DecodingStep, decoding, decoding_step
from zoo.layers.loops import Settings, with_settings
from zoo.sharding.collectives import constrain
from zoo.sharding.layout import to_cuts
from zoo.sharding.stages import live_places
from zoo.sharding.traits import traits_of
from zoo.sharding.variables import placement_of, shared_layout, variables


class Unstacked(nnx.Module):
    """A copy of each layer on its own, with its matrices in the compute type. `run_stack` takes it for the stack."""

    def __init__(self, blocks: nnx.Module, settings: Sequence[Settings]) -> None:
        self.layers = nnx.List(map(with_settings, _separate(blocks), settings))

    def run(self, x: jax.Array, args: tuple[Any, ...], every_layer: bool) -> Any:
        step = decoding_step()
        assert step is not None

        @jax.jit  # traced once for all layers of a kind
        def apply(block: Any, x: jax.Array, own: DecodingStep) -> tuple[Any, list[Any]]:
            with decoding(own):
                return block(x, *args, None), own.kept

        outputs = []
        extras = []
        for block in self.layers:
            out, kept = apply(block, x, dataclasses.replace(step, past=step.recall(), kept=[]))
            step.keep(kept)
            x, own = out if isinstance(out, tuple) else (out, None)
            outputs.append(x)
            extras.append(own)
        x = jnp.stack(outputs) if every_layer else x
        return x if extras[0] is None else (x, jax.tree.map(lambda *parts: jnp.stack(parts), *extras))


@jax.jit
def _separate(blocks: nnx.Module) -> list[nnx.Module]:
    layout = shared_layout(variables(blocks).values())
    stacked, tree = jax.tree.flatten(blocks)
    params = jax.tree.leaves(blocks, lambda node: isinstance(node, nnx.Variable))
    layers = []
    for x, param in zip(stacked, params, strict=True):
        placement = placement_of(param)
        if traits_of(param).gathered_in_layer and not placement.role.needs_float32:
            x = x.astype(layout.dtype)
        places = live_places(layout, len(x)) if placement.pipelined else range(len(x))
        layers.append([constrain(layout, x[place], to_cuts(placement.storage)[1:]) for place in places])
    return [jax.tree.unflatten(tree, arrays) for arrays in zip(*layers, strict=True)]
