"""Context-Attn (Ziegler et al. 2019): a new cross-attention after the self-attention of each pretrained block."""

from typing import Literal

from torch import Tensor, nn

from graftlm.core.encoded import Encoded, joined, pad_ids
from graftlm.core.errors import SettingError
from graftlm.lm import families
from graftlm.lm.attention import KV
from graftlm.lm.causal import LanguageModel
from graftlm.lm.kv_cache import Activations, SourceKV
from graftlm.methods.base import InputSpec, MethodSpec, methods
from graftlm.methods.options import EncoderOptions
from graftlm.research.methods.copying import WithEncoder
from graftlm.research.methods.transformer import Attention, head_count
from graftlm.search.interface import Source


class Cross(nn.Module):
    """One layer's cross-attention. If given the block's `mlp_norm`, it uses that, and the MLP gets the new norm."""

    def __init__(self, width: int, source_width: int, mlp_norm: nn.Module | None) -> None:
        super().__init__()
        self.attention = Attention(width, head_count(width, None), source_width)
        self.norm = nn.LayerNorm(width) if mlp_norm is None else families.fresh_norm(mlp_norm, width)
        self._mlp_norm = [mlp_norm]  # The list keeps the LM's norm from becoming a submodule of this one.
        for linear in (self.attention.query, self.attention.key_value, self.attention.output):
            nn.init.normal_(linear.weight, std=0.004 if linear is self.attention.output else 0.02)
            nn.init.zeros_(linear.bias)
        if mlp_norm is not None:
            mlp_norm.register_forward_hook(lambda _, inputs, output: self._normed(inputs[0]).to(output.dtype))

    def _normed(self, hidden: Tensor) -> Tensor:
        return self.norm(hidden.to(self.attention.query.weight.dtype))

    def forward(self, hidden: Tensor, slots: KV, activations: Activations) -> Tensor:
        # Calling `forward` directly bypasses the hook that replaces the pretrained norm's output.
        normed = self._normed(hidden) if self._mlp_norm[0] is None else self._mlp_norm[0].forward(hidden)
        return self.attention(normed, slots, activations)


@methods.register("context-attn")
class ContextAttention(WithEncoder):
    class Options(EncoderOptions):
        text_encoder: Literal["lm", "new"] = "new"
        wiring: Literal["fair", "reference"] = "fair"
        """With "reference", the cross-attention takes the MLP's pretrained norm, as in the authors' code."""

    @classmethod
    def method_spec(cls, options: Options) -> MethodSpec:
        return options.method_spec(seam=True, hooks=True, alters_lm=options.wiring == "reference")

    def __init__(self, lm: LanguageModel, options: Options, input_spec: InputSpec) -> None:
        super().__init__(lm, options, input_spec)
        norms = [families.mlp_norm(block) if options.wiring == "reference" else None for block in lm.blocks]
        if options.wiring == "reference" and None in norms:
            fault = f"The blocks of {lm.reference.name} have no norm of their own before the MLP."
            raise SettingError(fault, "Drop wiring=reference, which takes that norm.")
        self.source_norm = nn.LayerNorm(lm.width)
        self.crosses = nn.ModuleList(Cross(lm.text_config.hidden_size, lm.width, norm) for norm in norms)
        lm.add_hooks()

    def encode_source(self, source: Source) -> SourceKV:
        encoded = self.vectors(source)
        if self.input_spec.has_text and not self.encoder:
            ids, mask = pad_ids(source.ids, self.lm.device)
            read = self.lm(ids, mask).to(self.source_norm.weight.dtype)
            encoded = joined(Encoded.pad(read.split(mask.sum(1).tolist())), encoded)
        assert encoded is not None
        states = self.source_norm(encoded.states)
        slots = [cross.get_submodule("attention").project(states) for cross in self.crosses]  # type: ignore[operator]
        return SourceKV.unplaced(slots, encoded.mask, cross=lambda layer, *rest: self.crosses[layer](*rest))

    def by_depth(self) -> list[tuple[nn.Module, int]]:
        return [*super().by_depth(), *((cross, layer) for layer, cross in enumerate(self.crosses))]
