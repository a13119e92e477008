"""From arguments and a TOML file to one command's settings."""

import dataclasses
import itertools
import typing
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

import tyro
from tyro.conf import Suppress, UseAppendAction, arg

from zoo.cli.flags import COMMANDS, TRAIN_TOPICS, ModelFlags, Train, TrainedFlags
from zoo.commands.options import as_flags
from zoo.errors import ZooError, unknown
from zoo.files import read_toml
from zoo.models.fields import from_text

STYLE = (tyro.conf.DisallowNone,)
INTERNAL = ("config", "stated", "set_in_file")  # fields that a file cannot give


def parse(arguments: list[str]) -> Any:
    if not arguments or arguments[0].startswith("-"):
        about = "Flax NNX models that train under any parallelism."
        return tyro.extras.subcommand_cli_from_dict(
            COMMANDS, args=arguments or ["--help"], prog="zoo", description=about, config=STYLE
        )
    name, *flags = arguments
    if name not in COMMANDS:
        raise unknown("command", name, COMMANDS)
    kind = COMMANDS[name]
    if kind is Train and {"-h", "--help"} & set(flags):
        tyro.cli(_by_topic(), args=["--help"], prog="zoo train", config=STYLE)
    command = _read(kind, flags, f"zoo {name}")
    stated = _stated(flags)
    if isinstance(command, ModelFlags) and command.config is not None:
        path = Path(command.config)
        table = _read_file(path, kind)
        options = {key: value for key, value in table.items() if key not in ("source", "set")}
        _read(kind, as_flags(options), str(path))  # so that a mistake in it is blamed on the file
        others = as_flags({key: value for key, value in options.items() if key not in stated})
        defaults = {"source": str(table.get("source", kind.source))}
        command = dataclasses.replace(
            _read(kind, [*flags, *others], str(path), defaults), set_in_file=table.get("set", {})
        )
        stated |= table.keys()
    return dataclasses.replace(command, stated=frozenset(stated)) if isinstance(command, Train) else command


def overrides(command: ModelFlags | TrainedFlags) -> dict[str, Any]:
    """The model's fields, from the file's table and each --set in turn."""
    return {**(command.set_in_file if isinstance(command, ModelFlags) else {}), **dict(map(_pair, command.set))}


def _read(kind: type, flags: list[str], prog: str, defaults: dict[str, Any] | None = None) -> Any:
    parsed = vars(tyro.cli(_for_parser(kind, defaults=defaults), args=flags, prog=prog, config=STYLE))
    joined = {name: tuple(itertools.chain(*parsed[name])) for name in _lists(kind)}
    return kind(**{**parsed, **joined})


def _lists(kind: type) -> dict[str, Any]:
    """The flags that take several values, each with its annotation's extras."""
    hints = typing.get_type_hints(kind, include_extras=True)
    plain = typing.get_type_hints(kind)
    return {
        name: getattr(hints[name], "__metadata__", (arg(metavar="TEXT..."),))
        for name in hints
        if plain[name] == tuple[str, ...]
    }


def _for_parser(kind: type, only: Collection[str] | None = None, defaults: dict[str, Any] | None = None) -> type:
    """`kind` with list flags that can be repeated, `only` some of its flags, and other `defaults`."""
    hints = typing.get_type_hints(kind, include_extras=True)
    repeatable: Any = tuple[tuple[str, ...], ...]
    fields: dict[str, tuple[Any, Any]] = {
        name: (Annotated[repeatable, UseAppendAction, *extras], ()) for name, extras in _lists(kind).items()
    }
    fields |= {name: (hints[name], value) for name, value in (defaults or {}).items()}
    if only is not None:
        fields |= {
            field.name: (Annotated[Any, Suppress], None) for field in dataclasses.fields(kind) if field.name not in only
        }
    return dataclasses.make_dataclass(
        kind.__name__,
        [(name, hint, dataclasses.field(default=default)) for name, (hint, default) in fields.items()],
        bases=(kind,),
        namespace={"__doc__": kind.__doc__ if only is None else " ", "__post_init__": lambda self: None},
        frozen=True,
        kw_only=True,
    )


def _by_topic() -> type:
    topics = {topic: names.split() for topic, names in TRAIN_TOPICS.items()}
    named = {"source", *itertools.chain(*topics.values())}
    topics[list(topics)[-1]] = [field.name for field in dataclasses.fields(Train) if field.name not in named]
    groups = [
        (f"group_{index}", Annotated[_for_parser(Train, names), tyro.conf.OmitArgPrefixes, arg(name=topic)])
        for index, (topic, names) in enumerate(topics.items())
    ]
    return dataclasses.make_dataclass(
        "Train",
        groups,
        bases=(_for_parser(Train, ["source"]),),
        namespace={"__doc__": Train.__doc__},
        frozen=True,
        kw_only=True,
    )


def _stated(flags: list[str]) -> set[str]:
    names = (flag.partition("=")[0][2:] for flag in flags if flag.startswith("--"))
    return {name.replace("-", "_").removeprefix("no_") for name in names}


def _pair(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise ZooError(f"--set takes key=value, not {text!r}. SOURCE goes before it.")
    return key, "none" if (key, value.lower()) == ("remat", "none") else from_text(value)


def _read_file(path: Path, kind: type) -> dict[str, Any]:
    table = {key.replace("-", "_"): value for key, value in read_toml(path, "config").items()}
    if not isinstance(table.get("set", {}), dict):
        raise ZooError(f"In {path}, set must be a table: a line [set], then key = value.")
    known = [field.name for field in dataclasses.fields(kind) if field.name not in INTERNAL]
    for key in table:
        if key not in known:
            raise unknown(f"option in {path}:", key, known, "Fields of the model's config go in a [set] table.")
    return table
