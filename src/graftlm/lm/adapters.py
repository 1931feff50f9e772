"""Several LoRA grafts on one LM: each has its own modules around the same weights, and one pass can serve them all."""

import copy
import weakref
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from graftlm.lm.causal import LanguageModel

# A module of one of these names takes every token of a pass, in order. An expert takes only some.
TAKE_EVERY_TOKEN = {f"{name}_proj" for name in ("q", "k", "v", "o", "qkv", "out", "gate", "up", "down", "gate_up")}
TAKE_EVERY_TOKEN |= {"c_attn", "c_proj", "c_fc", "fc1", "fc2", "dense", "query_key_value"}
TAKE_EVERY_TOKEN |= {"dense_h_to_4h", "dense_4h_to_h"}


def with_own_modules(lm: LanguageModel) -> LanguageModel:
    """Returns a copy that has the same tensors, and to which LoRA can be added without changing `lm`."""
    shared = (*lm.parameters(), *lm.buffers(), lm.model.config, lm.text_config)
    own = copy.deepcopy(lm, {id(part): part for part in shared})
    vars(own)["base"] = lm  # It is no submodule.
    return own


def stepping_lm(lm: LanguageModel) -> LanguageModel:
    """Returns the LM whose steps can serve `lm`: the one whose weights it shares, if its adapters allow that."""
    paths = [path for path, module in lm.named_modules() if hasattr(module, "lora_A")]
    fits = all(path.rpartition(".")[2] in TAKE_EVERY_TOKEN and "expert" not in path for path in paths)
    return vars(lm).get("base", lm) if fits else lm


def low_rank(module: Any) -> tuple[Tensor, Tensor] | None:
    """Returns [R, inputs] and [R, outputs]. A module with LoRA adds `x @ first.T @ second` to its output."""
    if not hasattr(module, "lora_A") or not module.lora_B["default"].weight.any():  # It never trained.
        return None
    down, up = module.lora_A["default"].weight.detach(), module.lora_B["default"].weight.detach()
    return down, (up * module.scaling["default"]).T.contiguous()


class _Adapted(nn.Module):
    """A matrix with every graft's adapter side by side. Each token keeps only the ranks of its own."""

    def __init__(self, matrix: nn.Module, bank: "AdapterBank", parts: list[tuple[int, Tensor, Tensor]]) -> None:
        super().__init__()
        self.matrix, self.bank = matrix, bank
        _, downs, ups = zip(*parts, strict=True)
        self.down, self.up = torch.cat(downs).to(bank.base.dtype), torch.cat(ups).to(bank.base.dtype)
        self.owners = torch.cat([down.new_full((len(down),), number, dtype=torch.long) for number, down, _ in parts])

    def forward(self, inputs: Tensor) -> Tensor:
        outputs, chosen = self.matrix(inputs), self.bank.chosen
        ranks = functional.linear(inputs.to(self.down.dtype), self.down).reshape(len(chosen), -1, len(self.down))
        added = torch.where(self.owners == chosen[:, None, None], ranks, 0) @ self.up
        return outputs + added.view_as(outputs).to(outputs.dtype)


class AdapterBank:
    """The adapters of the grafts that have used an LM's static runner. `lm` applies them, as `chosen` says."""

    def __init__(self, base: LanguageModel) -> None:
        self.base = self.lm = base
        self.chosen: Tensor  # [P]: the number of each place's adapter, or 0. A step sets it.
        self._numbers, self._counter = weakref.WeakKeyDictionary[LanguageModel, int](), count(1)

    def number_of(self, lm: LanguageModel) -> int:
        """A new adapter makes `lm` a new object, which has none of the grafts that are gone."""
        if lm is not self.base and lm not in self._numbers:
            self._numbers[lm] = next(self._counter)
            parts: dict[str, list[tuple[int, Tensor, Tensor]]] = {}
            for own, number in self._numbers.items():
                for path, module in own.named_modules():
                    if pair := low_rank(module):
                        parts.setdefault(path, []).append((number, *pair))
            adapted = with_own_modules(self.base)
            for path, found in parts.items():
                adapted.set_submodule(path, _Adapted(adapted.get_submodule(path), self, found))
            vars(adapted)["bank"], self.lm = self, adapted
        return self._numbers.get(lm, 0)


def choose_adapters(lm: LanguageModel, numbers: Tensor) -> None:
    if bank := getattr(lm, "bank", None):
        bank.chosen = numbers
