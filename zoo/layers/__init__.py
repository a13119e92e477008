"""Layers that name their logical axes and run under any layout. Models built from them go through `zoo.shard`."""

from zoo.layers.attention import Attention
from zoo.layers.base import dropout
from zoo.layers.embedding import Embedding, PositionEmbedding
from zoo.layers.experts import Experts
from zoo.layers.linear import Linear
from zoo.layers.mlp import MLP
from zoo.layers.norm import LayerNorm, RMSNorm
from zoo.layers.rotary import Rotary
from zoo.layers.stack import run_stack, stack

__all__ = [
    "MLP",
    "Attention",
    "Embedding",
    "Experts",
    "LayerNorm",
    "Linear",
    "PositionEmbedding",
    "RMSNorm",
    "Rotary",
    "dropout",
    "run_stack",
    "stack",
]
