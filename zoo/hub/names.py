"""Which of our parameters each of another library's tensors holds. One table serves both import and export."""

import dataclasses
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

Shapes = Mapping[str, Sequence[int]]  # ours, by path, without padding

# Constants that older versions stored beside the weights.
BUFFERS = re.compile(
    r"(transformer\.)?h\.\d+\.attn\.(masked_)?bias|model\.layers\.\d+\.self_attn\.rotary_emb\.inv_freq"
)


@dataclasses.dataclass(frozen=True)
class Link:
    """The tensor `name` holds `[index]` of each of `paths`, side by side.

    It keeps `rows` leading dimensions of ours apart and merges the rest; `merge` merges those leading ones too. A
    `transposed` matrix is `[out, in]`. A `patch` size marks a convolution over patches.
    """

    name: str
    paths: tuple[str, ...]
    index: tuple[int, ...] = ()
    rows: int = 0
    transposed: bool = False
    merge: bool = True
    patch: int = 0

    def shape(self, shapes: Shapes) -> tuple[int, ...]:
        own = [tuple(shapes[path][len(self.index) :]) for path in self.paths]
        rows, columns = own[0][: self.rows], sum(math.prod(shape[self.rows :]) for shape in own)
        if self.patch:
            return (columns, 3, self.patch, self.patch) if self.transposed else (self.patch, self.patch, 3, columns)
        rows = (math.prod(rows),) if self.merge and rows else rows
        return (*rows[:-1], columns, rows[-1]) if self.transposed else (*rows, columns)

    def ours(self, tensor: np.ndarray, path: str, shapes: Shapes) -> np.ndarray:
        """A view, so that only what is then sliced from it is read."""
        if self.transposed:
            tensor = tensor.transpose(2, 3, 1, 0) if self.patch else tensor.mT
        part = np.split(tensor, len(self.paths), -1)[self.paths.index(path)]
        return part.reshape(shapes[path][len(self.index) :])

    def theirs(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        rows = parts[0].shape[: self.rows]
        rows = (self.patch, self.patch, 3) if self.patch else (math.prod(rows),) if self.merge and rows else rows
        tensor = np.concatenate([part.reshape(*rows, -1) for part in parts], -1)
        return (tensor.transpose(3, 2, 0, 1) if self.patch else tensor.mT) if self.transposed else tensor


def _linear(name: str, *layers: str, index: Any = (), rows: int = 1, **how: Any) -> Iterator[Link]:
    weight = how.pop("weight", ".weight")
    yield Link(name + weight, tuple(f"{layer}/kernel" for layer in layers), index, rows, **how)
    yield Link(f"{name}{weight[0]}bias", tuple(f"{layer}/bias" for layer in layers), index)


def _norm(name: str, layer: str, index: Any = (), scale: str = ".weight") -> Iterator[Link]:
    yield Link(name + scale, (f"{layer}/scale",), index)
    yield Link(f"{name}{scale[0]}bias", (f"{layer}/bias",), index)


def _gpt2(config: Any, prefix: str = "transformer.") -> Iterator[Link]:
    yield Link(f"{prefix}wte.weight", ("embedding/table",), rows=1)
    yield Link(f"{prefix}wpe.weight", ("positions/table",), rows=1)
    for layer in range(config.layers):
        block, at = f"{prefix}h.{layer}", (layer,)
        yield from _norm(f"{block}.ln_1", "blocks/attention_norm", at)
        yield from _linear(
            f"{block}.attn.c_attn", *(f"blocks/attention/{x}" for x in ("query", "key", "value")), index=at
        )
        yield from _linear(f"{block}.attn.c_proj", "blocks/attention/out", index=at, rows=2)
        yield from _norm(f"{block}.ln_2", "blocks/mlp_norm", at)
        yield from _linear(f"{block}.mlp.c_fc", "blocks/mlp/up", index=at)
        yield from _linear(f"{block}.mlp.c_proj", "blocks/mlp/down", index=at)
    yield from _norm(f"{prefix}ln_f", "norm")
    yield Link("lm_head.weight", ("head/table",), rows=1)


def _llama(config: Any, stacked: bool = False) -> Iterator[Link]:
    yield Link("model.embed_tokens.weight", ("embedding/table",), rows=1)
    for layer in range(config.layers):
        block, at = f"model.layers.{layer}", (layer,)
        yield from _norm(f"{block}.input_layernorm", "blocks/attention_norm", at)
        for name, rows in (("query", 1), ("key", 1), ("value", 1), ("out", 2)):
            theirs = f"{block}.self_attn.{name[0]}_proj"
            yield from _linear(theirs, f"blocks/attention/{name}", index=at, rows=rows, transposed=True)
        yield from _norm(f"{block}.post_attention_layernorm", "blocks/mlp_norm", at)
        for name in ("gate", "up", "down"):
            yield from _linear(f"{block}.mlp.{name}_proj", f"blocks/mlp/{name}", index=at, transposed=True)
        moe = f"{block}.mlp" if stacked else f"{block}.block_sparse_moe"
        yield Link(f"{moe}.gate.weight", ("blocks/mlp/router",), at, 1, True)
        if stacked:
            yield Link(f"{moe}.experts.gate_up_proj", ("blocks/mlp/gate", "blocks/mlp/up"), at, 2, True, merge=False)
            yield Link(f"{moe}.experts.down_proj", ("blocks/mlp/down",), at, 2, True, merge=False)
        for expert in range(0 if stacked else config.experts):
            for theirs, name in (("w1", "gate"), ("w2", "down"), ("w3", "up")):
                yield Link(f"{moe}.experts.{expert}.{theirs}.weight", (f"blocks/mlp/{name}",), (layer, expert), 1, True)
    yield from _norm("model.norm", "norm")
    yield Link("lm_head.weight", ("head/table",), rows=1)


def _timm(config: Any) -> Iterator[Link]:
    yield from _linear("stem.proj", "stem", transposed=True, patch=config.patch_size)
    for layer in range(config.layers):
        for number, kind in ((1, "token"), (2, "channel")):
            yield from _norm(f"blocks.{layer}.norm{number}", f"blocks/{kind}_norm", (layer,))
            for theirs, name in (("fc1", "up"), ("fc2", "down")):
                theirs = f"blocks.{layer}.mlp_{kind}s.{theirs}"
                yield from _linear(theirs, f"blocks/{kind}_mlp/{name}", index=(layer,), transposed=True)
    yield from _norm("norm", "norm")
    yield from _linear("head", "head", transposed=True)


def _google(config: Any) -> Iterator[Link]:
    yield from _linear("stem", "stem", patch=config.patch_size, weight="/kernel")
    for layer in range(config.layers):
        for number, kind in enumerate(("token", "channel")):
            yield from _norm(f"MixerBlock_{layer}/LayerNorm_{number}", f"blocks/{kind}_norm", (layer,), "/scale")
            for theirs, name in (("Dense_0", "up"), ("Dense_1", "down")):
                theirs = f"MixerBlock_{layer}/{kind}_mixing/{theirs}"
                yield from _linear(theirs, f"blocks/{kind}_mlp/{name}", index=(layer,), weight="/kernel")
    yield from _norm("pre_head_layer_norm", "norm", scale="/scale")
    yield from _linear("head", "head", weight="/kernel")


# For each architecture, the ways that its tensors are named. The first is the usual one.
STYLES: dict[str, dict[str, Callable[[Any], Iterator[Link]]]] = {
    "gpt2": {"prefixed": _gpt2, "bare": lambda config: _gpt2(config, "")},
    "llama": {"usual": _llama},
    "mixtral": {"by expert": _llama, "stacked": lambda config: _llama(config, stacked=True)},
    "mixer": {"timm": _timm, "google": _google},
}


def links(architecture: str, style: str | None, config: Any, paths: Collection[str]) -> list[Link]:
    """Those of a model that has these `paths`."""
    styles = STYLES[architecture]
    table = styles.get(style or "") or next(iter(styles.values()))
    return [link for link in table(config) if link.paths[0] in paths]


def style_of(architecture: str, config: Any, names: Collection[str]) -> str:
    styles = STYLES[architecture]
    return max(styles, key=lambda style: sum(link.name in names for link in styles[style](config)))
