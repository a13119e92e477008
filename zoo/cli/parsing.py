"""From arguments and a TOML file to one command's settings."""

import dataclasses
import tomllib
from pathlib import Path
from typing import Annotated, Any

import tyro
from tyro.conf import Positional, UseAppendAction, arg

from zoo.errors import ZooError, unknown
from zoo.options import BenchOptions, EvalOptions, TrainOptions, VerifyOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class List:
    """Show the models and the presets."""

    json: bool = False
    """Print JSON alone on standard output."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class HostFlags:
    simulate: Annotated[str | None, arg(metavar="N|PxN")] = None
    """Run on N simulated CPU devices, or as P local processes with N each."""
    coordinator: Annotated[str | None, arg(metavar="HOST:PORT")] = None
    """Where process 0 listens. Not needed on a TPU pod or under Slurm."""
    num_processes: int | None = None
    """How many processes the job has."""
    process_id: int | None = None
    """Which one this is, from 0."""
    json: bool = False
    """Print JSON alone on standard output."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelFlags(HostFlags):
    source: Annotated[Positional[str], arg(metavar="SOURCE")] = "gpt-nano"
    """A name from `zoo list`, a run or checkpoint folder, or package.module:factory."""
    set: Annotated[UseAppendAction[list[list[str]]], arg(metavar="KEY=VALUE")] = dataclasses.field(default_factory=list)
    """Override fields of the model's config, like --set layers=2 dropout=0.1."""
    config: Annotated[str | None, arg(metavar="FILE.toml")] = None
    """Read options from a file, with the model's fields in its [set] table. Flags win."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Train(TrainOptions, ModelFlags):
    """Train a model, resume its run, or fine-tune from another run."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Eval(EvalOptions, ModelFlags):
    """Measure a trained model's loss and perplexity, or its accuracy."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Bench(BenchOptions, ModelFlags):
    """Time the training step under each preset."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Verify(VerifyOptions, ModelFlags):
    """Check that each preset gives one device's gradients. Exits with 1 on a mismatch."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Predict(HostFlags):
    """Print the likeliest classes of images."""

    source: Annotated[Positional[str], arg(metavar="RUN")]
    """The run or checkpoint folder of an image model."""
    images: Annotated[Positional[list[str]], arg(metavar="IMAGE...")]
    """Image files."""
    top: int = 5
    """How many classes to show for each."""
    preset: str = "ddp"
    """A name from `zoo list`, or sizes like fsdp=4,tp=2."""
    checkpoint: str | None = None
    """The weights, where RUN is package.module:factory."""


COMMANDS: dict[str, Any] = {
    "list": List,
    "train": Train,
    "eval": Eval,
    "predict": Predict,
    "bench": Bench,
    "verify": Verify,
}
STYLE = (tyro.conf.DisallowNone,)


def parse(arguments: list[str]) -> Any:
    if arguments and not arguments[0].startswith("-") and arguments[0] not in COMMANDS:
        raise unknown("command", arguments[0], COMMANDS)
    about = "Flax NNX models that train under any parallelism."
    command = tyro.extras.subcommand_cli_from_dict(
        COMMANDS, args=arguments or ["--help"], prog="zoo", description=about, config=STYLE
    )
    if getattr(command, "config", None) is None:
        return command
    path, kind = Path(command.config), type(command)
    table = _read_file(path)
    flags = _flags(path, table, kind)
    defaults = tyro.cli(kind, args=[str(table.get("source", kind.source)), *flags], prog=str(path), config=STYLE)
    command = tyro.cli(kind, args=arguments[1:], default=defaults, config=STYLE)
    return dataclasses.replace(command, set=[table.get("set", {}), *command.set])


def overrides(groups: list[Any]) -> dict[str, Any]:
    """The model's fields, from the file's table and each --set in turn."""
    fields: dict[str, Any] = {}
    for group in groups:
        fields.update(group if isinstance(group, dict) else map(_pair, group))
    return fields


def _pair(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise ZooError(f"--set takes key=value, not {text!r}. SOURCE goes before it.")
    words = {"true": True, "false": False, "none": "none" if key == "remat" else None}
    for read in (int, float):
        try:
            return key, read(value)
        except ValueError:
            pass
    return key, words.get(value.lower(), value)


def _read_file(path: Path) -> dict[str, Any]:
    try:
        raw = path.read_bytes()
        table = tomllib.loads(raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ZooError(f"Cannot read the config file {path}: {error}") from None
    table = {key.replace("-", "_"): value for key, value in table.items()}
    if not isinstance(table.get("set", {}), dict):
        raise ZooError(f"In {path}, set must be a table: a line [set], then key = value.")
    return table


def _flags(path: Path, table: dict[str, Any], command: Any) -> list[str]:
    """The file's options as flags, so that both are checked alike."""
    known = [field.name for field in dataclasses.fields(command) if field.name != "config"]
    flags = []
    for key, value in table.items():
        if key not in known:
            raise unknown(f"option in {path}:", key, known, "Fields of the model's config go in a [set] table.")
        flag = key.replace("_", "-")
        if isinstance(value, bool) and isinstance(default := getattr(command, key, None), bool):
            flags += [] if value == default else [f"--{flag}" if value else f"--no-{flag}"]
        elif key not in ("source", "set"):
            flags += [f"--{flag}", *map(str, value if isinstance(value, list) else [value])]
    return flags
