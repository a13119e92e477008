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


class Flow(NamedTuple):
    """What passes between stages, and has a gradient. Each stage fills in its own layers' `extras`."""

    x: jax.Array
    extras: Any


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
        raise ZooError("schedule=1f1b needs a model that runs its layers with zoo.layers.run_stack.")

    def after(self, params: Arrays, flow: Flow, index: Any) -> tuple[jax.Array, tuple[Sums, Arrays]]:
        calls = []

        def answer(call: StackCall) -> Flow:
            calls.append(call)
            return flow

        sums, state = self._run(answer, params, index)
        if len(calls) > 1:
            raise ZooError("schedule=1f1b needs a model with one call of run_stack. Use schedule=gpipe.")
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
    outer = {path: x for path, x in params.items() if path not in inner}
    first = parts.before(params, 0)
    # Where each trained array is among the stack's, which are the very objects that the model was given.
    places = {path: next(i for i, a in enumerate(first.stacked) if a is params[path]) for path in inner}
    blank = jax.eval_shape(lambda: first.stage(first.stacked, first.x, first.args, first.key)[1])
    blank = jax.tree.map(jnp.zeros_like, blank)

    def stage(own: Arrays, stacked: list[jax.Array], flow: Flow, side: Any) -> Flow:
        me, stacked = lax.axis_index("pp"), list(stacked)
        for path, place in places.items():
            stacked[place] = own[path]
        args, key = side
        x, extras = first.stage(stacked, flow.x, args, None if key is None else jax.random.fold_in(key, me))
        return Flow(
            x, jax.tree.map(lambda a, e: lax.dynamic_update_slice_in_dim(a, e, me * len(e), 0), flow.extras, extras)
        )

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

    def packet(index: Any) -> Any:
        call = parts.before(params, index)
        return Flow(call.x, blank), (call.args, call.key)

    def add(totals: Arrays, grads: Arrays) -> Arrays:
        return {**totals, **{path: totals[path] + x for path, x in in_update_layout(layout, grads).items()}}

    def go_forward(ahead: Any, tick: Any) -> Any:
        return stages_forward(tick, packet(jnp.minimum(tick, microbatches - 1)), *ahead, first.stacked)

    def go_back(behind: Any, kept: Any, tick: Any, d_flow: Flow) -> Any:
        """A stage with no microbatch yet, or none left, gets a gradient of zero and so adds nothing."""
        passed, totals = behind
        grads, passed = stages_backward(tick, d_flow, passed, kept, first.stacked)
        index = jnp.maximum(tick - 2 * (stages - 1), 0)
        (entry,) = jax.vjp(lambda outer: parts.before({**params, **outer}, index).x, outer)[1](passed.x[0])
        return passed, add(add(totals, grads), entry)

    def both_ways(carry: Any, tick: Any) -> Any:
        ahead, (passed, totals) = go_forward(carry[0], tick), carry[1]
        flow = jax.tree.map(lambda x: x[-1], ahead[0][0])
        ending = jax.grad(
            lambda outer, flow: parts.after({**params, **outer}, flow, tick - stages + 1), (0, 1), has_aux=True
        )
        (grads, d_flow), results = ending(outer, flow)
        return (ahead, go_back((passed, add(totals, grads)), ahead[1], tick, d_flow)), results

    def copies(tree: Any, *counts: int) -> Any:
        return jax.tree.map(
            lambda x: constrain(layout, jnp.broadcast_to(x, (*counts, *np.shape(x))), (("pp",),), free=True), tree
        )

    start = packet(0)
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
