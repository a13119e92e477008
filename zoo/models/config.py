"""Model configs. Importing them does not import JAX."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

from zoo.errors import ZooError, check_int, check_number, unknown

if TYPE_CHECKING:
    from flax import nnx


@dataclasses.dataclass(frozen=True)
class DecoderConfig:
    """A GPT-2 style decoder. docs/models.md describes each field."""

    layers: int
    width: int
    heads: int
    vocab_size: int
    seq_len: int
    norm_eps: float = 1e-5
    dropout: float = 0.0
    attention_dropout: float = 0.0
    remat: str = "none"
    scan: bool | None = None
    attention: str = "auto"
    loss_chunk: int | None = None

    family: ClassVar[str] = "decoder"
    tuning: ClassVar[tuple[str, ...]] = ("remat", "scan", "attention", "loss_chunk")  # speed and memory, not results

    def __post_init__(self) -> None:
        for name in ("layers", "width", "heads", "vocab_size", "seq_len"):
            check_int(name, getattr(self, name))
        for name in ("norm_eps", "dropout", "attention_dropout"):
            check_number(name, getattr(self, name), below=1)
        if self.loss_chunk is not None:
            check_int("loss_chunk", self.loss_chunk)
        if self.width % self.heads:
            raise ZooError(f"width ({self.width}) must be a multiple of heads ({self.heads}).")
        if self.scan not in (None, True, False):
            raise ZooError(f"scan must be true, false or None (chosen by the layout), not {self.scan!r}.")
        choices = {"remat": ("none", "matmuls", "full"), "attention": ("auto", "plain", "cudnn", "splash")}
        for name, known in choices.items():
            if getattr(self, name) not in known:
                raise unknown(f"{name} setting", getattr(self, name), known)

    def override(self, changes: Mapping[str, Any]) -> Self:
        fields = [field.name for field in dataclasses.fields(self)]
        for name in changes:
            if name not in fields:
                raise unknown("config key", name, fields)
        return dataclasses.replace(self, **changes)

    @property
    def parameters(self) -> int:
        block = 12 * self.width**2 + 13 * self.width
        return self.layers * block + (self.vocab_size + self.seq_len + 2) * self.width

    def flops_per_token(self, seq_len: int) -> int:
        """Matrix products, forward and backward. Attention's masked half and recomputation do not count."""
        weights = self.layers * 12 * self.width**2 + self.vocab_size * self.width
        return 6 * weights + 6 * self.layers * self.width * seq_len

    def check_length(self, seq_len: int) -> None:
        check_int("The sequence length", seq_len)
        if seq_len > self.seq_len:
            raise ZooError(
                f"A sequence of {seq_len} tokens is longer than the model's context of {self.seq_len}. "
                f"Use shorter sequences, or build a new model with the config seq_len={seq_len}."
            )

    def build(self, rngs: "nnx.Rngs") -> "nnx.Module":
        from zoo.models.decoder import Decoder

        return Decoder(self, rngs)
