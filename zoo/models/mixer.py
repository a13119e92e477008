"""MLP-Mixer: one MLP mixes across patches, the next across channels."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Shaped

from zoo import layers
from zoo.data.batch import check_images
from zoo.layers import dropout
from zoo.layers.base import split_key
from zoo.layers.stack import compiled, describe_stack
from zoo.models.base import Key, Model
from zoo.models.config import MixerConfig

Images = Shaped[Array, "batch height width 3"]
Hidden = Float[Array, "batch patches embed"]


class Block(nnx.Module):
    def __init__(self, c: MixerConfig, rngs: nnx.Rngs) -> None:
        def mlp(axis: str, width: int, hidden: int) -> layers.MLP:
            return layers.MLP(width, hidden, axis=axis, rngs=rngs, std=width**-0.5, out_std=hidden**-0.5)

        self.dropout = c.dropout
        self.token_norm = layers.LayerNorm(c.width, c.norm_eps)
        self.token_mlp = mlp("patches", c.patches, c.token_hidden)
        self.channel_norm = layers.LayerNorm(c.width, c.norm_eps)
        self.channel_mlp = mlp("embed", c.width, c.hidden)

    def __call__(self, x: Hidden, key: Key) -> Hidden:
        keys = split_key(key, 2)
        x = x + dropout(self.token_mlp(self.token_norm(x).mT).mT, self.dropout, keys[0])
        return x + dropout(self.channel_mlp(self.channel_norm(x)), self.dropout, keys[1])


class Mixer(Model):
    def __init__(self, c: MixerConfig, rngs: nnx.Rngs) -> None:
        self.stem = layers.Linear({"pixels": c.pixels}, {"embed": c.width}, rngs=rngs, std=c.pixels**-0.5)
        self.blocks = layers.stack(lambda rngs: Block(c, rngs), c.layers, rngs)
        self.norm = layers.LayerNorm(c.width, c.norm_eps)
        self.head = layers.Linear({"embed": c.width}, {"classes": c.classes}, rngs=rngs, std=0.0)
        super().__init__(c, rngs, drops=bool(c.dropout))

    def __call__(self, inputs: Images) -> Float[Array, "batch classes"]:
        """Float32 logits for RGB images: uint8, or floats that are scaled to [-1, 1] already."""
        return self._logits(check_images(inputs, self.config.image_size), self._key())

    def describe(self, seq_len: int | None = None) -> Mapping[str, Any]:
        """The choices that were made for this platform and layout."""
        return {"layers": describe_stack(self.blocks, self.config.remat, self.config.scan)}

    @compiled
    def _logits(self, images: Images, key: Key) -> jax.Array:
        c = self.config
        side = c.image_size // c.patch_size
        x = images / 127.5 - 1 if images.dtype == jnp.uint8 else images
        x = x.reshape(-1, side, c.patch_size, side, c.patch_size, 3).swapaxes(2, 3).reshape(-1, c.patches, c.pixels)
        x = layers.run_stack(self.blocks, self.stem(x), key=key, remat=c.remat, scan=c.scan)
        return self.head(self.norm(x).mean(1, dtype=jnp.float32)).astype(jnp.float32)
