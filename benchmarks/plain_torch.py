"""The zoo's three families in PyTorch, from its stock layers and fused attention. `c` has the zoo's config fields."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Attention(nn.Module):
    def __init__(self, c: Any) -> None:
        super().__init__()
        self.size = c.width // c.heads
        self.heads = [c.heads, *[c.kv_heads or c.heads] * 2]
        self.qkv = nn.Linear(c.width, self.size * sum(self.heads), bias=c.bias)
        self.out = nn.Linear(c.width, c.width, bias=c.bias)
        self.rotary = c.positions == "rotary"
        angles = torch.outer(torch.arange(c.seq_len), c.rope_theta ** -(torch.arange(0, self.size, 2) / self.size))
        self.cos = nn.Buffer(angles.cos(), persistent=False)
        self.sin = nn.Buffer(angles.sin(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (-1, self.size)).transpose(1, 2).split(self.heads, 1)
        if self.rotary:
            q = self._turn(q)
            k = self._turn(k)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=self.heads[0] != self.heads[1])
        return self.out(mixed.transpose(1, 2).flatten(2))

    def _turn(self, x: Tensor) -> Tensor:
        a, b = x.chunk(2, -1)
        return torch.cat([a * self.cos - b * self.sin, b * self.cos + a * self.sin], -1).to(x.dtype)


class SwiGLU(nn.Module):
    def __init__(self, c: Any) -> None:
        super().__init__()
        self.both = nn.Linear(c.width, 2 * c.hidden, bias=False)
        self.down = nn.Linear(c.hidden, c.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.both(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)


class Experts(nn.Module):
    """Tokens sorted by expert, and one product for each. Unlike the zoo's, it computes no auxiliary loss."""

    def __init__(self, c: Any) -> None:
        super().__init__()
        self.top_k = c.top_k
        self.router = nn.Linear(c.width, c.experts, bias=False)
        self.experts = nn.ModuleList(SwiGLU(c) for _ in range(c.experts))

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, 1)
        logits, choices = self.router(rows).topk(self.top_k)
        order = choices.flatten().argsort()
        sizes = choices.flatten().bincount(minlength=len(self.experts)).tolist()
        parts = zip(self.experts, rows[order // self.top_k].split(sizes), strict=True)
        y = torch.cat([expert(part) for expert, part in parts]) * logits.softmax(-1).flatten()[order, None]
        return torch.zeros_like(rows).index_add_(0, order // self.top_k, y.to(rows.dtype)).view_as(x)


def _mlp(width: int, hidden: int, approximate: str = "none", bias: bool = True) -> nn.Module:
    return nn.Sequential(nn.Linear(width, hidden, bias), nn.GELU(approximate), nn.Linear(hidden, width, bias))


def _norm(c: Any) -> nn.Module:
    return nn.RMSNorm(c.width, c.norm_eps) if c.norm == "rms" else nn.LayerNorm(c.width, c.norm_eps, bias=c.bias)


class Block(nn.Module):
    def __init__(self, c: Any) -> None:
        super().__init__()
        self.first = _norm(c)
        self.attention = Attention(c)
        self.second = _norm(c)
        gelu = "tanh" if c.activation == "gelu_tanh" else "none"
        self.mlp = (
            Experts(c)
            if c.experts
            else SwiGLU(c)
            if c.activation == "swiglu"
            else _mlp(c.width, c.hidden, gelu, c.bias)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.first(x))
        return x + self.mlp(self.second(x))


class Decoder(nn.Module):
    def __init__(self, c: Any) -> None:
        super().__init__()
        self.tokens = nn.Embedding(-(-c.vocab_size // 128) * 128, c.width)  # padded as ours is
        self.positions = nn.Embedding(c.seq_len, c.width) if c.positions == "learned" else None
        self.blocks = nn.Sequential(*(Block(c) for _ in range(c.layers)))
        self.norm = _norm(c)
        self.head = None if c.tied else nn.Embedding(*self.tokens.weight.shape)
        for name, weight in self.named_parameters():
            writes_to_stream = name.endswith(("out.weight", "mlp.2.weight", "down.weight"))
            if weight.ndim == 2:
                nn.init.normal_(weight, std=0.02 / (2 * c.layers) ** (0.5 * writes_to_stream))

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        x = self.tokens(inputs) if self.positions is None else self.tokens(inputs) + self.positions.weight
        logits = F.linear(self.norm(self.blocks(x)), (self.head or self.tokens).weight)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


class MixerBlock(nn.Module):
    def __init__(self, c: Any) -> None:
        super().__init__()
        self.first = nn.LayerNorm(c.width, c.norm_eps)
        self.tokens = _mlp(c.patches, c.token_hidden)
        self.second = nn.LayerNorm(c.width, c.norm_eps)
        self.channels = _mlp(c.width, c.hidden)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.tokens(self.first(x).mT).mT
        return x + self.channels(self.second(x))


class Mixer(nn.Module):
    def __init__(self, c: Any) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, c.width, c.patch_size, c.patch_size)
        self.blocks = nn.Sequential(*(MixerBlock(c) for _ in range(c.layers)))
        self.norm = nn.LayerNorm(c.width, c.norm_eps)
        self.head = nn.Linear(c.width, c.classes)

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        x = self.stem(inputs.permute(0, 3, 1, 2) / 127.5 - 1).flatten(2).mT
        return F.cross_entropy(self.head(self.norm(self.blocks(x)).mean(1)), targets)
