"""Reading a source: the LM's own keys and values of a text become slots."""

import contextlib
import copy
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from graftlm.lm import seam
from graftlm.lm.kv_cache import SourceKV

if TYPE_CHECKING:
    from graftlm.lm.causal import LanguageModel


class KeysOnly(nn.Module):
    """Stands in for a block: runs it as far as its keys and values, and hands its input on unchanged."""

    def __init__(self, block: nn.Module, config: Any) -> None:
        super().__init__()
        # A second set of modules around the same weights, so that the LM's own block stays as it is.
        shared = [*block.parameters(), config, config.get_text_config()]
        self.block = copy.deepcopy(block, {id(item): item for item in shared})
        self.block.gradient_checkpointing = False  # type: ignore[assignment]

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:  # some models read a block's attention type from the block
            return getattr(super().__getattr__("block"), name)

    def forward(self, hidden_states: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        with contextlib.suppress(seam.KeysTaken):
            self.block(hidden_states, *arguments, **keywords)
        return hidden_states


class Prefill(nn.Module):
    """Runs the first `layers` blocks on a source. The upper layers map that one hidden state to their slots.

    The last block never runs in full, since no slot depends on its output. With `own_maps`, the upper layers'
    norms and key and value maps are trainable copies.
    """

    def __init__(self, lm: "LanguageModel", layers: int | None = None, own_maps: bool = False) -> None:
        super().__init__()
        blocks: Any = lm.blocks
        shallow = layers is not None and layers < len(blocks)
        self.depth: int = layers if layers is not None and shallow else len(blocks) - 1
        self.upper = nn.ModuleList(KeysOnly(block, lm.model.config) for block in blocks[self.depth :])
        if shallow and own_maps:
            self._copy_maps(lm)

    def forward(
        self, lm: "LanguageModel", inputs: Tensor, mask: Tensor, after: SourceKV | None = None
    ) -> SourceKV | None:
        """Slots for right-padded token ids or embeddings that follow `after`, or None when there are none."""
        if not mask.any():
            return None
        record: dict[int, tuple[Tensor, Tensor]] = {}
        call = lm.call(mask, after, record=record, keys_only_from=self.depth)
        blocks: Any = lm.blocks
        view = _with_child(lm.backbone, lm.blocks_path, nn.ModuleList([*blocks[: self.depth], *self.upper]))
        seam.run(view, inputs, call)
        keys, values = zip(*(record[layer] for layer in sorted(record)), strict=True)
        return SourceKV(
            [key.contiguous() for key in keys], [value.contiguous() for value in values], mask, call.positions
        )

    def _copy_maps(self, lm: "LanguageModel") -> None:
        """Families name these maps differently, so they are found as the weights that the slots depend on."""
        places = [
            (module, name, weight)
            for module in self.upper.modules()
            for name, weight in module.named_parameters(recurse=False)
        ]
        ids = torch.zeros(1, 2, dtype=torch.long, device=lm.device)
        with torch.enable_grad():
            source_kv = self(lm, ids, torch.ones_like(ids, dtype=torch.bool))
            total = torch.stack([slots.sum() for slots in source_kv.keys + source_kv.values]).sum()
            gradients = torch.autograd.grad(total, [weight for _, _, weight in places], allow_unused=True)
        for (module, name, weight), gradient in zip(places, gradients, strict=True):
            if gradient is not None:
                setattr(module, name, nn.Parameter(weight.detach().clone()))


def _with_child(module: nn.Module, path: str, child: nn.Module) -> nn.Module:
    """A shallow copy of `module` that has `child` at `path`."""
    name, _, rest = path.partition(".")
    view = copy.copy(module)
    view._modules = {**module._modules, name: _with_child(module.get_submodule(name), rest, child) if rest else child}
    return view
