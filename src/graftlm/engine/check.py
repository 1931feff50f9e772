"""`--check`: gives each text its verdict, and chooses among a row's candidates by it. `--trim` also shortens them."""

from dataclasses import dataclass, replace
from itertools import pairwise

from graftlm.config.settings import Decoding
from graftlm.core.cells import Inputs
from graftlm.core.result import GAPS, UNTRUE, Problem, Result
from graftlm.facts.words import Span, sentence_spans, without
from graftlm.lm.tokenizer import Template
from graftlm.model.preprocessor import TokenizedRow
from graftlm.model.verdicts import Assessor
from graftlm.verdict.asides import without_parts
from graftlm.verdict.checker import LONG_TEXT
from graftlm.verdict.fluency import without_sections

WIDER_CANDIDATES = 12  # A faulty row is searched again for at least this many texts.
MOST_JUDGED = 4  # A judge is slow, so it reads only this many more of them than are wanted.
# Beams share their sentences, the unsupported ones too. So a text that is trimmed is sampled anew, a few times.
RESAMPLED, RESAMPLING = 2, 0.6
WITH_OPENINGS = 0.3  # A lower temperature is enough where the texts start differently.
LEAST_KEPT = 0.5  # A text is damaged if trimming leaves less than this share, or takes its start or a section.


def widened(settings: Decoding) -> Decoding:
    """Returns the settings of a row's second search."""
    if settings.trim and settings.beams == 1:
        # A search that did not sample gives the same text every time, and so must its second one.
        temperature = WITH_OPENINGS if settings.openings else RESAMPLING
        sampling = {} if settings.temperature else {"temperature": temperature, "seed": settings.seed or 0}
        others = [*settings.openings[1:], *settings.openings[:1]]  # The opening that has failed loses its turn.
        return settings.replace(n=min(settings.n + RESAMPLED, 1024), openings=others, **sampling)
    return settings.replace(n=min(max(WIDER_CANDIDATES, 2 * settings.n, settings.beams), 1024))


@dataclass(frozen=True)
class _Judged:
    written: Result
    result: Result  # It is trimmed, and has its verdict.
    is_damaged: bool  # A text that equals an earlier one also counts as that.
    problems: list[Problem]  # Without the doubts that trimming leaves in a long text, since any other has some too.

    @property
    def faults(self) -> int:
        """Counts what another text might not have."""
        return self.is_damaged + sum(problem.kind != "unchecked" for problem in self.problems)


class Selection:
    """Chooses a row's texts, from at most two searches."""

    def __init__(self, assessor: Assessor, row: Inputs, settings: Decoding) -> None:
        self.assessor, self.row, self.count = assessor.remembering(), row, settings.n
        self.trims = settings.trim and assessor.spec.codec.is_bare
        self.judged: list[_Judged] = []

    def after(self, result: Result) -> Result | None:
        """Takes a search's texts. It returns the final ones, or None if a `widened` search is to come first."""
        known = [(each.written.text, each.written.fields) for each in self.judged]
        new = [candidate for candidate in result.candidates if (candidate.text, candidate.fields) not in known]
        for candidate in sorted(new, key=lambda each: bool(each._broken))[: self.count + MOST_JUDGED - 1]:
            if sum(not each.faults for each in self.judged) < self.count:
                self.judged.append(self._judge(replace(candidate, alternatives=[])))
        return self.best() if known or not self._is_worth_more() else None

    def _judge(self, written: Result) -> _Judged:
        result, is_damaged = self._trim(written) if self.trims and not written._broken else (written, False)
        result = replace(result, _whole=written) if is_damaged and result.text != written.text else result
        is_damaged |= self.trims and any(result.text == each.result.text for each in self.judged)
        result = result.with_verdict(self.assessor.result(self.row, result))
        stays_false = bool(written._broken) or (is_damaged and result.text == written.text)
        has_only_doubts = self.trims and len(written.text) > LONG_TEXT and not stays_false
        problems = [each for each in result.problems or () if not (has_only_doubts and each.kind in UNTRUE)]
        return _Judged(written, result, is_damaged, problems)

    def _trim(self, result: Result) -> tuple[Result, bool]:
        """Also says whether that damages the text. It stays whole if no rest is left, or none that obeys the rules."""
        assessor, rules = self.assessor, self.assessor.rules_for(self.row, self.assessor.spec.target)
        for parts in filter(None, assessor.asides(self.row, result.text)):
            if rules.broken(rest := without_parts(result.text, parts)):
                break
            result = _shortened(result, rest, [range(*span) for span in parts], assessor.template)
        text = result.text
        unsound = assessor.unsound(self.row, text, result.finish_reason == "length")
        if not (unsound and (rest := without(text, unsound))) or rules.broken(rest):
            return result, bool(unsound)
        is_damaged = unsound[0] == sentence_spans(text)[0] or len(rest) < LEAST_KEPT * len(text)
        is_damaged |= bool(without_sections(rest, assessor.spec.main_lexicon))
        return _trimmed(result, unsound, assessor.template), is_damaged

    def _is_worth_more(self) -> bool:
        """No text passes if the inputs are cut. Nor does an open one, which neither states facts nor condenses prose.

        So that is written again only for a certain fault, such as a loop or a wrong number. A row in pieces never is,
        since reading it takes minutes.
        """
        if isinstance(self.row, TokenizedRow) and self.row.preprocessor.pieces(self.row):
            return False
        if not any(each.faults for each in self.judged) or self.assessor.is_cut(self.row):
            return False
        states_facts = any(checker.lexicon.must_state != [] for checker in self.assessor.checkers.values())
        is_certain = any(each.faults and not each.result.score for each in self.judged)
        prose = self.assessor.evidence(self.row, self.assessor.spec.target).row.prose
        return self.trims or states_facts or is_certain or sum(map(len, prose)) > len(self.judged[0].result.text)

    def best(self) -> Result:
        """Takes the first texts that pass, and then those with the best scores."""
        first, *others = (each.result for each in sorted(self.judged, key=self._rank)[: self.count])
        return replace(first, alternatives=others)

    def _rank(self, judged: _Judged) -> tuple[float, ...]:
        """A text that obeys the rules is better than any that does not. Of equal scores, such as 0, fewer faults win.

        Among trimmed texts, one that only omits something is better than one that is false.
        """
        result = judged.result
        if self.trims:
            is_false = any(problem.kind not in GAPS for problem in judged.problems)
            length = len(result.text) if judged.faults else 0
            return bool(result._broken), is_false, judged.is_damaged, judged.faults, -length
        if not result.problems:
            return (0,)
        return 1, bool(result._broken), -(result.score or 0), judged.faults


def _trimmed(result: Result, sentences: list[Span], template: Template) -> Result:
    """A token goes with the sentence in which it starts, and so does the space before that sentence."""
    text, spans = without(result.text, sentences), sentence_spans(result.text)
    gone = [range(end, span[1]) for (_, end), span in pairwise([(0, 0), *spans]) if span in sentences]
    gone.append(range(spans[-1][1], len(result.text)))
    return replace(_shortened(result, text, gone, template), finish_reason="stop")


def _shortened(result: Result, text: str, gone: list[range], template: Template) -> Result:
    """Returns the result with this text, and without the tokens that start in the parts that are gone."""
    # A token may hold only a part of a character, so the lengths of the tokens' own texts do not add up.
    starts = [len(template.text(result._ids[:at]).rstrip("\ufffd")) for at in range(len(result._ids))]
    kept = [at for at, start in enumerate(starts) if not any(start in part for part in gone)]
    logprobs = [result.token_logprobs[at] for at in kept]
    return replace(
        result,
        text=text,
        logprob=sum(logprobs),
        tokens=[result.tokens[at] for at in kept],
        token_logprobs=logprobs,
        _ids=tuple(result._ids[at] for at in kept),
        _texts={name: replace(each, text=text) for name, each in result._texts.items()},
    )
