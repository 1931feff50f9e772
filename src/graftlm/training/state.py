"""All that a training stage has come to, and its form in a checkpoint."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from torch import Tensor

from graftlm.core.distributed import team
from graftlm.storage.checkpoints import ResumeState, changing
from graftlm.training.step import Counters, Updater


@dataclass
class Course:
    history: list[dict[str, Any]] = field(default_factory=list)  # the losses at each validation
    recent: list[float] = field(default_factory=list)  # the training losses since the last
    failed: int = 0  # updates in a row
    over: bool = False
    best_loss: float | None = None
    best_step: int = 0
    misses: int = 0  # validations since the best


class State:
    def __init__(self, update: Updater) -> None:
        self.update, self.course = update, Course()
        self.tensors = changing(update.model)  # by name; taken now, since sharding swaps modules
        self.best: dict[str, Tensor] = {}  # their values at the lowest validation loss

    @property
    def step(self) -> int:
        return self.update.counters.steps

    def offer(self, loss: float) -> None:
        course = self.course
        if loss < (math.inf if course.best_loss is None else course.best_loss):
            course.best_loss, course.best_step, course.misses = loss, self.step, 0
            self._keep_as_best()
        else:
            course.misses += 1

    def _keep_as_best(self) -> None:
        self.best.clear()  # first, so that there are never two copies
        self.best |= {name: own.detach().to("cpu", copy=True) for name, own in self.tensors.items()}

    def restore_best(self) -> None:
        for name, copy in self.best.items():
            self.tensors[name].data.copy_(copy)

    def snapshot(self) -> tuple[dict[str, Tensor], ResumeState]:
        """The weights and the rest. Every process must call it, and the first gets the tensors."""
        update = self.update

        def whole(own: Mapping[str, Tensor]) -> dict[str, Tensor]:
            found = ((key, update.shards.whole(self.tensors[key.partition(" ")[0]], own[key].detach())) for key in own)
            return {key: tensor.cpu() for key, tensor in found if not team().rank}

        moments = {
            f"{name} {key}": tensor
            for name, weight in self.tensors.items()
            for key, tensor in update.optimizer.state.get(weight, {}).items()
        }
        # Where the best weights are the present ones, they are not written twice.
        best = {} if self.course.best_step == self.step else self.best
        facts = {"counters": asdict(update.counters), "course": asdict(self.course)}
        return whole(self.tensors), ResumeState(facts, whole(moments), whole(best))

    def go_on_from(self, resume_state: ResumeState) -> None:
        """The weights are already those of the checkpoint."""
        update = self.update
        stored, self.course = Counters(**resume_state.facts["counters"]), Course(**resume_state.facts["course"])
        update.counters = (
            stored if stored.setup == update.counters.setup else replace(update.counters, steps=stored.steps)
        )
        for key, tensor in resume_state.optimizer.items():
            name, _, moment = key.partition(" ")
            weight = self.tensors[name]
            on_cpu = moment == "step" and not update.optimizer.defaults["fused"]
            own = update.shards.part(weight, tensor).to("cpu" if on_cpu else weight.device, copy=True)
            update.optimizer.state[weight][moment] = own
        if self.course.best_step == self.step:
            self._keep_as_best()
        else:
            self.best = {
                name: update.shards.part(self.tensors[name], own).clone() for name, own in resume_state.best.items()
            }
        resume_state.optimizer.clear()
        resume_state.best.clear()
