"""How large a run's model is, and how much memory training it takes. None of this loads weights."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from graftlm.core.hardware import total_memory
from graftlm.core.messages import GraftError
from graftlm.decoding.scoring import CHUNK_LOGITS
from graftlm.lm import families
from graftlm.training.plan import Plan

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


def model_size(plan: Plan) -> Size:
    config = plan.lm_config.get_text_config()
    lm, embedding = families.count_parameters(plan.lm_config)
    layers, width = config.num_hidden_layers, embedding // config.vocab_size
    tower = families.count_tower_parameters(plan.lm_config)
    blocks = lm - tower - embedding * (1 if getattr(config, "tie_word_embeddings", True) else 2)
    kv_heads = getattr(config, "num_key_value_heads", None)
    group_size = getattr(config, "num_attention_heads", 1) // kv_heads if kv_heads else 1
    has_vectors = plan.dataset.columns.projecting or plan.spec.tune == "frozen"
    new = 2 * layers * width**2 // max(1, group_size) if has_vectors else 0
    tuned = {"full": lm - tower, "lora": 16 * plan.settings.lora_rank * layers * width, "frozen": 0}[plan.spec.tune]
    if plan.method_spec.scratch_width is not None:  # A new model from scratch does the work instead of the LM.
        layers, width = 2 * plan.spec.method_options["layers"], plan.method_spec.scratch_width or width
        blocks, embedding = 14 * layers * width**2, config.vocab_size * width
        new = blocks + embedding
        return Size(lm, blocks + tuned, embedding, new, new + tuned, layers, width)
    return Size(lm, blocks, embedding, new, tuned + new, layers, width)


def weight_bytes(plan: Plan, size: Size, device: torch.device) -> float:
    copies = 3 if device.type == "cuda" else 4  # Gradients, two moments, and on a CPU also the best weights.
    packed = size.blocks if plan.spec.lm_bits else 0
    lm = plan.lm_dtype(device).itemsize * (size.lm - packed) + PACKED_BYTES * packed
    return lm + 4 * size.new + 4 * copies * size.trained


def training_bytes(plan: Plan, size: Size, device: torch.device) -> float:
    weights = weight_bytes(plan, size, device)
    longest = int(plan.train.sample_lengths().max())
    tokens = max(longest, min(plan.micro_batch_tokens(device), plan.schedule.batch_size * longest))
    kept = size.layers + KEPT_FLOATS if plan.settings.gradient_checkpointing else size.layers * KEPT_FLOATS
    logits = min(CHUNK_LOGITS, tokens * size.head // size.width)
    return BASE_BYTES + weights + plan.compute_dtype(device).itemsize * tokens * size.width * kept + 4 * 4 * logits


def check_fits(plan: Plan, device: torch.device) -> None:
    """Refuses a run whose weights and optimiser alone exceed the device's memory, before the weights are fetched."""

    def needs(plan: Plan) -> float:
        size = model_size(plan)
        share = plan.distributed.world_size if plan.settings.shard else 1
        return weight_bytes(plan, replace(size, trained=size.trained // share * plan.method_spec.trains), device)

    if (needed := needs(plan)) <= (total := total_memory(device)):
        return
    lighter: dict[str, dict[str, Any]] = {
        "--tune lora": {"tune": "lora"},
        "--tune lora --set dtype=bfloat16": {"tune": "lora", "dtype": "bfloat16"},
        "--tune lora --set lm_bits=4": {"tune": "lora", "dtype": "bfloat16", "lm_bits": 4},
    }
    trials = {flags: needs(replace(plan, spec=plan.spec.replace(**changes))) for flags, changes in lighter.items()}
    # Activations and the libraries need room too.
    fitting = next((flags for flags, size in trials.items() if size + BASE_BYTES < 0.8 * total), None)
    fix = (
        f"With {fitting} it would take {trials[fitting] / 1e9:.1f} GB"
        if fitting and not plan.dataset.base
        else "Give --lm a smaller model"
    )
    raise GraftError(
        f"{plan.spec.lm} with tune {plan.spec.tune} needs {needed / 1e9:.1f} GB for its weights and their training, "
        f"and {device} has {total / 1e9:.1f} GB. {fix}."
    )
