"""The wall time to a validation loss of 1.92 on Tiny Shakespeare, from the start of the process, with no cache warm.

python benchmarks/quality.py tinyshakespeare.txt     target: at most 2/3 of the time of nanoGPT's recipe in PyTorch

The recipe is nanoGPT's for a CPU. One seed also runs on the zoo's engine, to tell the recipe's gain from the engine's.
All read bytes, and validate once, at the end, on the whole last tenth of the text.
"""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

STEPS = 2000
TINY_STEPS = 2
ROWS = 12
LENGTH = 64
RATE = 1e-3
WARMUP = 100
RECIPES = {
    "zoo, nanoGPT's recipe": f"--steps {STEPS} --lr {RATE} --warmup {WARMUP}",
    "zoo, Muon": "--steps 450 --lr 0.01 --optimizer muon --schedule wsd --cooldown 0.6",
}


def in_pytorch(text: str, seed: str, config: str, steps: str) -> None:
    import plain_torch
    import torch

    torch.manual_seed(int(seed))
    tokens = torch.frombuffer(bytearray(Path(text).read_bytes()), dtype=torch.uint8).long()
    train, val = tokens.tensor_split([len(tokens) * 9 // 10])
    model = plain_torch.Decoder(SimpleNamespace(**json.loads(config)))
    groups = [{"params": [p for p in model.parameters() if p.ndim == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
    for step in range(int(steps)):
        cosine = 0.55 + 0.45 * math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))
        for group in optimizer.param_groups:
            group["lr"] = RATE * ((step + 1) / (WARMUP + 1) if step < WARMUP else cosine)
        rows = train[torch.randint(len(train) - LENGTH, (ROWS, 1)) + torch.arange(LENGTH + 1)]
        model(rows[:, :-1], rows[:, 1:]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        rows = val.unfold(0, LENGTH + 1, LENGTH)
        total = sum(len(part) * float(model(part[:, :-1], part[:, 1:])) for part in rows.split(64))
    print(json.dumps({"val_loss": total / len(rows)}))


def main(
    text: str, /, torch_python: str = sys.executable, seeds: tuple[int, ...] = (1, 2, 3), tiny: bool = False
) -> None:
    from zoo.models.registry import MODELS

    config = MODELS["gpt-nano"].config.override({"bias": False, "activation": "gelu"})  # as that recipe has it
    results: dict[str, list[tuple[float, float]]] = {}
    for seed in seeds:
        commands = {
            "PyTorch, nanoGPT's recipe": [
                torch_python,
                __file__,
                "--worker",
                text,
                str(seed),
                json.dumps({**config.fields(), "hidden": config.hidden}),
                str(TINY_STEPS if tiny else STEPS),
            ]
        }
        for name, flags in RECIPES.items():
            shared = f"--out run --json --seed {seed} --batch-size {ROWS} --eval-every 0 --save-every 0 {flags}"
            shared += f" --steps {TINY_STEPS} --set layers=1" if tiny else ""
            commands[name] = [
                sys.executable,
                "-m",
                "zoo",
                "train",
                "gpt-nano",
                "--data",
                os.path.abspath(text),
                *shared.split(),
            ]
        for name, command in commands.items():
            if name == next(iter(RECIPES)) and seed != seeds[0]:
                continue
            with tempfile.TemporaryDirectory() as folder:
                command = [f"{folder}/run" if word == "run" else word for word in command]
                start = time.perf_counter()
                done = subprocess.run(
                    command, env=os.environ | {"ZOO_CACHE": folder}, stdout=subprocess.PIPE, check=True
                )
                results.setdefault(name, []).append((time.perf_counter() - start, json.loads(done.stdout)["val_loss"]))
    print("| | seconds | ratio | `val_loss` |")
    baseline = next(iter(results.values()))
    for name, runs in results.items():
        ratio = statistics.median(run[0] / theirs[0] for run, theirs in zip(runs, baseline, strict=False))
        seconds = ", ".join(f"{s:.0f}" for s, _ in runs)
        losses = ", ".join(f"{loss:.3f}" for _, loss in runs)
        print(f"| {name} | {seconds} | {ratio:.2f} | {losses} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        in_pytorch(*sys.argv[2:])
    else:
        import tyro

        tyro.cli(main)
