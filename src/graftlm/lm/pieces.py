"""Reading a row of any length. The LM reads it in pieces, and the keys and values of them all become its slots.

A long row has three parts:

- The head is the instruction, the examples and the row's first few tokens. It tells each piece what to look for, and
  keeps it from making an attention sink of its own. If it held half a sentence, every piece would seem to complete it.
- Each piece sees only the head and itself, so the cost grows linearly. The pieces overlap in their positions, which
  are spread evenly over those of a row that is read whole. That keeps their order. With the same positions for all, as
  in Ratner et al.'s parallel context windows, the LM would see as many last sentences as there are pieces. If they are
  packed twice as densely, an untuned LM starts to overlook the request.
- The tail is the row's last few tokens and the request. Like the text after it, it sees every piece.
"""

import math
import random
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from graftlm.core.encoded import pad_ids
from graftlm.lm.causal import LanguageModel
from graftlm.lm.incremental import Prefill
from graftlm.lm.kv_cache import SourceKV

# These are shares of the longest row that is read whole.
PIECE, HEAD, TAIL = 1 / 4, 1 / 2048, 1 / 32
SLACK = 1 / 32  # A piece ends up to this much earlier, if a sentence does.


class Piece(NamedTuple):
    start: int
    end: int
    position: int  # That of its first token.


@dataclass(frozen=True)
class Pieces:
    """How a long row is read. The head is what precedes the first piece, and the tail is what follows the last."""

    parts: Sequence[Piece]
    shift: int  # A token of the tail or of the text has a position that is this much lower than its index.
    learned: Collection[int] = ()  # The pieces that gradients flow through.

    @classmethod
    def of(cls, lines: range, whole: int, ends_sentence: Callable[[int], bool]) -> Self | None:
        """Divides the tokens at `lines` so that they take `whole` positions, unless they fit as they are."""
        if (shift := len(lines) - max(whole, 2)) <= 0:
            return None

        def snapped(end: int) -> int:
            return next((at for at in range(end, end - int(SLACK * whole), -1) if ends_sentence(at - 1)), end)

        head, tail = lines.start + math.ceil(HEAD * whole), snapped(lines.stop - int(TAIL * whole))
        count = math.ceil((tail - head) / max(1, int(PIECE * whole)))
        ends = [head, *(snapped(head + (tail - head) * part // count) for part in range(1, count)), tail]
        overlap = shift / max(1, ends[-2] - head)  # Each token before a piece moves it back by this much.
        parts = [
            Piece(start, end, min(start - round(overlap * (start - head)), tail - shift - (end - start)))
            for start, end in pairwise(ends)
        ]
        return cls(parts, shift)

    @property
    def head(self) -> int:
        return self.parts[0].start

    @property
    def tail(self) -> int:
        return self.parts[-1].end

    def learning(self, tokens: int, rng: random.Random) -> Self:
        """Draws as many pieces for gradients as fit in `tokens`, and at least one."""
        count = tokens // max(part.end - part.start for part in self.parts)
        return replace(self, learned=rng.sample(range(len(self.parts)), min(max(1, count), len(self.parts))))


def read_in_pieces(
    lm: LanguageModel, reader: Prefill, rows: Sequence[Sequence[int]], layouts: Sequence[Pieces | None]
) -> SourceKV | None:
    """Returns the slots of rows of which some are long. Each is read by itself."""
    read = [_read_row(lm, reader, ids, pieces) for ids, pieces in zip(rows, layouts, strict=True)]
    like = next(filter(None, read))
    return like if len(read) == 1 else _stacked([each or _emptied(like) for each in read])


def _read_row(lm: LanguageModel, reader: Prefill, ids: Sequence[int], pieces: Pieces | None) -> SourceKV | None:
    def read(start: int, end: int, after: SourceKV | None) -> SourceKV | None:
        own = reader(lm, *pad_ids([ids[start:end]], lm.device), after, count=end - start)
        # Under autocast, rotating has turned the keys into float32 again.
        return own and replace(own, keys=[keys.to(own.values[0].dtype) for keys in own.keys])

    if pieces is None:
        return read(0, len(ids), None)
    parts = [head := read(0, pieces.head, None)]
    for index, (start, end, position) in enumerate(pieces.parts):
        with torch.set_grad_enabled(torch.is_grad_enabled() and index in pieces.learned):
            parts.append(read(start, end, head and replace(head, positions=head.positions + position - pieces.head)))
    del head
    # Once the keys are made, positions serve only sliding windows, which go by the order in the row.
    body = replace(_merged(parts), positions=torch.arange(pieces.tail, device=lm.device)[None] - pieces.shift)
    return _merged([body, read(pieces.tail, len(ids), body)])


def _merged(parts: list[SourceKV | None]) -> SourceKV:
    """Joins one example's slots, and empties `parts` layer by layer, so that no slot is held twice."""
    some = [part for part in parts if part]
    if torch.is_grad_enabled():  # Gradient checkpointing reads them again.
        some = [replace(part, keys=list(part.keys), values=list(part.values)) for part in some]
    parts.clear()

    def layers(lists: Sequence[list[Tensor]]) -> list[Tensor]:
        return [torch.cat([each.pop(0) for each in lists], 2) for _ in range(len(lists[0]))]

    return SourceKV(
        layers([part.keys for part in some]),
        layers([part.values for part in some]),
        torch.cat([part.mask for part in some], 1),
        torch.cat([part.positions for part in some], 1),
        mixer_inputs=[torch.cat(each, 1) for each in zip(*(part.mixer_inputs for part in some), strict=True)],
    )


def _emptied(like: SourceKV) -> SourceKV:
    keys, values = ([layer[:, :, :0] for layer in part] for part in (like.keys, like.values))
    inputs = [layer[:, :0] for layer in like.mixer_inputs]
    return SourceKV(keys, values, like.mask[:, :0], like.positions[:, :0], mixer_inputs=inputs)


def _stacked(examples: Sequence[SourceKV]) -> SourceKV:
    """Makes a batch of single examples, padded on the right."""
    size = max(each.mask.shape[1] for each in examples)

    def stack(tensors: Sequence[Tensor], axis: int) -> Tensor:
        return torch.cat([functional.pad(x, (0, 0) * (x.ndim - 1 - axis) + (0, size - x.shape[axis])) for x in tensors])

    def layers(name: str, axis: int) -> list[Tensor]:
        return [stack(layer, axis) for layer in zip(*(getattr(each, name) for each in examples), strict=True)]

    mask, positions = stack([each.mask for each in examples], 1), stack([each.positions for each in examples], 1)
    return SourceKV(layers("keys", 2), layers("values", 2), mask, positions, mixer_inputs=layers("mixer_inputs", 1))
