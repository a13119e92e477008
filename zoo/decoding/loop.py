"""The compiled part of generation: reading the prompts, and the loop that adds a token at a time."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from zoo.decoding.sampling import Sampler
from zoo.layers.cache import Cache
from zoo.layers.stack import unstack
from zoo.sharding.collectives import constrain
from zoo.sharding.layout import Layout
from zoo.sharding.variables import layout_of

BUCKET = 64  # lengths are rounded up, so that similar requests share a compiled program
NONE = -1


class Rows(NamedTuple):
    """For each row: its first slot, how many tokens it may add, how many it has before these, and its random key."""

    first: Any
    budget: Any
    before: Any
    seeds: Any


class State(NamedTuple):
    tokens: jax.Array  # [batch, slots]; NONE after a row's end
    slot: jax.Array  # of the latest token, which the caches do not hold yet
    live: jax.Array
    caches: list[Cache]


class Decoding:
    def __init__(self, model: Any, sampler: Sampler, stops: Sequence[int], seed: int, vocab_size: int) -> None:
        self._model, self.layout, self._seed = model, layout_of(model), seed
        self._blocks = unstack(model.blocks)
        self._settings = self.layout, sampler, tuple(stops), vocab_size

    def run(
        self, prompts: Sequence[Sequence[int]], budgets: Sequence[int], before: Sequence[int], stride: int | None
    ) -> Iterator[list[list[int]]]:
        """Each row's new tokens, `stride` at a time or all at once. A row ends with a stop token, or its budget."""
        count, longest = len(prompts), max(map(len, prompts))
        size, width = _up(count, self.layout.replicas), _up(longest, 16 if longest < BUCKET else BUCKET)
        ids, numbers = np.zeros((size, width), np.int32), np.zeros((4, size), np.int32)
        for row, prompt in enumerate(prompts):
            ids[row, width - len(prompt) :] = prompt
            numbers[:, row] = width - len(prompt), budgets[row], before[row], row
        rows, slots, seed = Rows(*numbers), _up(width + max(budgets), BUCKET), np.uint32(self._seed)
        state, read = _begin(self._settings, slots, self._model, self._blocks, ids, rows, seed), width
        while True:
            until = np.int32(read + stride - 1 if stride else slots)
            state = _go_on(self._settings, self._model, self._blocks, state, rows, seed, np.int32(width), until)
            tokens, slot, live = jax.device_get(state[:3])
            yield [row[row != NONE].tolist() for row in tokens[:count, read : slot + 1]]
            read = int(slot) + 1
            if not live.any():
                return


Settings = tuple[Layout, Sampler, tuple[int, ...], int]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _begin(
    settings: Settings, slots: int, model: Any, blocks: Any, ids: jax.Array, rows: Rows, seed: jax.Array
) -> State:
    logits, caches = model._begin(blocks, ids, rows.first, slots)
    state = State(jnp.full((len(ids), slots), NONE), jnp.int32(ids.shape[1] - 1), rows.budget > 0, caches)
    return _append(settings, state, logits, rows, seed, ids.shape[1])


@functools.partial(jax.jit, static_argnums=0, donate_argnums=3)
def _go_on(
    settings: Settings, model: Any, blocks: Any, state: State, rows: Rows, seed: jax.Array, width: Any, until: Any
) -> State:
    def step(state: State) -> State:
        logits, caches = model._extend(blocks, state.tokens[:, state.slot], state.caches, rows.first, state.slot)
        return _append(settings, state._replace(caches=caches), logits, rows, seed, width)

    return _on_every_host(settings[0], lax.while_loop(lambda s: s.live.any() & (s.slot < until), step, state))


def _append(settings: Settings, state: State, logits: jax.Array, rows: Rows, seed: jax.Array, width: Any) -> State:
    layout, sampler, stops, vocab_size = settings
    slot = state.slot + 1
    count = slot - width + 1

    def choose(logits: jax.Array, row: jax.Array, index: jax.Array) -> jax.Array:
        return sampler(logits[:vocab_size], jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), row), index))

    chosen = jax.vmap(choose)(constrain(layout, logits, (layout.batch_axes, ())), rows.seeds, rows.before + count)
    tokens = state.tokens.at[:, slot].set(jnp.where(state.live, chosen, NONE))
    live = state.live & ~jnp.isin(chosen, np.array(stops, np.int32)) & (count < rows.budget)
    return _on_every_host(layout, State(tokens, slot, live, state.caches))


def _on_every_host(layout: Layout, state: State) -> State:
    tokens, slot, live = (constrain(layout, x, ()) for x in state[:3])
    return State(tokens, slot, live, state.caches)


def _up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
