"""How much work fits in one batch, by the LM's shape and the memory that is free."""

from graftlm.config.settings import Decoding
from graftlm.core.cells import Inputs
from graftlm.core.errors import ResourceError
from graftlm.core.hardware import free_memory, room_for
from graftlm.engine.backend import Backend, Runtime
from graftlm.engine.map_reduce import parts_of
from graftlm.lm.memory import BATCH_BYTES, slot_bytes
from graftlm.model.graft import LARGE

FREE_SHARE = 1 / 3  # Of the free memory. The prefill and a cache's copy when it grows need the rest.
USUAL_SLOTS = 32768  # A small LM's steps are short, so it needs many rows to repay what each step costs.
GPU_SCALE = 2  # A GPU takes this many times more slots and rows.
WEIGHTS_SHARE = 1 / 5  # Weights that take longer to read in each step need more rows to repay that.
LOGIT_COPIES = 5  # A step's log-probabilities, and what the rules and the sampler make of them.


def source_slots(runtime: Runtime, row: Inputs) -> int:
    """Returns about how many slots a row has of its own before its text."""
    model, shared = runtime.model, runtime.model.shared_slots
    if not runtime.backend.kernel:  # While torch reads the rows, each has a copy of one layer's shared slots.
        shared -= shared // model.lm.layers
    cells = ((encoder, [row[spec.name]]) for spec, encoder in model.columns.projecting if spec.name in row)
    vectors = sum(encoder.expected_vector_count(cell) or 0 for encoder, cell in cells)
    return max(1, len(model.preprocessor.source(row)[0]) - shared) + round(vectors)


def require_room_for(runtime: Runtime, row: Inputs, place: str, settings: Decoding | None) -> None:
    """Refuses a long row whose slots cannot fit, before the minutes that it would take to find that out."""
    model, kernel = runtime.model, runtime.backend.kernel
    if settings and parts_of(model, row, settings):  # It holds the slots of one part at a time.
        return
    if not model.spec.whole_tokens or (tokens := len(model.preprocessor.source(row)[0])) <= model.spec.whole_tokens:
        return
    needed = tokens * (kernel.slot_bytes if kernel else slot_bytes(model.lm, model.lm.dtype))
    if needed > (room := room_for(needed, model.device)):
        fault = f"{place}: its {tokens:,} tokens need {needed / 1e9:.1f} GB, and {room / 1e9:.1f} GB are free."
        raise ResourceError(fault, "Split the row, or use a larger machine or a smaller LM.", "out_of_memory")


class Budget:
    """A batch takes at most `room` bytes. It mostly takes no more than `usual`, beyond which it gets little faster."""

    def __init__(self, backend: Backend, fills_room: bool = False) -> None:
        lm, on_cpu = backend.lm, backend.lm.device.type == "cpu"
        self.slot = backend.kernel.slot_bytes if backend.kernel else slot_bytes(lm, lm.dtype)
        states = lm.recurrence.zeros(1) if lm.recurrence else []
        self.row = LOGIT_COPIES * 4 * lm.vocabulary_size + sum(state.nbytes for state in states)
        # It is a power of two, so that like jobs get like batches.
        self.room = 1 << (int(FREE_SHARE * free_memory(lm.device)) // 2).bit_length()
        usual: float = USUAL_SLOTS * self.slot * (1 if on_cpu else GPU_SCALE)
        if on_cpu and lm.shape.parameters >= LARGE:
            usual = WEIGHTS_SHARE * lm.weight_bytes
        self.usual = self.room if fills_room else min(self.room, int(max(usual, BATCH_BYTES)))

    def places(self, source: int, rows: int, steps: int, usual_steps: int) -> int:
        """Returns how many sequences of this size fit in a batch. One that is larger than the budget goes alone."""
        fixed, step = source * self.slot + rows * self.row, rows * self.slot
        return max(1, min(self.room // (fixed + steps * step), self.usual // (fixed + usual_steps * step)))
