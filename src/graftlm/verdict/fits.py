"""Each judge's thresholds, and what a pass by them was measured to mean. `benchmarks/fit_verdicts.py` writes them."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import Literal

# What a judge is asked: whether a row of facts, a row of prose or a picture supports a claim; and whether a text states
# a fact whose name or phrase it quotes, or another.
Question = Literal["facts", "summary", "picture", "quoted", "unquoted"]
KINDS = {"facts": "rows of facts", "summary": "summaries", "picture": "captions"}
SUREST = 1e-12  # No judge is surer than this, so that only a certain fault scores 0.
CLEAR_PROBABILITY = 0.02  # A clear finding has less than this probability, and with a fit perhaps much less.


def log_odds(probability: float) -> float:
    probability = min(max(probability, SUREST), 1 - SUREST)
    return math.log(probability / (1 - probability))


@dataclass(frozen=True)
class Fit:
    """A judge that has none is taken at its word: its probabilities are the scores."""

    thresholds: Mapping[str, float] = field(default_factory=dict)  # By question, in log-odds.
    clear: Mapping[str, float] = field(default_factory=dict)  # Few faithful texts have a finding below these.
    window: int | None = None  # The tokens of evidence that it reads at once, if those are fewer than it could.
    passes: Mapping[str, list[float]] = field(default_factory=dict)  # By task, the shares of true and of false texts.

    def score(self, question: Question, odds: float) -> float:
        """Shifts the judge's answer, so that 0.5 is the threshold of every question."""
        return 1 / (1 + math.exp(self.thresholds.get(question, 0) - odds))

    def is_clear(self, question: Question, odds: float) -> bool:
        return odds < self.clear.get(question, log_odds(CLEAR_PROBABILITY))

    def pass_means(self, task: str) -> str:
        if task not in self.passes:
            return f"Passes by this judge were not measured on {KINDS[task]}. `graftlm calibrate` measures yours."
        true, false = self.passes[task]
        return f"In trials on {KINDS[task]}, {false:.0%} of false texts passed, and {true:.0%} of true ones."


@cache
def fit_of(judge: str | None) -> Fit:
    """Takes a judge's `Panel.name`."""
    return Fit(**json.loads((files(__package__) / "fits.json").read_text("utf-8")).get(judge, {}))
