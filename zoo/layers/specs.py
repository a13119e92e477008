"""Specs: frozen descriptions that build a layer, and count its parameters, FLOPs and activations.

A spec's `layer` is a class to build in place of the zoo's, which takes the same arguments. For a part with other
arguments or other costs, subclass the spec. Importing specs does not import JAX; building a layer does.
"""

import dataclasses
from typing import TYPE_CHECKING, Any, Self

from zoo.kernels.masks import CAUSAL, Mask, plain_blocks
from zoo.layers.counts import Conditions, Counts
from zoo.layers.rotary import Rotary
from zoo.sharding.presets import HEADROOM

if TYPE_CHECKING:
    import jax
    from flax import nnx

__all__ = ["AttentionSpec", "BlockSpec", "ExpertsSpec", "MLPSpec", "Mask", "MixerBlockSpec", "NormSpec", "RouterSpec"]

GATED = ("swiglu", "geglu")
FLOPS_PER_WEIGHT = 6  # a multiplication and an addition, once forward and twice backward
TPU_LANES = 128
RING_TILE = 512  # queries whose scores exist at once in ring attention


@dataclasses.dataclass(frozen=True)
class NormSpec:
    kind: str = "rms"  # or "layer"
    eps: float = 1e-5
    offset: bool = False  # an RMSNorm that scales by 1 + its weight
    layer: type | None = None

    def build(self, width: int, axis: str = "embed") -> Any:
        from zoo.layers.norm import LayerNorm, RMSNorm

        unusual: dict[str, Any] = {"offset": True} if self.offset else {}
        if axis != "embed":
            unusual["axis"] = axis
        return (self.layer or (RMSNorm if self.kind == "rms" else LayerNorm))(width, self.eps, **unusual)

    def parameters(self, width: int) -> int:
        return width if self.kind == "rms" else 2 * width


@dataclasses.dataclass(frozen=True)
class AttentionSpec:
    """The arguments of `Attention`. Blocks that differ only in `mask` and `rotary` share a stack."""

    heads: int
    kv_heads: int
    head_dim: int
    mask: Mask = CAUSAL
    rotary: Rotary | None = None
    scale: float | None = None
    qk_norm: NormSpec | None = None
    bias: bool = False
    dropout: float = 0.0
    kernel: str = "auto"
    layer: type | None = None

    def build(self, width: int, rngs: "nnx.Rngs", out_std: float) -> Any:
        from zoo.layers.attention import Attention

        names = ("kv_heads", "head_dim", "mask", "rotary", "scale", "qk_norm", "bias", "dropout", "kernel")
        settings = {name: getattr(self, name) for name in names}
        return (self.layer or Attention)(width, self.heads, rngs=rngs, out_std=out_std, **settings)

    def parameters(self, width: int) -> int:
        biases = (self.heads + 2 * self.kv_heads) * self.head_dim + width if self.bias else 0
        norms = 2 * self.qk_norm.parameters(self.head_dim) if self.qk_norm else 0
        return self._weights(width) + biases + norms

    def counts(self, width: int, at: Conditions) -> Counts:
        kv_heads = max(self.kv_heads, at.tp)  # devices that share a head each hold it
        projected_heads = self.heads + 2 * kv_heads
        fused = self._is_fused(at)
        on_tpu = fused and at.platform == "tpu"
        stored_dim = -(-self.head_dim // TPU_LANES) * TPU_LANES if on_tpu else self.head_dim  # as the kernel holds it
        score_size = 1 + 4 / at.itemsize  # a probability in the compute type, and in float32
        mixing_flops = FLOPS_PER_WEIGHT * 2 * self.heads * self.head_dim * self.mask.mean_keys(at.seq)
        counts = Counts(
            flops=FLOPS_PER_WEIGHT * self._weights(width) + mixing_flops,
            products=projected_heads * self.head_dim + self.heads * stored_dim + width,  # q, k, v, the mix, the output
            others=projected_heads * (stored_dim - self.head_dim)
            + ((self.heads + kv_heads) * self.head_dim if self.qk_norm else 0),
            keys_and_values=2 * kv_heads * self.head_dim,
            dealt=2 * (self.heads + kv_heads) * self.head_dim,
        )
        if at.cp > 1:
            tile = self.heads * min(RING_TILE, at.seq / at.cp / 2) / 2 * score_size  # against one of two halves
            causal_half = self.heads * at.seq / 2
            return counts + Counts(working=2 * tile, streamed=3 * causal_half)  # each score is formed three times
        if fused:
            return counts
        formed = sum(len(queries) * len(keys) for queries, keys in plain_blocks(self.mask, at.seq))
        scores = self.heads * formed / at.seq * score_size
        return counts + Counts(unsaved_flops=mixing_flops, scores=scores, working=2 * scores)

    def _weights(self, width: int) -> int:
        return 2 * width * self.head_dim * (self.heads + self.kv_heads)

    def _is_fused(self, at: Conditions) -> bool:
        if self.kernel == "plain" or self.dropout or not self.mask.is_standard or at.cp > 1 or at.platform == "cpu":
            return False
        return at.seq % TPU_LANES == 0 if at.platform == "tpu" else at.itemsize == 2


@dataclasses.dataclass(frozen=True)
class MLPSpec:
    hidden: int
    activation: str = "swiglu"
    bias: bool = False
    layer: type | None = None

    def build(self, width: int, rngs: "nnx.Rngs", out_std: float) -> Any:
        from zoo.layers.mlp import MLP

        layer = self.layer or MLP
        return layer(width, self.hidden, rngs=rngs, activation=self.activation, bias=self.bias, out_std=out_std)

    def parameters(self, width: int) -> int:
        biases = self._inputs * self.hidden + width if self.bias else 0
        return (self._inputs + 1) * self.hidden * width + biases

    def counts(self, width: int, at: Conditions) -> Counts:
        inputs = self._inputs * self.hidden
        flops = FLOPS_PER_WEIGHT * (inputs + self.hidden) * width
        return Counts(flops=flops, products=inputs, others=self.hidden, working=inputs)

    @property
    def _inputs(self) -> int:
        """The matrices before the activation."""
        return 2 if self.activation in GATED else 1


@dataclasses.dataclass(frozen=True)
class RouterSpec:
    """Each token takes its `top_k` experts, weighted by a softmax over those. Override `choose` for another way."""

    experts: int
    top_k: int

    def build(self, width: int, rngs: "nnx.Rngs") -> "nnx.Param":
        from zoo.layers.base import normal, param
        from zoo.sharding.traits import Role

        return param(normal(rngs, (width, self.experts), 0.02), ["embed", "routes"], Role.ROUTER)

    def choose(self, logits: "jax.Array") -> tuple["jax.Array", "jax.Array"]:
        """From float32 `[batch, seq, experts]` to the weights and the numbers of the picks, `[batch, seq, top_k]`."""
        import jax

        choices = jax.lax.top_k(jax.lax.stop_gradient(logits), self.top_k)[1]
        picked = (jax.nn.one_hot(choices, self.experts, dtype=logits.dtype) * logits[:, :, None]).sum(-1)
        return jax.nn.softmax(picked), choices

    def parameters(self, width: int) -> int:
        return width * self.experts

    def counts(self, width: int, at: Conditions) -> Counts:
        return Counts(flops=FLOPS_PER_WEIGHT * self.parameters(width))


@dataclasses.dataclass(frozen=True)
class ExpertsSpec:
    """SwiGLU experts, each of `hidden` units."""

    hidden: int
    router: RouterSpec
    layer: type | None = None

    def build(self, width: int, rngs: "nnx.Rngs", out_std: float) -> Any:
        from zoo.layers.experts import Experts

        sizes = width, self.hidden, self.router.experts, self.router.top_k
        return (self.layer or Experts)(*sizes, rngs=rngs, out_std=out_std, router=self.router)

    def parameters(self, width: int) -> int:
        return self.router.parameters(width) + self.router.experts * 3 * self.hidden * width

    def counts(self, width: int, at: Conditions) -> Counts:
        rows = self.router.top_k * (HEADROOM if at.ep > 1 else 1)
        gate_and_up = 2 * rows * self.hidden
        routed = rows * width * at.tp  # each of tp's devices has the rows whole
        return self.router.counts(width, at) + Counts(
            flops=FLOPS_PER_WEIGHT * self.router.top_k * 3 * self.hidden * width,
            products=gate_and_up + routed,
            others=rows * self.hidden,
            working=gate_and_up + 2 * routed,
            routed=routed,
        )


@dataclasses.dataclass(frozen=True)
class BlockSpec:
    """Each of the two branches has a `norm` before it and a `norm_after` it, and is multiplied by `branch_scale`."""

    width: int
    attention: AttentionSpec
    mlp: MLPSpec | ExpertsSpec
    norm: NormSpec | None = NormSpec()
    norm_after: NormSpec | None = None
    branch_scale: float = 1.0
    dropout: float = 0.0
    out_std: float = 0.02  # of the initial values of each branch's last matrix
    layer: type | None = None

    def build(self, rngs: "nnx.Rngs") -> Any:
        from zoo.layers.block import Block

        return (self.layer or Block)(self, rngs)

    def parameters(self) -> int:
        norms = sum(2 * norm.parameters(self.width) for norm in (self.norm, self.norm_after) if norm)
        return self.attention.parameters(self.width) + self.mlp.parameters(self.width) + norms

    def counts(self, at: Conditions) -> Counts:
        own = _two_branches(self.width, at)
        if self.norm_after:  # its backward pass needs the MLP's output
            own += Counts(products=self.width)
        return own + self.attention.counts(self.width, at) + self.mlp.counts(self.width, at)

    def varying(self) -> dict[str, Any]:
        """The attributes of the built block in which the layers of one stack may differ."""
        return {"attention.mask": self.attention.mask, "attention.rotary": self.attention.rotary}

    def shared(self) -> Self:
        """Equal for blocks that can share a stack."""
        return dataclasses.replace(self, attention=dataclasses.replace(self.attention, mask=CAUSAL, rotary=None))


@dataclasses.dataclass(frozen=True)
class MixerBlockSpec:
    width: int
    hidden: int
    patches: int
    token_hidden: int
    norm: NormSpec
    dropout: float = 0.0

    def build(self, rngs: "nnx.Rngs") -> Any:
        from zoo.layers.block import MixerBlock

        return MixerBlock(self, rngs)

    def parameters(self) -> int:
        token_mlp, channel_mlp = (MLPSpec(hidden, "gelu", bias=True) for hidden in (self.token_hidden, self.hidden))
        norms = 2 * self.norm.parameters(self.width)
        return token_mlp.parameters(self.patches) + channel_mlp.parameters(self.width) + norms

    def counts(self, at: Conditions) -> Counts:
        hidden = self.hidden + self.token_hidden * self.width / self.patches
        return _two_branches(self.width, at) + Counts(
            flops=FLOPS_PER_WEIGHT * 2 * self.width * (self.token_hidden + self.hidden),
            products=hidden + self.width,
            others=hidden - self.width,  # the token MLP's output stands in for the stream after it
            working=hidden,
            gathers=2,  # the two transposes are swaps between devices
        )


def _two_branches(width: int, at: Conditions) -> Counts:
    """A block's residual stream, whatever is on its branches."""
    return Counts(
        others=4 * width,  # before each branch: the stream, and its norm
        working=2 * width * (at.tp + 1),  # a branch's input and its gradient, both gathered and split
        gathers=4,  # each branch gathers its input and scatters its output
    )
