"""From arguments and a TOML file to one command's settings."""

import dataclasses
import tomllib
from pathlib import Path
from typing import Annotated, Any

import tyro
from tyro.conf import Positional, UseAppendAction, arg

from zoo.errors import ZooError, unknown
from zoo.options import BenchOptions, EvalOptions, ReadOptions, TrainOptions, VerifyOptions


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
    """A name from `zoo list`, a run, checkpoint or Hugging Face folder, hf:org/name, or package.module:factory."""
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Generate(HostFlags):
    """Continue prompts. It is greedy unless --temperature, --top-k or --top-p is given."""

    source: Annotated[Positional[str], arg(metavar="SOURCE")]
    """A run, checkpoint or Hugging Face folder, hf:org/name, or a name with --pretrained."""
    prompt: Annotated[UseAppendAction[list[list[str]]], arg(metavar="TEXT")] = dataclasses.field(default_factory=list)
    """One or more texts to continue. Default: an empty one."""
    max_new_tokens: int = 100
    """The most tokens to add to each."""
    temperature: float | None = None
    """Sample, with the logits divided by this."""
    top_k: int | None = None
    """Sample among this many of the likeliest tokens."""
    top_p: float | None = None
    """Sample among the likeliest tokens that have this much probability together."""
    seed: int = 0
    """The same seed gives the same sample."""
    chat: bool = False
    """Take each prompt for a user's message, and put it through the chat template."""
    tokenizer: str | None = None
    """`bytes`, a Hugging Face name or a tokenizer.json. Default: the model's."""
    pretrained: bool = False
    """Give a name like gpt-small its original's weights."""
    preset: str = "tp"
    """A name from `zoo list`, or sizes like fsdp=4,tp=2."""
    dtype: str | None = None
    """The compute type. Default: bfloat16 on accelerators, float32 on CPU."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Export(HostFlags):
    """Write a model as one folder for transformers or timm, with any adapters merged."""

    source: Annotated[Positional[str], arg(metavar="RUN")]
    """A run or checkpoint folder, or any other source of trained weights."""
    out: Annotated[Positional[str], arg(metavar="DIR")]
    """The folder to create."""
    dtype: str | None = None
    """Round the weights to bfloat16 or float16. Default: the type they came in if that is exact, or else float32."""
    tokenizer: str | None = None
    """`bytes`, a Hugging Face name or a tokenizer.json. Default: the model's."""
    pretrained: bool = False
    """Give a name like gpt-small its original's weights."""
    preset: str = "fsdp"
    """How the weights are held meanwhile. It does not change the files."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prepare(ReadOptions):
    """Tokenize text once, into a folder that --data reads."""

    files: Annotated[Positional[list[str]], arg(metavar="SRC...")]
    """Files, folders or globs: plain text, JSON, CSV, TSV, Parquet or ArrayRecord."""
    out: str
    """The folder to create."""
    tokenizer: str = "bytes"
    """`bytes`, a Hugging Face name or a tokenizer.json."""
    json: bool = False
    """Print JSON alone on standard output."""


COMMANDS: dict[str, Any] = {
    "list": List,
    "train": Train,
    "eval": Eval,
    "generate": Generate,
    "predict": Predict,
    "export": Export,
    "prepare": Prepare,
    "bench": Bench,
    "verify": Verify,
}
LISTS = ("--data", "--val-data", "--freeze", "--presets")
STYLE = (tyro.conf.DisallowNone,)


def parse(arguments: list[str]) -> Any:
    if arguments and not arguments[0].startswith("-") and arguments[0] not in COMMANDS:
        raise unknown("command", arguments[0], COMMANDS)
    arguments = _gathered(arguments)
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


def _gathered(arguments: list[str]) -> list[str]:
    """With each repeated list flag as one, since the parser would keep only its last values."""
    groups: list[list[str]] = [[]]
    for argument in arguments:
        flag, equals, value = argument.partition("=")
        if (flag := flag.replace("_", "-")) in LISTS:
            groups.append([flag, *[value] * bool(equals)])
        elif argument.startswith("--"):
            groups.append([argument])
        else:
            groups[-1].append(argument)
    for flag in LISTS:
        if own := [group for group in groups if group[:1] == [flag]]:
            own[0] += [value for group in own[1:] for value in group[1:]]
            groups = [group for group in groups if group is own[0] or group[:1] != [flag]]
    return [argument for group in groups for argument in group]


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
