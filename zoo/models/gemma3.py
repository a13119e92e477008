"""Gemma 3 (text): five windowed layers to a global one, a norm on both sides of each branch, and a GELU gate."""

import dataclasses
from collections.abc import Iterator

from zoo.errors import ZooError, check_int
from zoo.layers.rotary import Rotary
from zoo.layers.specs import BlockSpec, NormSpec
from zoo.models.architecture import NANO_RECIPE, Architecture, Size
from zoo.models.config import DecoderConfig
from zoo.models.links import Link, Names
from zoo.models.llama import LlamaMapping, published
from zoo.models.mapping import Settings, pop_object, read_rope, read_window_pattern, write_layer_types
from zoo.models.specs import DecoderSpec


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemma3Config(DecoderConfig):
    """`rope_theta` and the rotary scaling are the global layers'. Scores are divided by the root of `query_scalar`."""

    local_rope_theta: float = 1e4
    query_scalar: float = 256
    head_dim: int | None = 256
    qk_norm: bool = True
    window_pattern: str = "LLLLLG"
    norm: str = "rms"
    norm_eps: float = 1e-6
    activation: str = "geglu"
    bias: bool = False
    positions: str = "rotary"
    rope_theta: float = 1e6

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.local_rope_theta > 0 and self.query_scalar > 0):
            raise ZooError("local_rope_theta and query_scalar must be above 0.")

    def norm_spec(self) -> NormSpec:
        return NormSpec(self.norm, self.norm_eps, offset=self.norm == "rms")

    def rotary(self, layer: int) -> Rotary | None:
        rotary = super().rotary(layer)
        return Rotary(self.local_rope_theta) if rotary and self.is_local(layer) else rotary

    def block(self, layer: int) -> BlockSpec:
        block = super().block(layer)
        attention = dataclasses.replace(block.attention, scale=self.query_scalar**-0.5)
        return dataclasses.replace(block, attention=attention, norm_after=self.norm_spec())

    def spec(self) -> DecoderSpec:
        return dataclasses.replace(super().spec(), embedding_scale=self.width**0.5)


class Gemma3Mapping(LlamaMapping):
    model_type = "gemma3_text"
    title = "Gemma3ForCausalLM"
    keys = {
        "vocab_size": ("vocab_size", 262208),
        "hidden_size": ("width", 2304),
        "intermediate_size": ("mlp_width", 9216),
        "num_hidden_layers": ("layers", 26),
        "num_attention_heads": ("heads", 8),
        "num_key_value_heads": ("kv_heads", 4),
        "head_dim": ("head_dim", 256),
        "max_position_embeddings": ("seq_len", 131072),
        "rms_norm_eps": ("norm_eps", 1e-6),
        "tie_word_embeddings": ("tied", True),
        "query_pre_attn_scalar": ("query_scalar", 256),
        "sliding_window": ("window", 4096),
    }
    activation_key = "hidden_activation"
    activations = {"gelu_pytorch_tanh": "geglu"}
    rope_theta = 1e6

    def read_more(self, left: Settings, fields: Settings) -> None:
        if left.get("attention_bias") is False:
            del left["attention_bias"]
        by_type = pop_object(left, "rope_parameters")  # version 5 has one for each type of layer
        local = {"rope_theta": left.pop("rope_local_base_freq", None)}
        local["rope_parameters"] = by_type.pop("sliding_attention", None)
        left |= {"rope_parameters": by_type.pop("full_attention", None), **by_type}
        super().read_more(left, fields)
        local_rope = read_rope(local, 1e4)
        fields["local_rope_theta"] = local_rope.pop("rope_theta")
        left |= local | local_rope  # scaling is implemented for the global layers alone
        period = check_int("sliding_window_pattern", left.pop("sliding_window_pattern", 6))
        layer_types = left.pop("layer_types", None)
        usual = "L" * (period - 1) + "G"
        fields["window_pattern"] = read_window_pattern(layer_types, fields["layers"]) if layer_types else usual

    def write_more(self, config: Gemma3Config, original: Settings) -> Settings:
        return {
            **super().write_more(config, original),
            "rope_local_base_freq": config.local_rope_theta,
            "sliding_window": config.window or config.seq_len,
            "layer_types": write_layer_types(config),
            "pad_token_id": original.get("pad_token_id"),
        }

    def norm_links(self, layer: Names) -> Iterator[Link]:
        yield from layer.norm("input_layernorm", "attention_norm")
        yield from layer.norm("post_attention_layernorm", "attention_out_norm")
        yield from layer.norm("pre_feedforward_layernorm", "mlp_norm")
        yield from layer.norm("post_feedforward_layernorm", "mlp_out_norm")


NANO = Gemma3Config(
    layers=4, width=128, heads=4, kv_heads=2, head_dim=32, query_scalar=32, mlp_width=256, vocab_size=256, seq_len=64
).override({"window": 8, "window_pattern": "LG"})
GEMMA3_1B = Gemma3Config(
    layers=26, width=1152, heads=4, kv_heads=1, mlp_width=6912, vocab_size=262144, seq_len=32768, window=512
).override({"remat": "matmuls"})
GEMMA3_270M = GEMMA3_1B.override({"layers": 18, "width": 640, "mlp_width": 2048})

GEMMA3 = Architecture(
    "gemma3",
    Gemma3Config,
    Gemma3Mapping(),
    {
        "gemma3-nano": Size(NANO, NANO_RECIPE),
        "gemma3-270m": published(GEMMA3_270M, "google/gemma-3-270m", batch_size=8, lr=6e-4),
        "gemma3-1b": published(GEMMA3_1B, "google/gemma-3-1b-pt", batch_size=8, lr=4e-4),
    },
)
