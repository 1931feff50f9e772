"""The LM's states for the text so far, as the input of a new decoder."""

from typing import Literal

import torch
from torch import Tensor, nn

from graftlm.core.encoded import Encoded
from graftlm.decoding.interface import Source, Targets
from graftlm.layers.memory import Seen
from graftlm.layers.mixing import LayerMix
from graftlm.layers.transformer import sinusoids
from graftlm.lm import hooks
from graftlm.lm.causal import LanguageModel
from graftlm.lm.continuation import Continuation, Embedded, SeamContinuation
from graftlm.methods.running import Embed, target_states, teacher_ids


class Representation(nn.Module):
    """Its form is the LM's output (top), or a mix of its layers: normalised (elmo), or as they are (raw)."""

    def __init__(self, lm: LanguageModel, form: Literal["top", "elmo", "raw"], width: int, dropout: float) -> None:
        super().__init__()
        self.lm, self.form = lm, form
        self.embed: Embed = lambda ids: lm.embed(ids)
        self.mix = None if form == "top" else LayerMix(lm.layers + 1, elmo=form == "elmo")
        own_width = lm.width if form == "top" else lm.text_config.hidden_size
        self.projection = nn.Identity() if own_width == width else nn.Linear(own_width, width, bias=False)
        self.dropout = nn.Dropout(dropout)
        if self.mix:
            hooks.tap_blocks(lm)

    def forward(self, source: Source, targets: Targets) -> Tensor:
        """[N, T, width]."""
        ids, mask = teacher_ids(source.openings, targets, self.lm.device)
        seen = Seen()
        states = self.lm(self.embed(ids), mask, None, seen)
        states = target_states(self.mix(seen.layers()[0]) if self.mix else states, mask, targets)
        return self._finish(Encoded.pad(states.split([len(row) for row in targets.ids])).states, 0)

    def start(self, source: Source, steps: int) -> Continuation:
        first = self.embed(torch.tensor(source.openings, device=self.lm.device))
        return Embedded(SeamContinuation(self.lm, None, first, steps), self.embed)

    def latest(self, rows: Continuation, position: int) -> Tensor:
        """[N, 1, width]."""
        return self._finish(self.mix(rows.seen.layers()[:, -1:]) if self.mix else rows.hidden[:, None], position)

    def _finish(self, states: Tensor, start: int) -> Tensor:
        states = self.projection(states)
        return self.dropout(states if self.form == "raw" else states + sinusoids(start, states.shape[1], states))
