"""`--check`: of several candidates, the first with the fewest numbers, names and label values that no input gave."""

from collections.abc import Sequence
from dataclasses import replace

from graftlm.config.decoding import Decoding
from graftlm.core.cells import Inputs
from graftlm.core.result import Result
from graftlm.inference.generate import write
from graftlm.inference.journal import Journal
from graftlm.model.graft import Graft

CANDIDATES = 12


def generate_checked(
    model: Graft, rows: Sequence[Inputs], settings: Decoding, journal: Journal | None = None
) -> list[Result]:
    """As `write`, unless `settings.check`. Only rows whose first texts have a fault are searched more widely."""
    results = write(model, rows, settings, journal=journal)
    if not settings.check:
        return results
    check = Check(model, settings)
    found = list(map(check.candidates, results, rows))
    again = [index for index, own in enumerate(found) if any(result.unsupported for result in own)]
    for index, result in zip(again, write(model, [rows[i] for i in again], check.wider, journal=journal), strict=True):
        found[index] += check.candidates(result, rows[index], found[index])
    return list(map(check.best, found))


class Check:
    def __init__(self, model: Graft, settings: Decoding) -> None:
        self.columns, self.claims, self.count = model.columns, model.columns.claims(model.spec.frame.prompt), settings.n
        self.wider = settings.replace(n=min(max(CANDIDATES, 2 * settings.n, settings.beams), 1024))

    def candidates(self, result: Result, row: Inputs, known: Sequence[Result] = ()) -> list[Result]:
        """Those that are not yet `known`, each with its faults."""
        cells, texts = self.columns.all_to_text(row), {own.text for own in known}
        new = (own for own in result.candidates if own.text not in texts)
        return [replace(own, alternatives=[], unsupported=self.claims.unsupported(own.text, cells)) for own in new]

    def best(self, candidates: Sequence[Result]) -> Result:
        first, *others = sorted(candidates, key=lambda result: len(result.unsupported or ()))
        return replace(first, alternatives=others[: self.count - 1])
