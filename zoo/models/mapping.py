"""How an architecture's settings and tensors are named in another library. Does not import JAX."""

import abc
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from zoo.errors import ZooError
from zoo.models.config import Config, DecoderConfig
from zoo.models.links import Link, Names
from zoo.models.provenance import Provenance

Settings = dict[str, Any]  # of a config.json
TensorShapes = Callable[[], Mapping[str, Sequence[int]]]  # by their names; calling it may download the weights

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
    exponential_decay_length_penalty suppress_tokens begin_suppress_tokens cache_implementation""".split()  # noqa: SIM905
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
    "use_bidirectional_attention": False,
}


class HubMapping(abc.ABC):
    styles: ClassVar[tuple[str, ...]] = ("usual",)  # the ways in which files name its tensors; the first is written
    buffers: ClassVar[re.Pattern[str] | None] = None  # constants that some files hold beside the weights

    @abc.abstractmethod
    def recognises(self, theirs: Settings) -> bool: ...

    @abc.abstractmethod
    def read_config(self, config_type: type[Any], theirs: Settings, shapes: TensorShapes) -> Config: ...

    @abc.abstractmethod
    def write_config(self, config: Any, provenance: Provenance) -> Settings:
        """It need not check the config: an export reads this back, and refuses if that gives another model."""

    @abc.abstractmethod
    def links(self, config: Any, style: str) -> Iterable[Link]:
        """Links to parameters that the model does not have, such as biases, are left out later."""

    def style_to_write(self, original: str | None) -> str:
        return original if original in self.styles else self.styles[0]


class TransformersMapping(HubMapping):
    """A decoder's config.json, of transformers 4 or 5.

    Every key is either understood or known not to change the logits. Any other is refused, since it may.
    """

    model_type: ClassVar[str]
    title: ClassVar[str]  # their class
    keys: ClassVar[Mapping[str, tuple[str, Any]]]  # for each of their keys: our field, and their default
    parts: ClassVar[Mapping[str, Any]]  # our fields that the architecture fixes
    activation_key: ClassVar[str] = "hidden_act"
    activations: ClassVar[Mapping[str, str]]  # ours by their name; the first is their default
    layer_prefix: ClassVar[str] = "model.layers.{}."

    def read_more(self, left: Settings, fields: Settings) -> None:
        """Move whatever `keys` cannot express from their settings that are `left` into our `fields`."""

    def write_more(self, config: Any, original: Settings) -> Settings:
        """The reverse of `read_more`. `original` is the config.json that the model came from, if any."""
        return {}

    def layers(self, config: DecoderConfig, prefix: str | None = None) -> Iterator[Names]:
        """The names of each layer's tensors."""
        for stack in config.spec().stacks():
            for index in range(len(stack.blocks)):
                yield Names((prefix or self.layer_prefix).format(stack.start + index), f"{stack.name}/", (index,))

    def recognises(self, theirs: Settings) -> bool:
        return theirs.get("model_type") == self.model_type

    def read_config(self, config_type: type[Any], theirs: Settings, shapes: TensorShapes) -> DecoderConfig:
        left = {key: value for key, value in theirs.items() if key not in HARMLESS and not key.startswith("_")}
        fields = dict(self.parts)
        taken_from: dict[str, str] = {}
        for key, (field, default) in self.keys.items():
            value = left.pop(key, theirs.get(key, default))
            if field in taken_from and fields[field] != value:
                raise ZooError(f"{key} differs from {taken_from[field]}, which is not implemented.")
            fields[field] = value
            taken_from[field] = key
        activation = left.pop(self.activation_key, next(iter(self.activations)))
        if activation not in list(self.activations):
            raise ZooError(f"{self.activation_key} = {activation!r} is not implemented.")
        fields["activation"] = self.activations[activation]
        self.read_more(left, fields)
        config = config_type(**fields)
        if config.head_size * config.heads == config.width:
            config = config.override({"head_dim": None})
        window = left.get("sliding_window")
        if isinstance(window, int) and window >= config.seq_len:
            del left["sliding_window"]
        for key, value in left.items():
            if value is not None and value != {**FIXED, "head_dim": config.head_size}.get(key):
                raise ZooError(
                    f"{key} = {value!r:.80} is not implemented. If it does not affect the model, delete it in a local "
                    "copy."
                )
        return config

    def write_config(self, config: DecoderConfig, provenance: Provenance) -> Settings:
        """In version 4's spelling, which version 5 reads too."""
        original = provenance.original.get("config", {})
        settled = {
            "mlp_width": config.hidden,
            "kv_heads": config.kv_heads or config.heads,
            "head_dim": config.head_size,
        }
        fields = {**config.fields(), **settled}
        activations = [name for name, ours in self.activations.items() if ours == config.activation]
        return {
            **{key: value for key, value in original.items() if key in HARMLESS and key != "transformers_version"},
            "model_type": self.model_type,
            "architectures": [self.title],
            self.activation_key: [*activations, *self.activations][0],
            **{key: fields[field] for key, (field, _) in self.keys.items()},
            **self.write_more(config, original),
        }


LLAMA3 = {
    "factor": "rope_factor",
    "low_freq_factor": "rope_low",
    "high_freq_factor": "rope_high",
    "original_max_position_embeddings": "rope_original_len",
}
ROPE_SCALINGS: dict[str, dict[str, str]] = {"default": {}, "linear": {"factor": "rope_factor"}, "llama3": LLAMA3}
LAYER_TYPES = {"sliding_attention": "L", "full_attention": "G"}


def pop_object(left: Settings, key: str) -> Settings:
    value = left.pop(key, None) or {}
    if not isinstance(value, dict):
        raise ZooError(f"{key} must be an object, not {value!r}.")
    return dict(value)


def read_rope(left: Settings, theta: float) -> Settings:
    """Our fields for the rotation, from either version's keys. Those that it does not know stay in `left`."""
    rope = {"rope_theta": left.pop("rope_theta", None) or theta}
    rope |= pop_object(left, "rope_scaling") | pop_object(left, "rope_parameters")
    old_name = rope.pop("type", "default")
    kind = rope.pop("rope_type", old_name)
    fields = {"rope_theta": rope.pop("rope_theta")}
    if kind not in list(ROPE_SCALINGS) or not ROPE_SCALINGS[kind].keys() <= rope.keys():
        raise ZooError(f"rotary scaling of the type {kind!r} with {sorted(rope)} is not implemented.")
    if kind != "default":
        fields |= {"rope_scaling": kind, **{field: rope.pop(key) for key, field in ROPE_SCALINGS[kind].items()}}
    left |= rope
    return fields


def write_rope(config: DecoderConfig) -> Settings:
    keys = ROPE_SCALINGS[config.rope_scaling]
    scaling = {"rope_type": config.rope_scaling, **{key: getattr(config, field) for key, field in keys.items()}}
    return {"rope_theta": config.rope_theta, "rope_scaling": scaling if config.rope_factor != 1 else None}


def read_window_pattern(layer_types: Any, layers: Any) -> str:
    """The shortest pattern that gives these `layer_types`."""
    known = isinstance(layer_types, list) and all(kind in list(LAYER_TYPES) for kind in layer_types)
    if not known or not layer_types or len(layer_types) != layers:
        raise ZooError(f"layer_types must name {' or '.join(LAYER_TYPES)} for each of the {layers} layers.")
    letters = "".join(LAYER_TYPES[kind] for kind in layer_types)
    return next(letters[:n] for n in range(1, layers + 1) if (letters[:n] * layers).startswith(letters))


def write_layer_types(config: DecoderConfig) -> list[str]:
    local, full = LAYER_TYPES
    return [local if config.is_local(layer) else full for layer in range(config.layers)]
