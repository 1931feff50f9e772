"""Whether a target's blank cells are empty, or were only never filled in.

A cell is empty for a reason, which the row's inputs give. One that nobody got round to has no reason there.
"""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from graftlm.core.cells import is_empty
from graftlm.tables.table import Table

FEWEST, JUDGED_ROWS, JUDGED_CHARACTERS = 6, 2000, 2000
FORESEEN = 0.75  # The area under the ROC curve from which the inputs count as telling the blank cells apart.
_NOTHING = re.compile(r"(?i)none|nothing|n/?a|-|\[\]|\{\}")
_READABLE = ("text", "label", "number", "date")


def blank_meaning(
    table: Table, name: str, kind: str, blank: Sequence[bool], inputs: Mapping[str, str], targets: Sequence[str]
) -> tuple[str, str]:
    """Returns "empty" or "unknown", and why. `inputs` have their kinds, and `targets` are the other ones."""
    # A row with no target at all is skipped, and says nothing of this one.
    rows = [
        (row, is_blank)
        for row, is_blank in zip(table.rows, blank, strict=True)
        if not is_blank or not all(is_empty(row.get(other)) for other in targets)
    ]
    blanks = np.array([is_blank for _, is_blank in rows])
    if not blanks.any():
        return "unknown", "their rows have no target at all"
    cells = (row.get(name) for row, is_blank in rows if not is_blank)
    if (word := next((cell for cell in cells if _NOTHING.fullmatch(str(cell).strip())), None)) is not None:
        return "unknown", f"other cells say {word!r} for none"
    readable = list(table.present(column for column in inputs if inputs[column] in _READABLE))
    some = slice(None, None, 1 + len(rows) // JUDGED_ROWS)
    can_judge = min(blanks[some].sum(), (~blanks[some]).sum()) >= FEWEST
    if can_judge and readable and _foreseen([row for row, _ in rows[some]], readable, blanks[some]):
        return "empty", "the inputs tell which they are"
    if can_judge and np.count_nonzero(np.diff(blanks)) <= 2:
        return "unknown", "they are all in one part of the table"
    if can_judge and len(readable) == len(inputs):
        return "unknown", "the inputs do not tell which they are"
    return ("unknown", "as is usual for a text") if kind == "text" else ("empty", f"as is usual for the kind {kind}")


def _foreseen(rows: Sequence[Mapping[str, object]], columns: Sequence[str], blanks: np.ndarray) -> bool:
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import StratifiedKFold, cross_val_score

    def terms(row: Mapping[str, object]) -> list[str]:
        cells = {name: "" if is_empty(row.get(name)) else str(row[name])[:JUDGED_CHARACTERS] for name in columns}
        return [f"{name} {word}" for name, cell in cells.items() for word in re.findall(r"\w+|^$", cell.lower())] + [""]

    features = TfidfVectorizer(analyzer=terms, binary=True).fit_transform(rows)
    folds, model = StratifiedKFold(3, shuffle=True, random_state=0), LogisticRegression(C=10, solver="liblinear")
    # Among a few cells, a high score may be luck.
    luck = 0.5 + 0.8 / np.sqrt(min(blanks.sum(), (~blanks).sum()))
    return bool(cross_val_score(model, features, blanks, cv=folds, scoring="roc_auc").mean() >= max(FORESEEN, luck))
