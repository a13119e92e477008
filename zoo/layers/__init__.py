"""Layers that name their logical axes and run under any layout, and the specs that describe a decoder's blocks."""

from typing import TYPE_CHECKING

from zoo.runtime import lazy

__all__ = [
    "MLP",
    "Attention",
    "AttentionSpec",
    "Block",
    "BlockSpec",
    "Embedding",
    "Experts",
    "ExpertsSpec",
    "LatentSpec",
    "LayerNorm",
    "Linear",
    "MLPSpec",
    "Mask",
    "NormSpec",
    "PositionEmbedding",
    "RMSNorm",
    "Rotary",
    "RouterSpec",
    "decoding_step",
    "dropout",
    "run_stack",
    "stack",
]

if TYPE_CHECKING:
    from zoo.layers.attention import Attention
    from zoo.layers.base import dropout
    from zoo.layers.block import Block
    from zoo.layers.cache import decoding_step
    from zoo.layers.embedding import Embedding, PositionEmbedding
    from zoo.layers.experts import Experts
    from zoo.layers.linear import Linear
    from zoo.layers.mlp import MLP
    from zoo.layers.norm import LayerNorm, RMSNorm
    from zoo.layers.rotary import Rotary
    from zoo.layers.specs import AttentionSpec, BlockSpec, ExpertsSpec, LatentSpec, Mask, MLPSpec, NormSpec, RouterSpec
    from zoo.layers.stacks import run_stack, stack
else:
    __getattr__ = lazy.attributes(
        __name__,
        {
            "Attention": "attention",
            "AttentionSpec": "specs",
            "Block": "block",
            "BlockSpec": "specs",
            "Embedding": "embedding",
            "Experts": "experts",
            "ExpertsSpec": "specs",
            "LatentSpec": "specs",
            "LayerNorm": "norm",
            "Linear": "linear",
            "MLP": "mlp",
            "MLPSpec": "specs",
            "Mask": "specs",
            "NormSpec": "specs",
            "PositionEmbedding": "embedding",
            "RMSNorm": "norm",
            "Rotary": "rotary",
            "RouterSpec": "specs",
            "decoding_step": "cache",
            "dropout": "base",
            "run_stack": "stacks",
            "stack": "stacks",
        },
    )

    def __dir__() -> list[str]:
        return __all__
