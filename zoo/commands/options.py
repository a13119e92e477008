"""The options of the commands' functions, which are also the command line's flags. Does not import JAX."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from zoo.errors import ZooError, check_int, check_number, check_seed, unknown
from zoo.training.choices import OBJECTIVES, OPTIMIZERS, SCHEDULES


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        known = [field.name for field in dataclasses.fields(cls)]
        for name in options:
            if name not in known:
                raise unknown("option", name, known, "Fields of the model's config go under `set`.")
        return cls(**options)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepOptions(Options):
    """What shapes one training step."""

    batch_size: int | None = None
    """Sequences or images in the global batch. Default: the model's, rounded up to fit the devices."""
    seq_len: int | None = None
    """Tokens in a sequence. Default: the model's context; to fine-tune, 1,024 or what holds the longest example."""
    microbatches: int = 1
    """Split each batch into this many parts and add up their gradients."""
    checkpoint: str | None = None
    """Weights for the model that SOURCE names: a run of the zoo's, a plain Orbax checkpoint, or a PEFT adapter."""
    pretrained: bool = False
    """Start a name like gpt-small from its original's weights."""
    build: str | None = None
    """package.module:name of a class or function that builds the model from SOURCE's config, in a way of its own."""
    warm_start: bool = False
    """Load the weights that fit the model, start the others anew, and list them."""

    def __post_init__(self) -> None:
        self._check_counts("microbatches", "batch_size", "seq_len")

    def _check_counts(self, *names: str, least: int = 1) -> None:
        for name in names:
            if getattr(self, name) is not None:
                object.__setattr__(self, name, check_int(name, getattr(self, name), least))


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadOptions(Options):
    """How files of data are read."""

    field: str | None = None
    """The field or column that holds the text. Default: `text`, or that of examples, or the only one with text.
    In shards of images, the label's."""
    encoding: str | None = None
    """Of files without a byte-order mark, such as cp1252. Default: UTF-8."""
    skip_broken: bool = False
    """Count and skip broken records, rather than stop at the first."""
    split_by_name: bool = True
    """Take words like train, val and test in the names of files and folders for splits."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class UpdateOptions(StepOptions):
    """What `train` and `plan` must agree on."""

    microbatches: int | None = None  # type: ignore[assignment]
    """Split each batch into this many parts and add up their gradients. Default: 1, or the planner's choice."""
    dtype: str | None = None
    """The compute type. Default: bfloat16 on accelerators, float32 on CPU."""
    param_dtype: str | None = None
    """bfloat16 stores the weights in two bytes, with a float32 copy in the optimizer's state."""
    optimizer: str = "adamw"
    """`adamw`, or `muon` for the blocks' matrices with AdamW for the rest. To train: also package.module:name."""
    lora: int | None = None
    """Freeze the model, and train adapters of this rank."""
    freeze: tuple[str, ...] = ()
    """Do not train parameters whose path matches one of these, like embedding, 'blocks/mlp/*' or blocks/:8."""
    chips: str | None = None
    """A TOML file that describes chips which the zoo does not know."""

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "freeze", (self.freeze,) if isinstance(self.freeze, str) else tuple(self.freeze or ()))
        if self.optimizer not in OPTIMIZERS and ":" not in str(self.optimizer):
            raise unknown("optimizer", self.optimizer, OPTIMIZERS)

    def following(self, preset: Any) -> Self:
        """If `preset` is a row of `zoo.plan`, its options take the place of those that were left at their default."""
        planned = preset.get("options", {}) if isinstance(preset, Mapping) else {}
        return dataclasses.replace(self, **{name: value for name, value in planned.items() if name not in self.given()})

    def given(self) -> dict[str, Any]:
        """Those that shape the step and are not at their default."""
        fields = (field for field in dataclasses.fields(UpdateOptions) if field.name != "chips")
        return {f.name: value for f in fields if (value := getattr(self, f.name)) != f.default}


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlanOptions(UpdateOptions):
    hardware: str | None = None
    """Like v5e-256, 2xv5e-256, v5p-128, v6e-64, h100-8, 4xh100-8 or a100-8. Default: the devices present."""
    preset: str | None = None
    """Plan this preset alone, and list each parameter's layouts. Default: rank them all."""
    compile: bool = False
    """Also compile the first row's step for that hardware. It needs the `tpu` or `cuda` extra, but no device."""
    plot: str | None = None
    """Also draw the memory of each layout to this .png, .svg or .pdf file."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainOptions(ReadOptions, UpdateOptions):
    preset: str = "ddp"
    """A name from `zoo list`, or sizes like fsdp=4,tp=2."""
    data: tuple[str, ...] = ()
    """Files, folders or globs of text, examples, tokens or images; PATH:WEIGHT mixes. Default: Python's reference.
    A path may start with gs:// or s3://, or be hf:org/dataset@REVISION,subset=NAME,split=NAME."""
    val_data: tuple[str, ...] = ()
    """Validation data, which is left out of --data. Default: its own, or a tenth of it up to 2M tokens."""
    tokenizer: str | None = None
    """`bytes`, a Hugging Face name or a tokenizer.json. Default: the model's."""
    chat_template: str | None = None
    """A Jinja file that turns `messages` into text. Default: the tokenizer's."""
    add_tokens: tuple[str, ...] = ()
    """Texts that become single tokens. The model's vocabulary grows to hold them."""
    lora_alpha: float | None = None
    """The adapters are scaled by this over their rank. Default: twice the rank."""
    out: str | None = None
    """The run folder, local or gs://. The same command again resumes it. Default: runs/SOURCE."""
    steps: int | None = None
    """The step to stop at. Default: the model's, or from a checkpoint three epochs if that is less."""
    lr: float | None = None
    """The peak learning rate. Default: the model's, or a tenth of it from a checkpoint without --lora."""
    warmup: int | None = None
    """Steps of linear warm-up. Default: 5% of the steps, at most 2,000."""
    schedule: str = "cosine"
    """After the warm-up: `cosine` down to a tenth, `linear` down to 0, `constant`, or `wsd`: constant, then linear."""
    cooldown: float = 0.2
    """The share of the steps over which `wsd` falls."""
    weight_decay: float = 0.1
    """The decay, applied to matrices only."""
    clip: float = 1.0
    """The largest global gradient norm; 0 turns clipping off."""
    b1: float = 0.9
    """Adam's decay of the mean."""
    b2: float = 0.95
    """Adam's decay of the squares."""
    eps: float = 1e-8
    """Adam's epsilon."""
    branch: bool = False
    """Go on from SOURCE's optimizer, step and place in the data, with its options for those left out."""
    objective: str = "cross_entropy"
    """`cross_entropy`, `dpo` on pairs of a chosen and a rejected answer, or `distill` from --teacher."""
    beta: float = 0.1
    """How strongly DPO holds the model to its reference."""
    teacher: str | None = None
    """A run, a Hugging Face folder or hf:org/name with the student's tokenizer."""
    temperature: float = 1.0
    """Distillation divides both models' logits by this."""
    hard_weight: float = 0.0
    """The share of the data's own targets in distillation's loss."""
    loss: str | None = None
    """package.module:name of a loss of your own."""
    hooks: tuple[str, ...] = ()
    """package.module:name of hooks from zoo.every."""
    tasks: tuple[str, ...] = ()
    """Tasks of lm-evaluation-harness to run during training. They need the `eval` extra."""
    tasks_every: int | None = None
    """Steps between runs of the tasks; 0 runs them at the last step only. Default: --eval-every."""
    tasks_limit: int | None = None
    """Take only this many documents of each task."""
    task_path: str | None = None
    """A folder with the YAML files of your own tasks."""
    crop: bool = True
    """Crop training images at random."""
    flip: bool = True
    """Mirror half of the training images."""
    crop_area: float = 0.7
    """The least share of an image that a random crop keeps; 0.08 is usual from scratch on ImageNet."""
    randaugment: float = 0.0
    """Put each training image through two random operations of this magnitude, up to 10."""
    mixup: float = 0.0
    """Blend pairs of training images and their labels, by a share from Beta(MIXUP, MIXUP)."""
    label_smoothing: float = 0.0
    """Spread this share of each training image's label over all classes."""
    stochastic_depth: float = 0.0
    """The chance that a training image skips the last layer; it falls to 0 at the first."""
    data_processes: int = 0
    """Decode training images in this many processes on each host. Default: in up to 16 threads."""
    seed: int = 0
    """Sets the initial weights, the data order and dropout."""
    eval_every: int | None = None
    """Steps between validations; 0 validates at the last step only. Default: a tenth of the steps, from 5 to 500."""
    save_every: int | None = None
    """Steps between checkpoints; 0 saves at the last step only. Default: a tenth of the steps, from 5 to 500."""
    keep: int = 3
    """How many of the latest checkpoints stay, beside the best by validation; 0 keeps all."""
    max_skipped: int = 10
    """Stop after this many steps in a row whose loss or gradient is not finite."""
    tensorboard: bool = False
    """Also log to OUT/tensorboard."""
    wandb: str | None = None
    """Also log to this Weights & Biases project."""
    profile: bool = False
    """Write a JAX trace of three steps to OUT/profile."""

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "tasks", _names(self.tasks))
        self._check_counts("steps", "max_skipped", "tasks_limit")
        self._check_counts("warmup", "tasks_every", "eval_every", "save_every", "keep", "seed", least=0)
        check_seed(self.seed)
        for name in ("cooldown", "b1", "b2"):
            check_number(name, getattr(self, name), below=1)
        if self.objective not in OBJECTIVES:
            raise unknown("objective", self.objective, OBJECTIVES)
        if self.schedule not in SCHEDULES:
            raise unknown("schedule", self.schedule, SCHEDULES)
        for name in ("lr", "weight_decay", "clip", "eps", "beta", "temperature", "hard_weight"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name))
        if not self.beta or not self.temperature or self.hard_weight > 1:
            raise ZooError("beta and temperature must be above 0, and hard_weight at most 1.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvalOptions(ReadOptions, StepOptions):
    preset: str = "ddp"
    """A name from `zoo list`, or sizes like fsdp=4,tp=2."""
    dtype: str | None = None
    """The compute type. Default: bfloat16 on accelerators, float32 on CPU."""
    data: tuple[str, ...] = ()
    """What to evaluate on, as for `zoo train`. Default: the run's own validation data."""
    split: str | None = None
    """`val`, `train` or `all`. Default: all of --data."""
    tokenizer: str | None = None
    """`bytes`, a Hugging Face name or a tokenizer.json. Default: the model's."""
    seq_len: int | None = None
    """Tokens in a sequence. Default: the run's, or 1,024 or what holds the longest example, within the context."""
    microbatches: int = 1
    """Split each batch into this many parts."""
    pairs: bool = False
    """--data has a chosen and a rejected answer in each record. The chosen ones are scored."""
    step: str | None = None
    """Which of the run's checkpoints: a number, or `best`. Default: the latest."""
    loss: str | None = None
    """package.module:name of a loss of your own."""
    tasks: tuple[str, ...] = ()
    """Run these tasks of lm-evaluation-harness, in place of the loss. They need the `eval` extra."""
    limit: int | None = None
    """Take only this many documents of each task."""
    fewshot: int | None = None
    """Solved examples before each question. Default: the task's."""
    task_path: str | None = None
    """A folder with the YAML files of your own tasks."""
    chat: bool = False
    """Put the tasks' prompts through the chat template."""

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "tasks", _names(self.tasks))
        self._check_counts("limit")
        self._check_counts("fewshot", least=0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BenchOptions(StepOptions):
    presets: tuple[str, ...] = ()
    """Names or size strings to time. Default: every named preset."""
    preset: str | None = None
    """One preset to time, as `zoo train` takes it."""
    steps: int | None = None
    """Steps in each timed round. Default: as many as take half a second."""
    dtype: str | None = None
    """The compute type. Default: bfloat16 on accelerators, float32 on CPU."""
    param_dtype: str | None = None
    """bfloat16 stores the weights in two bytes, with a float32 copy in the optimizer's state."""
    rounds: int = 5
    """Timed rounds for each preset, which give the median and the spread."""
    plot: str | None = None
    """Also draw the throughput to this .png, .svg or .pdf file."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_counts("steps", "rounds")


@dataclasses.dataclass(frozen=True, kw_only=True)
class VerifyOptions(StepOptions):
    batch_size: int | None = None
    """Rows in the batch. Default: one for each device and microbatch."""
    seq_len: int | None = None
    """Tokens in a sequence. Default: the model's context, at most 128."""
    microbatches: int = 2
    """Microbatches under each preset; the single device takes the batch whole."""
    presets: tuple[str, ...] = ()
    """Names or size strings to check. Default: every named preset."""


def _names(given: Any) -> tuple[str, ...]:
    """From one text or several, each of which may hold commas."""
    return tuple(name for text in ([given] if isinstance(given, str) else given or ()) for name in text.split(","))


def as_flags(options: Mapping[str, Any]) -> list[str]:
    """The options as they are typed."""
    flags = []
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            flags += [f"--{flag}", *map(str, value if isinstance(value, list | tuple) else [value])]
    return flags
