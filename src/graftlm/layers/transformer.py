"""A pre-norm encoder-decoder, for methods that train one from scratch."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from graftlm.core.encoded import Encoded
from graftlm.layers.attention import Slots, attend, causal_bias, hide
from graftlm.layers.memory import NO_POSITION, Memory, TargetCache


def sinusoids(start: int, length: int, like: Tensor) -> Tensor:
    """[length, D] position vectors, with the width, type and device of `like`."""
    width = like.shape[-1]
    rates = 10000.0 ** (-torch.arange(0, width, 2, device=like.device) / width)
    angles = torch.arange(start, start + length, device=like.device)[:, None] * rates
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)[:, :width].to(like.dtype)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key_value = nn.Linear(width, width), nn.Linear(width, 2 * width)
        self.output = nn.Linear(width, width)

    def project(self, states: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.key_value(states).unflatten(-1, (2, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return keys, values

    def forward(self, states: Tensor, slots: Slots) -> Tensor:
        query = self.query(states).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        return self.output(attend(query, slots, None, query.shape[-1] ** -0.5).transpose(1, 2).flatten(2))


class Block(nn.Module):
    """Self-attention, cross-attention in a decoder, and a feed-forward layer."""

    def __init__(self, width: int, heads: int, dropout: float, decoder: bool) -> None:
        super().__init__()
        self.attention, self.attention_norm = Attention(width, heads), nn.LayerNorm(width)
        if decoder:
            self.cross, self.cross_norm = Attention(width, heads), nn.LayerNorm(width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(
        self,
        states: Tensor,
        bias: Tensor,
        source: Slots | None = None,
        cache: TargetCache | None = None,
        layer: int = 0,
    ) -> Tensor:
        normed = self.attention_norm(states)
        keys, values = self.attention.project(normed)
        if cache is not None:
            keys, values = cache.append(layer, keys, values)
        states = states + self.dropout(self.attention(normed, Slots(keys, values, bias)))
        if source is not None:
            states = states + self.dropout(self.cross(self.cross_norm(states), source))
        return states + self.dropout(self.feed_forward(states))


class Transformer(nn.Module):
    """Source and target share one embedding, which is also the output matrix."""

    def __init__(self, vocabulary: int, width: int, heads: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.encoder = nn.ModuleList(Block(width, heads, dropout, decoder=False) for _ in range(layers))
        self.decoder = nn.ModuleList(Block(width, heads, dropout, decoder=True) for _ in range(layers))
        self.encoder_norm, self.decoder_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.xavier_uniform_(module.weight)
        nn.init.normal_(self.embedding.weight, std=width**-0.5)  # unit variance once scaled

    def embed(self, ids: Tensor, start: int = 0) -> Tensor:
        states = self.embedding(ids) * math.sqrt(self.embedding.embedding_dim)
        return self.dropout(states + sinusoids(start, ids.shape[1], states))

    def encode(self, source: Encoded) -> Memory:
        """Every row needs at least one real position."""
        states, bias = source.states, hide(source.mask)[:, None]
        for block in self.encoder:
            states = block(states, bias)
        states = self.encoder_norm(states)
        keys, values = zip(*(block.get_submodule("cross").project(states) for block in self.decoder), strict=True)  # type: ignore[operator]
        return Memory(
            list(keys), list(values), source.mask, torch.full_like(source.mask, NO_POSITION, dtype=torch.long)
        )

    def decode(self, ids: Tensor, memory: Memory, cache: TargetCache | None = None) -> Tensor:
        """[N, T] to [N, T, D]."""
        start, length = cache.length if cache else 0, ids.shape[1]
        states = self.embed(ids, start)
        bias, source_bias = causal_bias(length, start + length, None, ids.device), hide(memory.mask)[:, None]
        for layer, block in enumerate(self.decoder):
            states = block(states, bias, Slots(memory.keys[layer], memory.values[layer], source_bias), cache, layer)
        if cache:
            cache.length += length
        return self.decoder_norm(states)

    def logits(self, states: Tensor) -> Tensor:
        return functional.linear(states, self.embedding.weight)
