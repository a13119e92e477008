"""Linear layers. The logical axes decide whether one is column-parallel, row-parallel or neither."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from zoo.layers.base import Dims, add_bias, keep_inputs_only, matmul, normal, param
from zoo.sharding.collectives import Split, all_gather, apart, on_shards, reduce_scatter, token_cuts
from zoo.sharding.layout import Axes, Cuts
from zoo.sharding.variables import shared_layout
from zoo.sharding.weights import gather


class Linear(nnx.Module):
    """`[batch, seq, *inputs] -> [batch, seq, *outputs]`, where `inputs` and `outputs` map logical axes to lengths."""

    def __init__(self, inputs: Dims, outputs: Dims, *, rngs: nnx.Rngs, bias: bool = True, std: float = 0.02) -> None:
        self.input_rank = len(inputs)
        shape = (*inputs.values(), *outputs.values())
        self.kernel = param(normal(rngs, shape, std), (*inputs, *outputs))
        self.bias = param(jnp.zeros(tuple(outputs.values()), jnp.float32), outputs) if bias else None
        self.adapter: Adapter | None = None

    def __call__(self, x: jax.Array) -> jax.Array:
        return project(x, self)[0]


class _Factor(Linear):
    def __init__(self, kernel: nnx.Param, input_rank: int) -> None:
        self.kernel, self.input_rank, self.bias, self.adapter = kernel, input_rank, None, None


class Adapter(nnx.Module):
    """LoRA's two thin layers. They keep their host's logical axes, and so are split as it is."""

    def __init__(self, down: nnx.Param, up: nnx.Param, input_rank: int, scale: float) -> None:
        self.down, self.up, self.scale = _Factor(down, input_rank), _Factor(up, 1), scale

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.up(self.scale * self.down(x))


def project(x: jax.Array, *layers: Linear) -> list[jax.Array]:
    """Apply several layers to one input, which is then gathered once for all of them."""
    layout = shared_layout(layer.kernel for layer in layers)
    x = x.astype(layout.dtype)
    if layers[0].kernel.get_metadata("keep_gathered", False):
        outputs = _project(x, layers)
    else:  # Gathered weights and sequences are dropped after use, and gathered again in the backward pass.
        outputs = keep_inputs_only(
            _project, x, layers, barrier=(layout.splits_parameters and layout.reshard) or layout.size("tp") > 1
        )
    outputs = [y if layer.adapter is None else y + layer.adapter(x) for y, layer in zip(outputs, layers, strict=True)]
    return [checkpoint_name(y, "matmul") for y in outputs]


def _project(x: jax.Array, layers: Sequence[Linear]) -> list[jax.Array]:
    layout, rank = shared_layout(layer.kernel for layer in layers), layers[0].input_rank
    kernels = [gather(layer.kernel, layout.dtype) for layer in layers]
    biases = [None if layer.bias is None else gather(layer.bias, layout.dtype) for layer in layers]
    features = kernels[0].cuts[:rank]
    summed: Axes = sum(features, ())
    tokens = token_cuts(layout, x.shape[:-rank])
    kept, undone = (tuple(part) for part in zip(*map(apart, tokens), strict=True))

    def whole_unless(split_features: Cuts) -> Cuts:
        """tp cuts either the features or the sequence."""
        return kept if any(split_features) else tokens

    def local(x: jax.Array, ws: list[jax.Array], bs: list[jax.Array | None]) -> list[jax.Array]:
        column = any(any(kernel.cuts[rank:]) for kernel in kernels)
        sequence = all_gather(x, undone[1], 1) if column and len(tokens) > 1 else x
        outputs = []
        for kernel, w, b in zip(kernels, ws, bs, strict=True):
            rows = sequence if any(kernel.cuts[rank:]) else x
            width = math.prod(w.shape[:rank])
            y = matmul(rows.reshape(-1, width), w.reshape(width, -1)).reshape(*rows.shape[:-rank], -1)
            if summed:
                y = reduce_scatter(y, summed, undone)
            y = y if b is None else add_bias(y, b.reshape(-1))
            outputs.append(y.reshape(*y.shape[:-1], *w.shape[rank:]))
        return outputs

    out = [(*whole_unless(kernel.cuts[rank:]), *kernel.cuts[rank:]) for kernel in kernels]
    return on_shards(layout, local, out, Split(x, (*whole_unless(features), *features)), kernels, biases)
