"""New pre-norm transformers: an encoder-decoder to train from scratch, and an encoder on the LM's embeddings."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from graftlm.core.encoded import Encoded, pad_ids
from graftlm.core.errors import SettingError
from graftlm.lm import families
from graftlm.lm.attention import KV, attend, attend_fused, causal_bias, hide
from graftlm.lm.causal import LanguageModel
from graftlm.lm.kv_cache import Activations, SourceKV, TargetCache
from graftlm.methods.options import EncoderOptions
from graftlm.search.interface import Source

HEAD_WIDTH = 64


def sinusoids(start: int, length: int, like: Tensor) -> Tensor:
    """Returns position vectors [length, D], with the width, type and device of `like`."""
    width = like.shape[-1]
    rates = 10000.0 ** (-torch.arange(0, width, 2, device=like.device) / width)
    angles = torch.arange(start, start + length, device=like.device)[:, None] * rates
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)[:, :width].to(like.dtype)


def head_count(width: int, heads: int | None, setting: str = "") -> int:
    if heads and width % heads:
        raise SettingError(f"{setting} ({heads}) must divide the LM's width, {width}.", "Change it, or leave it out.")
    return heads or next(count for count in range(max(1, width // HEAD_WIDTH), 0, -1) if width % count == 0)


def initialise(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Linear):
            nn.init.xavier_uniform_(module.weight)


def embedding_table(vocabulary: int, width: int) -> nn.Embedding:
    table = nn.Embedding(vocabulary, width)
    nn.init.normal_(table.weight, std=width**-0.5)  # `embedded` scales this to unit variance.
    return table


def embedded(table: nn.Embedding, ids: Tensor, start: int) -> Tensor:
    states = table(ids) * math.sqrt(table.embedding_dim)
    return states + sinusoids(start, ids.shape[1], states)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, source_width: int | None = None) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key_value = nn.Linear(width, width), nn.Linear(source_width or width, 2 * width)
        self.output = nn.Linear(width, width)

    def project(self, states: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.key_value(states).unflatten(-1, (2, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return keys, values

    def forward(self, states: Tensor, slots: KV, activations: Activations | None = None) -> Tensor:
        query = self.query(states).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        scale = query.shape[-1] ** -0.5
        if activations:
            activations.record_attention(query, slots, scale)
        kernel = attend_fused if len(query) == len(slots.keys) and query.shape[2] > 1 else attend
        return self.output(kernel(query, slots, None, scale, 0.0).transpose(1, 2).flatten(2))


class TransformerBlock(nn.Module):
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
        source: KV | None = None,
        cache: TargetCache | None = None,
        layer: int = 0,
        activations: Activations | None = None,
    ) -> Tensor:
        normed = self.attention_norm(states)
        keys, values = self.attention.project(normed)
        if cache is not None:
            keys, values = cache.append(layer, keys, values)
        states = states + self.dropout(self.attention(normed, KV(keys, values, bias)))
        if source is not None:
            states = states + self.dropout(self.cross(self.cross_norm(states), source, activations))
        return states + self.dropout(self.feed_forward(states))


class EncoderBlocks(nn.ModuleList):
    def __init__(self, width: int, heads: int, layers: int, dropout: float) -> None:
        super().__init__(TransformerBlock(width, heads, dropout, decoder=False) for _ in range(layers))

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        for block in self:
            states = block(states, hide(mask)[:, None])
        return states


class Transformer(nn.Module):
    """An encoder-decoder. Source and target share one embedding, which if `tied` is also the output matrix."""

    def __init__(self, vocabulary: int, width: int, heads: int, layers: int, dropout: float, tied: bool = True) -> None:
        super().__init__()
        self.encoder = EncoderBlocks(width, heads, layers, dropout)
        self.decoder = nn.ModuleList(TransformerBlock(width, heads, dropout, decoder=True) for _ in range(layers))
        self.encoder_norm, self.decoder_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)
        self.embedding = embedding_table(vocabulary, width)
        self.output = None if tied else embedding_table(vocabulary, width)
        initialise(self)

    def embed(self, ids: Tensor, start: int = 0, table: nn.Embedding | None = None) -> Tensor:
        return self.dropout(embedded(table or self.embedding, ids, start))

    def encode(self, source: Encoded) -> SourceKV:
        """Every row needs at least one real position."""
        states = self.encoder_norm(self.encoder(source.states, source.mask))
        slots = [block.get_submodule("cross").project(states) for block in self.decoder]  # type: ignore[operator]
        return SourceKV.unplaced(slots, source.mask)

    def decode(
        self,
        states: Tensor,
        source_kv: SourceKV,
        cache: TargetCache | None = None,
        activations: Activations | None = None,
    ) -> Tensor:
        """Runs the decoder on embeddings [N, T, D], and returns its final states."""
        start, length = cache.length if cache else 0, states.shape[1]
        bias, source_bias = causal_bias(length, start + length, None, states.device), hide(source_kv.mask)[:, None]
        for layer, block in enumerate(self.decoder):
            source = KV(source_kv.keys[layer], source_kv.values[layer], source_bias)
            states = block(states, bias, source, cache, layer, activations)
        if cache:
            cache.length += length
        return self.decoder_norm(states)

    def logits(self, states: Tensor) -> Tensor:
        return functional.linear(states, (self.output or self.embedding).weight)


class NewEncoder(nn.Module):
    """The text encoder of Ziegler et al. 2019: a new bidirectional transformer on the LM's embeddings."""

    def __init__(self, lm: LanguageModel, options: EncoderOptions) -> None:
        super().__init__()
        heads = head_count(lm.width, options.encoder_heads, "encoder_heads")
        self.blocks = EncoderBlocks(lm.width, heads, options.encoder_layers, options.encoder_dropout)
        # Pretrained embeddings are small beside what a new block adds, and would be drowned without the first norm.
        self.first_norm, self.last_norm = nn.LayerNorm(lm.width), nn.LayerNorm(lm.width)
        initialise(self)

    def forward(self, lm: LanguageModel, source: Source) -> Encoded:
        """Returns a vector for each of the source's tokens. The cue is among them, so that no row is empty."""
        ids, mask = pad_ids(source.ids, lm.device)
        states = lm.embed(ids).to(self.first_norm.weight.dtype)
        if (positions := families.position_embedding(lm.backbone)) is not None:
            states = self.first_norm(states + positions(torch.arange(ids.shape[1], device=ids.device)))
        else:
            states = self.first_norm(states) + sinusoids(0, ids.shape[1], states)
        return Encoded(self.last_norm(self.blocks(states, mask)), mask)
