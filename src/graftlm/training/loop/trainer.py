"""The training loop of one stage: updates, validation, early stopping and the best weights."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean
from typing import Any

from torch import Tensor

from graftlm.core.errors import Remark, SettingError
from graftlm.core.messages import note, progress, warn
from graftlm.training.clock import FEWEST_VALID, NEVER, Deadline
from graftlm.training.loop.checkpointer import Checkpointer, ResumeState
from graftlm.training.loop.sharding import broadcast_weights
from graftlm.training.loop.step import Counters, TrainStep
from graftlm.training.objectives.base import Objective, Sample

MAX_FAILED_UPDATES = 20  # Training has diverged when this many updates in a row were not finite.
CLEARLY_WORSE = 1.05  # A validation this far above the best shows overfitting, and so do two rises in a row.
LEAST_RISE = 0.05  # In nats per token. A small loss swings by more than that share from one validation to the next.
VALIDATION_SHARE = 0.05  # Under a deadline, one validation may take this share of its stage's time.


@dataclass
class TrainerState:
    """How far a stage has come. The fields are JSON keys of a checkpoint."""

    history: list[dict[str, Any]] = field(default_factory=list)  # The losses at each validation.
    recent: list[float] = field(default_factory=list)  # The training losses since the last validation.
    failed: int = 0  # How many of the latest updates were not finite.
    over: bool = False
    best_loss: float | None = None  # The objective's lowest score.
    best_step: int = 0
    misses: int = 0  # The number of validations since the best one.


class Trainer:
    def __init__(self, objective: Objective, deadline: Deadline = NEVER) -> None:
        self.objective, self.deadline, self.schedule = objective, deadline, objective.data.schedule
        self.model, self.part, self.plan = objective.model, objective.stage.part, objective.plan
        self.update, self.state = TrainStep(objective), TrainerState()
        self.tensors = self.model.trainable_state_dict()  # They are looked up now, since sharding swaps the modules.
        self.best: dict[str, Tensor] = {}  # Their values at the best validation.
        self.valid_rows = len(objective.data.valid)  # Under a deadline, it may become fewer.
        self._updates: list[float] = []  # The seconds that each of this process's updates took.
        self._validating = 0.0  # The seconds that the last validation took.

    @property
    def step(self) -> int:
        return self.update.counters.steps

    def fit(self, checkpointer: Checkpointer) -> list[dict[str, Any]]:
        """Trains from the checkpointer's step, if it has one. Returns the losses at each validation."""
        model, update = self.model, self.update
        broadcast_weights(self.tensors.values(), self.plan.distributed)
        with update.freeze_others(), update.shards.applied_to(model) if self._should_shard() else nullcontext():
            if resume_state := checkpointer.begin_stage():
                self._resume(resume_state)
            state, stream = self.state, self.objective.batches(self.step)
            model.train()
            with progress("Training", total := self.schedule.steps, shown := self.step) as advance:
                while not state.over:
                    self._after_update(self._timed_update(next(stream)), checkpointer)
                    # If time is short, the bar moves faster, so that it still shows how much is left.
                    recent, count = state.recent[-20:], (total - shown) // (update.last_step - self.step + 1)
                    advance(count, status=f"(loss {fmean(recent):.3f})" if recent else "")
                    shown += count
                    if checkpointer.after_step(self.step, state.over, self._snapshot):
                        if not (self.part or update.shards):
                            self._take_best()
                            checkpointer.stopped_at = state.best_step or self.step
                        checkpointer.stop()
            if self.valid_rows and not self.best:
                self._report_divergence()
            self._take_best()
        return state.history

    def _take_best(self) -> None:
        self.model.eval()
        if self.best and self.state.best_step != self.step:
            note(f"Keeping the weights of step {self.state.best_step}, which did best on the validation rows.")
            for name, best in self.best.items():
                self.tensors[name].data.copy_(best)

    def _timed_update(self, samples: Sequence[Sample]) -> float | None:
        """Under a deadline, it then moves the last step to where the time ends, with room for the validations."""
        began, deadline, schedule = time.monotonic(), self.deadline, self.schedule
        loss = self.update(samples)
        if deadline:
            self._updates = [*self._updates[-29:], time.monotonic() - began]
            seconds, left = deadline.agreed(fmean(self._updates)), deadline.left()
            row = seconds / schedule.batch_size * self.objective.validation_cost()
            if len(self._updates) < 3 and not self.state.history:  # The rows then stay, also when the run resumes.
                affordable = max(FEWEST_VALID, int(VALIDATION_SHARE * left / row))
                self.valid_rows = min(len(self.objective.data.valid), affordable)
            validation = deadline.agreed(self._validating) or row * self.valid_rows
            fitting = int(max(0.0, left - validation) / (seconds + validation / schedule.validate_every))
            self.update.last_step = min(schedule.steps, self.step + fitting)
        return loss

    def _should_shard(self) -> bool:
        if not self.plan.shards:
            return False
        lm = self.model.lm
        if lm.tuned and lm.blocks_path and any(weight.requires_grad for weight in lm.parameters()):
            return True
        note("Nothing is sharded: that saves the gradients and the optimiser's state of an LM that is fully tuned.")
        return False

    def _after_update(self, loss: float | None, checkpointer: Checkpointer) -> None:
        """Records an update's loss, validates when that is due, and decides whether the stage is over."""
        state, schedule = self.state, self.schedule
        prefix = f"{self.part}/" if self.part else ""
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
        scores = list(map(self.objective.score, since))
        is_worse = scores[-1] > CLEARLY_WORSE * scores[0] or (len(scores) > 2 and scores[-1] > scores[-2] > scores[-3])
        return is_worse and scores[-1] > scores[0] + LEAST_RISE and since[-1]["train_loss"] < since[0]["train_loss"]

    def _report_divergence(self) -> None:
        fault = f"The loss or its gradients became infinite or NaN by step {self.step}."
        fix = "Lower --lr, or --set precision=float32."
        if not self.best:
            raise SettingError(f"{fault} Nothing was saved.", fix, "diverged")
        warn(Remark(fault, fix))

    def _validate(self) -> dict[str, Any]:
        objective, state = self.objective, self.state
        train_loss = sum(state.recent) / len(state.recent) if state.recent else None
        entry: dict[str, Any] = {"step": self.step, "train_loss": train_loss}
        shown = [f" training loss {train_loss:.3f}"] if state.recent else []
        if self.valid_rows:
            measured = objective.validate(self.valid_rows)
            entry |= {key: value if math.isfinite(value) else None for key, value in measured.items()}
            entry |= {"valid_rows": self.valid_rows} if self.valid_rows < len(objective.data.valid) else {}
            shown.append(f" {objective.describe(measured)}")
            if (score := objective.score(measured)) < (math.inf if state.best_loss is None else state.best_loss):
                state.best_loss, state.best_step, state.misses = score, self.step, 0
                self._keep_as_best()
            else:
                state.misses += 1
        note(f"Step {self.step}/{self.schedule.steps}:{','.join(shown)}")
        objective.show_progress(self.step)
        return entry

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
        if self.state.history:
            self.valid_rows = self.state.history[0].get("valid_rows", self.valid_rows)
        counters = Counters(**saved.progress["counters"])
        same_setup = counters.setup == update.counters.setup
        update.counters = counters if same_setup else replace(update.counters, steps=counters.steps)
        # If its prepared examples could not be saved, the earlier run may have had others, and more steps.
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
