"""Adds LoRA to an LM's text decoder, and finds the weights that it adds to."""

import logging
import math
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from graftlm.core.errors import SettingError, first_line
from graftlm.core.extras import hidden

# Mamba's mixer multiplies by these matrices without calling their modules.
_NEVER_CALLED = ("mixer.out_proj", "mixer.dt_proj")
SCALING = 2  # As a power of two, it gives the same bits wherever it is applied.


@cache
def import_bitsandbytes() -> bool:
    """Returns whether it is installed. On some CPUs, a plain import would fetch a kernel from the Hub."""
    if find_spec("bitsandbytes") is None:
        return False
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    with hidden("kernels"):
        return bool(import_module("bitsandbytes"))


class LoraLinear(nn.Module):
    """A matrix with LoRA beside it. It has the names, the initial values and the results of peft's layer."""

    def __init__(self, base_layer: Any, rank: int, device: torch.device) -> None:
        super().__init__()
        self.base_layer, self.is_enabled, self.scaling = base_layer, True, {"default": SCALING}
        self.is_transposed = isinstance(base_layer, Conv1D)
        sizes = base_layer.weight.shape if self.is_transposed else (base_layer.in_features, base_layer.out_features)
        self.in_features, self.out_features = sizes
        down, up = nn.Linear(self.in_features, rank, bias=False), nn.Linear(rank, self.out_features, bias=False)
        nn.init.kaiming_uniform_(down.weight, a=math.sqrt(5))  # peft draws it twice, and a seed must give its values.
        nn.init.zeros_(up.weight)
        if (dtype := base_layer.weight.dtype) in (torch.float16, torch.bfloat16):
            down.to(dtype).float()
        self.lora_A: Any = nn.ModuleDict({"default": down.to(device)})
        self.lora_B: Any = nn.ModuleDict({"default": up.to(device)})
        self.train(base_layer.training)

    @property
    def weight(self) -> Tensor:
        return self.base_layer.weight

    @property
    def bias(self) -> Tensor | None:
        return self.base_layer.bias

    def enable_adapters(self, enabled: bool) -> None:
        self.is_enabled = enabled
        self.lora_A.requires_grad_(enabled)
        self.lora_B.requires_grad_(enabled)

    def get_delta_weight(self, adapter: str) -> Tensor:
        delta = (self.lora_B[adapter].weight @ self.lora_A[adapter].weight).mul_(SCALING)
        return delta.T if self.is_transposed else delta

    def forward(self, inputs: Tensor) -> Tensor:
        outputs, down, up = self.base_layer(inputs), self.lora_A["default"], self.lora_B["default"]
        if not self.is_enabled:
            return outputs
        return (outputs + up(down(inputs.to(down.weight.dtype)) * SCALING)).to(outputs.dtype)


def add_lora(model: Any, decoder: nn.Module, name: str, rank: int, with_experts: bool, on_mixers: bool) -> None:
    """Adapts the matrices of `decoder`, which is part of `model`. Fused experts in 4 bits cannot be adapted."""
    inside, head = set(decoder.modules()), model.get_output_embeddings()
    modules = {path: module for path, module in model.named_modules() if module in inside and module is not head}
    # In Granite and Falcon-H1, that mixer has another path. peft refuses its last matrix in the latter.
    on_mixers &= model.config.model_type != "falcon_h1"
    skipped = _NEVER_CALLED if on_mixers else (*_NEVER_CALLED, "mamba.out_proj")
    linear = {
        path: module
        for path, module in modules.items()
        # Some routers are linear layers that return their choice of experts.
        if isinstance(module, nn.Linear | Conv1D)
        and "Router" not in type(module).__name__
        and not path.endswith(skipped)
    }
    experts = [
        f"{path}.{key}"
        for path, module in modules.items()
        if with_experts and type(module).__name__.endswith("Experts")
        for key, weight in module.named_parameters(recurse=False)
        if weight.dim() == 3 and weight.is_floating_point()
    ]
    if experts or getattr(model, "hf_quantizer", None):
        return add_with_peft(model, linear, experts, name, rank)
    for path, module in linear.items():
        model.set_submodule(path, LoraLinear(module, rank, model.get_input_embeddings().weight.device))


def add_with_peft(model: Any, linear: dict[str, nn.Module], experts: list[str], name: str, rank: int) -> None:
    """peft also adapts fused experts and quantised matrices, but importing it takes over a second."""
    import_bitsandbytes()  # peft would do that itself.
    from peft import LoraConfig, inject_adapter_in_model

    transposed = any(isinstance(module, Conv1D) for module in linear.values())
    config = LoraConfig(
        r=rank,
        lora_alpha=SCALING * rank,
        target_modules=list(linear),
        target_parameters=experts,
        fan_in_fan_out=transposed,
    )
    try:
        inject_adapter_in_model(config, model)
    except ValueError as error:
        raise SettingError(
            f"LoRA cannot be added to {name}: {first_line(error)}", "Use --tune full or frozen."
        ) from error
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()


def untrained_adapters(model: nn.Module) -> list[Any]:
    """Returns the LoRA layers that add nothing yet."""
    layers: list[Any] = [module for module in model.modules() if hasattr(module, "lora_B")]
    return [layer for layer in layers if not layer.lora_B["default"].weight.any()]


def plain_state(model: nn.Module) -> dict[str, Tensor]:
    """Returns the weights other than LoRA's, under the names that they have without it."""
    state = model.state_dict(keep_vars=True)
    return {name.replace(".base_layer", ""): weight for name, weight in state.items() if ".lora_" not in name}


def adapters_by_weight(model: nn.Module) -> dict[str, Any]:
    """Returns each LoRA layer under the name that `plain_state` gives the weight which it adds to."""
    return {
        f"{path.replace('.base_layer', '')}.{getattr(module, 'parameter_name', 'weight')}": module
        for path, module in model.named_modules()
        if hasattr(module, "lora_A")
    }
