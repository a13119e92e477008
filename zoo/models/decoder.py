"""The decoder-only Transformer of GPT-2: pre-norm blocks, learned positions, and a head tied to the embedding."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from zoo.data.batch import check_tokens
from zoo.layers import Attention, Embedding, LayerNorm, Linear, PositionEmbedding, dropout, run_stack, stack
from zoo.layers.base import keep_inputs_only, split_key
from zoo.layers.embedding import Vocabulary
from zoo.layers.kernels import Segments
from zoo.models.config import DecoderConfig
from zoo.sharding.variables import shared_layout

Tokens = Int[Array, "batch seq"]
Hidden = Float[Array, "batch seq embed"]
Key = jax.Array | None

STD = 0.02
MOST_UNROLLED = 12


class MLP(nnx.Module):
    def __init__(self, width: int, out_std: float, rngs: nnx.Rngs) -> None:
        self.up = Linear({"embed": width}, {"mlp": 4 * width}, rngs=rngs, std=STD)
        self.down = Linear({"mlp": 4 * width}, {"embed": width}, rngs=rngs, std=out_std)

    def __call__(self, x: Hidden) -> Hidden:
        return self.down(keep_inputs_only(_gelu, self.up(x)))


def _gelu(x: jax.Array) -> jax.Array:
    return jax.nn.gelu(x.astype(jnp.float32), approximate=True).astype(x.dtype)


class Block(nnx.Module):
    def __init__(self, config: DecoderConfig, rngs: nnx.Rngs) -> None:
        out_std = STD / math.sqrt(2 * config.layers)  # keeps the residual stream's variance flat in depth
        self.dropout = config.dropout
        self.attention_norm = LayerNorm(config.width, config.norm_eps)
        self.attention = Attention(
            config.width,
            config.heads,
            rngs=rngs,
            dropout=config.attention_dropout,
            kernel=config.attention,
            std=STD,
            out_std=out_std,
        )
        self.mlp_norm = LayerNorm(config.width, config.norm_eps)
        self.mlp = MLP(config.width, out_std, rngs)

    def __call__(self, x: Hidden, segments: Segments, key: Key) -> Hidden:
        keys = split_key(key, 3)
        x = x + dropout(self.attention(self.attention_norm(x), segments, keys[0]), self.dropout, keys[1])
        return x + dropout(self.mlp(self.mlp_norm(x)), self.dropout, keys[2])


class Decoder(nnx.Module):
    def __init__(self, config: DecoderConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.deterministic = True  # `train()` and `eval()` switch it
        self.embedding = Embedding(config.vocab_size, config.width, rngs=rngs, std=STD)
        self.positions = PositionEmbedding(config.seq_len, config.width, rngs=rngs, std=STD)
        self.blocks = stack(lambda rngs: Block(config, rngs), config.layers, rngs)
        self.norm = LayerNorm(config.width, config.norm_eps)
        self.noise = rngs.dropout.fork() if config.dropout or config.attention_dropout else None

    def __call__(self, inputs: Tokens, segments: Segments = None) -> Float[Array, "batch seq vocab"]:
        """Float32 logits for the token after each position."""
        return self._logits(self._checked(inputs), segments, self._key())

    def loss(self, batch: Mapping[str, Any]) -> tuple[jax.Array, jax.Array, dict[str, jax.Array]]:
        """The summed cross-entropy and its weight, without ever forming the whole batch's logits."""
        inputs, targets = self._checked(batch["inputs"]), batch["targets"]
        weights = batch["weights"] if "weights" in batch else jnp.ones(targets.shape, jnp.float32)
        total = self._loss(inputs, targets, weights, batch.get("segments"), self._key())
        return total, jnp.sum(weights, dtype=jnp.float32), {}

    def describe(self, seq_len: int) -> dict[str, str]:
        """The choices that were made for this platform and layout."""
        layers = f"{'scanned' if self._scans() else 'unrolled'}, remat {self.config.remat}"
        return {"attention": self.blocks.attention.choose_kernel(seq_len)[1], "layers": layers}

    def set_view(self, deterministic: bool | None = None) -> None:
        """The switch that `nnx.view` uses.

        Args:
          deterministic: if True, dropout is off.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    @jax.jit
    def _logits(self, inputs: Tokens, segments: Segments, key: Key) -> jax.Array:
        vocabulary = self.embedding.gathered()
        return vocabulary.logits(self._hidden(vocabulary, inputs, segments, key))

    @jax.jit
    def _loss(self, inputs: Tokens, targets: Tokens, weights: jax.Array, segments: Segments, key: Key) -> jax.Array:
        vocabulary = self.embedding.gathered()
        x = self._hidden(vocabulary, inputs, segments, key)
        total = vocabulary.cross_entropy(x, targets, weights, self.config.loss_chunk)
        # Ids in a batch that was put on the devices by hand escape the host's check. The loss shows them.
        ids = jnp.stack([inputs, jnp.where(weights == 0, 0, targets)]).astype(jnp.int32)
        return total + jnp.where(jnp.all((ids >= 0) & (ids < self.config.vocab_size)), 0, jnp.nan)

    def _hidden(self, vocabulary: Vocabulary, inputs: Tokens, segments: Segments, key: Key) -> Hidden:
        config, keys = self.config, split_key(key, 2)
        x = self.positions(vocabulary.lookup(inputs), _positions(inputs.shape[1], segments))
        x = dropout(x, config.dropout, keys[0])
        x = run_stack(self.blocks, x, segments, key=keys[1], remat=config.remat, scan=self._scans())
        return self.norm(x)

    def _scans(self) -> bool:
        """Unrolled layers run faster; scanned ones compile in constant time and gather strictly one block at a time."""
        if self.config.scan is not None:
            return self.config.scan
        layout = shared_layout([self.norm.scale])
        return self.config.layers > MOST_UNROLLED or layout.splits_parameters or layout.platform == "tpu"

    def _checked(self, inputs: Any) -> Tokens:
        inputs = check_tokens("inputs", inputs, self.config.vocab_size)
        self.config.check_length(inputs.shape[1])
        return inputs

    def _key(self) -> Key:
        return None if self.deterministic or self.noise is None else self.noise()


def _positions(seq: int, segments: Segments) -> Int[Array, "#batch seq"]:
    """Positions count from 0 again wherever the segment changes."""
    index = jnp.arange(seq)[None]
    if segments is None:
        return index
    return index - jax.lax.cummax(jnp.where(segments != jnp.roll(segments, 1, axis=1), index, 0), axis=1)
