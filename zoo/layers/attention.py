"""Self-attention, split by whole heads."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from zoo.errors import ZooError
from zoo.kernels import attention as kernels
from zoo.kernels.masks import CAUSAL, Mask
from zoo.layers import cache
from zoo.layers.cache import Cache, DecodingStep, decoding_step
from zoo.layers.linear import Linear, project
from zoo.layers.ring import ring
from zoo.layers.rotary import Rotary
from zoo.layers.specs import NormSpec
from zoo.sharding.collectives import Split, all_gather, dividing, live, on_shards, token_cuts
from zoo.sharding.layout import Axes, to_cuts
from zoo.sharding.traits import update_traits
from zoo.sharding.variables import placement_of, shared_layout

Hidden = Float[Array, "batch seq embed"]


class Attention(nnx.Module):
    """Each token attends to those in its segment that `mask` shows it: by default, itself and all before it.

    `qk_norm` normalises each head's queries and keys before they are rotated. `scale` replaces 1 / sqrt(head_dim).
    `dropout` acts on the probabilities, given a `key`.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        rngs: nnx.Rngs,
        kv_heads: int | None = None,
        rotary: Rotary | None = None,
        bias: bool = True,
        dropout: float = 0.0,
        kernel: str = "auto",
        out_std: float = 0.02,
        head_dim: int | None = None,
        mask: Mask = CAUSAL,
        scale: float | None = None,
        qk_norm: NormSpec | None = None,
    ) -> None:
        self.rotary = rotary
        self.mask = mask
        self.scale = scale
        self.dropout = dropout
        self.wanted_kernel = kernel
        head_dim = head_dim or width // heads
        embed = {"embed": width}
        per_head = {"heads": heads, "head_dim": head_dim}
        shared = per_head if kv_heads in (None, heads) else {"kv_heads": kv_heads or heads, "head_dim": head_dim}
        self.query = Linear(embed, per_head, rngs=rngs, bias=bias)
        self.key = Linear(embed, shared, rngs=rngs, bias=bias)
        self.value = Linear(embed, shared, rngs=rngs, bias=bias)
        self.out = Linear(per_head, embed, rngs=rngs, bias=bias, std=out_std)
        self.query_norm = qk_norm.build(head_dim, "head_dim") if qk_norm else None
        self.key_norm = qk_norm.build(head_dim, "head_dim") if qk_norm else None
        update_traits(self.query.kernel, ring=True)

    def __call__(self, x: Hidden, segments: kernels.Segments = None, key: jax.Array | None = None) -> Hidden:
        if step := decoding_step():
            return self._decode(x, step)
        size, length, _ = x.shape
        kernel, _ = self._kernel(length, training=key is not None)
        batch, heads = self._cuts(x)
        seq = ("cp",) if kernel is ring else ()
        kernel = functools.partial(kernel, mask=self.mask, scale=self.scale)

        def attend(q: jax.Array, k: jax.Array, v: jax.Array, where: jax.Array, segments: Any, *keep: Any) -> list[Any]:
            return [kernel(*self._rotated(q, k, where), v, segments, *keep)]

        where = Split(kernels.positions(length, segments), (() if segments is None else batch, seq))
        ids = None if segments is None else Split(segments, (batch, seq))
        if key is None or not self.dropout:
            return self.out(self._on_heads(x, attend, where, ids, seq=seq)[0])
        keep = jax.random.bernoulli(key, 1 - self.dropout, (size, self.query.kernel.shape[-2], length, length))
        (y,) = self._on_heads(x, attend, where, ids, Split(keep, (batch, heads, (), ())))
        return self.out(y / (1 - self.dropout))

    def _decode(self, x: Hidden, step: DecodingStep) -> Hidden:
        batch, heads = self._cuts(x)
        where = Split(step.positions(x.shape[1]), (batch, ()))

        def begin(q: jax.Array, k: jax.Array, v: jax.Array, where: jax.Array) -> list[jax.Array]:
            kernel, _ = self._local_kernel(x.shape[1], training=False)
            q, k = self._rotated(q, k, where)
            y = kernel(q, k, v, (where >= 0).astype(jnp.int32), mask=self.mask, scale=self.scale)
            return [y, *cache.filled(k, v, step.slots)]

        def extend(q: jax.Array, k: jax.Array, v: jax.Array, where: jax.Array, past: Cache, slot: Any) -> list[Any]:
            q, k = self._rotated(q, k, where)
            y, past = cache.attend(q, k, v, past, slot - where[:, 0], slot, self.mask, self.scale)
            return [y, *past]

        past = step.recall()
        if past is None:
            y, *stored = self._on_heads(x, begin, where, cached=True)
        else:
            past = jax.tree.map(lambda half: Split(half, (batch, heads, (), ())), past)
            y, *stored = self._on_heads(x, extend, where, past, Split(step.slot, ()), cached=True)
        step.keep(Cache(*stored))
        return self.out(y)

    def choose_kernel(self, seq: int, *, training: bool = True) -> tuple[Callable, str]:
        """The kernel that sequences of this length get, and a description of it."""
        return self._kernel(seq, training)

    def _kernel(self, seq: int, training: bool) -> tuple[Callable, str]:
        """Private, because `nnx.tabulate` traces the arguments of every public method that a model calls."""
        layout = shared_layout([self.query.kernel])
        devices = layout.size("cp")
        if devices == 1:
            return self._local_kernel(seq, training)
        if training and self.dropout:
            raise ZooError("Ring attention has no dropout. Set attention_dropout=0, or use a preset without cp.")
        if not (self.mask.is_standard and self.mask.causal):
            obstacle = "the ring takes only causal masks and windows"
        elif not dividing(layout, seq, ["cp"]):
            obstacle = f"{seq} is no multiple of {2 * devices}"
        else:
            return ring, f"ring over {devices} devices"
        kernel, name = self._local_kernel(seq, training)
        return kernel, f"{name}, repeated on each of cp's devices: {obstacle}"

    def _local_kernel(self, seq: int, training: bool) -> tuple[Callable, str]:
        layout = shared_layout([self.query.kernel])
        device = layout.mesh.devices.flat[0]
        head_dim = self.query.kernel.shape[-1]
        dropout = training and self.dropout > 0
        return kernels.choose(self.wanted_kernel, device, layout.dtype, seq, head_dim, dropout=dropout, mask=self.mask)

    def _on_heads(
        self, x: jax.Array, attend: Callable[..., Any], *args: Any, seq: Axes = (), cached: bool = False
    ) -> list[jax.Array]:
        """Run `attend(q, k, v, *args)` on each device's rows and heads, and its stretch of `seq`."""
        layout = shared_layout([self.query.kernel])
        (batch, heads) = self._cuts(x)
        q, k, v = project(x, self.query, self.key, self.value)
        q = q if self.query_norm is None else self.query_norm(q)
        k = k if self.key_norm is None else self.key_norm(k)
        kv_heads = _head_axes(self.key) if heads else ()
        shares_heads = heads and not kv_heads  # too few to split: each device has projected some of the positions
        kv_seq = token_cuts(layout, x.shape[:2])[1][len(seq) :] if shares_heads else ()

        def local(q: jax.Array, k: jax.Array, v: jax.Array, *args: Any) -> Any:
            if shares_heads:
                k, v = (_own_heads(all_gather(a, kv_seq, 1), q.shape[2], heads) for a in (k, v))
            return attend(q, k, v, *args)

        cuts = (batch, seq, heads, ())
        kv_cuts = (batch, seq + kv_seq, kv_heads, ())
        cache_cuts = (batch, heads, (), ())
        out: list[Any] = [cuts, cache_cuts, cache_cuts] if cached else [cuts]
        return on_shards(layout, local, out, Split(q, cuts), Split(k, kv_cuts), Split(v, kv_cuts), *args)

    def _cuts(self, x: jax.Array) -> tuple[Axes, Axes]:
        """Of the rows and of the heads."""
        return token_cuts(shared_layout([self.query.kernel]), x.shape[:1])[0], _head_axes(self.query)

    def _rotated(self, q: jax.Array, k: jax.Array, where: jax.Array) -> tuple[jax.Array, jax.Array]:
        return (self.rotary(q, where), self.rotary(k, where)) if self.rotary else (q, k)


def _head_axes(layer: Linear) -> Axes:
    cut = to_cuts(placement_of(layer.kernel).compute)[-2]
    return live(shared_layout([layer.kernel]), set(cut) & {"tp"})


def _own_heads(x: jax.Array, queries: int, axes: Axes) -> jax.Array:
    """Of all key or value heads, those that this device's `queries` heads use."""
    group = queries * lax.axis_size(axes) // x.shape[2]
    if group % queries == 0:
        return lax.dynamic_slice_in_dim(x, lax.axis_index(axes) * queries // group, 1, axis=2)
    return lax.dynamic_slice_in_dim(jnp.repeat(x, group, axis=2), lax.axis_index(axes) * queries, queries, axis=2)
