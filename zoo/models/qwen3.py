"""Qwen3: Llama with an RMSNorm on each head's queries and keys, and a head size of its own."""

from typing import Any

from zoo.errors import check_int
from zoo.models.architecture import NANO_RECIPE, Architecture, Size
from zoo.models.config import DecoderConfig
from zoo.models.llama import LlamaMapping, llama, published
from zoo.models.mapping import Settings, read_window_pattern, write_layer_types


class Qwen3Mapping(LlamaMapping):
    model_type = "qwen3"
    title = "Qwen3ForCausalLM"
    keys = {
        **LlamaMapping.shape_keys,
        "vocab_size": ("vocab_size", 151936),
        "intermediate_size": ("mlp_width", 22016),
        "num_key_value_heads": ("kv_heads", 32),
        "head_dim": ("head_dim", 128),
        "max_position_embeddings": ("seq_len", 32768),
        "attention_bias": ("bias", False),
    }
    parts = {**LlamaMapping.parts, "qk_norm": True}

    def read_more(self, left: Settings, fields: Settings) -> None:
        super().read_more(left, fields)
        if fields["bias"]:  # theirs are on attention alone
            left["attention_bias"] = True
        window = left.pop("sliding_window", 4096)
        layer_types = left.pop("layer_types", None)
        first_windowed = left.pop("max_window_layers", 28)
        if left.pop("use_sliding_window", False) and window is not None:
            layers = range(check_int("num_hidden_layers", fields["layers"]))
            first_windowed = check_int("max_window_layers", first_windowed, least=0)
            default = ["sliding_attention" if layer >= first_windowed else "full_attention" for layer in layers]
            fields |= {"window": window, "window_pattern": read_window_pattern(layer_types or default, len(layers))}

    def write_more(self, config: DecoderConfig, original: Settings) -> Settings:
        window = {"use_sliding_window": config.window is not None, "sliding_window": config.window}
        layer_types = {"layer_types": write_layer_types(config)} if config.window else {}
        return {**super().write_more(config, original), **window, **layer_types}


def qwen3(**fields: Any) -> DecoderConfig:
    usual = {"head_dim": 128, "kv_heads": 8, "vocab_size": 151936, "seq_len": 40960, "rope_theta": 1e6}
    return llama(qk_norm=True, norm_eps=1e-6, **{**usual, **fields})


NANO = qwen3(layers=4, width=128, heads=4, kv_heads=2, head_dim=48, mlp_width=256, vocab_size=256, seq_len=64)
QWEN3_600M = qwen3(layers=28, width=1024, heads=16, mlp_width=3072, remat="matmuls")
QWEN3_8B = qwen3(layers=36, width=4096, heads=32, mlp_width=12288, tied=False, remat="full")

QWEN3 = Architecture(
    "qwen3",
    DecoderConfig,
    Qwen3Mapping(),
    {
        "qwen3-nano": Size(NANO.override({"rope_theta": 1e4}), NANO_RECIPE),
        "qwen3-0.6b": published(QWEN3_600M, "Qwen/Qwen3-0.6B", batch_size=8, lr=6e-4),
        "qwen3-8b": published(QWEN3_8B, "Qwen/Qwen3-8B", batch_size=32, lr=3e-4),
    },
)
