"""The 1F1B schedule: each microbatch turns back as soon as it has left the last stage.

So the loss must run inside the schedule, and the model is taken apart at its `run_stack` call: tracing it up to there
gives the stack's input, and tracing it again with the stack's output put in gives the loss. All stages share that work.
A stage keeps only its inputs, for at most 2p - 1 microbatches, and runs forward again on the way back.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P

from zoo.data.batch import Batch
from zoo.errors import ZooError
from zoo.layers.stack import StackCall, intercepted
from zoo.sharding.collectives import constrain, cut_rows, token_cuts
from zoo.sharding.layout import Layout
from zoo.sharding.stages import on_stages, pass_on
from zoo.sharding.variables import is_key
from zoo.training.gradients import Arrays, Forward, Sums, in_update_layout

ONE_STACK = "schedule=1f1b needs a model that runs all its layers in one call of run_stack. Use schedule=gpipe."


class Flow(NamedTuple):
    """What passes between stages, and has a gradient. Each stage fills in its own layers' `extras`."""

    x: jax.Array
    extras: Any
    args: dict[int, jax.Array]  # the blocks' other arguments that are floats, by their place among the leaves


class _Reached(Exception):
    def __init__(self, call: StackCall) -> None:
        self.call = call


class _Parts:
    """The model before, in and after its stack, for microbatch number `index`."""

    def __init__(self, forward: Forward, frozen: Arrays, state: Arrays, batches: Batch) -> None:
        self._forward, self._frozen, self._state, self._batches = forward, frozen, state, batches

    def before(self, params: Arrays, index: Any) -> StackCall:
        def stop(call: StackCall) -> Any:
            raise _Reached(call)

        try:
            self._run(stop, params, index)
        except _Reached as reached:
            return reached.call
        raise ZooError(ONE_STACK)

    def after(self, params: Arrays, flow: Flow, index: Any) -> tuple[jax.Array, tuple[Sums, Arrays]]:
        calls = []

        def answer(call: StackCall) -> Any:
            calls.append(call)
            return flow.x, flow.extras

        sums, state = self._run(answer, params, index)
        if len(calls) > 1:
            raise ZooError(ONE_STACK)
        return sums.loss, (sums, {path: x if is_key(x) else state[path] for path, x in self._state.items()})

    def _run(self, hook: Any, params: Arrays, index: Any) -> tuple[Sums, Arrays]:
        fold = jnp.vectorize(jax.random.fold_in)
        state = {path: fold(x, index) if is_key(x) else x for path, x in self._state.items()}
        batch = jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, keepdims=False), self._batches)
        with intercepted(hook):
            return self._forward({**self._frozen, **params}, state, batch)


def accumulate(
    forward: Forward, layout: Layout, microbatches: int, frozen: Arrays, params: Arrays, state: Arrays, batch: Batch
) -> tuple[Arrays, Sums, Arrays]:
    """What `gradients.accumulate` gives, in p - 1 ticks forward, m both ways and p - 1 backward."""
    stages, inner = layout.size("pp"), {path for path in params if "layers" in layout.params[path].axes}
    depth = 2 * stages - 1
    parts = _Parts(forward, frozen, state, jax.tree.map(lambda x: cut_rows(layout, x, microbatches), batch))
    first = parts.before(params, 0)
    # Where each trained array is among the stack's, which are the very objects that the model was given.
    places = {path: i for path in inner for i, a in enumerate(first.stacked) if a is params[path]}
    if len(places) < len(inner):
        raise ZooError(ONE_STACK)
    leaves, structure = jax.tree.flatten(first.args)
    blank = jax.eval_shape(lambda: first.stage(first.stacked, first.x, first.args, first.key)[1])
    blank = jax.tree.map(jnp.zeros_like, blank)

    def stage(own: Arrays, stacked: list[jax.Array], flow: Flow, side: Any) -> Flow:
        me, stacked = lax.axis_index("pp"), list(stacked)
        for path, place in places.items():
            stacked[place] = own[path]
        arrays, key = {**flow.args, **side[0]}, None if side[1] is None else jax.random.fold_in(side[1], me)
        x, extras = first.stage(
            stacked, flow.x, jax.tree.unflatten(structure, [arrays.get(*pair) for pair in enumerate(leaves)]), key
        )
        extras = jax.tree.map(lambda a, e: lax.dynamic_update_slice_in_dim(a, e, me * len(e), 0), flow.extras, extras)
        return Flow(x, extras, flow.args)

    def arrive(end: int, new: Any, passed: Any, step: int) -> Any:
        pick = functools.partial(jnp.where, lax.axis_index("pp") == end)
        flow, *side = jax.tree.map(pick, new, pass_on(_own(passed), step))
        return flow._replace(x=constrain(layout, flow.x, token_cuts(layout, flow.x.shape[:2]))), *side

    @functools.partial(on_stages, layout, in_specs=(P(), P(), P("pp"), P("pp"), P("pp")), out_specs=P("pp"))
    def stages_forward(tick: Any, new: Any, passed: Any, kept: Any, stacked: Any) -> Any:
        flow, side = packet = arrive(0, new, passed, 1)
        kept = jax.tree.map(lambda a, x: lax.dynamic_update_index_in_dim(a, x, tick % depth, 0), _own(kept), packet)
        return _shared(((stage({path: stacked[i] for path, i in places.items()}, stacked, flow, side), side), kept))

    @functools.partial(on_stages, layout, in_specs=(P(), P(), P("pp"), P("pp"), P("pp")), out_specs=P("pp"))
    def stages_backward(tick: Any, new: Any, passed: Any, kept: Any, stacked: Any) -> Any:
        slot = (tick - 2 * (stages - 1 - lax.axis_index("pp"))) % depth
        flow, side = jax.tree.map(lambda a: lax.dynamic_index_in_dim(a, slot, keepdims=False), _own(kept))
        own = {path: stacked[i] for path, i in places.items()}
        back = jax.vjp(lambda own, flow: stage(own, stacked, flow, side), own, flow)[1]
        grads, d_flow = back(*arrive(stages - 1, (new,), (passed,), -1))
        return grads, _shared(d_flow)

    def packet(params: Arrays, index: Any) -> Any:
        call = parts.before(params, index)
        arrays = {i: x for i, x in enumerate(jax.tree.leaves(call.args)) if isinstance(x, jax.Array)}
        floats = {i: arrays.pop(i) for i, x in list(arrays.items()) if jnp.issubdtype(x.dtype, jnp.inexact)}
        return Flow(call.x, blank, floats), (arrays, call.key)

    def add(totals: Arrays, grads: Arrays) -> Arrays:
        return {**totals, **{path: totals[path] + x for path, x in in_update_layout(layout, grads).items()}}

    def go_forward(ahead: Any, tick: Any) -> Any:
        return stages_forward(tick, packet(params, jnp.minimum(tick, microbatches - 1)), *ahead, first.stacked)

    def go_back(behind: Any, kept: Any, tick: Any, d_flow: Flow) -> Any:
        """A stage with no microbatch yet, or none left, gets a gradient of zero and so adds nothing."""
        passed, totals = behind
        grads, passed = stages_backward(tick, d_flow, passed, kept, first.stacked)
        index = jnp.maximum(tick - 2 * (stages - 1), 0)
        (entry,) = jax.vjp(lambda params: packet(params, index)[0], params)[1](_own(passed))
        return passed, add(add(totals, grads), entry)

    def both_ways(carry: Any, tick: Any) -> Any:
        ahead, (passed, totals) = go_forward(carry[0], tick), carry[1]
        flow = jax.tree.map(lambda x: x[-1], ahead[0][0])
        (grads, d_flow), results = jax.grad(parts.after, (0, 1), has_aux=True)(params, flow, tick - stages + 1)
        return (ahead, go_back((passed, add(totals, grads)), ahead[1], tick, d_flow)), results

    def copies(tree: Any, *counts: int) -> Any:
        return jax.tree.map(
            lambda x: constrain(layout, jnp.broadcast_to(x, (*counts, *np.shape(x))), (("pp",),), free=True), tree
        )

    start = packet(params, 0)
    nothing, ticks = jax.tree.map(jnp.zeros_like, start[0]), np.arange(microbatches + 2 * stages - 2)
    filling, steady, draining = np.split(ticks, [stages - 1, microbatches + stages - 1])
    ahead = copies(start, stages), copies(start, stages, depth)
    behind = copies(nothing, stages), in_update_layout(layout, jax.tree.map(jnp.zeros_like, params))
    ahead, _ = lax.scan(lambda ahead, tick: (go_forward(ahead, tick), None), ahead, filling)
    (ahead, behind), (sums, states) = lax.scan(both_ways, (ahead, behind), steady)
    (_, grads), _ = lax.scan(lambda behind, tick: (go_back(behind, ahead[1], tick, nothing), None), behind, draining)
    return grads, jax.tree.map(lambda x: x.sum(0), sums), jax.tree.map(lambda x: x[-1], states)


def _own(tree: Any) -> Any:
    return jax.tree.map(lambda x: x[0], tree)


def _shared(tree: Any) -> Any:
    return jax.tree.map(lambda x: x[None], tree)
