"""Memory by arithmetic: the bytes that an LM and its work take, which all budgets and refusals go by."""

from typing import Any

import torch

from graftlm.config.settings import Rounding
from graftlm.core.errors import ResourceError
from graftlm.core.hardware import room_for
from graftlm.lm import families
from graftlm.lm.causal import LanguageModel
from graftlm.lm.dense import why_not_rounded

BASE_BYTES = 0.42e9  # Python and the libraries.
JUDGE_BYTES = 0.5e9  # The judge of English facts, with its tokenizer.
BATCH_BYTES = 0.35e9  # The caches and logits of a batch that keeps a CPU busy with a rounded LM.
ROUNDED_BYTES = {"int8": 1.02, "int4": 0.55}  # The size of a weight, with its share of the scales.
PACKED_BYTES = 0.52  # The same in bitsandbytes' 4 bits.


def weight_bytes(
    shape: families.LMShape, dtype: torch.dtype, bits: int | None = None, quantize: Rounding | None = None
) -> float:
    """A rounded LM's head is always in int8. Its embedding table stays in its file, but for the rows in use."""
    if quantize and not bits:
        return ROUNDED_BYTES[quantize] * shape.blocks + ROUNDED_BYTES["int8"] * shape.embedding
    packed = shape.blocks if bits else 0
    return dtype.itemsize * (shape.parameters - packed) + PACKED_BYTES * packed


def slot_bytes(lm: LanguageModel, dtype: torch.dtype) -> int:
    """Returns the size of one token's keys and values in all layers."""
    return dtype.itemsize * (sum(heads * (key + value) for heads, key, value in lm.slot_shapes) or lm.shape.slot)


def roundings(config: Any, device: torch.device) -> list[Rounding]:
    """Returns the rounded forms that the LM can take on the device, the most exact first."""
    return [] if why_not_rounded(config, None, device) else ["int8", "int4"]


def lighter_form(forms: dict[str, float], room: float) -> str | None:
    """Takes sizes by their flags, the best form first. One that leaves room for a batch and a judge is preferred."""
    fitting = (flags for spare in (BATCH_BYTES + JUDGE_BYTES, 0) for flags in forms if forms[flags] + spare <= room)
    return next((f"With {flags} it would take {forms[flags] / 1e9:.1f} GB." for flags in fitting), None)


def require_room(
    name: str, config: Any, device: torch.device, dtype: torch.dtype, bits: int | None, quantize: Rounding | None = None
) -> float:
    """Returns the size of the LM's weights. It refuses those that cannot fit, before they are fetched or read."""
    bits = bits or (4 if hasattr(config, "quantization_config") else None)  # It is at least that large.
    needed = weight_bytes(shape := families.shape_of(config), dtype, bits, quantize)
    if needed <= (room := room_for(needed, device)):
        return needed
    forms = {f"--quantize {form}": weight_bytes(shape, dtype, bits, form) for form in roundings(config, device)}
    fix = lighter_form(forms | {"--dtype bfloat16": weight_bytes(shape, torch.bfloat16, bits)}, room)
    raise ResourceError(
        f"{name} needs {needed / 1e9:.1f} GB for its weights, and {device} has {room / 1e9:.1f} GB free.",
        fix or "Close the programs that hold its memory, or use another --device or a larger machine.",
        "out_of_memory",
    )
