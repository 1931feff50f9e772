"""Which path decodes a model, and why it is not a faster one."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

from graftlm.config.decoding import Decoding
from graftlm.config.running import Running
from graftlm.core.console import warn
from graftlm.decoding.interface import Detokenizer
from graftlm.inference.beamed import Beamed
from graftlm.inference.engine import Batch, ModelRunner
from graftlm.inference.runners.graphs import Runner
from graftlm.inference.runners.native.kernel import Kernel
from graftlm.inference.runners.native.library import Unsuitable, best_variant
from graftlm.inference.runners.native.runner import NativeRunner
from graftlm.inference.runners.static import StaticRunner
from graftlm.inference.sampled import Sampled
from graftlm.inference.texts import Texts
from graftlm.lm.causal import LanguageModel

# Compiling takes a few seconds a layer, and then saves a fraction of a millisecond a layer in each step.
# A job is compiled when it has already taken as many steps as would repay that.
COMPILE_AFTER = {"auto": 10_000, "static": math.inf, "compiled": 0}
MERGED_AT_MOST = 500_000_000  # parameters


def steps_between_looks(device: torch.device) -> int:
    """On a GPU, a look at the results stalls the queue of work."""
    return 1 if device.type == "cpu" else 8


class Engine:
    def __init__(self, lm: LanguageModel, settings: Running, obstacle: str | None) -> None:
        """`obstacle` is why the method can only take the plain path. The LM's weights must not change from now on."""
        self.lm, self.settings = lm, settings
        self.obstacle = obstacle or (lm.seam_fault and f"the LM does not take slots: {lm.seam_fault}")
        if settings.engine == "plain":
            self.obstacle = "it was asked for"
        self.graphed = lm.device.type == "cuda" and settings.engine != "auto"
        self._idle: list[tuple[tuple, ModelRunner]] = []  # the last job's, whose graphs the next may use
        self._kernel = self.obstacle or self._make_kernel()
        if settings.quantize and not self.quantised:
            warn(f"The LM is not quantised, and runs as it was saved: {self._kernel}.")

    def _make_kernel(self) -> Kernel | str:
        """Or why there is none."""
        lm, int8, variant = self.lm, self.settings.quantize == "int8", best_variant()
        if self.settings.engine != "auto":
            return f"the engine {self.settings.engine} was asked for"
        if lm.device.type != "cpu":
            return "the C kernel runs on a CPU"
        if not int8 and (lm.dtype != torch.float32 or variant == "portable"):
            return "the C kernel's exact path is for float32 on AVX2; elsewhere torch multiplies faster"
        if not int8 and lm.tuning == "lora" and sum(weight.numel() for weight in lm.parameters()) > MERGED_AT_MOST:
            return "the C kernel would hold a second copy of this large LM, with LoRA merged in"
        try:
            with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
                return Kernel(lm, int8, variant)
        except Unsuitable as error:
            return f"the C kernel cannot run this LM: {error}"

    @property
    def quantised(self) -> Kernel | None:
        return self._kernel if isinstance(self._kernel, Kernel) and self._kernel.int8 else None

    def why_alone(self, decoding: Decoding) -> str | None:
        """Why a text cannot join a `Lane`."""
        if not self.obstacle and decoding.has_beams and (decoding.stop or decoding.max_sentences):
            return "beams with a stop string or max_sentences must spell every candidate"
        return self.obstacle

    def why_plain(self, decoding: Decoding) -> str | None:
        if not self.obstacle and self.settings.engine == "auto" and self.lm.device.type != "cpu":
            return f"on {self.lm.device.type}, the fast path runs only with engine static or compiled"
        return self.why_alone(decoding)

    def explain(self, decoding: Decoding) -> str:
        if reason := self.why_plain(decoding):
            return f"plain, because {reason}"
        if isinstance(kernel := self._kernel, Kernel):
            return f"kernel ({kernel.variant}, {'int8' if kernel.int8 else 'float32'})"
        name = "compiled" if self.settings.engine == "compiled" else "static"
        return f"{name}{' in CUDA graphs' * self.graphed}, because {kernel}"

    def texts(self, decoding: Decoding, spelling: Detokenizer, steps: int) -> Texts:
        return (Beamed if decoding.has_beams else Sampled)(decoding, spelling, steps, self.lm.device)

    @property
    def any_width(self) -> bool:
        """Whether one stepper takes examples with different numbers of rows."""
        return isinstance(self._kernel, Kernel)

    @property
    def slow_to_start(self) -> bool:
        """Whether a stepper is worth keeping for the next job, because of its graphs or compiled code."""
        return self.graphed or self.settings.engine == "compiled"

    def stepper(self, places: int, rows: int, serving: bool = False) -> ModelRunner:
        """A server's must not stop to compile unless that was asked for, nor take the memory of a full batch."""
        if isinstance(self._kernel, Kernel):
            return NativeRunner(self._kernel)
        engine = "static" if self.settings.engine == "auto" and serving else self.settings.engine
        runner = partial(Runner, self.lm, COMPILE_AFTER[engine], self.graphed)
        return StaticRunner(self.lm, places, rows, runner, growing=serving and not self.slow_to_start)

    @contextmanager
    def batch(self, decoding: Decoding, spelling: Detokenizer, steps: int, places: int) -> Iterator[Batch]:
        """For up to `places` examples at a time."""
        texts, count = self.texts(decoding, spelling, steps), 1 + (decoding.guidance != 1)
        key, idle, self._idle = (places, texts.rows, steps), self._idle, []
        steppers = [stepper for own, stepper in idle if own == key][:count]
        del idle
        steppers += [self.stepper(places, texts.rows) for _ in range(count - len(steppers))]
        # The kernel has no slot for a finished text to idle in.
        between = 1 if isinstance(self._kernel, Kernel) else steps_between_looks(self.lm.device)
        yield (batch := Batch(texts, steppers, between))
        if not len(batch) and self.slow_to_start:
            self._idle = [(key, stepper) for stepper in steppers]
