"""DeBERTa-v3's forward pass for inference. The best entailment models are all of this family.

transformers pads every pair to the longest, and projects the whole table of positions in every layer of every pass.
Here the pairs lie end to end, the table is projected once, and the last MLP gets only the token that is classified.
"""

import ctypes
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from graftlm.core.paths import stamp_of
from graftlm.core.pretrained import Reference
from graftlm.kernel import library
from graftlm.lm.rounded.linear import RoundedLinear
from graftlm.lm.rounded.matrix import LEAST_GROUP, RoundedMatrix
from graftlm.lm.stored import StoredWeights

CACHED_SCORES = 400_000  # A processor's cache holds about this many, so a long pair's heads take turns.


def is_deberta_v3(config: Any) -> bool:
    wanted = {"model_type": "deberta-v2", "relative_attention": True, "share_att_key": True, "type_vocab_size": 0}
    return (
        all(getattr(config, key, None) == value for key, value in wanted.items())
        and set(config.pos_att_type) == {"c2p", "p2c"}
        and not getattr(config, "conv_kernel_size", 0)
    )


def kernel_for(config: Any) -> ctypes.CDLL | None:
    """Returns the C kernel, if it would multiply this judge's matrices faster than torch."""
    variant = library.usable_variants()[0]
    if variant != "portable" and not (config.hidden_size % LEAST_GROUP or config.intermediate_size % LEAST_GROUP):
        with suppress(library.Unsuitable):
            return library.load(variant)
    return None


def take_weights(model: Any, reference: Reference, dtype: torch.dtype, kernel: ctypes.CDLL | None) -> None:
    """Casts a mapped model one weight at a time. With a kernel, the layers' matrices are rounded to int8 instead.

    Few rows of the table of embeddings are used. So it stays in its file, and only those that are looked up are cast.
    """
    stored, folder = StoredWeights(reference), reference.folder
    dtype = torch.float32 if kernel else dtype
    stamps = {path: stamp_of(path) for path in (folder.glob("*.safetensors") if folder else ())}
    table, names = model.get_input_embeddings(), {weight: name for name, weight in model.named_parameters()}
    linears = {each.weight: each for each in model.deberta.encoder.modules() if isinstance(each, nn.Linear)}
    for weight, name in names.items():
        if kernel and (linear := linears.get(weight)):
            vars(linear)["forward"] = rounded = RoundedLinear(partial(stored.read, name, weight), linear.bias, kernel)
            rounded.take(RoundedMatrix.of(rounded.read(), 8, kernel))
            weight.data = weight.new_zeros((), dtype=dtype).expand(weight.shape)
        else:
            weight.data = stored.read(name, weight).to(weight.dtype if weight is table.weight else dtype)

    def cast_rows(module: Any, ids: Any, rows: Tensor) -> Tensor:
        # Each row that is read brings its neighbours into memory, and a new mapping lets go of them.
        with suppress(OSError), torch.inference_mode(False):  # If the file is gone or replaced, the old one serves.
            if all(stamp_of(path) == stamp for path, stamp in stamps.items()):
                module.weight.data = stored.read(names[module.weight], module.weight)
        return rows.to(dtype)

    table.register_forward_hook(cast_rows)


class PackedDeberta:
    def __init__(self, model: Any, longest: int) -> None:
        """`model` is a sequence classifier, and `longest` the most tokens that a pair may have."""
        self.model, encoder = model, model.deberta.encoder
        self.layers, self.heads, self.longest = list(encoder.layer), model.config.num_attention_heads, longest
        table = encoder.get_rel_embedding()
        buckets = encoder.get_rel_pos(table.new_empty(1, longest, 1))[0].to(table.device)  # [T, T], by query and key.
        # These are the table's rows for a key that lies 1 - longest, ..., longest - 1 places before its query.
        self.rows = (torch.cat([buckets[0].flip(0), buckets[1:, 0]]) + len(table) // 2).clamp(0, len(table) - 1)
        self.scale = (3 * table.shape[1] / self.heads) ** -0.5
        attentions = [layer.attention.self for layer in self.layers]
        self.positions = [
            [self._by_head(projection(table)).contiguous() for projection in (own.query_proj, own.key_proj)]
            for own in attentions
        ]

    def _by_head(self, states: Tensor) -> Tensor:
        """Turns [T, D] into [H, T, Dh]."""
        return states.unflatten(1, (self.heads, -1)).transpose(0, 1)

    def __call__(self, pairs: Sequence[Sequence[int]]) -> Tensor:
        """Takes each pair's tokens, and returns the logits [B, classes]."""
        lengths, embed = [len(ids) for ids in pairs], self.model.deberta.embeddings
        states = torch.cat([embed(torch.tensor([ids], device=self.model.device))[0] for ids in pairs])
        rows = self.rows[self.longest - max(lengths) : self.longest + max(lengths) - 1]
        for layer, (queries, keys) in zip(self.layers, self.positions, strict=True):
            own, positions = layer.attention.self, [queries.index_select(1, rows), keys.index_select(1, rows.flip(0))]
            parts = (projection(states).split(lengths) for projection in (own.query_proj, own.key_proj, own.value_proj))
            attended = torch.cat(
                [self._attend(*map(self._by_head, pair), *positions) for pair in zip(*parts, strict=True)]
            )
            if layer is self.layers[-1]:
                attended, states = (
                    torch.stack([pair[0] for pair in each.split(lengths)]) for each in (attended, states)
                )
            states = layer.attention.output(attended, states)
            states = layer.output(layer.intermediate(states), states)
        return self.model.classifier(self.model.pooler(states[:, None]))

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, position_query: Tensor, position_key: Tensor
    ) -> Tensor:
        """Takes one pair's [H, T, Dh], and the table's [H, distances, Dh]."""
        length, middle = query.shape[1], position_query.shape[1] // 2
        occurring = slice(middle + 1 - length, middle + length)
        group = max(1, CACHED_SCORES // length**2) if query.is_cpu else self.heads
        parts = query, key, value, position_query[:, occurring], position_key[:, occurring]
        outputs = []
        for queries, keys, values, by_key, by_query in zip(*(part.split(group) for part in parts), strict=True):
            scores = _by_token(queries @ by_query.mT) + _by_token(keys @ by_key.mT).mT
            outputs.append(scores.baddbmm_(queries, keys.mT, beta=self.scale, alpha=self.scale).softmax(-1) @ values)
        return torch.cat(outputs).transpose(0, 1).flatten(1)


def _by_token(scores: Tensor) -> Tensor:
    """Views each token's scores by distance [H, T, 2T - 1] as its scores by the other token [H, T, T]."""
    heads, length, distances = scores.shape
    return scores.as_strided((heads, length, length), (length * distances, distances - 1, 1), length - 1)
