"""Estimates training time and memory, by counting operations and timing this machine for a moment."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from transformers import AutoConfig, AutoModel

from graftlm.core.errors import first_line
from graftlm.core.hardware import free_memory, total_memory
from graftlm.core.messages import warn
from graftlm.core.pretrained import Reference, hushed
from graftlm.core.views import sample
from graftlm.lm import families
from graftlm.lm.memory import BASE_BYTES, JUDGE_BYTES
from graftlm.methods.base import Train
from graftlm.training.objectives.cross_entropy import FACT_ROWS
from graftlm.training.plan import Plan
from graftlm.training.plan.memory import Footprint
from graftlm.training.prepare.grounding import estimate_seconds
from graftlm.training.printing import first_row
from graftlm.training.routes.examples import DRAFTS

USUAL_SOUND_FRAMES = 1500  # A tower like Whisper's takes this many for any clip.
EFFICIENCY = 0.75  # A whole model reaches this share of the speed of one matrix product.
START_SECONDS = 15  # Reading the table, and loading and saving the model.
ROUNDED_SPEED = 3  # The kernel multiplies rounded weights this many times as fast as torch does float32.
WRITING = 3  # Writing a token takes about as long as reading this many.
SHUFFLED = 0.6  # Shuffling a column changes about this share of the rows, which are then scored again.
PASSES_OF_AN_UPDATE = 10  # AdamW, clipping and new gradients read or write each trained weight this often.
LAUNCH_SECONDS = 2e-3  # Python's time for one layer's forward and backward pass. It bounds a small model on a GPU.


def estimate(plan: Plan, columns: Sequence[Mapping[str, Any]], unsupported: Mapping[str, Any] | None) -> dict[str, Any]:
    """`columns` are the encoders' descriptions. Their outputs are taken not to be cached yet.

    `unsupported` is what the check of a sample of the texts found, if there was one.
    """
    size, device = Footprint(plan), plan.device
    pretrained = [facts for facts in columns if "encoder_tokens" in facts]
    encoders = [(_encoder_size(facts["model"]), facts["encoder_tokens"]) for facts in pretrained]
    speed, bandwidth = _speeds(device, torch.float32 if size.quantize else plan.compute_dtype)
    flops = _flops(plan, size) / (ROUNDED_SPEED if size.quantize else 1)
    flops += sum(2 * parameters * tokens for parameters, tokens in encoders) + _tower_flops(plan)
    updates = _steps(plan) * (4 * size.trained * PASSES_OF_AN_UPDATE / bandwidth + 2 * size.layers * LAUNCH_SECONDS)
    memory = size.training_bytes + 4 * sum(parameters for parameters, _ in encoders)
    seconds = START_SECONDS + flops / (EFFICIENCY * speed) + updates
    if unsupported and (plan.states_facts or plan.spec.tune == "none"):
        each, grounding = estimate_seconds(plan, 1 - unsupported["share"])
        seconds, memory = seconds + grounding + each * _summary_rows(plan), memory + JUDGE_BYTES
    minutes = min(seconds / 60, plan.settings.minutes or math.inf)
    return {
        "device": str(device),
        "minutes": max(1, round(float(f"{minutes:.2g}"))),
        "seconds": round(60 * minutes),
        "memory_gb": round(memory / 1e9, 1),
        "device_memory_gb": round(total_memory(device) / 1e9, 1),
        # The estimate includes Python and the libraries, which this process has loaded already.
        "free_memory_gb": round((free_memory(device) + (0 if device.type == "cuda" else BASE_BYTES)) / 1e9, 1),
    }


def _steps(plan: Plan) -> int:
    return plan.schedule.steps * sum(isinstance(stage, Train) for stage in plan.method_spec.stages)


def _flops(plan: Plan, size: Footprint) -> float:
    """A weight costs 2 operations a token forward, 2 to pass the gradient back, and 2 more for its own."""
    read = min(1, (plan.spec.method_options.get("source_layers") or size.layers) / size.layers)
    if plan.spec.tune == "none":  # Drafts and closing texts are all the work. Each is taken to be half its limit.
        tokens = first_row(plan).source_length + WRITING * plan.spec.decoding.max_new_tokens / 2
        return (_summary_rows(plan) + DRAFTS * (plan.settings.examples != 0)) * 2 * (size.blocks + size.head) * tokens
    lengths, target = plan.train.sample_lengths(), float(plan.train.target_lengths.mean())
    source = float(lengths.mean()) - target
    forward = 2 * (size.blocks * (read * source + target) + size.head * target)
    schedule, valid = plan.schedule, sum(len(item.targets) for item in plan.valid)
    source *= 1 - plan.settings.null_share
    back = size.blocks * (size.backward * read * source + (1 if size.new else size.backward) * target)
    back = 2 * (back + size.head * target) * (2 if size.trained >= size.backward * size.blocks else 1)
    forward_in_training = 2 * (size.blocks * (read * source + target) + size.head * target)
    drawn = min(schedule.batch_size, len(lengths)) * _steps(plan)
    lower = 2 * size.blocks * (1 - size.backward) * (read * source + target)  # A row with kept states is spared this.
    trained = drawn * (forward_in_training + back) - size.states[1] * max(0, drawn - plan.samples) * lower
    searched_rows = min(len(plan.valid), FACT_ROWS) if plan.states_facts else 0
    validated = (valid + searched_rows) * _steps(plan) / schedule.validate_every
    searched = plan.spec.decoding.beams * 2 * (size.blocks + size.head) * target
    at_end = _summary_rows(plan) * ((2 + SHUFFLED * len(plan.spec.columns)) * forward + searched)
    return trained + validated * forward + at_end


def _summary_rows(plan: Plan) -> int:
    return min(len(plan.valid) or len(plan.train) or len(plan.dataset.rows), plan.summary_rows)


def _tower_flops(plan: Plan) -> float:
    """The LM's own tower runs once for each item, on several patches for each token that it gives."""
    if (perception := plan.train.preprocessor.perception) is None:
        return 0
    items = [perception.items(example.inputs) for example in sample(plan.dataset.rows, 200)]
    patch, size = getattr(getattr(plan.lm_config, "vision_config", None), "patch_size", 0), plan.spec.picture_size
    patches = size[0] * size[1] / patch**2 if size else USUAL_SOUND_FRAMES
    count = sum(map(len, items)) / len(items) * plan.dataset.sketches.distinct_inputs
    return 2 * families.shape_of(plan.lm_config).tower * patches * count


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
