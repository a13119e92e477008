"""Model configs; docs/models.md describes each field. Importing them does not import JAX."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from zoo.errors import ZooError, check_int, check_number, unknown


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    layers: int
    width: int
    mlp_width: int | None = None
    norm_eps: float = 1e-5
    dropout: float = 0.0
    remat: str = "none"
    scan: bool | None = None

    family: ClassVar[str]
    tuning: ClassVar[tuple[str, ...]] = ("remat", "scan", "attention", "loss_chunk")  # speed and memory, not results
    choices: ClassVar[Mapping[str, tuple[str, ...]]] = {"remat": ("none", "matmuls", "full")}

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            name, value = field.name, getattr(self, field.name)
            if value is None and field.default is None:
                continue
            if name in self.choices:
                if value not in self.choices[name]:
                    raise unknown(f"{name} setting", value, self.choices[name])
            elif field.type in (int, int | None):
                object.__setattr__(self, name, check_int(name, value, least=0 if field.default == 0 else 1))
            elif field.type is float:
                check_number(name, value, below=1 if name.endswith("dropout") else float("inf"))
            elif not isinstance(value, bool):
                raise ZooError(f"{name} must be true or false, not {value!r}.")

    @property
    def hidden(self) -> int:
        return self.mlp_width or 4 * self.width

    def fields(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def override(self, changes: Mapping[str, Any]) -> Self:
        for name in changes:
            if name not in self.fields():
                raise unknown("config key", name, self.fields())
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderConfig(Config):
    """The defaults are GPT-2's parts."""

    heads: int
    vocab_size: int
    seq_len: int
    kv_heads: int | None = None
    norm: str = "layer"
    activation: str = "gelu_tanh"
    bias: bool = True
    tied: bool = True
    positions: str = "learned"
    rope_theta: float = 10_000.0
    rope_factor: float = 1.0
    rope_low: float = 1.0
    rope_high: float = 4.0
    rope_original_len: int = 8192
    experts: int = 0
    top_k: int = 2
    balance_coef: float = 0.01
    z_coef: float = 0.001
    attention_dropout: float = 0.0
    attention: str = "auto"
    loss_chunk: int | None = None

    family: ClassVar[str] = "decoder"
    choices: ClassVar[Mapping[str, tuple[str, ...]]] = {
        **Config.choices,
        "norm": ("layer", "rms"),
        "activation": ("gelu_tanh", "gelu", "swiglu"),
        "positions": ("learned", "rotary"),
        "attention": ("auto", "plain", "cudnn", "splash"),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % self.heads:
            raise ZooError(f"width ({self.width}) must be a multiple of heads ({self.heads}).")
        if self.heads % (self.kv_heads or 1):
            raise ZooError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads}).")
        if self.positions == "rotary" and self.width // self.heads % 2:
            raise ZooError(f"Rotary positions need heads of an even size; width / heads is {self.width // self.heads}.")
        if not (self.rope_theta > 0 and self.rope_factor > 0 and self.rope_low < self.rope_high):
            raise ZooError("rope_theta and rope_factor must be above 0, and rope_low below rope_high.")
        if 0 < self.experts < self.top_k:
            raise ZooError(f"top_k ({self.top_k}) cannot exceed experts ({self.experts}). experts=0 is a dense model.")
        if self.experts and self.activation != "swiglu":
            raise ZooError("Experts are SwiGLU. Set activation='swiglu' too, or start from moe-nano or moe-small.")

    @property
    def parameters(self) -> int:
        norm = self.width * (2 if self.norm == "layer" else 1)
        biases = 2 * self.width + 2 * self._kv_width
        if not self.experts:
            biases += self.width + self.hidden * (2 if self.activation == "swiglu" else 1)
        tables = self.vocab_size * (1 if self.tied else 2) + (self.seq_len if self.positions == "learned" else 0)
        return self.layers * (self._matrices(self.experts) + 2 * norm + biases * self.bias) + tables * self.width + norm

    def flops_per_example(self, seq_len: int) -> int:
        """Matrix products, forward and backward. Attention's masked half and recomputation do not count."""
        weights = self.layers * self._matrices(self.top_k) + self.vocab_size * self.width
        return seq_len * (6 * weights + 6 * self.layers * self.width * seq_len)

    def build(self, rngs: Any) -> Any:
        from zoo.models.decoder import Decoder

        return Decoder(self, rngs)

    @property
    def _kv_width(self) -> int:
        return self.width // self.heads * (self.kv_heads or self.heads)

    def _matrices(self, experts: int) -> int:
        """The weights in one block's matrices, counting this many experts if it has any."""
        mlp = self.hidden * (3 if self.activation == "swiglu" else 2)
        return self.width * (
            2 * self.width + 2 * self._kv_width + (experts * mlp + self.experts if self.experts else mlp)
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class MixerConfig(Config):
    image_size: int
    patch_size: int
    classes: int
    token_width: int | None = None
    norm_eps: float = 1e-6

    family: ClassVar[str] = "mixer"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.image_size % self.patch_size:
            raise ZooError(f"image_size ({self.image_size}) must be a multiple of patch_size ({self.patch_size}).")

    @property
    def patches(self) -> int:
        return (self.image_size // self.patch_size) ** 2

    @property
    def pixels(self) -> int:
        return 3 * self.patch_size**2

    @property
    def token_hidden(self) -> int:
        return self.token_width or max(1, self.width // 2)

    @property
    def parameters(self) -> int:
        def mlp(width: int, hidden: int) -> int:
            return 2 * width * hidden + width + hidden

        block = mlp(self.patches, self.token_hidden) + mlp(self.width, self.hidden) + 4 * self.width
        return self.layers * block + (self.pixels + 3) * self.width + (self.width + 1) * self.classes

    def flops_per_example(self, seq_len: int | None = None) -> int:
        """Matrix products, forward and backward. The images themselves need no gradient."""
        blocks = self.layers * 2 * (self.token_hidden + self.hidden)
        return self.width * (self.patches * (6 * blocks + 4 * self.pixels) + 6 * self.classes)

    def build(self, rngs: Any) -> Any:
        from zoo.models.mixer import Mixer

        return Mixer(self, rngs)
