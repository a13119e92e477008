"""Causal self-attention, split by whole heads."""

from collections.abc import Callable

import jax
from flax import nnx
from jaxtyping import Array, Float

from zoo.layers import kernels
from zoo.layers.linear import Linear, project
from zoo.sharding.collectives import Split, live, on_shards, token_cuts
from zoo.sharding.layout import to_cuts
from zoo.sharding.variables import shared_layout


class Attention(nnx.Module):
    """Each token attends to those before it in its segment. `dropout` acts on the probabilities, given a `key`."""

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        rngs: nnx.Rngs,
        dropout: float = 0.0,
        kernel: str = "auto",
        std: float = 0.02,
        out_std: float = 0.02,
    ) -> None:
        self.dropout, self.wanted_kernel = dropout, kernel
        embed, per_head = {"embed": width}, {"heads": heads, "head_dim": width // heads}
        self.query = Linear(embed, per_head, rngs=rngs, std=std)
        self.key = Linear(embed, per_head, rngs=rngs, std=std)
        self.value = Linear(embed, per_head, rngs=rngs, std=std)
        self.out = Linear(per_head, embed, rngs=rngs, std=out_std)

    def __call__(
        self, x: Float[Array, "batch seq embed"], segments: kernels.Segments = None, key: jax.Array | None = None
    ) -> Float[Array, "batch seq embed"]:
        layout = shared_layout([self.query.kernel])
        q, k, v = project(x, self.query, self.key, self.value)
        size, seq, count, _ = q.shape
        batch = token_cuts(layout, [size])[0]
        heads = live(layout, to_cuts(self.query.kernel.get_metadata("placement").compute)[-2])
        cuts = (batch, (), heads, ())
        args = [Split(q, cuts), Split(k, cuts), Split(v, cuts), None if segments is None else Split(segments, cuts[:2])]
        kernel, _ = self.choose_kernel(seq, packed=segments is not None, training=key is not None)
        if key is None or not self.dropout:
            return self.out(on_shards(layout, kernel, cuts, *args))
        keep = Split(jax.random.bernoulli(key, 1 - self.dropout, (size, count, seq, seq)), (batch, heads, (), ()))
        return self.out(on_shards(layout, kernel, cuts, *args, keep) / (1 - self.dropout))

    def choose_kernel(self, seq: int, *, packed: bool = False, training: bool = True) -> tuple[Callable, str]:
        """The kernel that sequences of this length get, and a description of it."""
        layout, dropout = shared_layout([self.query.kernel]), training and self.dropout > 0
        device, head_dim = layout.mesh.devices.flat[0], self.query.kernel.shape[-1]
        return kernels.choose(self.wanted_kernel, device, layout.dtype, seq, head_dim, packed=packed, dropout=dropout)
