"""Attention on one device: a plain form, cuDNN's flash kernel, the TPU's splash kernel, and the choice among them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Int

from zoo.errors import ZooError
from zoo.kernels.masks import CAUSAL, Mask, plain_blocks
from zoo.kernels.tiled import Heads, Segments, Sinks, capped, scaled, tiled


def positions(seq: int, segments: Segments) -> Int[Array, "#batch seq"]:
    """Positions count from 0 again wherever the segment changes."""
    index = jnp.arange(seq)[None]
    if segments is None:
        return index
    return index - lax.cummax(jnp.where(segments != jnp.roll(segments, 1, axis=1), index, 0), axis=1)


def document_lengths(seq: int, segments: Segments) -> Int[Array, "#batch seq"]:
    """For each position, the length of the segment that it is in."""
    backwards = None if segments is None else segments[:, ::-1]
    return positions(seq, segments) + 1 + positions(seq, backwards)[:, ::-1]


def probabilities(scores: jax.Array, sinks: jax.Array | None) -> jax.Array:
    """The softmax over the last dimension. `sinks` broadcast against the others, and take their share."""
    if sinks is None:
        return _softmax(scores)
    return _softmax(jnp.concatenate([scores, jnp.broadcast_to(sinks, scores.shape[:-1])[..., None]], -1))[..., :-1]


def _visible(mask: Mask, segments: Segments, queries: range, keys: range) -> Bool[Array, "#batch 1 queries keys"]:
    query_index = jnp.arange(queries.start, queries.stop)[None, :, None]
    key_index = jnp.arange(keys.start, keys.stop)[None, None, :]
    if segments is None:
        return mask.visible(query_index, key_index)[:, None]
    own = slice(queries.start, queries.stop)
    same_document = segments[:, own, None] == segments[:, None, keys.start : keys.stop]
    # A standard mask goes by distances alone.
    start = 0 if mask.is_standard else query_index - positions(segments.shape[1], segments)[:, own, None]
    return (mask.visible(query_index - start, key_index - start) & same_document)[:, None]


def plain(
    q: Heads,
    k: Heads,
    v: Heads,
    segments: Segments,
    keep: Bool[Array, "batch heads seq seq"] | None = None,
    *,
    mask: Mask = CAUSAL,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Sinks = None,
) -> Heads:
    """Each block of queries meets only the stretch of keys that it may see, which skips most of what is masked.

    `keep` is a dropout mask for the probabilities; the caller rescales the result.
    """
    seq = q.shape[1]
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    q, k, v = (x.swapaxes(1, 2) for x in (scaled(q, scale), k, v))
    outputs = []
    for queries, keys in plain_blocks(mask, seq):
        rows = slice(queries.start, queries.stop)
        columns = slice(keys.start, keys.stop)
        scores = jnp.einsum("bhqd,bhkd->bhqk", q[:, :, rows], k[:, :, columns], preferred_element_type=jnp.float32)
        scores = jnp.where(_visible(mask, segments, queries, keys), capped(scores, softcap), -jnp.inf)
        probs = probabilities(scores, None if sinks is None else sinks[:, None]).astype(v.dtype)
        if keep is not None:
            probs = jnp.where(keep[:, :, rows, columns], probs, 0)
        outputs.append(jnp.einsum("bhqk,bhkd->bhqd", probs, v[:, :, columns]))
    return checkpoint_name(jnp.concatenate(outputs, 2).swapaxes(1, 2), "attention")


@jax.custom_vjp
def _softmax(scores: jax.Array) -> jax.Array:
    """Softmax whose backward pass keeps only the result."""
    return jax.nn.softmax(scores)


_softmax.defvjp(lambda s: (_softmax(s),) * 2, lambda p, g: (p * (g - jnp.sum(p * g, -1, keepdims=True)),))


def cudnn(
    q: Heads, k: Heads, v: Heads, segments: Segments, *, mask: Mask = CAUSAL, scale: float | None = None
) -> Heads:
    as_wide_as_keys = jnp.pad(v, [(0, 0)] * 3 + [(0, k.shape[-1] - v.shape[-1])])  # JAX takes no other values
    return flash(q, k, as_wide_as_keys, segments, mask, scale)[..., : v.shape[-1]]


def flash(q: Heads, k: Heads, v: Heads, segments: Segments, mask: Mask, scale: float | None) -> Heads:
    seq = q.shape[1]
    attend = functools.partial(jax.nn.dot_product_attention, scale=scale, is_causal=mask.causal, implementation="cudnn")
    if segments is not None:  # cuDNN takes a mask only at full length in both sequence dimensions
        return attend(q, k, v, mask=_visible(mask, segments, range(seq), range(seq)))
    return attend(q, k, v, local_window_size=(mask.window - 1, 0) if mask.window and mask.window < seq else None)


def splash(
    q: Heads,
    k: Heads,
    v: Heads,
    segments: Segments,
    *,
    mask: Mask = CAUSAL,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Sinks = None,
    interpret: bool = False,
) -> Heads:
    from jax.experimental.pallas.ops.tpu import splash_attention as sa

    _, seq, heads, _ = q.shape
    if mask.window is None:
        theirs: Any = sa.CausalMask((seq, seq)) if mask.causal else sa.FullMask((seq, seq))
    else:
        theirs = sa.LocalMask((seq, seq), (mask.window - 1, 0 if mask.causal else mask.window - 1), offset=0)
    block = next(size for size in (512, 256, 128) if seq % size == 0)
    blocks = ("block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq")
    kernel = sa.make_splash_mha_single_device(
        sa.MultiHeadMask([theirs] * heads),
        block_sizes=sa.BlockSizes(**dict.fromkeys(blocks, block)),  # type: ignore[arg-type]
        residual_checkpoint_name="attention",
        attn_logits_soft_cap=softcap,
        interpret=interpret,
    )
    ids = None if segments is None else sa.SegmentIds(segments, segments)
    by_head = (x.swapaxes(1, 2) for x in (scaled(q, scale), k, v))
    return jax.vmap(functools.partial(kernel, sinks=sinks))(*by_head, ids).swapaxes(1, 2)


def _obstacle(name: str, device: Any, dtype: Any, seq: int, head_dim: int, mask: Mask, extras: str) -> str | None:
    """Why a kernel other than the plain one cannot take these inputs."""
    if not mask.is_standard:
        return f"{type(mask).__name__} has a pattern of its own"
    if name == "tiled":
        return None
    if name == "splash":
        return "the sequence length is no multiple of 128" if seq % 128 else None
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    if device.platform != "gpu" or not major.isdigit() or int(major) < 8:
        return "it needs an NVIDIA GPU of the Ampere generation or later"
    if extras:
        return f"it takes no {extras}"
    if mask.window and not mask.causal:
        return "it takes no window that looks ahead"
    if dtype != jnp.bfloat16:
        return "the compute type is not bfloat16"
    if head_dim % 8 or head_dim > (256 if int(major) >= 9 else 128):
        return f"it does not take heads of {head_dim} dimensions"
    if seq % 2 or seq < 64:  # stricter than its source, which asks only that a masked length be even
        return "the sequence length is odd or below 64"
    return None


def choose(
    wanted: str,
    device: Any,
    dtype: Any,
    seq: int,
    head_dim: int,
    *,
    dropout: bool = False,
    mask: Mask = CAUSAL,
    extras: str = "",
) -> tuple[Callable[..., Heads], str]:
    """The kernel for the mesh's `device`, and its name. A fallback comes with its reason.

    `extras` names a soft cap or sinks, if there are any.
    """
    fallback = "tiled" if extras and mask.is_standard and not dropout else "plain"
    name = {"gpu": "cudnn", "tpu": "splash"}.get(device.platform, fallback) if wanted == "auto" else wanted
    kernels: dict[str, Callable[..., Heads]] = {"plain": plain, "tiled": tiled, "cudnn": cudnn}
    kernels["splash"] = functools.partial(splash, interpret=device.platform != "tpu")
    if name == "plain":
        return plain, name
    reason = "attention dropout is on" if dropout else _obstacle(name, device, dtype, seq, head_dim, mask, extras)
    if reason and wanted != "auto":
        raise ZooError(f"The {name} attention kernel cannot run: {reason}. Use attention='auto'.")
    if reason:
        return kernels[fallback], f"{fallback} (not {name}: {reason})"
    return kernels[name], name
