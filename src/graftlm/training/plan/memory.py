"""How large a run's model is, and how much memory training it takes. None of this loads weights."""

import sys
from dataclasses import replace
from typing import Any

import psutil

from graftlm.core.errors import ResourceError
from graftlm.core.hardware import free_memory, release_memory, total_memory
from graftlm.lm import families
from graftlm.search.scoring import CHUNK_LOGITS
from graftlm.training.plan.result import Plan

KEPT_FLOATS = 28  # The backward pass keeps this many times the LM's width, for each token and layer.
PACKED_BYTES = 0.52  # The size of a weight in 4 bits, with its share of the scales.
BASE_BYTES = 0.7e9  # The memory of Python, the libraries and their workspaces.
USABLE = 0.5  # Activations may take this share of the memory that is left. Logits and other programs need some too.
LEAST_ROOM, ENOUGH_ROOM = 1e8, 6e8


class Footprint:
    """`blocks`, `head`, `new` and `trained` count parameters."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.lm = plan, families.shape_of(plan.lm_config)
        config, lm, tune = plan.lm_config.get_text_config(), self.lm, plan.spec.tune
        layers, width, head = config.num_hidden_layers, lm.embedding // config.vocab_size, lm.embedding
        blocks = lm.parameters - lm.tower - head * (1 if getattr(config, "tie_word_embeddings", True) else 2)
        kv_heads = getattr(config, "num_key_value_heads", None)
        group_size = getattr(config, "num_attention_heads", 1) // kv_heads if kv_heads else 1
        has_vectors = plan.dataset.columns.projecting or tune == "frozen"
        new = 2 * layers * width**2 // max(1, group_size) if has_vectors else 0
        # This is the share of the layers that the backward pass goes through, for a token that is read.
        self.backward = min(1, (plan.tuned_layers or layers) / layers)
        whole = int(self.backward * blocks) if self.backward < 1 else lm.parameters - lm.tower
        tuned = {"full": whole, "lora": 16 * plan.settings.lora_rank * layers * width, "frozen": 0}[tune]
        if plan.method_spec.scratch_width is not None:  # A new model from scratch does the work instead of the LM.
            layers, width = 2 * plan.spec.method_options["layers"], plan.method_spec.scratch_width or width
            blocks, head = 14 * layers * width**2, config.vocab_size * width
            new, blocks, self.backward = blocks + head, blocks + tuned, 1
        self.blocks, self.head, self.new, self.trained = blocks, head, new, tuned + new
        self.layers, self.width = layers, width

    @property
    def weight_bytes(self) -> float:
        plan, device = self.plan, self.plan.device
        copies = 3 if device.type == "cuda" else 4  # Gradients, two moments, and on a CPU also the best weights.
        packed = self.blocks if plan.spec.lm_bits else 0
        share = plan.distributed.world_size if plan.settings.shard or plan.loads_on_host else 1
        elsewhere = self.blocks - self.blocks // share if plan.loads_on_host and device.type != "cpu" else 0
        lm = plan.lm_dtype.itemsize * (self.lm.parameters - packed - elsewhere) + PACKED_BYTES * packed
        trained = self.trained // share if plan.method_spec.trains else 0
        return lm + 4 * self.new + 4 * copies * trained

    @property
    def token_bytes(self) -> float:
        """What a pass keeps for each token. Learned vectors enter every layer, so a target's tokens then keep all."""
        layers = self.layers * ((1 + self.backward) / 2 if self.new else self.backward)
        kept = layers + KEPT_FLOATS if self.plan.gradient_checkpointing else layers * KEPT_FLOATS
        return self.plan.compute_dtype.itemsize * self.width * kept

    @property
    def training_bytes(self) -> float:
        longest = int(self.plan.train.sample_lengths().max())
        tokens = max(longest, min(self.plan.micro_batch_tokens, self.plan.schedule.batch_size * longest))
        logits = min(CHUNK_LOGITS, tokens * self.head // self.width)
        return BASE_BYTES + self.weight_bytes + tokens * self.token_bytes + 4 * 4 * logits


def _free_bytes(plan: Plan, needed: float) -> int:
    """Returns the least free memory of all the processes."""
    if needed > free_memory(plan.device):  # An earlier run's model may still wait for a garbage collection.
        release_memory(plan.device)
    return min(plan.distributed.all_gather(lambda: free_memory(plan.device)))


def fit_memory(plan: Plan) -> Plan:
    """This ends `make_plan`. It makes the passes as small as the free memory needs, which changes no update."""
    if plan.settings.micro_batch_tokens or not plan.method_spec.trains:
        return plan
    weights = (size := Footprint(plan)).weight_bytes
    room, longest = USABLE * (_free_bytes(plan, weights) - weights), int(plan.train.sample_lengths().max())
    is_open = "gradient_checkpointing" not in plan.settings.model_fields_set
    is_short = longest * size.token_bytes > max(room, LEAST_ROOM)
    if is_open and is_short and size.lm.has_gradient_checkpointing:
        choice = "Memory is short, so activations are computed again instead of kept. That takes a third longer."
        plan = replace(plan, gradient_checkpointing=True, choices=(*plan.choices, choice))
    if plan.device.type == "cpu":  # Larger passes would hardly make it faster.
        room = min(room, max(ENOUGH_ROOM, 0.75 * weights))
    return replace(plan, fitting_tokens=max(1, int(max(room, LEAST_ROOM) / Footprint(plan).token_bytes)))


def check_fits(plan: Plan) -> None:
    """Refuses a run whose weights and optimiser alone exceed the free memory, before the weights are fetched."""

    def needs(**changes: Any) -> float:
        return Footprint(replace(plan, spec=plan.spec.replace(**changes))).weight_bytes

    def measure_room() -> int:
        # A system that swaps moves other programs out of the way. macOS and Windows grow their swap files at need.
        swaps = device.type != "cuda" and (sys.platform != "linux" or psutil.swap_memory().total)
        return total_memory(device) if swaps else free

    device, needed = plan.device, needs()
    free = _free_bytes(plan, needed)
    if needed <= (room := min(plan.distributed.all_gather(measure_room))):
        return
    lighter = {
        "--tune lora": needs(tune="lora"),
        "--tune lora --set dtype=bfloat16": needs(tune="lora", dtype="bfloat16"),
        "--tune lora --set lm_bits=4": needs(tune="lora", dtype="bfloat16", lm_bits=4),
    }
    # Activations and the libraries need room too.
    fitting = next((flags for flags, size in lighter.items() if size + BASE_BYTES < 0.8 * room), None)
    fix = "Give --lm a smaller model."
    if fitting and not plan.dataset.base:
        fix = f"With {fitting} it would take {lighter[fitting] / 1e9:.1f} GB."
    if needed <= total_memory(device):
        fix += " Or close the programs that hold the rest of its memory."
    raise ResourceError(
        f"{plan.spec.lm} with tune {plan.spec.tune} needs {needed / 1e9:.1f} GB for its weights and their training, "
        f"and {device} has {room / 1e9:.1f} GB free.",
        fix,
    )
