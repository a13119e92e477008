"""Model configs; docs/models.md describes each field. Importing them does not import JAX."""

import dataclasses
import functools
import math
import re
import typing
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

from zoo.errors import ZooError, check_int, check_number, unknown
from zoo.layers.rotary import Rotary
from zoo.layers.specs import AttentionSpec, BlockSpec, ExpertsSpec, Mask, MLPSpec, NormSpec, RouterSpec
from zoo.models.fields import conform
from zoo.models.specs import DecoderSpec, ModelSpec, flops_per_example

if TYPE_CHECKING:
    from flax import nnx

    from zoo.models.base import Model

_annotations: Callable[[type], dict[str, Any]] = functools.cache(typing.get_type_hints)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    layers: int
    width: int
    mlp_width: int | None = None
    norm_eps: float = 1e-5
    dropout: float = 0.0
    remat: str = "none"
    scan: bool | None = None

    # The fields that change speed and memory but no result; those that act only in training; and those that show in
    # the shapes of the weights. Any other may change what the same weights compute.
    tuning: ClassVar[tuple[str, ...]] = ("remat", "scan", "attention", "loss_chunk")
    training: ClassVar[tuple[str, ...]] = ("dropout",)
    shaping: ClassVar[tuple[str, ...]] = ("layers", "width", "mlp_width")
    choices: ClassVar[Mapping[str, tuple[str, ...]]] = {"remat": ("none", "matmuls", "full")}

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            name = field.name
            value = getattr(self, field.name)
            if name in self.choices and value not in self.choices[name]:
                raise unknown(f"{name} setting", value, self.choices[name])
            object.__setattr__(self, name, conform(name, value, _annotations(type(self))[name]))
        self._check_counts("layers", "width", "mlp_width")
        check_number("norm_eps", self.norm_eps)
        check_number("dropout", self.dropout, below=1)

    def spec(self) -> ModelSpec:
        """All that the model is built from."""
        raise NotImplementedError

    def build(self, rngs: "nnx.Rngs") -> "Model":
        raise NotImplementedError

    @property
    def hidden(self) -> int:
        return self.mlp_width or 4 * self.width

    @property
    def parameters(self) -> int:
        return self.spec().parameters()

    def flops_per_example(self, seq_len: int | None = None) -> int:
        return flops_per_example(self.spec(), seq_len)

    def fields(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def override(self, changes: Mapping[str, Any]) -> Self:
        for name in changes:
            if name not in self.fields():
                raise unknown("config key", name, self.fields())
        return dataclasses.replace(self, **changes)

    def _check_counts(self, *names: str) -> None:
        for name in names:
            if getattr(self, name) is not None:
                check_int(name, getattr(self, name))


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderConfig(Config):
    """The parts that any decoder can have. The defaults are GPT-2's.

    An architecture with other parts subclasses it, adds its own fields, and overrides `block` or `spec`.
    """

    heads: int
    vocab_size: int
    seq_len: int
    kv_heads: int | None = None
    head_dim: int | None = None
    qk_norm: bool = False
    window: int | None = None
    window_pattern: str = "L"
    norm: str = "layer"
    activation: str = "gelu_tanh"
    bias: bool = True
    tied: bool = True
    positions: str = "learned"
    rope_theta: float = 10_000.0
    rope_scaling: str = "llama3"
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

    training: ClassVar[tuple[str, ...]] = ("dropout", "attention_dropout", "balance_coef", "z_coef")
    shaping: ClassVar[tuple[str, ...]] = (
        *Config.shaping,
        *("vocab_size", "seq_len", "kv_heads", "head_dim", "qk_norm", "norm", "bias", "tied", "positions", "experts"),
    )
    choices: ClassVar[Mapping[str, tuple[str, ...]]] = {
        **Config.choices,
        "norm": ("layer", "rms"),
        "activation": ("gelu_tanh", "gelu", "swiglu", "geglu"),
        "positions": ("learned", "rotary"),
        "rope_scaling": ("llama3", "linear"),
        "attention": ("auto", "plain", "cudnn", "splash"),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_counts("heads", "vocab_size", "seq_len", "kv_heads", "head_dim", "window", "top_k")
        self._check_counts("rope_original_len", "loss_chunk")
        check_int("experts", self.experts, least=0)
        check_number("attention_dropout", self.attention_dropout, below=1)
        for name in ("balance_coef", "z_coef", "rope_theta", "rope_factor", "rope_low", "rope_high"):
            check_number(name, getattr(self, name))
        if self.head_dim is None and self.width % self.heads:
            raise ZooError(f"width ({self.width}) must be a multiple of heads ({self.heads}), or head_dim must be set.")
        if self.heads % (self.kv_heads or 1):
            raise ZooError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads}).")
        if self.positions == "rotary" and self.head_size % 2:
            raise ZooError(f"Rotary positions need heads of an even size, not {self.head_size}.")
        if not (self.rope_theta > 0 and self.rope_factor > 0 and self.rope_low < self.rope_high):
            raise ZooError("rope_theta and rope_factor must be above 0, and rope_low below rope_high.")
        if not re.fullmatch("[LG]+", self.window_pattern):
            raise ZooError(
                "window_pattern has an L for a layer with the window and a G for one without, like LLLG, and repeats. "
                f"Found {self.window_pattern!r}."
            )
        if 0 < self.experts < self.top_k:
            raise ZooError(f"top_k ({self.top_k}) cannot exceed experts ({self.experts}). experts=0 is a dense model.")
        if self.experts and self.activation != "swiglu":
            raise ZooError("Experts are SwiGLU. Set activation='swiglu' too, or start from moe-nano or moe-small.")

    @property
    def head_size(self) -> int:
        return self.head_dim or self.width // self.heads

    def is_local(self, layer: int) -> bool:
        """Whether this layer has the window, if there is one."""
        return self.window_pattern[layer % len(self.window_pattern)] == "L"

    def norm_spec(self) -> NormSpec:
        return NormSpec(self.norm, self.norm_eps)

    def rotary(self, layer: int) -> Rotary | None:
        if self.positions != "rotary":
            return None
        if self.rope_factor == 1:
            return Rotary(self.rope_theta)
        if self.rope_scaling == "linear":
            return Rotary(self.rope_theta, self.rope_factor, linear=True)
        return Rotary(self.rope_theta, self.rope_factor, self.rope_low, self.rope_high, self.rope_original_len)

    def block(self, layer: int) -> BlockSpec:
        windowed = self.window is not None and self.window < self.seq_len and self.is_local(layer)
        attention = AttentionSpec(
            self.heads,
            self.kv_heads or self.heads,
            self.head_size,
            mask=Mask(window=self.window if windowed else None),
            rotary=self.rotary(layer),
            qk_norm=self.norm_spec() if self.qk_norm else None,
            bias=self.bias,
            dropout=self.attention_dropout,
            kernel=self.attention,
        )
        dense = MLPSpec(self.hidden, self.activation, self.bias)
        mlp = ExpertsSpec(self.hidden, RouterSpec(self.experts, self.top_k)) if self.experts else dense
        out_std = 0.02 / math.sqrt(2 * self.layers)  # keeps the residual stream's variance flat in depth
        return BlockSpec(self.width, attention, mlp, self.norm_spec(), dropout=self.dropout, out_std=out_std)

    def spec(self) -> DecoderSpec:
        blocks = tuple(map(self.block, range(self.layers)))
        positions = self.seq_len if self.positions == "learned" else None
        return DecoderSpec(self.vocab_size, self.width, blocks, self.norm_spec(), self.tied, positions)

    def build(self, rngs: "nnx.Rngs") -> "Model":
        from zoo.models.decoder import Decoder

        return Decoder(self, rngs)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageConfig(Config):
    """What every image classifier has."""

    image_size: int
    patch_size: int
    classes: int

    shaping: ClassVar[tuple[str, ...]] = (*Config.shaping, "image_size", "patch_size", "classes")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_counts("image_size", "patch_size", "classes")
        if self.image_size % self.patch_size:
            raise ZooError(f"image_size ({self.image_size}) must be a multiple of patch_size ({self.patch_size}).")

    @property
    def patches(self) -> int:
        return (self.image_size // self.patch_size) ** 2

    @property
    def pixels(self) -> int:
        return 3 * self.patch_size**2

    def build(self, rngs: "nnx.Rngs") -> "Model":
        from zoo.models.classifier import Classifier

        return Classifier(self, rngs)
