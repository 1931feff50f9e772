"""Context-Attn (Ziegler et al. 2019): a new cross-attention after the self-attention of each pretrained block."""

from typing import Literal

import torch
from torch import Tensor, nn

from graftlm.core.encoded import Encoded, joined, pad_ids
from graftlm.core.errors import GraftError
from graftlm.decoding.interface import Prediction, Source, Targets
from graftlm.lm import families, hooks
from graftlm.lm.attention import KV
from graftlm.lm.causal import LanguageModel
from graftlm.lm.kv_cache import Activations, SourceKV, Watch
from graftlm.methods.base import Layout, MethodSpec, methods
from graftlm.methods.modules.copying import Copying
from graftlm.methods.modules.lm_decoder import HeadState, predict_after, start_after
from graftlm.methods.modules.new_encoder import EncoderOptions, NewEncoder
from graftlm.methods.modules.transformer import Attention, head_count


class Cross(nn.Module):
    """With `taken`, it uses that pretrained norm of the MLP, and the MLP gets the new one."""

    def __init__(self, width: int, source_width: int, taken: nn.Module | None) -> None:
        super().__init__()
        self.attention = Attention(width, head_count(width, None), source_width)
        self.norm = nn.LayerNorm(width) if taken is None else families.fresh_norm(taken, width)
        self._taken = [taken]  # no submodule: it stays the LM's
        for linear in (self.attention.query, self.attention.key_value, self.attention.output):
            nn.init.normal_(linear.weight, std=0.004 if linear is self.attention.output else 0.02)
            nn.init.zeros_(linear.bias)
        if taken is not None:
            taken.register_forward_hook(lambda _, inputs, output: self._normed(inputs[0]).to(output.dtype))

    def _normed(self, hidden: Tensor) -> Tensor:
        return self.norm(hidden.to(self.attention.query.weight.dtype))

    def forward(self, hidden: Tensor, slots: KV, activations: Activations) -> Tensor:
        taken = self._taken[0]
        # Called directly, the pretrained norm's `forward` passes by the hook that replaces it.
        return self.attention(self._normed(hidden) if taken is None else taken.forward(hidden), slots, activations)


@methods.register("context-attn")
class ContextAttention(Copying):
    class Options(EncoderOptions):
        text_encoder: Literal["lm", "new"] = "new"
        wiring: Literal["fair", "reference"] = "fair"
        """With "reference", the cross-attention takes the MLP's pretrained norm, as in the authors' code."""

    @classmethod
    def method_spec(cls, options: Options) -> MethodSpec:
        return cls.with_copying(options, seam=True, alters_lm=options.wiring == "reference")

    def __init__(self, lm: LanguageModel, options: Options, layout: Layout) -> None:
        super().__init__(lm, options, layout, lm.width)
        norms = [families.mlp_norm(block) if options.wiring == "reference" else None for block in lm.blocks]
        if options.wiring == "reference" and None in norms:
            raise GraftError(
                f"The blocks of {lm.reference.name} have no norm of their own before the MLP, which the reference "
                "wiring takes. Drop wiring=reference."
            )
        self.encoder = NewEncoder(lm, options) if layout.has_text and options.text_encoder == "new" else None
        self.source_norm = nn.LayerNorm(lm.width)
        self.crosses = nn.ModuleList(Cross(lm.text_config.hidden_size, lm.width, norm) for norm in norms)
        hooks.allow_cross_attention(lm)

    def encode_source(self, source: Source) -> SourceKV:
        text = None
        if self.encoder:
            text = self.encoder(self.lm, source)
        elif self.layout.has_text:
            ids, mask = pad_ids(source.ids, self.lm.device)
            text = Encoded.pad(self.lm(ids, mask).to(self.source_norm.weight.dtype).split(mask.sum(1).tolist()))
        encoded = joined(text, source.vectors)
        assert encoded is not None
        states = self.source_norm(encoded.states)
        slots = [cross.get_submodule("attention").project(states) for cross in self.crosses]  # type: ignore[operator]
        return SourceKV.unplaced(slots, encoded.mask, cross=lambda layer, *rest: self.crosses[layer](*rest))

    def predict_own(self, source: Source, targets: Targets, watch: Watch) -> Prediction:
        return predict_after(self.lm, self.encode_source(source), source.openings, targets, watch)

    def start_own(self, source: Source, steps: int, watch: Watch) -> HeadState:
        return start_after(self.lm, self.encode_source(source), source.openings, source, steps, watch)

    def by_depth(self) -> list[tuple[torch.nn.Module, int]]:
        return [*super().by_depth(), *((cross, layer) for layer, cross in enumerate(self.crosses))]
