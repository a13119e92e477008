"""From arguments and a TOML file to one command's settings."""

import dataclasses
from pathlib import Path
from typing import Any

import tyro

from zoo.cli.flags import COMMANDS, Train
from zoo.errors import ZooError, unknown
from zoo.files import read_toml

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
        return _with_stated(command, arguments)
    path, kind = Path(command.config), type(command)
    table = _read_file(path)
    flags = _flags(path, table, kind)
    defaults = tyro.cli(kind, args=[str(table.get("source", kind.source)), *flags], prog=str(path), config=STYLE)
    command = tyro.cli(kind, args=arguments[1:], default=defaults, config=STYLE)
    command = dataclasses.replace(command, set=[table.get("set", {}), *command.set])
    return _with_stated(command, [*arguments, *(f"--{key}" for key in table)])


def _with_stated(command: Any, arguments: list[str]) -> Any:
    if not isinstance(command, Train):
        return command
    flags = [argument.partition("=")[0] for argument in arguments if argument.startswith("--")]
    names = [flag[2:].replace("-", "_").removeprefix("no_") for flag in flags]
    return dataclasses.replace(command, stated=frozenset(names))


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
    table = {key.replace("-", "_"): value for key, value in read_toml(path, "config").items()}
    if not isinstance(table.get("set", {}), dict):
        raise ZooError(f"In {path}, set must be a table: a line [set], then key = value.")
    return table


def _flags(path: Path, table: dict[str, Any], command: Any) -> list[str]:
    """The file's options as flags, so that both are checked alike."""
    known = [field.name for field in dataclasses.fields(command) if field.name not in ("config", "stated")]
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
