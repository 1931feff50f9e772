"""What generation and scoring return."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from graftlm.core.messages import note
from graftlm.core.notebook import texts_html

FinishReason = Literal["stop", "length"]
Verdict = Literal["pass", "review"]
ProblemKind = Literal["missing", "contradicted", "unsupported", "repeated", "copied", "unfinished", "rule", "unchecked"]
GAPS = ("missing", "unchecked")  # A text that has only problems of these kinds is not known to say anything wrong.
UNTRUE = ("unsupported", "contradicted")
VERDICT_COLUMNS = ("verdict", "problems", "score")  # A table gets each after a target's name, as in TARGET_verdict.


@dataclass(frozen=True)
class Problem:
    """A reason to read a text before using it."""

    kind: ProblemKind
    column: str | None
    span: tuple[int, int] | None
    """The characters `text[start:end]` that it is about."""
    message: str
    field: str | None = dataclasses.field(default=None, repr=False)
    """With several targets: the one that it is about, in whose text `span` lies."""

    def of_field(self, name: str) -> "Problem":
        return replace(self, field=name, message=f"{name}: {self.message}")

    def __getitem__(self, key: str) -> Any:
        """A problem can be read as its JSON object is, too."""
        return self.as_json()[key]

    def as_json(self) -> dict[str, Any]:
        values = asdict(self) | {"span": self.span and list(self.span)}
        return {key: value for key, value in values.items() if key != "field" or value is not None}


@dataclass(frozen=True)
class Assessment:
    """All that a check says of a text."""

    score: float
    """From 0 to 1, and higher is safer. It is 0 if a problem is certain, or if something could not be checked."""
    problems: list[Problem]
    pass_means: str = ""
    """What a pass was measured to mean on texts of this kind. It is empty if only the rules were checked."""

    @property
    def verdict(self) -> Verdict:
        return "review" if self.problems else "pass"

    @property
    def summary(self) -> str:
        """The problems, in one line."""
        return " ".join(f"{problem.kind}: {problem.message}" for problem in self.problems)

    def as_json(self) -> dict[str, Any]:
        values = {"verdict": self.verdict, "score": self.score, "problems": [each.as_json() for each in self.problems]}
        return values | ({"pass_means": self.pass_means} if self.pass_means else {})

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "Assessment":
        problems = [Problem(**{**each, "span": each["span"] and tuple(each["span"])}) for each in values["problems"]]
        return cls(values["score"], problems, values.get("pass_means", ""))

    def as_cells(self) -> dict[str, Any]:
        """Returns a cell for each of `VERDICT_COLUMNS`. The score is rounded down, so that it crosses no threshold."""
        score = math.floor(round(self.score * 10_000, 8)) / 10_000
        return {"verdict": self.verdict, "problems": self.summary, "score": score}


def note_pass_means(meanings: Iterable[str | None]) -> None:
    """Tells the terminal what a run's passes mean, each meaning once."""
    for meaning in filter(None, dict.fromkeys(meanings)):
        note(meaning)


@dataclass(frozen=True)
class FieldText:
    """One target, as it was written."""

    text: str
    probability: float
    is_whole: bool = True
    is_given: bool = False  # Whether the row already had it.


@dataclass(frozen=True)
class Result:
    """A text and how likely the model finds it."""

    text: str
    """With several targets, the first one's."""
    logprob: float
    """The sum of `token_logprobs`."""
    finish_reason: FinishReason
    """"length" if a limit ended the text before the model did."""
    tokens: list[str] = field(repr=False)
    """Each token's text, the end token included."""
    token_logprobs: list[float] = field(repr=False)
    """Natural logarithms, under the model itself: before temperature, guidance and penalties."""
    alternatives: "list[Result]" = field(default_factory=list, repr=False)
    """The other candidates, when `n` is above 1."""
    row: int = field(default=0, repr=False)
    """Its row's index in the data, from 0."""
    _ids: tuple[int, ...] = field(default=(), repr=False, compare=False)
    problems: list[Problem] | None = field(default=None, repr=False)
    """With `check`, or if a rule is broken: the reasons to read the text before using it."""
    score: float | None = field(default=None, repr=False)
    """Wherever there are `problems`: from 0 to 1, and higher is safer."""
    pass_means: str | None = field(default=None, repr=False)
    """With `check`: what a pass was measured to mean on texts of this kind."""
    fields: dict[str, Any] | None = field(default=None, repr=False)
    """With several targets: the value of each, which is None if it is empty."""
    probabilities: dict[str, float] | None = field(default=None, repr=False)
    """With several targets: the probability of each label."""
    _texts: dict[str, FieldText] = field(default_factory=dict, repr=False, compare=False)
    _broken: list[Problem] = field(default_factory=list, repr=False, compare=False)
    _whole: "Result | None" = field(default=None, repr=False, compare=False)  # As written, if trimming has damaged it.

    @property
    def verdict(self) -> Verdict | None:
        """With `check`: "pass" if the text has no problem, and otherwise "review"."""
        return None if self.assessment is None else self.assessment.verdict

    @property
    def assessment(self) -> Assessment | None:
        return None if self.problems is None else Assessment(self.score or 0.0, self.problems, self.pass_means or "")

    @property
    def unsupported(self) -> list[str] | None:
        """With `check`: the parts of the text that its problems call unsupported or contradicted."""
        if self.pass_means is None:
            return None
        parts = (
            (self._texts[problem.field].text if problem.field else self.text)[slice(*problem.span)]
            for problem in self.problems or ()
            if problem.span and problem.kind in UNTRUE
        )
        return list(dict.fromkeys(parts))

    def with_verdict(self, found: Assessment) -> "Result":
        return replace(self, problems=found.problems, score=found.score, pass_means=found.pass_means or None)

    @property
    def candidates(self) -> "list[Result]":
        """All `n` candidates, this one first."""
        return [self, *self.alternatives]

    def __str__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        return texts_html([shown(candidate, self.row) for candidate in self.candidates], 1, None)


def shown(result: Result, row: int) -> dict[str, Any]:
    """Returns what a notebook's table has of one candidate."""
    texts = {name: each.text for name, each in result._texts.items()} if result.fields else {"text": result.text}
    return {"row": row, "texts": texts, "problems": None} | verdict_json(result)


def verdict_json(result: Result) -> dict[str, Any]:
    """Returns the keys that a check, or a broken rule, adds to a text's object."""
    unsupported = {} if result.unsupported is None else {"unsupported": result.unsupported}
    return unsupported | (result.assessment.as_json() if result.assessment else {})


def as_json(result: Result, logprobs: bool, row: bool = False) -> dict[str, Any]:
    """Returns the object that `generate --json` prints for a row."""
    keys = ["text", "logprob", "finish_reason", *(["tokens", "token_logprobs"] if logprobs else [])]
    keys += [key for key in ("fields", "probabilities") if getattr(result, key) is not None]
    objects = [{key: getattr(text, key) for key in keys} | verdict_json(text) for text in result.candidates]
    return objects[0] | ({"row": result.row} if row else {}) | ({"candidates": objects} if result.alternatives else {})
