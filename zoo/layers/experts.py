"""A mixture of experts: each token goes to its top k SwiGLU experts, and none is dropped."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from zoo.kernels import grouped
from zoo.layers.base import keep_inputs_only, normal, param, swiglu
from zoo.layers.specs import RouterSpec
from zoo.sharding.collectives import (
    Split,
    all_gather,
    on_shards,
    reduce_scatter,
    split_off_sequence_parallel,
    token_cuts,
)
from zoo.sharding.dispatch import at_experts, invert, move
from zoo.sharding.pipeline import ByRow
from zoo.sharding.traits import Role
from zoo.sharding.variables import shared_layout
from zoo.sharding.weights import gather

Hidden = Float[Array, "batch seq embed"]


class Experts(nnx.Module):
    """`router` says how a token's experts are chosen, in place of Mixtral's way with `experts` and `top_k`."""

    inside_remat = False  # as in `Linear`
    sums_by_row = False  # with it, `__call__` gives each row's sums

    def __init__(
        self,
        width: int,
        mlp_width: int,
        experts: int,
        top_k: int,
        *,
        rngs: nnx.Rngs,
        out_std: float = 0.02,
        router: RouterSpec | None = None,
    ) -> None:
        self.routing = router or RouterSpec(experts, top_k)
        self.router = self.routing.build(width, rngs)
        self.gate = param(normal(rngs, (experts, width, mlp_width), 0.02), ["expert", "embed", "mlp"], Role.MATRIX)
        self.up = param(normal(rngs, (experts, width, mlp_width), 0.02), ["expert", "embed", "mlp"], Role.MATRIX)
        self.down = param(normal(rngs, (experts, mlp_width, width), out_std), ["expert", "mlp", "embed"], Role.MATRIX)

    @property
    def top_k(self) -> int:
        return self.routing.top_k

    @top_k.setter
    def top_k(self, top_k: int) -> None:
        self.routing = dataclasses.replace(self.routing, top_k=top_k)

    def __call__(self, x: Hidden, weights: Float[Array, "batch seq"] | None = None) -> tuple[Hidden, dict[str, Any]]:
        """The output, and sums over the tokens, by their `weights`: `balance_loss`, `z_loss` and `expert_load`."""
        layout = shared_layout([self.router])
        gates, choices, sums = self._route(x, jnp.ones(x.shape[:2], jnp.float32) if weights is None else weights)
        mix = Experts._mix
        if not self.inside_remat:  # keep the products, not the gathered weights
            products = jax.checkpoint_policies.save_only_these_names("matmul")
            mix = jax.checkpoint(mix, policy=products, prevent_cse=layout.splits_parameters)
        return mix(self, x.astype(layout.dtype), gates, choices), sums

    def _route(self, x: Hidden, weights: jax.Array) -> tuple[jax.Array, jax.Array, dict[str, Any]]:
        layout = shared_layout([self.router])
        routing = self.routing
        experts = routing.experts
        batch, seq = token_cuts(layout, x.shape[:2])

        def per_sequence(values: jax.Array) -> jax.Array:
            return reduce_scatter(values.sum(1), seq, ())

        def local(x: jax.Array, weights: jax.Array, router: jax.Array) -> list[jax.Array]:
            logits = jnp.matmul(x.astype(jnp.float32), router, precision="highest")
            gates, choices = routing.choose(logits)
            chosen = jax.nn.one_hot(choices, experts, dtype=jnp.float32)
            # The balance loss is taken within each sequence, over the tokens that count, so that it does not depend
            # on which sequences share a microbatch or a device. It is 1 when the load is even.
            real = (weights != 0)[..., None].astype(jnp.float32)
            share = chosen.mean(2)
            load = per_sequence(share * real)
            probability = per_sequence(jax.nn.softmax(logits) * real)
            balance = experts * (load * probability).sum(-1) / jnp.maximum(per_sequence(real)[:, 0], 1) ** 2
            z = per_sequence(weights * jax.nn.logsumexp(logits, axis=-1) ** 2)
            return [gates, choices, balance * per_sequence(weights), z, per_sequence(share * weights[..., None])]

        tokens = (batch, seq, ())
        inputs = Split(x, tokens), Split(weights.astype(jnp.float32), tokens[:2]), gather(self.router, whole=[0, 1])
        gates, choices, *sums = on_shards(layout, local, [tokens, tokens, (batch,), (batch,), (batch, ())], *inputs)
        names = ("balance_loss", "z_loss", "expert_load")
        return (
            gates,
            choices,
            {name: ByRow(rows) if self.sums_by_row else rows.sum(0) for name, rows in zip(names, sums, strict=True)},
        )

    def _mix(self, x: Hidden, gates: jax.Array, choices: jax.Array) -> Hidden:
        layout = shared_layout([self.router])
        top_k = self.top_k
        matrices = [
            gather(p, layout.dtype, [dim], experts=True) for p, dim in ((self.gate, 1), (self.up, 1), (self.down, 2))
        ]
        owners, _, inner = matrices[0].cuts
        batch, seq = token_cuts(layout, x.shape[:2])
        seq_parallel = split_off_sequence_parallel(seq)[1] if inner else ()
        work = functools.partial(_run_experts, grouped.choose(layout.platform))

        def local(x: jax.Array, gates: jax.Array, choices: jax.Array, matrices: list[jax.Array]) -> jax.Array:
            x, gates, choices = (all_gather(a, seq_parallel, 1) for a in (x, gates, choices))
            rows = jnp.repeat(x.reshape(-1, x.shape[-1]), top_k, axis=0)
            y = checkpoint_name(at_experts(work, rows, choices.ravel(), matrices, len(matrices[0]), owners), "matmul")
            y = (y.reshape(*gates.shape, -1) * gates[..., None]).sum(2).astype(x.dtype)
            return reduce_scatter(y, inner, ((), seq_parallel)) if inner else y

        tokens = (batch, seq, ())
        return on_shards(layout, local, tokens, *(Split(a, tokens) for a in (x, gates, choices)), matrices)


def _run_experts(kernel: grouped.Kernel, rows: jax.Array, experts: jax.Array, ws: Sequence[jax.Array]) -> jax.Array:
    """Sort the rows by expert, apply each expert to its own, and put them back in order."""
    order = jnp.argsort(experts)
    places = invert(order, len(order))
    sizes = (experts[:, None] == jnp.arange(len(ws[0]))).sum(0, dtype=jnp.int32)
    rows = move(rows, order, places)
    gate, up = (checkpoint_name(grouped.grouped_matmul(kernel, rows, w, sizes), "matmul") for w in ws[:2])
    return move(grouped.grouped_matmul(kernel, keep_inputs_only(swiglu, gate, up), ws[2], sizes), places, order)
