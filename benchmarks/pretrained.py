"""The memory that loading a pretrained model takes, and decoding speed against transformers on the same CPU."""

import argparse
import resource
import statistics
import time

import jax
import numpy as np

import zoo

TOKENS = 64


def memory(name: str) -> None:
    def peak() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    load = zoo.load
    jax.numpy.zeros(()).block_until_ready()
    idle = peak()
    model = load(name, "fsdp", pretrained=True)
    extra = peak() - idle
    weights = 4 * zoo.layout_of(model).parameters
    print(f"{extra / 1e6:.0f} MB above idle for {weights / 1e6:.0f} MB of weights: {extra / weights:.2f} times")


def decoding(name: str, rows: int, rounds: int) -> None:
    import torch
    import transformers

    model = zoo.load(name, pretrained=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(model.tokenizer.name, dtype=torch.float32)
    ids = np.random.default_rng(0).integers(1000, size=(rows, 16))
    options = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "do_sample": False, "pad_token_id": 0}
    runs = {
        "zoo": lambda: zoo.generate(model, ids, max_new_tokens=TOKENS, stop=[]),
        "transformers": lambda: theirs.generate(torch.tensor(ids), attention_mask=torch.ones(ids.shape), **options),
    }
    rates: dict[str, list[float]] = {side: [] for side in runs}
    for _ in range(1 + rounds):
        for side, run in runs.items():
            start = time.perf_counter()
            run()
            rates[side].append(rows * TOKENS / (time.perf_counter() - start))
    ours, others = (rates[side][1:] for side in runs)
    ratio = statistics.median(np.divide(ours, others))
    print(
        f"tokens/s: zoo {statistics.median(ours):.1f}, transformers {statistics.median(others):.1f}; ratio {ratio:.2f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["memory", "decoding"])
    parser.add_argument("model")
    parser.add_argument("--rows", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    memory(args.model) if args.what == "memory" else decoding(args.model, args.rows, args.rounds)
