"""Each command: a call into the library, and its report."""

import dataclasses
import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich.filesize import decimal

import zoo
from zoo.cli.parsing import Bench, List, Train, overrides
from zoo.models.registry import MODELS
from zoo.options import BenchOptions, TrainOptions
from zoo.sharding.presets import PRESETS


def run(command: List | Train | Bench) -> int:
    if isinstance(command, List):
        return _list(command)
    if command.simulate is not None:
        if not command.simulate.isdecimal():
            raise zoo.ZooError(f"--simulate takes a number of devices, like 8; found {command.simulate!r}.")
        zoo.simulate(int(command.simulate))
    return _train(command) if isinstance(command, Train) else _bench(command)


def _list(command: List) -> int:
    shape = ("parameters", "layers", "width", "heads", "seq_len", "vocab_size")
    models = [{"name": name, **{key: getattr(entry.config, key) for key in shape}} for name, entry in MODELS.items()]
    presets = [{"name": name, "summary": preset.summary} for name, preset in PRESETS.items()]
    if command.json:
        print(json.dumps({"models": models, "presets": presets}, indent=2))
        return 0
    _table(("model", *shape), ([model["name"], *(f"{model[key]:,}" for key in shape)] for model in models))
    print("\npreset", *(f"{preset['name']:<8}{preset['summary']}" for preset in presets), sep="\n")
    print("\nSizes work too: --preset fsdp=4,tp=2 or --preset dp=-1,tp=2,zero=1")
    return 0


def _train(command: Train) -> int:
    options = _options(command, TrainOptions)
    last = zoo.train(command.source, set=overrides(command.set), quiet=command.json, **options)
    if command.json:
        print(json.dumps(last))
    return 0


def _bench(command: Bench) -> int:
    def done(row: dict[str, Any]) -> None:
        print(f"{row['preset']}: {'cannot run' if row['reason'] else 'timed'}", file=sys.stderr)

    rows = zoo.bench(command.source, set=overrides(command.set), on_row=done, **_options(command, BenchOptions))
    if command.json:
        print(json.dumps(rows, indent=2))
    else:
        _bench_report(command.source, rows)
    if all(row["reason"] for row in rows):
        raise zoo.ZooError(f"No preset could run. {rows[0]['reason']}")
    return 0


def _bench_report(source: str, rows: list[dict[str, Any]]) -> None:
    def cells(row: dict[str, Any]) -> list[str]:
        mesh = ",".join(f"{axis}={size}" for axis, size in row["mesh"].items()) or "-"
        rate = f"{row['tokens_per_s']:,.0f}", f"{row['spread']:.0%}", f"{row['mfu']:.1%}", f"{row['compile_s']:.1f}"
        return [row["preset"], mesh, *rate, decimal(row["state_bytes"]), decimal(row["temp_bytes"] or 0)]

    first, timed = rows[0], [row for row in rows if not row["reason"]]
    print(f"{source} on {first['hardware']}, {first['dtype']}, batch {first['batch_size']} x {first['seq_len']}")
    if timed:
        _table(
            ("preset", "mesh", "tokens_per_s", "spread", "mfu", "compile_s", "state_bytes", "temp_bytes"),
            map(cells, timed),
        )
        print(
            f"\nAttention: {timed[0]['attention']}. Bytes are per device; spread is the rounds' range over the median."
        )
        print(
            f"MFU counts {first['flops_per_token']:,} FLOPs a token (no masked half of attention, no recomputation) "
            f"against {first['peak_flops'] / 1e12:.3g} TFLOP/s ({first['peak_source']})."
        )
        if first["hardware"].startswith("cpu") and any(row["mesh"] for row in timed):
            print("CPU devices share their cores: these figures show each preset's overhead, not scaling.")
    for row in rows:
        if row["reason"]:
            print(f"{row['preset']} cannot run: {row['reason']}")


def _options(command: Any, options: Any) -> dict[str, Any]:
    return {field.name: getattr(command, field.name) for field in dataclasses.fields(options)}


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Plain columns that are never cut to the terminal's width."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for first, *rest in lines:
        print(first.ljust(widths[0]), *map(str.rjust, rest, widths[1:]), sep="  ")
