"""The zoo's step beside its peers', on the same shapes, types and optimizer, in alternating rounds.

python benchmarks/peers.py                      every CPU case
python benchmarks/peers.py gpt-small:32         a model and a global batch; on a GPU this fills the accelerator's row
python benchmarks/peers.py gpt-mini:8:2         on two CPU processes

Targets on CPU: 1.3 of plain NNX; 1.0 of eager PyTorch (0.8 for gpt-mini); 1.0 of FSDP2.
"""

import contextlib
import json
import math
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import tyro

from zoo.models.registry import MODELS

CASES = ("gpt-nano:12", "gpt-mini:8", "gpt-small:1", "moe-nano:12", "mixer-s16:8", "gpt-mini:8:2")
ALONE = ("zoo", "zoo, untuned", "plain NNX", "PyTorch eager", "torch.compile")
PAIRED = ("zoo fsdp", "zoo ddp", "PyTorch FSDP2", "PyTorch DDP")
MACHINE = """
import jax, json, zoo, zoo.commands.peaks
layout = zoo.layout_of(zoo.load("gpt-nano", devices=jax.devices()[:1]))
rate = zoo.commands.peaks.measured_flops(layout)
print(json.dumps([layout.platform, jax.devices()[0].device_kind, jax.__version__, rate]))
"""


class Contender:
    """Its processes live through all rounds, and sleep during the others'. No compilation cache is warm."""

    def __init__(self, python: str, job: dict[str, Any], stack: contextlib.ExitStack) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            job = {**job, "port": probe.getsockname()[1]}
        env = {"TORCHINDUCTOR_CACHE_DIR": stack.enter_context(tempfile.TemporaryDirectory())}
        env |= {"JAX_ENABLE_COMPILATION_CACHE": "false", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        env |= {"JAX_PLATFORMS": "cpu", "GLOO_SOCKET_IFNAME": "lo"} if job["processes"] > 1 else {}
        self.name = job["name"]
        self.children = []
        start = time.perf_counter()
        for rank in range(job["processes"]):
            command = [python, str(Path(__file__).with_name("contender.py")), json.dumps({**job, "rank": rank})]
            child = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=os.environ | env
            )
            self.children.append(stack.enter_context(child))
            stack.callback(child.kill)
        self.first = self.take(1)
        self.first_s = time.perf_counter() - start
        self.steps = math.ceil(1 / self.take(2)["seconds"])  # a second or more
        self.rounds: list[dict[str, Any]] = []

    def take(self, steps: int) -> dict[str, Any]:
        for child in self.children:
            print(steps, file=child.stdin, flush=True)
        replies = [child.stdout.readline() for child in self.children]
        if not all(replies):
            raise SystemExit(f"{self.name} failed; its error is above.")
        return json.loads(replies[0])


def compare(
    case: str, machine: list[Any], torch_python: str, rounds: int, only: tuple[str, ...], fields: dict[str, Any]
) -> None:
    model, rows, processes = [*case.split(":"), "1"][:3]
    config = MODELS[model].config.override(fields)
    platform = machine[0] if processes == "1" else "cpu"
    derived = {name: getattr(config, name) for name in ("hidden", "patches", "token_hidden") if hasattr(config, name)}
    job = {"model": model, "rows": int(rows), "processes": int(processes), "platform": platform, "set": fields}
    names = [
        name
        for name in (ALONE if processes == "1" else PAIRED)
        if (name != "plain NNX" or model.startswith("gpt"))
        and (platform != "tpu" or "torch" not in name.lower())
        and (platform == "cpu" or "untuned" not in name)
        and (not only or name in only)
    ]
    done: list[Contender] = []
    for group in [[name] for name in names] if platform == "tpu" else [names]:  # one process at a time can hold a TPU
        with contextlib.ExitStack() as stack:
            running = [
                Contender(
                    torch_python if "torch" in name.lower() else sys.executable,
                    {**job, "name": name, "config": config.fields() | derived},
                    stack,
                )
                for name in group
            ]
            for contender in running * rounds:
                contender.rounds.append(contender.take(contender.steps))
        done += running
    length = getattr(config, "seq_len", None) or config.patches
    for contender in done:
        last = contender.rounds[-1]
        if last["parameters"] != config.parameters or not last["loss"] < contender.first["loss"]:
            raise SystemExit(f"{contender.name} is not the same model, or does not learn: {last}")
        seconds = [reply["seconds"] for reply in contender.rounds]
        ratio = statistics.median(s / ours["seconds"] for s, ours in zip(seconds, done[0].rounds, strict=True))
        median = statistics.median(seconds)
        share = int(rows) * config.flops_per_example(length) / median / machine[3]
        is_ours = contender is done[0]
        cells = [
            f"`{model}`, {rows} x {length:,}" if is_ours else "",
            contender.name,
            f"{int(rows) * length / median:,.0f}",
            f"{(max(seconds) - min(seconds)) / median:.0%}",
            "" if is_ours else f"{ratio:.2f}",
            f"{share:.0%}" if platform == machine[0] else "",
        ]
        print("|", " | ".join([*cells, f"{last['memory'] / 1e9:.2f}", f"{contender.first_s:.0f}"]), "|", flush=True)


def main(
    cases: tuple[str, ...] = CASES,
    /,
    torch_python: str = sys.executable,
    rounds: int = 9,
    only: tuple[str, ...] = (),
    remat: str | None = None,
) -> None:
    """`torch_python` is an interpreter that has PyTorch. `only` names contenders, and `remat` overrides the zoo's."""
    machine = json.loads(subprocess.run([sys.executable, "-c", MACHINE], stdout=subprocess.PIPE, check=True).stdout)
    print(f"{machine[1]}, jax {machine[2]}; a large matrix product runs at {machine[3] / 1e9:,.0f} GFLOP/s")
    print("| model, batch | | tokens/s | spread | zoo's ratio | of that rate | peak GB | first step, s |")
    for case in cases:
        compare(case, machine, torch_python, rounds, only, {"remat": remat} if remat else {})


if __name__ == "__main__":
    tyro.cli(main)
