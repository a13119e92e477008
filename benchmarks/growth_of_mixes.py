"""How the time to open a mix grows with the ratio of its weights.

python benchmarks/growth_of_mixes.py     target: ten times the ratio takes at most twice the time
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import zoo

MOST_GROWTH = 2
ROUNDS = 5


def opening_a_mix(size: int) -> float:
    """Seconds of CPU until the first batch of a mix of `size` to 1, and of a branch from its step 1,000."""
    layout = zoo.layout_of(zoo.load("gpt-nano", layers=1, width=4))
    with tempfile.TemporaryDirectory() as scratch:
        weights = {Path(scratch, "common.bin"): size, Path(scratch, "rare.bin"): 1}
        for seed, path in enumerate(weights):
            np.random.default_rng(seed).integers(256, size=10_000).astype("<u2").tofile(path)
        times = []
        for _ in range(ROUNDS):
            start = time.process_time()
            batches = zoo.data.text(weights, layout, seq_len=16, batch_size=8)
            batches.peek()
            batches.branch_from({**batches.get_state(), "step": 1000})
            batches.peek()
            times.append(time.process_time() - start)
    return min(times)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="a small size, only to see that it runs")
    args = parser.parse_args()
    size = 10 if args.tiny else 100_000
    small, large = opening_a_mix(size), opening_a_mix(10 * size)
    print(f"{size:,} to 1: {small * 1e3:.1f} ms; {10 * size:,} to 1: {large * 1e3:.1f} ms; ratio {large / small:.2f}")
    sys.exit(None if args.tiny or large <= MOST_GROWTH * small else f"Missed {MOST_GROWTH} times.")
