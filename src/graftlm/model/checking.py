"""`--check`: of several candidates, the first with the fewest numbers, names and label values that no input gave."""

from collections.abc import Sequence
from dataclasses import replace

from graftlm.config.decoding import Decoding
from graftlm.core.cells import Inputs
from graftlm.core.result import Result
from graftlm.model.graft import Graft
from graftlm.model.writing import write

CANDIDATES = 12


def write_checked(model: Graft, rows: Sequence[Inputs], settings: Decoding) -> list[Result]:
    """As `write`, unless `settings.check`. Only rows whose first texts have a fault are searched more widely."""
    results = write(model, rows, settings)
    if not settings.check:
        return results
    claims = model.columns.claims(model.spec.frame.prompt)

    def checked(result: Result, row: Inputs) -> list[Result]:
        cells = model.columns.spell_all(row)
        return [
            replace(own, alternatives=[], unsupported=claims.unsupported(own.text, cells)) for own in result.candidates
        ]

    found = list(map(checked, results, rows))
    again = [index for index, own in enumerate(found) if any(result.unsupported for result in own)]
    wider = settings.replace(n=min(max(CANDIDATES, 2 * settings.n, settings.beams), 1024))
    for index, result in zip(again, write(model, [rows[i] for i in again], wider), strict=True):
        texts = {own.text for own in found[index]}
        found[index] += [own for own in checked(result, rows[index]) if own.text not in texts]
    ranked = [sorted(own, key=lambda result: len(result.unsupported or ())) for own in found]
    return [replace(own[0], alternatives=own[1 : settings.n]) for own in ranked]
