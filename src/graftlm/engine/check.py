"""`--check`: gives each text its verdict, and chooses among a row's candidates by it."""

from collections.abc import Sequence
from dataclasses import replace

from graftlm.config.settings import Decoding
from graftlm.core.cells import Inputs
from graftlm.core.result import Result
from graftlm.engine.backend import Runtime

WIDER_CANDIDATES = 12  # A faulty row is searched again for at least this many texts.
MOST_JUDGED = 4  # A judge is slow, so it reads only this many more of them than are wanted.


class Check:
    def __init__(self, runtime: Runtime, settings: Decoding) -> None:
        self.assessor, self.count = runtime.assessor(settings), settings.n
        self.wider = settings.replace(n=min(max(WIDER_CANDIDATES, 2 * settings.n, settings.beams), 1024))

    def candidates(self, result: Result, row: Inputs, known: Sequence[Result] = ()) -> list[Result]:
        """Returns the `known` candidates and then the new ones of `result`, which are judged until enough are sound."""
        found, texts = list(known), [(candidate.text, candidate.fields) for candidate in known]
        new = [candidate for candidate in result.candidates if (candidate.text, candidate.fields) not in texts]
        for candidate in sorted(new, key=lambda each: bool(each._broken))[: self.count + MOST_JUDGED - 1]:
            if sum(not _faults(each) for each in found) < self.count:
                found.append(replace(candidate, alternatives=[]).with_verdict(self.assessor.result(row, candidate)))
        return found

    def wants_more(self, candidates: Sequence[Result], row: Inputs) -> bool:
        """Whether the row is worth searching again, with the `wider` settings.

        No text passes if the inputs are cut. Nor does an open one, which neither states facts nor condenses prose,
        so that is written again only for a certain fault, such as a loop or a wrong number.
        """
        if not any(map(_faults, candidates)) or (evidence := self.assessor.evidence(row)).is_cut:
            return False
        states_facts = any(checker.lexicon.must_state != [] for checker in self.assessor.checkers.values())
        is_certain = any(_faults(each) and not each.score for each in candidates)
        return states_facts or is_certain or sum(map(len, evidence.row.prose)) > len(candidates[0].text)

    def best(self, candidates: Sequence[Result]) -> Result:
        """Takes the first texts that pass, and then those with the best scores."""
        first, *others = sorted(candidates, key=_rank)[: self.count]
        return replace(first, alternatives=others)


def _faults(result: Result) -> int:
    """Counts the problems that another text might not have."""
    return sum(problem.kind != "unchecked" for problem in result.problems or ())


def _rank(result: Result) -> tuple[bool, bool, float, int]:
    """A text that obeys the rules is better than any that does not. Of equal scores, such as 0, fewer faults win."""
    if not result.problems:
        return False, False, 0, 0
    return True, bool(result._broken), -(result.score or 0), _faults(result)
