"""`--check`: gives each text its verdict, and chooses among a row's candidates by it."""

from collections.abc import Sequence
from dataclasses import replace

from graftlm.config.settings import Decoding
from graftlm.core.cells import Inputs
from graftlm.core.result import Problem, Result
from graftlm.facts.words import Cells
from graftlm.model.field_facts import field_problems
from graftlm.model.graft import Graft

WIDER_CANDIDATES = 12  # A faulty row is searched again for at least this many texts.
MOST_JUDGED = 5  # The entailment model is slow, so it reads only this many of them in search of one that passes.


class Check:
    def __init__(self, model: Graft, settings: Decoding) -> None:
        self.spec, self.columns, self.checker, self.count = model.spec, model.columns, model.checker, settings.n
        self.wider = settings.replace(n=min(max(WIDER_CANDIDATES, 2 * settings.n, settings.beams), 1024))
        # An older model keeps the choices that it was released with. Among open texts, none would pass anyway.
        self.by_verdict = bool(model.spec.lexicon and model.spec.lexicon.must_state)

    def candidates(self, result: Result, row: Inputs, known: Sequence[Result] = ()) -> list[Result]:
        """Returns the candidates of `result` that are not yet `known`, each with its unsupported claims."""
        cells, texts = self.columns.evidence(row), [(candidate.text, candidate.fields) for candidate in known]
        found = [
            replace(candidate, alternatives=[], problems=None, unsupported=self._unsupported(candidate, cells))
            for candidate in result.candidates
            if (candidate.text, candidate.fields) not in texts
        ]
        return [self._judged(candidate, row) for candidate in found] if self.by_verdict and not known else found

    def _unsupported(self, result: Result, cells: Cells) -> list[str]:
        written = (result._texts[field.name] for field in self.spec.fields if field.kind == "text")
        texts = [each.text for each in written if not each.is_given] if self.spec.fields else [result.text]
        return [claim for text in texts for claim in self.checker.claims.unsupported(text, cells)]

    def wants_more(self, candidates: Sequence[Result]) -> bool:
        """Whether the row is worth searching again, with the `wider` settings."""
        return any(map(_faults, candidates)) if self.by_verdict else any(text.unsupported for text in candidates)

    def best(self, candidates: Sequence[Result], row: Inputs) -> Result:
        """Prefers texts that pass, and then the first with the fewest numbers, names and labels that no input gave."""
        ordered = sorted(candidates, key=lambda result: (bool(result._broken), len(result.unsupported or ())))
        if self.by_verdict:
            sound = [place for place, text in enumerate(ordered) if text.problems is not None and not _faults(text)]
            for place in range(min(len(ordered), MOST_JUDGED + self.count - 1)):
                if len(sound) < self.count and ordered[place].problems is None:
                    ordered[place] = self._judged(ordered[place], row)
                    sound += [] if _faults(ordered[place]) else [place]
            ordered = [ordered[place] for place in dict.fromkeys([*sound, *range(len(ordered))])]
        first, *others = (self._judged(text, row) for text in ordered[: self.count])
        return replace(first, alternatives=others)

    def _judged(self, result: Result, row: Inputs) -> Result:
        return result if result.problems is not None else replace(result, problems=self.problems(result, row))

    def problems(self, result: Result, row: Inputs) -> list[Problem]:
        if self.spec.fields:
            return [*result._broken, *field_problems(self.spec, self.columns, self.checker, row, result._texts)]
        cut = result.finish_reason == "length"
        return [*result._broken, *self.columns.problems(self.checker, row, result.text, cut)]


def _faults(result: Result) -> int:
    """Counts the problems that another text might not have."""
    return sum(problem.kind != "unchecked" for problem in result.problems or ())
