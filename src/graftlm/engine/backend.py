"""Chooses the runner for a model, and says why it is not a faster one."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import torch

from graftlm.config.judging import Judging
from graftlm.config.rules import Rules
from graftlm.config.settings import Running
from graftlm.core.distributed import ALONE, DistributedContext
from graftlm.engine.runners.base import ModelRunner
from graftlm.engine.runners.native.kernel import Kernel
from graftlm.engine.runners.native.runner import NativeRunner
from graftlm.engine.runners.static import StaticRunner
from graftlm.kernel.library import Unsuitable, usable_variants
from graftlm.lm.adapters import AdapterBank, stepping_lm
from graftlm.lm.beginnings import Beginnings
from graftlm.lm.causal import LanguageModel
from graftlm.model.graft import Graft
from graftlm.model.verdicts import Assessor
from graftlm.search.drafting import Drafter

# Compiling takes a few seconds a layer, and then saves a fraction of a millisecond a layer in each step.
# A job is compiled when it has already taken as many steps as would repay that.
COMPILE_AFTER = {"auto": 10_000, "static": math.inf, "compiled": 0}
PLAIN = Running(engine="plain")  # The only path that allows the weights to change, as they do in training.


class Backend:
    """The fast runners of one LM, whose weights must not change from now on. Grafts on one LM share it, LoRA or not."""

    def __init__(self, lm: LanguageModel, settings: Running, obstacle: str | None) -> None:
        """`obstacle` is the reason why the method can only take the plain runner, if there is one."""
        self.lm, self.settings, self.bank = lm, settings, AdapterBank(lm)
        self.obstacle = obstacle or (lm.seam_fault and f"the LM does not take slots: {lm.seam_fault}")
        if settings.engine == "plain":
            self.obstacle = "it was asked for"
        self.graphed = lm.device.type == "cuda" and settings.engine != "auto"
        self.slow_to_start = self.graphed or settings.engine == "compiled"
        self._idle: dict[tuple[int, int], ModelRunner] = {}  # The last job's runner, whose graphs the next may use.
        self.beginnings = None if settings is PLAIN else Beginnings()  # Without these, each job keeps its own.
        self.kernel: Kernel | None = None
        # A server drafts only from a request's own row, since its speed would otherwise tell of others' texts.
        self.drafters = {serving: Drafter(remembers=not serving) for serving in (False, True)}
        self._why_no_kernel = self.obstacle or self._load_kernel()

    @classmethod
    def shared(cls, model: Graft, settings: Running, share: Callable[[Hashable, Callable[[], Self]], Self]) -> Self:
        """Returns the backend of another model on the same LM, or a new one. `share` makes a part once for each key."""
        lm, obstacle = stepping_lm(model.lm), model.method_spec.why_no_fast_runner
        return share((lm, obstacle), partial(cls, lm, settings, obstacle))

    def _load_kernel(self) -> str | None:
        """Sets `kernel`, or returns the reason why it cannot."""
        lm = self.lm
        if self.settings.engine != "auto":
            return f"the engine {self.settings.engine} was asked for"
        if lm.device.type != "cpu":
            return "the C kernel runs on a CPU"
        variants = [variant for variant in usable_variants() if lm.quantize or variant != "portable"]
        has_tiles = lm.dtype == torch.bfloat16 and torch.cpu.get_capabilities().get("amx_bf16")
        if lm.dtype == torch.float16 or has_tiles or not variants:
            return "torch multiplies this type faster on this processor"
        for variant in variants:
            try:
                with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
                    self.kernel = Kernel(lm, variant)
                return None
            except Unsuitable as error:
                reason = f"the C kernel cannot run this LM: {error}"
        return reason

    def why_plain(self, serving: bool = False) -> str | None:
        """A server takes the static runner on a GPU too, since its requests could not otherwise share a step."""
        if not (self.obstacle or serving) and self.settings.engine == "auto" and self.lm.device.type != "cpu":
            return f"on {self.lm.device.type}, the fast path runs only with engine static or compiled"
        return self.obstacle

    def explain(self) -> str:
        form = f" ({self.lm.quantize})" if self.lm.quantize else ""
        if reason := self.why_plain():
            return f"plain{form}, because {reason}"
        if self.kernel:
            return f"kernel ({self.kernel.variant}, {self.kernel.precision})"
        name = "compiled" if self.settings.engine == "compiled" else "static"
        return f"{name}{form}{' in CUDA graphs' if self.graphed else ''}, because {self._why_no_kernel}"

    def fast_runner(self, places: int, rows: int, serving: bool) -> ModelRunner:
        """Returns a runner for up to `places` sequences of `rows` rows. The kernel takes any number of any width."""
        if self.kernel:
            return NativeRunner(self.kernel, self.drafters.get(serving))
        idle, self._idle = self._idle, {}
        if (places, rows) in idle:
            return idle[places, rows]
        # A server must not stop to compile unless that was asked for, nor start with the memory of a full batch.
        engine = "static" if self.settings.engine == "auto" and serving else self.settings.engine
        growing = serving and not self.slow_to_start
        return StaticRunner(self.bank, places, rows, growing, COMPILE_AFTER[engine], self.graphed)

    def release(self, runner: ModelRunner) -> None:
        """Takes back a runner that holds no sequence, and keeps it if its graphs or compiled code took time to make."""
        if isinstance(runner, StaticRunner) and self.slow_to_start:
            self._idle = {runner.shape: runner}


@dataclass(frozen=True)
class Runtime:
    """A model, the backend that runs it, the processes that share its rows, and how its texts are judged."""

    model: Graft
    backend: Backend
    distributed: DistributedContext = ALONE
    judging: Judging = field(default_factory=Judging)

    @classmethod
    def of(
        cls,
        model: Graft,
        settings: Running | None = None,
        distributed: DistributedContext = ALONE,
        judging: Judging | None = None,
    ) -> Self:
        """Without `settings`, it is for the weights of this moment, as in training."""
        settings = settings or (Running() if model.lm.quantize else PLAIN)
        backend = Backend(model.lm, settings, model.method_spec.why_no_fast_runner)
        return cls(model, backend, distributed, judging or settings.judging)

    def assessor(self, rules: Rules) -> Assessor:
        model = self.model
        return Assessor(model.spec, model.columns, model.template, rules, self.judging, model.device)
