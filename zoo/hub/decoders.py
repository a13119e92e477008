"""Between transformers' config.json, of version 4 or 5, and a decoder's config.

Every key is either understood or known not to change the logits. Any other is refused, since it may.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from zoo.errors import ZooError
from zoo.models.config import DecoderConfig

HARMLESS = {
    *"""model_type architectures transformers_version transformers.js_config torch_dtype dtype use_cache unsloth_version
    unsloth_fixed initializer_range bos_token_id eos_token_id pad_token_id sep_token_id decoder_start_token_id
    task_specific_params id2label label2id num_labels problem_type finetuning_task tokenizer_class prefix return_dict
    output_attentions output_hidden_states output_past output_router_logits gradient_checkpointing torchscript
    use_bfloat16 tf_legacy_loss chunk_size_feed_forward is_decoder tie_encoder_decoder cross_attention_hidden_size
    loss_type name_or_path is_llama_config pretraining_tp n_ctx n_special predict_special_tokens summary_activation
    summary_first_dropout summary_proj_to_labels summary_type summary_use_proj reorder_and_upcast_attn attn_pdrop
    embd_pdrop resid_pdrop attention_dropout router_aux_loss_coef router_jitter_noise max_sequence_length max_length
    min_length do_sample early_stopping num_beams num_beam_groups diversity_penalty temperature top_k top_p typical_p
    repetition_penalty length_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size bad_words_ids output_scores
    num_return_sequences return_dict_in_generate forced_bos_token_id forced_eos_token_id remove_invalid_values
    exponential_decay_length_penalty suppress_tokens begin_suppress_tokens""".split()  # noqa: SIM905
}
# Settings that are implemented at one value only.
FIXED = {
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "is_encoder_decoder": False,
    "rope_interleaved": False,
    "partial_rotary_factor": 1.0,
    "pruned_heads": {},
}
ACTIVATIONS = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu": "gelu", "silu": "swiglu"}
LLAMA3 = {
    "factor": "rope_factor",
    "low_freq_factor": "rope_low",
    "high_freq_factor": "rope_high",
    "original_max_position_embeddings": "rope_original_len",
}


@dataclasses.dataclass(frozen=True)
class Architecture:
    """`keys` gives each of their keys our field and their default. `parts` are our fields that it fixes."""

    title: str
    keys: Mapping[str, tuple[str, Any]]
    parts: Mapping[str, Any]
    activations: tuple[str, ...]
    activation_key: str = "hidden_act"
    rope_theta: float | None = None


def _llama_keys(hidden: int, kv_heads: int | None, context: int, eps: float) -> dict[str, tuple[str, Any]]:
    return {
        "vocab_size": ("vocab_size", 32000),
        "hidden_size": ("width", 4096),
        "intermediate_size": ("mlp_width", hidden),
        "num_hidden_layers": ("layers", 32),
        "num_attention_heads": ("heads", 32),
        "num_key_value_heads": ("kv_heads", kv_heads),
        "max_position_embeddings": ("seq_len", context),
        "rms_norm_eps": ("norm_eps", eps),
        "tie_word_embeddings": ("tied", False),
    }


ARCHITECTURES = {
    "gpt2": Architecture(
        "GPT2LMHeadModel",
        {
            "vocab_size": ("vocab_size", 50257),
            "n_embd": ("width", 768),
            "n_inner": ("mlp_width", None),
            "n_layer": ("layers", 12),
            "n_head": ("heads", 12),
            "n_positions": ("seq_len", 1024),
            "layer_norm_epsilon": ("norm_eps", 1e-5),
            "tie_word_embeddings": ("tied", True),
        },
        {"norm": "layer", "positions": "learned", "bias": True, "experts": 0},
        ("gelu_new", "gelu_pytorch_tanh", "gelu"),
        "activation_function",
    ),
    "llama": Architecture(
        "LlamaForCausalLM",
        {**_llama_keys(11008, None, 2048, 1e-6), "attention_bias": ("bias", False), "mlp_bias": ("bias", False)},
        {"norm": "rms", "positions": "rotary", "experts": 0},
        ("silu",),
        rope_theta=1e4,
    ),
    "mixtral": Architecture(
        "MixtralForCausalLM",
        {
            **_llama_keys(14336, 8, 131072, 1e-5),
            "num_local_experts": ("experts", 8),
            "num_experts_per_tok": ("top_k", 2),
        },
        {"norm": "rms", "positions": "rotary", "bias": False},
        ("silu",),
        rope_theta=1e6,
    ),
}


def read_config(theirs: Mapping[str, Any]) -> tuple[str, DecoderConfig]:
    kind = str(theirs.get("model_type"))
    if kind not in ARCHITECTURES:
        raise ZooError(f"the architecture {kind!r} is not implemented; {', '.join(ARCHITECTURES)} and Mixer are.")
    spec, left = ARCHITECTURES[kind], {k: v for k, v in theirs.items() if k not in HARMLESS and not k.startswith("_")}
    fields = dict(spec.parts)
    for key, (field, default) in spec.keys.items():
        if fields.setdefault(field, value := left.pop(key, default)) != value:
            raise ZooError(f"{key} differs from attention_bias, which is not implemented.")
    if (activation := left.pop(spec.activation_key, spec.activations[0])) not in spec.activations:
        raise ZooError(f"{spec.activation_key} = {activation!r} is not implemented.")
    rope = _read_rope(left, spec.rope_theta) if spec.rope_theta else {}
    config = DecoderConfig(
        **fields, **rope, activation=ACTIVATIONS[activation], z_coef=0.0 if kind == "mixtral" else 0.001
    )
    if isinstance(window := left.get("sliding_window"), int) and window >= config.seq_len:
        del left["sliding_window"]
    for key, value in left.items():
        if value is not None and value != {**FIXED, "head_dim": config.width // config.heads}.get(key):
            raise ZooError(
                f"{key} = {value!r:.80} is not implemented. If it does not affect the model, delete it in a local copy."
            )
    return kind, config


def _read_rope(left: dict[str, Any], theta: float) -> dict[str, Any]:
    rope = {"rope_theta": left.pop("rope_theta", None) or theta}
    for key in ("rope_scaling", "rope_parameters"):
        if not isinstance(given := left.pop(key, None) or {}, dict):
            raise ZooError(f"{key} must be an object, not {given!r}.")
        rope |= given
    old_name = rope.pop("type", "default")
    kind, fields = rope.pop("rope_type", old_name), {"rope_theta": rope.pop("rope_theta")}
    if kind == "llama3" and LLAMA3.keys() <= rope.keys():
        fields |= {field: rope.pop(key) for key, field in LLAMA3.items()}
    elif kind != "default":
        raise ZooError(f"rotary scaling of the type {kind!r} with {sorted(rope)} is not implemented.")
    left |= rope
    return fields


def write_config(config: DecoderConfig, original: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """In version 4's spelling, which version 5 reads too. `original` is the config that the model came from."""
    for kind, spec in ARCHITECTURES.items():
        named = [name for name in spec.activations if ACTIVATIONS[name] == config.activation]
        grouped = kind == "gpt2" and config.kv_heads not in (None, config.heads)
        if named and not grouped and all(getattr(config, field) == value for field, value in spec.parts.items()):
            break
    else:
        raise ZooError("This mix of norm, positions, bias and activation is neither GPT-2, Llama nor Mixtral.")
    fields = {**config.fields(), "mlp_width": config.hidden, "kv_heads": config.kv_heads or config.heads}
    theirs = {
        **{key: value for key, value in original.items() if key in HARMLESS and key != "transformers_version"},
        "model_type": kind,
        "architectures": [spec.title],
        spec.activation_key: named[0],
        **{key: fields[field] for key, (field, _) in spec.keys.items()},
    }
    if spec.rope_theta:
        scaling = {"rope_type": "llama3", **{key: fields[field] for key, field in LLAMA3.items()}}
        theirs |= {"rope_theta": config.rope_theta, "rope_scaling": scaling if config.rope_factor != 1 else None}
    elif not original:
        theirs |= {"embd_pdrop": config.dropout, "resid_pdrop": config.dropout, "attn_pdrop": config.attention_dropout}
    return kind, theirs
