"""`--check`: gives each text its verdict, and chooses among a row's candidates by it."""

from dataclasses import replace

from graftlm.config.settings import Decoding
from graftlm.core.cells import Inputs
from graftlm.core.result import Result
from graftlm.model.verdicts import Assessor

WIDER_CANDIDATES = 12  # A faulty row is searched again for at least this many texts.
MOST_JUDGED = 4  # A judge is slow, so it reads only this many more of them than are wanted.


def widened(settings: Decoding) -> Decoding:
    """Returns the settings of a row's second search."""
    return settings.replace(n=min(max(WIDER_CANDIDATES, 2 * settings.n, settings.beams), 1024))


class Selection:
    """Chooses `count` texts for one row, from at most two searches."""

    def __init__(self, assessor: Assessor, row: Inputs, count: int) -> None:
        self.assessor, self.row, self.count = assessor, row, count
        self.judged: list[Result] = []

    def after(self, result: Result) -> Result | None:
        """Takes a search's texts. It returns the final ones, or None if a `widened` search is to come first."""
        known = [(candidate.text, candidate.fields) for candidate in self.judged]
        new = [candidate for candidate in result.candidates if (candidate.text, candidate.fields) not in known]
        for candidate in sorted(new, key=lambda each: bool(each._broken))[: self.count + MOST_JUDGED - 1]:
            if sum(not _faults(each) for each in self.judged) < self.count:
                verdict = self.assessor.result(self.row, candidate)
                self.judged.append(replace(candidate, alternatives=[]).with_verdict(verdict))
        return self.best() if known or not self._is_worth_more() else None

    def _is_worth_more(self) -> bool:
        """No text passes if the inputs are cut. Nor does an open one, which neither states facts nor condenses prose.

        So that is written again only for a certain fault, such as a loop or a wrong number.
        """
        if not any(map(_faults, self.judged)) or self.assessor.is_cut(self.row):
            return False
        states_facts = any(checker.lexicon.must_state != [] for checker in self.assessor.checkers.values())
        is_certain = any(_faults(each) and not each.score for each in self.judged)
        prose = self.assessor.evidence(self.row, self.assessor.spec.target).row.prose
        return states_facts or is_certain or sum(map(len, prose)) > len(self.judged[0].text)

    def best(self) -> Result:
        """Takes the first texts that pass, and then those with the best scores."""
        first, *others = sorted(self.judged, key=_rank)[: self.count]
        return replace(first, alternatives=others)


def _faults(result: Result) -> int:
    """Counts the problems that another text might not have."""
    return sum(problem.kind != "unchecked" for problem in result.problems or ())


def _rank(result: Result) -> tuple[bool, bool, float, int]:
    """A text that obeys the rules is better than any that does not. Of equal scores, such as 0, fewer faults win."""
    if not result.problems:
        return False, False, 0, 0
    return True, bool(result._broken), -(result.score or 0), _faults(result)
