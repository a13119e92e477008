"""Chats at size: the first and the second start, their memory, the packing, and the time for more turns."""

import argparse
import json
import os
import pydoc_data.topics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from reading import peak

import zoo

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEQ_LEN = 1024
BATCH = 64
MOST_SECONDS = 3  # for the second start on 500,000 chats
MOST_GROWTH = 1.2  # of the peak memory at ten times the chats, and of the time for a turn at ten times the turns
LEAST_FILL = 0.97


def write_chats(file: Path, count: int, turns: int | None = None) -> None:
    """Of one to three turns. A question has a median of 100 characters and an answer 300, log-normally."""
    text = " ".join(pydoc_data.topics.topics.values())
    rng = np.random.default_rng(0)
    with file.open("w") as out:
        for _ in range(count):
            sizes = rng.lognormal(np.log([100, 300] * (turns or rng.integers(1, 4))), 0.8).astype(int) + 1
            starts = rng.integers(len(text) // 2, size=len(sizes))
            messages = [
                {"role": "assistant" if index % 2 else "user", "content": text[start : start + size]}
                for index, (start, size) in enumerate(zip(starts, sizes, strict=True))
            ]
            out.write(json.dumps({"messages": messages}) + "\n")


def start(file: Path) -> None:
    """From the call, with the tokenizer still to load, to the first training and validation batches on the device."""
    layout = zoo.layout_of(zoo.load("gpt-nano", layers=1, width=4, vocab_size=49152))
    text = zoo.data.text
    began = time.perf_counter()
    splits = [
        text(file, layout, seq_len=SEQ_LEN, batch_size=BATCH, tokenizer=TOKENIZER, split=split)
        for split in ("train", "val")
    ]
    first, _ = jax.block_until_ready([next(batches) for batches in splits])
    result = {"seconds": time.perf_counter() - began, "peak": peak()}
    fill = np.mean([np.asarray(batch["segments"]) > 0 for batch in (first, *(next(splits[0]) for _ in range(20)))])
    print(json.dumps({**result, "fill": fill}))


def started(file: Path) -> dict[str, float]:
    environment = {**os.environ, "ZOO_CACHE": str(file.parent / "cache")}
    command = [sys.executable, __file__, "--start", file]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, env=environment).stdout)


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def sizes(folder: Path, most: int) -> None:
    results = []
    for count in (most // 10, most):
        write_chats(file := folder / f"{count}.jsonl", count)
        first, second = started(file), started(file)
        results.append((first, second))
        print(
            f"{count:,} chats, {file.stat().st_size / 1e6:,.0f} MB: first start {first['seconds']:.1f} s and "
            f"{first['peak']:.0f} MB, second {second['seconds']:.2f} s and {second['peak']:.0f} MB; "
            f"rows {second['fill']:.2%} full"
        )
    growth = max(large["peak"] / small["peak"] for small, large in zip(*results, strict=True))
    print(f"second start under {MOST_SECONDS} s: {verdict(second['seconds'] < MOST_SECONDS)}")
    print(f"peak memory at ten times the chats: {growth:.2f}, {verdict(growth <= MOST_GROWTH)}")
    print(f"rows at least {LEAST_FILL:.0%} full: {verdict(second['fill'] >= LEAST_FILL)}")


def turns(folder: Path, total: int) -> None:
    tokenizer = zoo.data.Tokenizer.load(TOKENIZER)
    costs = []
    for count in (10, 100, 1000):
        write_chats(file := folder / f"turns-{count}.jsonl", total // count, count)
        began = time.perf_counter()
        zoo.data.prepare(file, folder / f"turns-{count}", tokenizer)
        costs.append((time.perf_counter() - began) / total)
        print(f"chats of {count:,} turns: {costs[-1] * 1e6:.0f} microseconds a turn")
    print(f"time linear in the turns: {verdict(max(costs[1:]) <= MOST_GROWTH * costs[0])}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", type=int, default=500_000, help="it is compared with a tenth as many")
    parser.add_argument("--turns", type=int, default=20_000, help="in all, for each length of chat")
    parser.add_argument("--start", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.start:
        start(args.start)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            turns(Path(scratch), args.turns)
            sizes(Path(scratch), args.chats)
