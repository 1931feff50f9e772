"""The one function that gives a text its verdict."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from graftlm.core.messages import shorten
from graftlm.core.result import Assessment, Problem
from graftlm.core.sentences import language
from graftlm.facts.lexicon import Lexicon
from graftlm.facts.words import sentence_spans
from graftlm.verdict import fluency
from graftlm.verdict.calibration import Calibration
from graftlm.verdict.evidence import Evidence, windows
from graftlm.verdict.judges.base import Pair
from graftlm.verdict.judges.choice import Role
from graftlm.verdict.judges.panel import Panel
from graftlm.verdict.quantities import wrong_quantities

THRESHOLD = 0.5


@dataclass(frozen=True)
class Finding:
    """A claim, a required fact or a certain fault, with the problem that it is if its score is too low."""

    score: float
    problem: Problem


@dataclass(frozen=True)
class Checker:
    """What a target's texts are held to, and by which judges."""

    lexicon: Lexicon
    panel: Panel = field(default_factory=Panel)
    calibration: Calibration | None = None

    def __call__(
        self, text: str, evidence: Evidence, reached_limit: bool = False, broken: Sequence[Problem] = ()
    ) -> Assessment:
        """`reached_limit` says that a length limit ended the text, and `broken` has the rules that it breaks."""
        certain = [*broken, *fluency.repeated(text, evidence.row.vocabulary), *fluency.copied(text, self.lexicon)]
        certain += fluency.pasted(text, evidence.row.facts) + fluency.unfinished(text, self.lexicon, reached_limit)
        if evidence.is_cut:
            message = "The inputs are too long for the model, which read only their start."
            certain.append(Problem("unchecked", None, None, message))
        findings = [*self.facts(text, evidence), *self.claims(text, evidence), *(Finding(0, p) for p in certain)]
        problems = [finding.problem for finding in findings if finding.score < self.threshold]
        means = self.calibration.pass_means if self.calibration else "A pass has not been measured."
        return Assessment(min((finding.score for finding in findings), default=1.0), problems, means)

    @property
    def threshold(self) -> float:
        return self.panel.judging.threshold or (self.calibration.threshold if self.calibration else THRESHOLD)

    def role(self, text: str, evidence: Evidence) -> Role:
        """Returns which of the judges of texts reads this one."""
        english = self.lexicon.english
        if english is None:
            english = all(language(each) == "en" for each in (text, *evidence.row.prose))
        return "english" if english else "multilingual"

    def claims(self, text: str, evidence: Evidence) -> list[Finding]:
        """Scores each claim of the text against the evidence. A problem's span lies within its sentence."""
        role = self.role(text, evidence)
        exact = wrong_quantities(text, evidence.row, evidence.background, "en" if role == "english" else language(text))
        findings = [Finding(0, problem) for problem in exact]
        if not (judge := self.panel.for_texts(role)):
            return [*findings, Finding(0, Problem("unchecked", None, None, "No judge is loaded to check the meaning."))]
        spans = sentence_spans(text)
        claims = [text[start:end] for start, end in spans]
        judgements = judge([Pair(next(windows(evidence.passages, claim, judge)), claim) for claim in claims])
        for span, claim, judgement in zip(spans, claims, judgements, strict=True):
            problem = Problem("unsupported", None, span, f"No input supports {shorten(claim, 80)!r}.")
            unchecked = Problem("unchecked", None, span, "The judge could not read this sentence.")
            findings.append(Finding(judgement.supported, problem) if judgement else Finding(0, unchecked))
        return findings

    def facts(self, text: str, evidence: Evidence) -> list[Finding]:
        """Scores each required fact against the text. Each problem names the fact's column."""
        if not (judge := self.panel.for_texts(self.role(text, evidence))):
            return []
        facts = [fact for fact in evidence.row.facts if self.lexicon.requires(fact) and fact.relation != "subject"]
        findings = []
        for fact, judgement in zip(facts, judge([Pair(text, fact.sentence) for fact in facts]), strict=True):
            problem = Problem("missing", fact.column, None, f"The text does not state {fact.value!r} ({fact.field}).")
            findings.append(Finding(judgement.supported if judgement else 0, problem))
        return findings
