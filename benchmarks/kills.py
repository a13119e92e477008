"""Kill a run again and again, at seeded random moments, and compare its end with an unbroken run's.

Half of the kills wait for a save or a deletion to be under way. Exits with 1 if anything differs.
"""

import argparse
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from flax import nnx

import zoo


def start(out: Path, steps: int, simulate: str) -> subprocess.Popen:
    flags = f"--preset fsdp --simulate {simulate} --steps {steps} --save-every 3 --keep 2 --batch-size 8"
    model = "--set layers=2 width=64 seq_len=32 dropout=0.1"
    command = [sys.executable, "-m", "zoo", "train", "--out", out, *flags.split(), *model.split()]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL)


def under_way(out: Path) -> set[str]:
    return {path.name for path in out.glob("checkpoints/*") if not path.name.isdecimal()}


def modified(path: Path) -> int:
    return path.stat().st_mtime_ns if path.exists() else 0


def kill(run: subprocess.Popen, out: Path, rng: random.Random) -> str:
    """Returns what the run was doing."""
    aim = rng.choice(["start", "step", "step", "save", "save", "prune"])
    begun = modified(out / "config.json")

    def wait_for(condition, seconds=float("inf")):
        deadline = time.monotonic() + seconds
        while run.poll() is None and time.monotonic() < deadline and not condition():
            time.sleep(0.0005)

    if aim != "start":
        wait_for(lambda: modified(out / "config.json") != begun)
        begun = modified(out / "metrics.jsonl")
        wait_for(lambda: modified(out / "metrics.jsonl") != begun)
    left = under_way(out)
    if aim == "save":
        wait_for(lambda: under_way(out) - left)
    if aim == "prune":
        wait_for(lambda: any("deleting" in name for name in under_way(out) - left), seconds=5)
    wait_for(lambda: False, rng.uniform(0, {"start": 6, "step": 2.5, "save": 0.4, "prune": 0}[aim]))
    run.kill()
    if run.wait() != -signal.SIGKILL:
        sys.exit(f"A restart ended by itself, with status {run.returncode}.")
    names = under_way(out) - left
    return "pruning" if any("deleting" in name for name in names) else "saving" if names else "elsewhere"


def results(out: Path) -> tuple[dict, list]:
    rows = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    weights = {path: np.asarray(x[...]).tobytes() for path, x in nnx.to_flat_state(nnx.state(zoo.load(out), nnx.Param))}
    return weights, [(row["step"], row["loss"]) for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--simulate", default="2")
    args = parser.parse_args()
    rng = random.Random(args.seed)
    steps = 30 + 12 * args.kills
    with tempfile.TemporaryDirectory() as scratch:
        whole = Path(scratch, "whole")
        broken = Path(scratch, "broken")
        if start(whole, steps, args.simulate).wait():
            sys.exit("The unbroken run failed.")
        places = [kill(start(broken, steps, args.simulate), broken, rng) for _ in range(args.kills)]
        print(f"{args.kills} kills:", ", ".join(f"{places.count(place)} {place}" for place in sorted(set(places))))
        if start(broken, steps, args.simulate).wait():
            sys.exit("The last restart failed.")
        if results(broken) != results(whole):
            sys.exit("The weights or the losses differ from the unbroken run's.")
        print(f"After {steps} steps, the weights and every loss equal the unbroken run's bit for bit.")


if __name__ == "__main__":
    main()
