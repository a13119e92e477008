"""Which record comes at each place of an endless stream, with no table and no state.

A resumed run relies on this staying as it is. Grain's shuffle would do, but it takes one index at a time, which cost
more than reading the batch.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import grain
import numpy as np

ROUNDS = 4
ROUNDS_IF_SMALL = 16  # in a small square, few rounds leave neighbours together
SMALL = 2**16
GOLDEN = np.uint64(0x9E3779B97F4A7C15)
MIXER = np.uint64(0xBF58476D1CE4E5B9)
LONGEST = 2**50  # places in one source


class Shuffled:
    """Records are numbered through sources of these `counts`. Each is shuffled anew in each of its own epochs."""

    def __init__(self, counts: Sequence[int], shares: Sequence[float], seed: int) -> None:
        self._counts = counts
        self._starts = [0, *itertools.accumulate(counts)]
        self._seed = seed
        streams = [grain.MapDataset.range(n * LONGEST, (n + 1) * LONGEST) for n in range(len(counts))]
        self._mix = grain.MapDataset.mix(streams, shares) if len(counts) > 1 else None

    def __call__(self, places: np.ndarray) -> np.ndarray:
        if self._mix is None:
            return shuffle(places, self._counts[0], self._seed)
        sources, places = np.divmod([self._mix[place] for place in places.tolist()], LONGEST)
        for source in np.unique(sources).tolist():
            own = sources == source
            places[own] = self._starts[source] + shuffle(places[own], self._counts[source], self._seed + (source << 32))
        return places


def shuffle(places: np.ndarray, count: int, seed: int) -> np.ndarray:
    """A Feistel network permutes the smallest square that holds `count`; what lands outside goes through again."""
    side = np.uint64(math.isqrt(count - 1) + 1)
    (epochs, numbers) = np.divmod(places.astype(np.uint64), np.uint64(count))
    keys = _hash(_round_keys(seed, ROUNDS_IF_SMALL if count < SMALL else ROUNDS) + epochs)
    waiting = np.arange(len(places))
    while len(waiting):
        left, right = np.divmod(numbers[waiting], side)
        for key in keys[:, waiting]:
            left, right = right, (left + (_hash(right + key) >> np.uint64(1))) % side
        numbers[waiting] = left * side + right
        waiting = waiting[numbers[waiting] >= count]
    return numbers.astype(np.int64)


@functools.cache
def _round_keys(seed: int, rounds: int) -> np.ndarray:
    return _hash(_hash(np.full((rounds, 1), seed, np.uint64)) + np.arange(1, rounds + 1, dtype=np.uint64)[:, None])


def _hash(x: np.ndarray) -> np.ndarray:
    x = x * GOLDEN
    x = (x ^ x >> np.uint64(31)) * MIXER
    return x ^ x >> np.uint64(29)
