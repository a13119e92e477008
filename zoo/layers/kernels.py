"""Causal attention on one device: a plain form, cuDNN's flash kernel and the TPU's splash kernel."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from zoo.errors import ZooError

Heads = Float[Array, "batch seq heads head_dim"]
Segments = Int[Array, "batch seq"] | None

PLAIN_BLOCK, PLAIN_MOST_BLOCKS = 128, 8


def plain(
    q: Heads, k: Heads, v: Heads, segments: Segments, keep: Bool[Array, "batch heads seq seq"] | None = None
) -> Heads:
    """Each block of queries meets only the keys up to its end, which skips most of the masked half.

    `keep` is a dropout mask for the probabilities; the caller rescales the result.
    """
    seq = q.shape[1]
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    q, k, v = (x.swapaxes(1, 2) for x in (q * q.shape[-1] ** -0.5, k, v))
    size = max(PLAIN_BLOCK, -(-seq // PLAIN_MOST_BLOCKS))
    outputs = []
    for start, stop in itertools.pairwise([*range(0, seq, size), seq]):
        scores = jnp.einsum("bhqd,bhkd->bhqk", q[:, :, start:stop], k[:, :, :stop], preferred_element_type=jnp.float32)
        visible = jnp.arange(start, stop)[:, None] >= jnp.arange(stop)
        if segments is not None:
            visible &= segments[:, None, start:stop, None] == segments[:, None, None, :stop]
        probs = _softmax(jnp.where(visible, scores, -jnp.inf)).astype(v.dtype)
        if keep is not None:
            probs = jnp.where(keep[:, :, start:stop, :stop], probs, 0)
        outputs.append(jnp.einsum("bhqk,bhkd->bhqd", probs, v[:, :, :stop]))
    return checkpoint_name(jnp.concatenate(outputs, 2).swapaxes(1, 2), "attention")


@jax.custom_vjp
def _softmax(scores: jax.Array) -> jax.Array:
    """Softmax whose backward pass keeps only the result."""
    return jax.nn.softmax(scores)


_softmax.defvjp(lambda s: (_softmax(s),) * 2, lambda p, g: (p * (g - jnp.sum(p * g, -1, keepdims=True)),))


def cudnn(q: Heads, k: Heads, v: Heads, segments: Segments) -> Heads:
    # cuDNN takes a mask only at full length in both sequence dimensions.
    mask = None if segments is None else segments[:, None, :, None] == segments[:, None, None, :]
    return jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True, implementation="cudnn")


def splash(q: Heads, k: Heads, v: Heads, segments: Segments, interpret: bool = False) -> Heads:
    from jax.experimental.pallas.ops.tpu import splash_attention as sa

    _, seq, heads, head_dim = q.shape
    block = next(size for size in (512, 256, 128) if seq % size == 0)
    blocks = ("block_q", "block_kv", "block_q_dkv", "block_kv_dkv", "block_q_dq", "block_kv_dq")
    kernel = sa.make_splash_mha_single_device(
        sa.MultiHeadMask([sa.CausalMask((seq, seq))] * heads),
        block_sizes=sa.BlockSizes(**dict.fromkeys(blocks, block)),  # type: ignore[arg-type]
        residual_checkpoint_name="attention",
        interpret=interpret,
    )
    ids = None if segments is None else sa.SegmentIds(segments, segments)
    return jax.vmap(kernel)(*(x.swapaxes(1, 2) for x in (q * head_dim**-0.5, k, v)), ids).swapaxes(1, 2)


def _obstacle(name: str, device: Any, dtype: Any, seq: int, head_dim: int) -> str | None:
    """Why a fused kernel cannot take these inputs."""
    if name == "splash":
        return "the sequence length is no multiple of 128" if seq % 128 else None
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    if device.platform != "gpu" or not major.isdigit() or int(major) < 8:
        return "it needs an NVIDIA GPU of the Ampere generation or later"
    if dtype != jnp.bfloat16:
        return "the compute type is not bfloat16"
    if head_dim % 8 or head_dim > (256 if int(major) >= 9 else 128):
        return f"it does not take heads of {head_dim} dimensions"
    if seq % 2 or seq < 64:  # stricter than its source, which asks only that a masked length be even
        return "the sequence length is odd or below 64"
    return None


def choose(
    wanted: str, device: Any, dtype: Any, seq: int, head_dim: int, *, dropout: bool = False
) -> tuple[Callable[..., Heads], str]:
    """The kernel for the mesh's `device`, and its name. A fallback to the plain one comes with its reason."""
    name = {"gpu": "cudnn", "tpu": "splash"}.get(device.platform, "plain") if wanted == "auto" else wanted
    if name == "plain":
        return plain, name
    reason = "attention dropout is on" if dropout else _obstacle(name, device, dtype, seq, head_dim)
    if reason and wanted != "auto":
        raise ZooError(f"The {name} attention kernel cannot run: {reason}. Use attention='auto'.")
    if reason:
        return plain, f"plain (not {name}: {reason})"
    return cudnn if name == "cudnn" else functools.partial(splash, interpret=device.platform != "tpu"), name
