"""The options of `zoo doctor`. Does not import JAX."""

import dataclasses

from zoo.commands.options import ReadOptions


@dataclasses.dataclass(frozen=True, kw_only=True)
class DoctorOptions(ReadOptions):
    preset: str = "ddp"
    """The preset whose mesh is shown: a name from `zoo list`, or sizes like fsdp=4,tp=2."""
    data: tuple[str, ...] = ()
    """Data to open on every host, as for `zoo train`. Text is tokenized into the cache that training uses."""
    val_data: tuple[str, ...] = ()
    """Validation data, likewise."""
    objective: str = "cross_entropy"
    """As for `zoo train`: with `dpo`, the data is pairs."""
    tokenizer: str | None = None
    """`bytes`, a Hugging Face name or a tokenizer.json. Default: the model's."""
    chat_template: str | None = None
    """A Jinja file that turns `messages` into text. Default: the tokenizer's."""
    add_tokens: tuple[str, ...] = ()
    """Texts that become single tokens."""
    out: str | None = None
    """The run folder to try, local or gs://. A run that is in it is left alone."""
    chips: str | None = None
    """A TOML file that describes chips which the zoo does not know."""
    save_chips: str | None = None
    """Write the chip with its measured rates to this TOML file, for the --chips of `zoo plan` and `zoo train`."""
