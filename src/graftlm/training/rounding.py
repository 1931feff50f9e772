"""Chooses the form in which a large LM will run on a CPU, by its loss on validation rows."""

import math
import random
from itertools import accumulate

from graftlm.config.settings import Rounding
from graftlm.core.errors import ResourceError
from graftlm.core.messages import note
from graftlm.engine.backend import Runtime
from graftlm.lm.memory import require_room
from graftlm.model.graft import Graft
from graftlm.model.preprocessor import TokenizedExample
from graftlm.training.clock import Deadline
from graftlm.training.objectives.cross_entropy import validation_loss
from graftlm.training.plan import Plan

FASTEST_FIRST: tuple[Rounding, ...] = ("int4", "int8")
TOLERATED = 0.01  # A form may raise the loss by this share.
JUDGED_TOKENS = 4096  # Rows are taken until they have this many, since the unrounded LM is slow.


def choose_rounding(model: Graft, plan: Plan, valid: list[TokenizedExample], deadline: Deadline) -> str:
    """Gives the spec the fastest form that is true enough, and returns the reason. For none, see `unrounded`."""
    lm, distributed = model.lm, plan.distributed
    if plan.settings.quantize != "auto":
        return "it was asked for in training"
    if plan.spec.tune == "none":
        return "it is large, and int4 is tried only after tuning"
    if deadline or not valid:
        lack = "time" if deadline else "validation row"
        return f"it was trained in that form, and there was no {lack} to try int4 on"
    rows = random.Random(0).sample(valid, len(valid))
    sizes = accumulate(row.source_length - model.shared_slots + sum(map(len, row.targets)) for row in rows)
    rows = rows[: 1 + sum(size < JUDGED_TOKENS for size in sizes)]

    def loss_in(form: Rounding | None) -> float:
        lm.round_to(form)
        own = validation_loss(Runtime.of(model, distributed=distributed), rows)
        return distributed.on_main_process(lambda: own)

    exact, rises, chosen = loss_in(None), [], None
    for form in FASTEST_FIRST:
        loss = loss_in(form)
        rises.append(f"{form} changes it by {loss / max(exact, math.ulp(1)) - 1:+.1%}")
        if loss <= exact * (1 + TOLERATED):
            chosen = form
            break
    reason = f"on {len(rows)} validation rows the unrounded loss is {exact:.3f}, and {' and '.join(rises)}"
    if not chosen and not all(distributed.all_gather(lambda: _fits_unrounded(plan))):
        chosen, reason = lm.quantize, f"{reason}, but the unrounded LM does not fit in the free memory"
    note(f"On a CPU the LM will run {f'in {chosen}' if chosen else 'unrounded'}: {reason}.")
    model.spec = model.spec.replace(quantize=chosen)
    return reason


def _fits_unrounded(plan: Plan) -> bool:
    try:
        return bool(require_room(plan.lm.name, plan.lm_config, plan.device, plan.lm_dtype, None))
    except ResourceError:
        return False


def unrounded(model: Graft, plan: Plan) -> Graft:
    """Moves what was learned onto an LM that is loaded anew. The new model takes the old one's columns."""
    state = {name: tensor.clone() for name, tensor in model.trainable_state_dict().items()}
    exact = Graft(model.spec, model.columns, model.template, plan.lm, plan.lm_dtype, plan.device)
    exact.load_state_dict(state, strict=False)
    return exact
