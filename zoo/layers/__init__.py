"""Layers that name their logical axes and run under any layout. Models built from them go through `zoo.shard`."""

from zoo.layers.attention import Attention
from zoo.layers.base import dropout
from zoo.layers.embedding import Embedding, PositionEmbedding
from zoo.layers.linear import Linear
from zoo.layers.norm import LayerNorm
from zoo.layers.stack import run_stack, stack

__all__ = ["Attention", "Embedding", "LayerNorm", "Linear", "PositionEmbedding", "dropout", "run_stack", "stack"]
