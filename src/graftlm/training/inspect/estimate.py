"""Estimates training time and memory, by counting operations and timing this machine for a moment."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from transformers import AutoConfig, AutoModel

from graftlm.core.messages import first_line, warn
from graftlm.core.pretrained import Reference, hushed
from graftlm.decoding.scoring import CHUNK_LOGITS
from graftlm.lm import families
from graftlm.methods.base import Train
from graftlm.training.plan import Plan

EFFICIENCY = 0.7  # A whole model reaches this share of the speed of one matrix product.
PASSES_OF_AN_UPDATE = 10  # AdamW, clipping and new gradients read or write each trained weight this often.
LAUNCH_SECONDS = 2e-3  # Python's time for one layer's forward and backward pass. It bounds a small model on a GPU.
KEPT_FLOATS = 28  # The backward pass keeps this many times the LM's width, for each token and layer.
PACKED_BYTES = 0.52  # The size of a weight in 4 bits, with its share of the scales.
BASE_BYTES = 0.7e9  # The memory of Python, the libraries and their workspaces.


@dataclass(frozen=True)
class Size:
    """A model's shape. All fields but `layers` and `width` count parameters."""

    lm: int
    blocks: int
    head: int
    new: int
    trained: int
    layers: int
    width: int


def estimate(plan: Plan, columns: Sequence[Mapping[str, Any]], device: torch.device) -> dict[str, Any]:
    """`columns` are the encoders' descriptions. Their outputs are taken not to be cached yet."""
    size = _size(plan)
    pretrained = [facts for facts in columns if "encoder_tokens" in facts]
    encoders = [(_encoder_size(facts["model"]), facts["encoder_tokens"]) for facts in pretrained]
    speed, bandwidth = _speeds(device, plan.compute_dtype(device))
    flops = _flops(plan, size) + sum(2 * parameters * tokens for parameters, tokens in encoders)
    updates = _steps(plan) * (4 * size.trained * PASSES_OF_AN_UPDATE / bandwidth + 2 * size.layers * LAUNCH_SECONDS)
    memory = _memory(plan, size, device) + 4 * sum(parameters for parameters, _ in encoders)
    total = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total
    return {
        "device": str(device),
        "minutes": max(1, round(float(f"{(flops / (EFFICIENCY * speed) + updates) / 60:.2g}"))),
        "memory_gb": round(memory / 1e9, 1),
        "device_memory_gb": round(total / 1e9, 1),
    }


def _size(plan: Plan) -> Size:
    config = plan.lm_config.get_text_config()
    lm, embedding = families.count_parameters(plan.lm_config)
    layers, width = config.num_hidden_layers, embedding // config.vocab_size
    blocks = lm - embedding * (1 if getattr(config, "tie_word_embeddings", True) else 2)
    kv_heads = getattr(config, "num_key_value_heads", None)
    group_size = getattr(config, "num_attention_heads", 1) // kv_heads if kv_heads else 1
    has_vectors = plan.dataset.columns.projecting or plan.spec.tune == "frozen"
    new = 2 * layers * width**2 // max(1, group_size) if has_vectors else 0
    tuned = {"full": lm, "lora": 16 * plan.settings.lora_rank * layers * width, "frozen": 0}[plan.spec.tune]
    if plan.method_spec.scratch_width is not None:  # A new model from scratch does the work instead of the LM.
        layers, width = 2 * plan.spec.method_options["layers"], plan.method_spec.scratch_width or width
        blocks, embedding = 14 * layers * width**2, config.vocab_size * width
        new = blocks + embedding
        return Size(lm, blocks + tuned, embedding, new, new + tuned, layers, width)
    return Size(lm, blocks, embedding, new, tuned + new, layers, width)


def _steps(plan: Plan) -> int:
    return plan.schedule.steps * sum(isinstance(stage, Train) for stage in plan.method_spec.stages)


def _flops(plan: Plan, size: Size) -> float:
    """A weight costs 2 operations a token forward, 2 to pass the gradient back, and 2 more for its own."""
    read = min(1, (plan.spec.method_options.get("source_layers") or size.layers) / size.layers)
    lengths, target = plan.train.sample_lengths(), float(plan.train.target_lengths.mean())
    source = float(lengths.mean()) - target
    forward = 2 * (size.blocks * (read * source + target) + size.head * target)
    schedule, valid = plan.schedule, sum(len(item.targets) for item in plan.valid)
    trained = min(schedule.batch_size, len(lengths)) * _steps(plan) * (3 if size.trained >= size.blocks else 2)
    validated = valid * _steps(plan) / schedule.validate_every
    passes = 1 + len(plan.spec.columns) + 2 * plan.spec.decoding.beams
    scored_at_end = min(valid or len(lengths), plan.settings.summary_rows) * passes
    return forward * (trained + validated + scored_at_end)


def _memory(plan: Plan, size: Size, device: torch.device) -> float:
    copies = 3 if device.type == "cuda" else 4  # Gradients, two moments, and on a CPU also the best weights.
    packed = size.blocks if plan.spec.lm_bits else 0
    lm = plan.lm_dtype(device).itemsize * (size.lm - packed) + PACKED_BYTES * packed
    weights = lm + 4 * size.new + 4 * copies * size.trained
    longest = int(plan.train.sample_lengths().max())
    tokens = max(longest, min(plan.micro_batch_tokens(device), plan.schedule.batch_size * longest))
    kept = size.layers + KEPT_FLOATS if plan.settings.gradient_checkpointing else size.layers * KEPT_FLOATS
    logits = min(CHUNK_LOGITS, tokens * size.head // size.width)
    return BASE_BYTES + weights + plan.compute_dtype(device).itemsize * tokens * size.width * kept + 4 * 4 * logits


def _encoder_size(name: str) -> int:
    """Returns how many parameters a pretrained encoder runs, or 0 if that cannot be found out."""
    try:
        config = Reference(name).load(AutoConfig)
        with torch.device("meta"), hushed():
            model = AutoModel.from_config(getattr(config, "vision_config", config))
    except ValueError as error:
        warn(f"The estimate leaves out an encoder. {first_line(error)}")
        return 0
    model = model.get_encoder() if getattr(config, "is_encoder_decoder", False) else model
    return model.num_parameters(exclude_embeddings=True)


def _speeds(device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    """Measures the operations a second in matrix products, and the bytes a second in memory."""
    side = 4096 if device.type == "cuda" else 768
    matrix, block = torch.ones(side, side, dtype=dtype, device=device), torch.ones(1 << 24, device=device)
    return 2 * side**3 / _seconds(lambda: matrix @ matrix), 8 * len(block) / _seconds(lambda: block.add_(1))


def _seconds(operation: Callable[[], torch.Tensor]) -> float:
    times = []
    for _ in range(8):
        start = time.perf_counter()
        operation().flatten()[0].item()  # Reading a value waits for the device.
        times.append(time.perf_counter() - start)
    return min(times)
