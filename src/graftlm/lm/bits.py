"""An LM whose matrices are kept in 4 bits, as in QLoRA (Dettmers et al. 2023), through bitsandbytes."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from graftlm.errors import GraftError


def four_bit_options(config: Any, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """For `from_pretrained`. Some LMs are published in 4 bits already."""
    from transformers import BitsAndBytesConfig

    if find_spec("bitsandbytes") is None:
        raise GraftError("An LM in 4 bits needs bitsandbytes. Run `pip install bitsandbytes`.")
    bits = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    return {"device_map": {"": device}} | (
        {} if hasattr(config, "quantization_config") else {"quantization_config": bits}
    )


def keep_trainable(model: nn.Module) -> None:
    """On some CPUs, a first pass without gradients would repack the matrices into a form that passes none back."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False
