"""The training loop of one stage: updates, validation, early stopping and the best weights."""

import math
import random
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean
from typing import Any

from torch import Tensor

from graftlm.core.distributed import ALONE, accelerate_uses
from graftlm.core.errors import GraftError
from graftlm.core.messages import note, progress, show_sample, warn
from graftlm.engine.backend import Runtime
from graftlm.engine.generate import search
from graftlm.evaluation.evaluate import losses, per_token
from graftlm.facts.lexicon import Reader
from graftlm.facts.words import words
from graftlm.methods.base import Train
from graftlm.model.graft import Graft
from graftlm.model.preprocessor import TokenizedExample
from graftlm.search.interface import Scorer
from graftlm.search.scoring import NotNumbers
from graftlm.training.loop.checkpointer import Checkpointer, ResumeState
from graftlm.training.loop.sharding import broadcast_weights
from graftlm.training.loop.step import Counters, TrainStep
from graftlm.training.objective import Objective
from graftlm.training.plan import Plan
from graftlm.training.sampler import TrainSample, batches

MAX_FAILED_UPDATES = 20  # Training has diverged when this many updates in a row were not finite.
SAMPLE_TOKENS = 48
FACT_ROWS = 40  # Facts are counted in the greedy texts of this many validation rows.
FACT_WEIGHT = 2.0  # Missing every fact is as bad as this much more loss, in nats per token.
CLEARLY_WORSE = 1.05  # A validation this far above the best shows overfitting, and so do two rises in a row.
LEAST_RISE = 0.05  # In nats per token. A small loss swings by more than that share from one validation to the next.
VALIDATION_SHARE = 0.05  # Under a deadline, one validation may take this share of its stage's time.
FEWEST_VALID = 8


@dataclass
class TrainerState:
    """How far a stage has come. The fields are JSON keys of a checkpoint."""

    history: list[dict[str, Any]] = field(default_factory=list)  # The losses at each validation.
    recent: list[float] = field(default_factory=list)  # The training losses since the last validation.
    failed: int = 0  # How many of the latest updates were not finite.
    over: bool = False
    best_loss: float | None = None  # It includes the charge for missing facts.
    best_step: int = 0
    misses: int = 0  # The number of validations since the best one.


def validation_loss(runtime: Runtime, valid: Sequence[TokenizedExample], part: str = "") -> float:
    try:
        return per_token(losses(runtime, valid, part=part).sum(0))
    except NotNumbers:
        return math.inf


def share_of_facts(runtime: Runtime, valid: Sequence[TokenizedExample]) -> float:
    """Returns the share of the required facts that greedy search states, less one for each wrong phrase."""
    model, rows = runtime.model, dict(enumerate(item.example.inputs for item in valid[:FACT_ROWS]))
    found = search(runtime, rows, model.spec.decoding.without_rules().replace(beams=1, n=1), title="Counting facts")
    readers = {index: model.reader(row) for index, row in rows.items()}
    texts = ((reader, model.template.text(found[index][0].tokens)) for index, reader in readers.items())
    faults = sum(
        sum(reader.count(words(text)) if isinstance(reader, Reader) else reader.faults(text, [""])[0])
        for reader, text in texts
    )
    return max(0.0, 1 - faults / max(1, sum(len(reader.required) for reader in readers.values())))


def _some(valid: list[TokenizedExample], count: int | None) -> list[TokenizedExample]:
    return random.Random(0).sample(valid, count) if count and count < len(valid) else valid


class Trainer:
    def __init__(self, model: Graft, stage: Train, plan: Plan, objective: Objective) -> None:
        self.model, self.part, self.plan = model, stage.part, plan
        self.update, self.state = TrainStep(model, stage, plan, objective), TrainerState()
        self.tensors = model.trainable_state_dict()  # They are looked up here, since sharding swaps the modules.
        self.best: dict[str, Tensor] = {}  # Their values at the lowest validation loss.
        self.valid = plan.valid  # Under a deadline, only some of the rows.
        self._updates: list[float] = []  # The seconds that each of this process's updates took.
        self._validating = 0.0  # The seconds that the last validation took.

    @property
    def step(self) -> int:
        return self.update.counters.steps

    def fit(self, checkpointer: Checkpointer) -> list[dict[str, Any]]:
        """Trains from the checkpointer's step, if it has one. Returns the losses at each validation."""
        model, plan, update = self.model, self.plan, self.update
        broadcast_weights(self.tensors.values(), plan.distributed)
        with update.freeze_others(), update.shards.applied_to(model) if self._should_shard() else nullcontext():
            if resume_state := checkpointer.begin_stage():
                self._resume(resume_state)
            state, stream = self.state, batches(plan, self.step)
            model.train()
            with progress("Training", total := plan.schedule.steps - self.step) as advance:
                shown = 0
                while not state.over:
                    self._after_update(self._timed_update(next(stream)), checkpointer)
                    # If time is short, the bar moves faster, so that it still shows how much is left.
                    recent, count = state.recent[-20:], (total - shown) // (update.last_step - self.step + 1)
                    advance(count, status=f"(loss {sum(recent) / len(recent):.3f})" if recent else "")
                    shown += count
                    if checkpointer.after_step(self.step, state.over, self._snapshot):
                        if not (self.part or update.shards):
                            self._take_best()
                            checkpointer.stopped_at = state.best_step or self.step
                        checkpointer.stop()
            if plan.valid and not self.best:
                self._report_divergence()
            self._take_best()
        return state.history

    def _take_best(self) -> None:
        self.model.eval()
        if self.best and self.state.best_step != self.step:
            note(f"Keeping the weights of step {self.state.best_step}, which did best on the validation rows.")
            for name, best in self.best.items():
                self.tensors[name].data.copy_(best)

    def _timed_update(self, samples: Sequence[TrainSample]) -> float | None:
        """Under a deadline, it then moves the last step to where the time ends, with room for the validations."""
        began, plan = time.monotonic(), self.plan
        loss = self.update(samples)
        if plan.deadline:
            self._updates = [*self._updates[-29:], time.monotonic() - began]
            seconds, left = plan.deadline.agreed(fmean(self._updates)), plan.deadline.left()
            row = seconds / plan.schedule.batch_size * (1 if plan.states_facts else 0.5)  # What validating it takes.
            if len(self._updates) < 3 and not self.state.history:  # The rows then stay, also when the run resumes.
                references = fmean([len(item.targets) for item in plan.valid] or [1])
                self.valid = _some(plan.valid, max(FEWEST_VALID, int(VALIDATION_SHARE * left / row / references)))
            validation = plan.deadline.agreed(self._validating) or row * sum(len(item.targets) for item in self.valid)
            fitting = int(max(0.0, left - validation) / (seconds + validation / plan.schedule.validate_every))
            self.update.last_step = min(plan.schedule.steps, self.step + fitting)
        return loss

    def _should_shard(self) -> bool:
        if self.plan.distributed.world_size == 1 or not (self.plan.settings.shard or accelerate_uses("FSDP")):
            return False
        lm = self.model.lm
        if lm.tuned and lm.blocks_path and any(weight.requires_grad for weight in lm.parameters()):
            return True
        note("Nothing is sharded: that saves the gradients and the optimiser's state of an LM that is fully tuned.")
        return False

    def _after_update(self, loss: float | None, checkpointer: Checkpointer) -> None:
        """Records an update's loss, validates when that is due, and decides whether the stage is over."""
        state, schedule = self.state, self.plan.schedule
        prefix = f"{self.part}/" * bool(self.part)
        rate = max(group["lr"] for group in self.update.optimizer.param_groups)
        checkpointer.log({f"{prefix}train_loss": loss, f"{prefix}highest_rate": rate}, self.step)
        state.failed = state.failed + 1 if loss is None else 0
        state.recent += [] if loss is None else [loss]
        state.over = self.step >= self.update.last_step
        if state.over and self.step < schedule.steps:
            note(f"The time allows {self.step} of {schedule.steps} steps.")
        if state.failed >= min(MAX_FAILED_UPDATES, schedule.steps):
            self._report_divergence()
            state.over = True
        elif state.over or self.step % schedule.validate_every == 0:
            began = time.monotonic()
            self.model.eval()
            state.history.append(self._validate())
            self.model.train()
            self._validating = time.monotonic() - began
            checkpointer.log({f"{prefix}valid_loss": state.history[-1].get("valid_loss")}, self.step)
            state.recent = []
            if state.misses >= self.plan.settings.patience and not state.over:
                note(f"Stopping early: {state.misses} validations in a row were no better.")
                state.over = True
            elif not state.over and self._overfits():
                note("Stopping early: the model does better on its training rows, and clearly worse on the others.")
                state.over = True

    def _overfits(self) -> bool:
        state, settings = self.state, self.plan.settings
        if not state.misses or state.best_loss is None or "patience" in settings.model_fields_set:
            return False
        since = state.history[-state.misses - 1 :]
        if any(entry.get("valid_loss") is None or entry["train_loss"] is None for entry in since):
            return False
        scores = [entry["valid_loss"] + FACT_WEIGHT * (1 - entry.get("facts", 1)) for entry in since]
        is_worse = scores[-1] > CLEARLY_WORSE * scores[0] or (len(scores) > 2 and scores[-1] > scores[-2] > scores[-3])
        return is_worse and scores[-1] > scores[0] + LEAST_RISE and since[-1]["train_loss"] < since[0]["train_loss"]

    def _report_divergence(self) -> None:
        advice = "Lower --lr, or --set precision=float32."
        message = f"The loss or its gradients became infinite or NaN by step {self.step}. {advice}"
        if not self.best:
            raise GraftError(f"{message} Nothing was saved.")
        warn(message)

    def _validate(self) -> dict[str, Any]:
        plan, state, sharded = self.plan, self.state, bool(self.update.shards)
        train_loss = sum(state.recent) / len(state.recent) if state.recent else None
        entry: dict[str, Any] = {"step": self.step, "train_loss": train_loss}
        line = f"Step {self.step}/{plan.schedule.steps}:" + (f" training loss {train_loss:.3f}" if state.recent else "")
        if plan.valid:
            # Shards need every process in every pass, so then each process scores all the rows.
            runtime = Runtime.of(self.model, distributed=ALONE if sharded else plan.distributed)
            local_loss = validation_loss(runtime, self.valid, self.part)
            loss = plan.distributed.on_main_process(lambda: local_loss)
            entry["valid_loss"] = loss if math.isfinite(loss) else None
            entry |= {"valid_rows": len(self.valid)} if self.valid is not plan.valid else {}
            line += f", validation loss {loss:.3f}"
            if plan.states_facts and math.isfinite(loss) and not (sharded or self.part):
                entry["facts"] = share_of_facts(runtime, self.valid)
                line += f", {entry['facts']:.0%} of facts stated without steering"
                loss += FACT_WEIGHT * (1 - entry["facts"])
            if loss < (math.inf if state.best_loss is None else state.best_loss):
                state.best_loss, state.best_step, state.misses = loss, self.step, 0
                self._keep_as_best()
            else:
                state.misses += 1
        note(line.replace(":,", ":"))
        if not (sharded or isinstance(self.model.method.get_submodule(self.part), Scorer)):
            self._show_sample()
        return entry

    def _show_sample(self) -> None:
        model, examples = self.model, self.plan.valid or self.plan.train
        row = examples[self.step // self.plan.schedule.validate_every * 7 % len(examples)].example
        limit = min(model.spec.decoding.max_new_tokens, SAMPLE_TOKENS)
        quick = model.spec.decoding.without_rules().replace(
            beams=1, n=1, seed=self.step, min_new_tokens=0, max_new_tokens=limit
        )
        try:
            text = model.template.text(search(Runtime.of(model), {0: row.inputs}, quick, self.part)[0][0].tokens)
        except NotNumbers:
            return
        cells = "; ".join(f"{name}: {value}" for name, value in model.columns.to_text(row.inputs).items())
        show_sample(cells or row.place, text)

    def _keep_as_best(self) -> None:
        self.best.clear()  # The old copy goes first, so that there are never two.
        self.best |= {name: tensor.detach().to("cpu", copy=True) for name, tensor in self.tensors.items()}

    def _snapshot(self) -> tuple[dict[str, Tensor], ResumeState]:
        """Returns what a checkpoint holds. Every process must call it, and only the main process gets the tensors."""
        update = self.update

        def gather(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
            gathered = {}
            for key, local in tensors.items():
                full = update.shards.full_tensor(self.tensors[key.partition(" ")[0]], local.detach())
                if not self.plan.distributed.rank:
                    gathered[key] = full.cpu()
            return gathered

        moments = {
            f"{name} {key}": tensor
            for name, weight in self.tensors.items()
            for key, tensor in update.optimizer.state.get(weight, {}).items()
        }
        best = {} if self.state.best_step == self.step else self.best  # The same weights are not saved twice.
        stored = {"counters": asdict(update.counters), "course": asdict(self.state)}
        return gather(self.tensors), ResumeState(stored, gather(moments), gather(best))

    def _resume(self, saved: ResumeState) -> None:
        """Restores all of `_snapshot` but the weights, which the model has already. It empties `saved` as it goes."""
        update, self.state = self.update, TrainerState(**saved.progress["course"])
        self.valid = _some(self.plan.valid, self.state.history[0].get("valid_rows") if self.state.history else None)
        counters = Counters(**saved.progress["counters"])
        same_setup = counters.setup == update.counters.setup
        update.counters = counters if same_setup else replace(update.counters, steps=counters.steps)
        # An earlier release may have grounded other rows, and so have planned more steps.
        update.last_step = max(update.last_step, self.step + 1)
        while saved.optimizer:
            key, tensor = saved.optimizer.popitem()
            name, _, moment = key.partition(" ")
            weight = self.tensors[name]
            device = "cpu" if moment == "step" and not update.optimizer.defaults["fused"] else weight.device
            update.optimizer.state[weight][moment] = update.shards.to_local(weight, tensor).to(device, copy=True)
        while saved.best:
            name, tensor = saved.best.popitem()
            self.best[name] = update.shards.to_local(self.tensors[name], tensor).clone()
        if self.state.best_step == self.step:
            self._keep_as_best()
        note(f"Resuming after step {self.step}.")
