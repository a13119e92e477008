"""Specs: frozen descriptions that build a layer, and count its parameters, FLOPs and activations.

A spec's `layer` is a class to build in place of the zoo's, which takes the same arguments. For a part with other
arguments or other costs, subclass the spec. Importing specs does not import JAX; building a layer does.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

from zoo.kernels.masks import CAUSAL, PLAIN_LONGEST, Mask, neighbours_suffice, plain_blocks, tile_size
from zoo.layers.counts import Conditions, Counts
from zoo.layers.rotary import Rotary
from zoo.sharding.presets import HEADROOM

if TYPE_CHECKING:
    import jax
    from flax import nnx

__all__ = ["AttentionSpec", "BlockSpec", "ExpertsSpec", "LatentSpec", "MLPSpec", "Mask", "NormSpec", "RouterSpec"]

GATED = ("swiglu", "geglu")
FLOPS_PER_WEIGHT = 6  # a multiplication and an addition, once forward and twice backward
TPU_LANES = 128


@dataclasses.dataclass(frozen=True)
class NormSpec:
    kind: str = "rms"  # or "layer"
    eps: float = 1e-5
    offset: bool = False  # an RMSNorm that scales by 1 + its weight
    layer: type | None = None

    def build(self, width: int, axis: str = "embed", across: Mapping[str, int] | None = None) -> Any:
        from zoo.layers.norm import LayerNorm, RMSNorm

        unusual: dict[str, Any] = {"offset": True} if self.offset else {}
        if axis != "embed":
            unusual["axis"] = axis
        if across:
            unusual["across"] = across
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
    qk_norm_across_heads: bool = False
    clip: float | None = None
    softcap: float | None = None
    sinks: bool = False
    out_bias: bool | None = None

    def build(self, width: int, rngs: "nnx.Rngs", out_std: float) -> Any:
        from zoo.layers.attention import Attention

        names = [field.name for field in dataclasses.fields(AttentionSpec) if field.name not in ("heads", "layer")]
        settings = {name: getattr(self, name) for name in names}
        return (self.layer or Attention)(width, self.heads, rngs=rngs, out_std=out_std, **settings)

    def parameters(self, width: int) -> int:
        count = self._weights(width)
        if self.bias:
            count += (self.heads + 2 * self.kv_heads) * self.head_dim
        if self.bias if self.out_bias is None else self.out_bias:
            count += width
        if self.qk_norm:
            normed_heads = self.heads + self.kv_heads if self.qk_norm_across_heads else 2
            count += normed_heads * self.qk_norm.parameters(self.head_dim)
        return count + (self.heads if self.sinks else 0)

    def counts(self, width: int, at: Conditions) -> Counts:
        kv_heads = max(self.kv_heads, at.tp)  # devices that share a head each hold it
        projected_heads = self.heads + 2 * kv_heads
        on_tpu = self._kernel(at) == "fused" and at.platform == "tpu"
        stored_dim = -(-self.head_dim // TPU_LANES) * TPU_LANES if on_tpu else self.head_dim  # as the kernel holds it
        return self._mixing(at, kv_heads, self.head_dim) + Counts(
            flops=FLOPS_PER_WEIGHT * self._weights(width),
            products=projected_heads * self.head_dim + self.heads * stored_dim + width,  # q, k, v, the mix, the output
            others=projected_heads * (stored_dim - self.head_dim)
            + ((self.heads + kv_heads) * self.head_dim if self.qk_norm else 0),
        )

    def _mixing(self, at: Conditions, kv_heads: int, value_dim: int) -> Counts:
        """The kernel's own: the scores, and the mix of the values."""
        pair = self.head_dim + value_dim  # a key and its value; or a query and its output
        flops = FLOPS_PER_WEIGHT * self.heads * pair * self.mask.mean_keys(at.seq)
        counts = Counts(flops=flops, attention_flops=flops)
        score_size = 1 + 4 / at.itemsize  # a probability in the compute type, and in float32
        kernel = self._kernel(at)
        if kernel == "plain":
            formed = sum(len(queries) * len(keys) for queries, keys in plain_blocks(self.mask, at.seq))
            scores = self.heads * formed / at.seq * score_size
            return counts + Counts(unsaved_flops=flops, scores=scores, working=2 * scores)
        here = at.seq // at.cp
        if kernel == "tiled":  # it forms each score three times
            tile = self.heads * tile_size(self.mask, here) ** 2 / here * score_size
            counts += Counts(working=2 * tile, streamed=3 * self.heads * self.mask.mean_keys(at.seq))
        if kernel == "tiled" or at.cp > 1:  # the gradients are summed in float32
            counts += Counts(working=(self.heads * self.head_dim + kv_heads * pair) * 4 / at.itemsize)
        if at.cp == 1:
            return counts
        if neighbours_suffice(self.mask, at.seq):
            return counts + Counts(keys_and_values=kv_heads * pair * (self.mask.window or 0) / at.seq)
        return counts + Counts(keys_and_values=kv_heads * pair, dealt=(self.heads + kv_heads) * pair)

    def _weights(self, width: int) -> int:
        return 2 * width * self.head_dim * (self.heads + self.kv_heads)

    def _kernel(self, at: Conditions) -> str:
        """A GPU is taken to be of the Hopper generation."""
        if at.cp == 1 and (self.kernel == "plain" or self.dropout or not self.mask.is_standard):
            return "plain"
        if self.kernel in ("plain", "tiled"):
            return "tiled"
        block = at.seq if at.cp == 1 else at.seq // at.cp // 2
        if at.platform == "tpu" and block % TPU_LANES == 0:
            return "fused"
        if at.platform == "gpu" and at.itemsize == 2 and block % 2 == 0:
            return "fused"
        is_long = at.platform != "cpu" and at.seq > PLAIN_LONGEST
        return "tiled" if at.cp > 1 or is_long or self.softcap is not None or self.sinks else "plain"


@dataclasses.dataclass(frozen=True, kw_only=True)
class LatentSpec(AttentionSpec):
    """Keys and values come from a latent of `kv_rank`, and queries from one of `query_rank`, if that is set.

    The last `rotary_dim` of `head_dim` turn. `bias` is on the layers that read or write the residual stream.
    """

    kv_rank: int
    query_rank: int | None
    rotary_dim: int
    value_dim: int
    latent_norm: NormSpec

    def build(self, width: int, rngs: "nnx.Rngs", out_std: float) -> Any:
        from zoo.layers.latent import LatentAttention

        return (self.layer or LatentAttention)(self, width, rngs=rngs, out_std=out_std)

    def parameters(self, width: int) -> int:
        ranks = self.kv_rank + (self.query_rank or 0)
        biases = ranks + self.rotary_dim + width if self.bias else 0
        return self._weights(width) + self.latent_norm.parameters(ranks) + biases

    def counts(self, width: int, at: Conditions) -> Counts:
        ranks = self.kv_rank + (self.query_rank or 0)
        per_head = 2 * self.head_dim - self.rotary_dim + 2 * self.value_dim  # q, the key and value, and the mix
        gathered = self.kv_rank + self.rotary_dim + (self.query_rank or width)  # in place of the branch's input
        return self._mixing(at, self.heads, self.value_dim) + Counts(
            flops=FLOPS_PER_WEIGHT * self._weights(width),
            products=ranks + self.rotary_dim + self.heads * per_head + width,
            others=ranks + self.heads * 2 * self.head_dim,  # the normed latents; the keys and values for the kernel
            working=self.heads * 3 * self.head_dim,  # the gradients of q, k and v
            gathers=1.5 * (gathered / width - 1),  # once each way, and again for the backward pass
        )

    def _weights(self, width: int) -> int:
        queries = self.heads * self.head_dim
        to_queries = self.query_rank * (width + queries) if self.query_rank else width * queries
        from_latent = self.kv_rank * self.heads * (self.head_dim - self.rotary_dim + self.value_dim)
        return to_queries + from_latent + width * (self.kv_rank + self.rotary_dim + self.heads * self.value_dim)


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
    """Each token takes its `top_k` experts, weighted by a softmax over those, or without `renormalize` over all.

    `bias` is added to the logits. With a `balance_rate`, another bias moves the choice but not the weights, and a
    training step moves it that far towards an even load. Override `choose` for another way.
    """

    experts: int
    top_k: int
    renormalize: bool = True
    bias: bool = False
    balance_rate: float | None = None

    def build(self, width: int, rngs: "nnx.Rngs") -> "nnx.Param":
        from zoo.layers.base import normal, param
        from zoo.sharding.traits import Role

        return param(normal(rngs, (width, self.experts), 0.02), ["embed", "routes"], Role.ROUTER)

    def choose(self, logits: "jax.Array", choice_bias: Any = 0.0) -> tuple["jax.Array", "jax.Array"]:
        """From float32 `[batch, seq, experts]` to the weights and the numbers of the picks, `[batch, seq, top_k]`."""
        import jax

        choices = jax.lax.top_k(jax.lax.stop_gradient(logits + choice_bias), self.top_k)[1]
        if self.renormalize:
            return jax.nn.softmax(self.picked(logits, choices)), choices
        return self.picked(jax.nn.softmax(logits), choices), choices

    def probabilities(self, logits: "jax.Array") -> "jax.Array":
        """For the balance loss."""
        import jax

        return jax.nn.softmax(logits)

    def picked(self, scores: "jax.Array", choices: "jax.Array") -> "jax.Array":
        """The scores of the picks, in a way whose gradient needs no scatter."""
        import jax

        return (jax.nn.one_hot(choices, self.experts, dtype=scores.dtype) * scores[:, :, None]).sum(-1)

    def parameters(self, width: int) -> int:
        biases = [self.bias, self.balance_rate is not None].count(True)
        return (width + biases) * self.experts

    def counts(self, width: int, at: Conditions) -> Counts:
        return Counts(flops=FLOPS_PER_WEIGHT * width * self.experts)


@dataclasses.dataclass(frozen=True)
class ExpertsSpec:
    """The arguments of `Experts`. Each expert has `hidden` units."""

    hidden: int
    router: RouterSpec
    layer: type | None = None
    activation: Callable[..., Any] | None = None
    bias: bool = False
    shared: MLPSpec | None = None

    def build(self, width: int, rngs: "nnx.Rngs", out_std: float) -> Any:
        from zoo.layers.experts import Experts

        sizes = width, self.hidden, self.router.experts, self.router.top_k
        settings = {name: getattr(self, name) for name in ("router", "activation", "bias", "shared")}
        return (self.layer or Experts)(*sizes, rngs=rngs, out_std=out_std, **settings)

    def parameters(self, width: int) -> int:
        routed = self.router.experts * MLPSpec(self.hidden, bias=self.bias).parameters(width)
        return self.router.parameters(width) + routed + (self.shared.parameters(width) if self.shared else 0)

    def counts(self, width: int, at: Conditions) -> Counts:
        rows = self.router.top_k * (HEADROOM if at.ep > 1 else 1)
        gate_and_up = 2 * rows * self.hidden
        routed = rows * width * at.tp  # each of tp's devices has the rows whole
        shared = self.shared.counts(width, at) + Counts(gathers=2) if self.shared else Counts()
        experts = Counts(
            flops=FLOPS_PER_WEIGHT * self.router.top_k * 3 * self.hidden * width,
            products=gate_and_up + routed,
            others=rows * self.hidden,
            working=gate_and_up + 2 * routed,
            routed=routed,
        )
        return self.router.counts(width, at) + shared + experts


@dataclasses.dataclass(frozen=True)
class BlockSpec:
    """Each of the two branches has a `norm` before it and a `norm_after` it, and is multiplied by `branch_scale`.

    With `parallel`, both read the block's input.
    """

    width: int
    attention: AttentionSpec
    mlp: MLPSpec | ExpertsSpec
    norm: NormSpec | None = NormSpec()
    norm_after: NormSpec | None = None
    branch_scale: float = 1.0
    dropout: float = 0.0
    out_std: float = 0.02  # of the initial values of each branch's last matrix
    layer: type | None = None
    parallel: bool = False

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
