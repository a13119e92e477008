"""The reports that are tables."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rich.filesize import decimal

from zoo.sharding.presets import spell

Rows = list[dict[str, Any]]


def bench_table(source: str, rows: Rows) -> None:
    formats: dict[str, Callable[[Any], str]] = {
        "mesh": lambda sizes: spell(sizes) or "-",
        "tokens_per_s": "{:,.0f}".format,
        "images_per_s": "{:,.1f}".format,
        "spread": "{:.0%}".format,
        "mfu": "{:.1%}".format,
        "idle": "{:.0%}".format,
        "compile_s": "{:.1f}".format,
        "state_bytes": decimal,
        "temp_bytes": lambda size: decimal(size or 0),
    }
    first = rows[0]
    columns = [name for name in formats if name in first]
    print(f"{source} on {first['hardware']}, {first['dtype']}, batch {first['batch_size']} x {first['seq_len']}")
    table(("preset", *columns), ([row["preset"], *(formats[name](row[name]) for name in columns)] for row in rows))
    kernel = f"Attention: {first['attention']}. " if "attention" in first else ""
    print(f"\n{kernel}Bytes are per device; spread is the rounds' range over the median.")
    print(
        f"MFU counts {first['flops_per_token']:,.0f} FLOPs a token ({first['flops_rule']}) "
        f"against {first['peak_flops'] / 1e12:.3g} TFLOP/s ({first['peak_source']})."
    )
    if first["hardware"].startswith("cpu") and any(row["mesh"] for row in rows):
        print("CPU devices share their cores: these figures show each preset's overhead, not scaling.")


def verify_table(source: str, rows: Rows) -> None:
    def cells(row: dict[str, Any]) -> list[str]:
        errors = f"{row['loss_error']:.1e}", f"{row['error']:.1e}"
        return [row["preset"], spell(row["mesh"]) or "-", "ok" if row["ok"] else "MISMATCH", *errors, row["tensor"]]

    print(f"{source} against one device, in float32. An error above 1e-4 is a mismatch.")
    table(("preset", "mesh", "result", "loss_error", "error", "tensor"), map(cells, rows))
    if not all(row["ok"] for row in rows):
        print("A layer that sets a 16-bit type of its own also fails this check, by about 1e-2.")
    if not any(row["mesh"] for row in rows):
        print("There is only one device, so nothing was split. Add --simulate 8 to check the presets on CPU.")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Plain columns that are never cut to the terminal's width."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for first, *rest in lines:
        print(first.ljust(widths[0]), *map(str.rjust, rest, widths[1:]), sep="  ")
