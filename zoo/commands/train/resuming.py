"""What a run inherits from its folder or its parent, and the check that a command belongs to the folder's run."""

import dataclasses
import json
import os
import shlex
from collections.abc import Collection, Mapping
from typing import Any

from zoo.checkpoints.reader import Checkpoint
from zoo.commands.options import TrainOptions, as_flags
from zoo.commands.train.branching import Parent
from zoo.commands.train.folder import RunFolder
from zoo.commands.train.record import Record
from zoo.errors import ZooError
from zoo.models.custom import OBJECT
from zoo.sharding.presets import AUTO, PARAM_TYPES

PLACEMENT = ("preset", "microbatches")  # they were chosen for the devices of that day
NOT_INHERITED = (
    *("checkpoint", "pretrained", "warm_start", "lora", "lora_alpha", "branch"),
    *("tokenizer", "chat_template", "add_tokens", "lr", "warmup", "profile"),
)


@dataclasses.dataclass(frozen=True)
class Kept:
    """The run's options and model fields that a command has not repeated."""

    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    fields: dict[str, Any] = dataclasses.field(default_factory=dict)
    whose: str = "run"

    @classmethod
    def of(cls, run: Record, latest: Checkpoint | None, stated: Mapping[str, Any], preset: Any) -> "Kept":
        """`preset` is the stated one, if any. A plan's row and "auto" make choices that go before the run's."""
        options = {**vars(run.options), "warmup": run.identity["warmup"], "tokenizer": None}
        dropped = {*stated}
        if "tokenizer" not in stated and latest and (tokenizer := latest.tokenizer()):
            options["tokenizer"] = tokenizer  # the files that it came from may be gone, or have changed
            dropped |= {"chat_template", "add_tokens"}  # it has them
        return cls(_worth_keeping(options, dropped, preset), _fields(run, preset))

    @classmethod
    def of_parent(cls, parent: Parent, stated: Mapping[str, Any], preset: Any, by_name: bool) -> "Kept":
        """For a new branch. The checkpoint has the tokenizer, and the config of a model not given `by_name`."""
        options = _worth_keeping(vars(parent.options()), {*stated, *NOT_INHERITED}, preset)
        return cls(options, _fields(parent.run, preset) if by_name and parent.run else {}, "parent")

    def without(self, names: Collection[str]) -> "Kept":
        return dataclasses.replace(self, options={key: x for key, x in self.options.items() if key not in names})

    def __str__(self) -> str:
        shown = {name: value.name if name == "tokenizer" else value for name, value in self.options.items()}
        return f"the {self.whose}'s model config, and {shlex.join(as_flags(shown))}" if shown else ""


def _fields(run: Record, preset: Any) -> dict[str, Any]:
    fields = {name: value for name, value in run.model.items() if f'"{OBJECT}"' not in json.dumps(value)}
    if preset == AUTO or isinstance(preset, Mapping) or run.fitted_remat:  # to the devices of that day
        fields.pop("remat", None)
    return fields


def _worth_keeping(options: Mapping[str, Any], dropped: set[str], preset: Any) -> dict[str, Any]:
    """Those that are not at their default, and still hold today."""
    dropped = {*dropped, "out", "build", "loss", "hooks"}  # a stored file never causes an import
    if ":" in options["optimizer"]:
        dropped.add("optimizer")
    if "/" not in (options["teacher"] or ""):  # a run records an address, and anything else may name code
        dropped.add("teacher")
    if preset == AUTO or isinstance(preset, Mapping):
        dropped |= {"microbatches", *(preset.get("options", ()) if isinstance(preset, Mapping) else ())}
    if options["microbatches"] == 1:
        dropped.add("microbatches")
    if options["param_dtype"] not in PARAM_TYPES:
        dropped.add("param_dtype")
    if isinstance(options["chips"], str) and not os.path.exists(options["chips"]):
        dropped.add("chips")
    defaults = vars(TrainOptions())
    return {name: x for name, x in options.items() if name not in dropped and x not in (defaults[name], None, [])}


def check_same_run(folder: RunFolder, record: Record, config: Any) -> None:
    """`config` is the model's."""
    if folder.stored and (changes := folder.stored.changes_in(record, config)):
        raise ZooError(
            f"{folder.name} holds a different run: {changes}.\nRepeat its command to resume it, or choose another "
            f"--out. To fine-tune it instead, give it as SOURCE: zoo train {folder.name} --out NEW ...\n"
            "With --branch, that goes on with its optimizer and its place in the data."
        )
