"""Reads a column in which a person has marked each text as right or wrong."""

import re
from typing import Any

from graftlm.core.errors import DataError
from graftlm.core.messages import note, shorten
from graftlm.tables.table import Table, fold, fold_words

_ANSWERS = dict.fromkeys(["yes", "y", "true", "t", "1", "ja", "oui", "sí", "si"], True)
_ANSWERS |= dict.fromkeys(["no", "n", "false", "f", "0", "-1", "nein", "non"], False)
_RIGHT = (
    "right|correct|ok|okay|good|fine|pass(ed)?|faithful|accurate|supported|consistent|accept(ed)?|approved?|[✓✔✅👍]"
)
_WRONG = (
    r"wrong|incorrect|not ok|nok|bad|fail(ed)?|unfaithful|inaccurate|unsupported|inconsistent|reject(ed)?|errors?"
    r"|mistakes?|faulty|hallucinat\w+|[✗✘❌👎]"
)
_OF_MARKS = re.compile(
    rf"(is |has |human |my |text |manual )*({_RIGHT}|{_WRONG}|label|verdict|judge?ment|faithfulness|correctness)\?*"
)


def read_marks(table: Table, column: str) -> dict[int, bool]:
    """Returns whether each marked row's text is right. Under a name such as `hallucinated`, yes means wrong."""
    said = {index: _word(cell) for index, cell in table.filled(column).items()}
    name = fold_words(column)
    is_negated = re.search(rf"\b({_RIGHT}|no|not|free)\b", name.replace("not ok", ""))
    asks_if_wrong = bool(re.search(rf"\b({_WRONG})\b", name)) and not is_negated
    if asks_if_wrong and _ANSWERS.keys() & said.values():
        note(f"In {column!r}, yes, true and 1 are taken to mean that the text is wrong.")
    marks = {}
    for index, word in said.items():
        if not _is_mark(word):
            fault = f"{shorten(str(table.rows[index][column]))!r} does not say whether the text is right."
            fix = "Write right or wrong, or empty the cell if the text was not read."
            raise DataError(f"{table.where(index, column)}: {fault}", fix)
        marks[index] = _ANSWERS[word] != asks_if_wrong if word in _ANSWERS else bool(re.fullmatch(_RIGHT, word))
    return marks


def holds_marks(table: Table, column: str) -> bool:
    """Whether a column that nobody has named looks like an opinion of the texts, by its cells and its name."""
    said = {_word(cell) for cell in table.filled(column).values()}
    is_plain = said <= {"right", "wrong", "correct", "incorrect", "faithful", "unfaithful"} and said != {"right"}
    return bool(said) and all(map(_is_mark, said)) and (is_plain or bool(_OF_MARKS.fullmatch(fold_words(column))))


def _is_mark(word: str) -> bool:
    return word in _ANSWERS or bool(re.fullmatch(f"{_RIGHT}|{_WRONG}", word))


def _word(cell: Any) -> str:
    return fold(str(cell)[:40]).removesuffix(".0").rstrip(".!\ufe0f")
