"""Finds the columns that would mislead as inputs: ids, constants, repeats, and those that give the target away."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from enum import Enum
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from graftlm.core.cells import fingerprint, is_empty, is_number, to_text
from graftlm.core.errors import Remark
from graftlm.core.messages import shorten
from graftlm.media.files import is_url
from graftlm.tables.examples import FEW_TEXTS
from graftlm.tables.io.media_finder import SeveralPlaces, why_unusable
from graftlm.tables.layouts.chat import chat_of
from graftlm.tables.schema.kinds import media_kind, shell_word
from graftlm.tables.table import Table, TableRow, Totals, most, spread
from graftlm.tables.values.dates import read_date
from graftlm.tables.values.numbers import split_unit
from graftlm.tables.values.texts import references, spaced_words, strip_html

MIN_ROWS = 5  # In fewer, columns are constant or equal by chance.
MIN_REPEATED_IDS = 10
MAX_ROWS_PER_ID = 5  # An image has a few captions, and a product variants. A value with more rows is a class.
MIN_HELD_WORDS = 4  # A shorter target within an input is more likely an answer that is to be found there.
JUDGED_ROWS, JUDGED_CHARACTERS = 200, 20_000
_ID_WORDS = "id|uuid|guid|sku|ean|gtin|upc|asin|isbn|barcode|no\\.?|nr\\.?"
_RECORDS = "image|img|photo|video|audio|clip|file|doc|document|product|item|article|artikel|order|invoice|ticket|serial"
_RECORDS += "|user|customer|account|session|conversation|dialog|dialogue|post|review|record|example|sample|tracking"
_ID_NAME = re.compile(
    rf"(?i:(.*[\W_])?({_ID_WORDS}|({_RECORDS})[\W_]?(id|no\.?|nr\.?|num|number|nummer|key|#))|id[\W_].*)"
    r"|.*[a-z]I[dD]"
)
_PLACE_NAME = re.compile(r"(?i)(.*[\W_])?(idx|index|row)|unnamed: \d+|__index_level_\d+__|#")
_OF_RECORDS = re.compile(rf"(?i)(.*[\W_])?({_RECORDS})[\W_]?\w{{1,6}}\.?")
_OF_CLASSES = re.compile(r"(?i)class|label|categor|type|genre|style|topic|lang|colou?r|size|brand|group|status|level")
_HASH = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?=\d{0,256}[a-f])[0-9a-f]{16,256}", re.IGNORECASE)
_TOKEN = re.compile(r"(?=\D{0,99}\d)(?=.{0,99}[A-Za-z])[\w+/=:.-]{5,100}", re.ASCII)  # A code has letters and digits.
_RECORD_KEEPING = re.compile(
    r"(?i)(.*\.)?((up|down)[ _]?votes|split|(.*[ _]|sent)ids"
    r"|(created|updated|modified|imported|exported|scraped)[ _]?(at|on|date|time)"
    r"|(date|last)[ _]?(created|updated|modified|captured))"
)
_OF_A_RECORDING = re.compile(r"(?i)(.*\.)?(duration|(sample|sampling)[ _]?rate|num[ _]?(frames|samples))([ _]?m?s)?")
_END_MARKER = re.compile(r"</s>|<\|?\w{1,30}\|?>")


class Ground(Enum):
    """How good a reason is to leave a column out. If no input is left, the weakest reasons give way."""

    GUESS = 1
    SURE = 2
    REDUNDANT = 3  # The column is constant or repeats another, and so would be of no use in any case.


class Reason(NamedTuple):
    text: str
    ground: Ground = Ground.SURE
    kind: str = "image"  # What to suggest for a guess that was made before the column got a kind.


class ColumnScreen:
    """Judges one table's columns, in order. `kept` are the inputs that the user named.

    The rows without a target count too if few have one, or with `every_row`.
    """

    def __init__(self, table: Table, target: str, kept: Sequence[str], every_row: bool = False) -> None:
        self.table = table
        self.target = target
        self.labelled = [row for row in table.rows if not is_empty(row.get(target))]
        self._rows = self.labelled
        if every_row or len(self.labelled) < FEW_TEXTS:
            self._rows = [row for index, row in enumerate(table.rows) if not table.is_blank(index)]
        self.constants: dict[str, str] = {}  # Each constant column's value.
        self.doubts: list[str] = []  # They are about columns that stay in.
        self._alike = defaultdict[str, list[str]](list)  # The columns so far, by the content of some of their rows.
        # Every request to a chat model has a question, so that stays even if it repeats a column or the target.
        self._questions = chat.questions if (chat := chat_of(table.recipe)) else []
        self._is_shop = "shop" in table.recipe.layouts
        self._judged = spread(self.labelled, JUDGED_ROWS)
        for name in (*kept, *self._questions) if table.recognises("columns") else ():
            self._twin_of(name)

    def why_useless(self, name: str, alone: bool) -> Reason | None:
        """Returns why a column is no input even if no other is left. `alone` says that there is no other."""
        if not (filled := list(self.table.filled(name))):
            return Reason("it is empty")
        if all(is_empty(row.get(name)) for row in self._rows):
            return Reason("it is empty in every row that has a target")
        if name in self.table.set_aside:
            return Reason(self.table.set_aside[name])
        if self.is_copy(name):
            return Reason("it is a copy of the target")
        if alone:
            return None
        if self._is_shop and (fault := why_unusable(self.table, name)):
            return Reason(fault, Ground.GUESS)
        return self._as_id(name, filled)

    def is_copy(self, name: str) -> bool:
        return self._share(name, lambda cell, target: bool(_plain_texts(cell) & _plain_texts(target))) >= 0.9

    def why_misleading(self, name: str, kinds: Sequence[str]) -> Reason | None:
        """Returns why a column is no input if another one is. `kinds` are those of all that are left."""
        has_media = bool({"image", "audio", "video"} & set(kinds))
        is_question = name in self._questions
        if not is_question and (reason := self._as_holding_target(name, 0.5 if has_media else 0.9)):
            return reason
        if "rejected" in name.lower() and "chosen" in self.target.lower():
            fix = f"(--set {shell_word(f'rejected={name}')} learns to avoid it)"
            return Reason(Remark("its name says that it holds another answer", fix), Ground.GUESS)
        cells = [row.get(name) for row in self._rows]
        if len(cells) >= MIN_ROWS and not self._holds_options(name, cells[0]):
            if (value := _text(cells[0])) and all(_text(cell) == value for cell in cells):
                self.constants[name] = value
                return Reason(f"it is constant: every row has {shorten(value, 30)!r}", Ground.REDUNDANT)
            if not is_question and (twin := self._twin_of(name)):
                return Reason(f"it is a duplicate of {twin!r}", Ground.REDUNDANT)
        reason = self._as_record_keeping(name, cells, kinds)
        if reason and (self.is_quoted(name, least=3) or media_kind(self.table, name, list(self.table.filled(name)))):
            return None
        return reason

    def _as_record_keeping(self, name: str, cells: list[Any], kinds: Sequence[str]) -> Reason | None:
        if all(_HASH.fullmatch(_text(cell)) for cell in cells if not is_empty(cell)):
            return Reason("it holds hashes")
        if _RECORD_KEEPING.fullmatch(name) or ("audio" in kinds and _OF_A_RECORDING.fullmatch(name)):
            return Reason("its name says that it is about the record, not about what the text says", Ground.GUESS)
        if all(_is_code(_text(cell)) for cell in cells) and len(set(map(_text, cells))) == len(cells) >= 2 * MIN_ROWS:
            return Reason("it looks like an id, with a code of its own for each row", Ground.GUESS)
        return None

    def _holds_options(self, name: str, cell: Any) -> bool:
        """A product's sizes stay in even if all products have the same, since the next one may not."""
        return name in self.table.never_numbers or (self._is_shop and "; " in _text(cell))

    def is_quoted(self, name: str, least: int, share: float = 0.2) -> bool:
        """Whether targets state the column's value, word for word. Fewer than `least` characters may be chance."""

        def is_stated(cell: Any, target: Any) -> bool:
            words = spaced_words(_text(cell)[:JUDGED_CHARACTERS])
            return len(words.strip()) >= least and any(words in spaced_words(text) for text in _plain_texts(target))

        return self._share(name, is_stated) >= share

    def _as_id(self, name: str, filled: list[int]) -> Reason | None:
        table, cells = self.table, [self.table.rows[index][name] for index in filled]
        if not all(isinstance(cell, str | int | float) and " " not in _text(cell) for cell in cells):
            return None
        texts = list(map(_text, cells))
        whole = table.totals.get(name) or Totals(len(texts), distinct=len(set(texts)))
        distinct = whole.distinct
        rare = distinct == whole.filled or (distinct >= MIN_REPEATED_IDS and whole.filled <= MAX_ROWS_PER_ID * distinct)
        has_hashes = all(map(_HASH.fullmatch, texts))
        is_named = bool(_ID_NAME.fullmatch(name))
        # Under the name of an id, a value with many rows is a class only if it is one of a few, or is named as one.
        is_many = distinct >= MIN_REPEATED_IDS or _OF_RECORDS.fullmatch(name)
        is_shared = has_hashes or (is_named and is_many and not _OF_CLASSES.search(name))
        if distinct < 2 or not (rare or (is_shared and table.recognises("ids"))) or "" in texts:
            return None
        try:
            if media_kind(table, name, filled):
                return None
        except SeveralPlaces as error:  # An id is no input in any case, so this need not stop the run.
            if not (is_named or _PLACE_NAME.fullmatch(name)):
                raise
            self.doubts.append(str(error))
        places = [table.number(index) - 1 for index in filled]
        counts = (map(str, (i + start for i in indices)) for indices in (range(len(texts)), places) for start in (0, 1))
        if len(texts) >= MIN_ROWS and any(all(map(str.__eq__, texts, count)) for count in counts):
            return Reason("it looks like a row id")

        def is_within(cell: Any, target: Any) -> bool:  # An id may be part of a longer code, unless it is short.
            return len(value := _text(cell).casefold()) >= 5 and any(value in text for text in _plain_texts(target))

        if self._share(name, is_within) >= 0.9 or self.is_quoted(name, least=1, share=0.9 if rare else 0.5):
            return None
        if not rare:
            return Reason("it holds hashes") if has_hashes else Reason("it looks like an id", Ground.GUESS, "label")
        if is_named or has_hashes or _PLACE_NAME.fullmatch(name):
            return Reason("it looks like a row id")
        return Reason("it holds links, which name no image or recording") if all(map(is_url, texts)) else None

    def _as_holding_target(self, name: str, least: float) -> Reason | None:
        def holds(cell: Any, target: Any, test: Callable[[str, str], bool] = str.__contains__) -> bool:
            whole = spaced_words(_END_MARKER.sub(" ", strip_html(_text(cell)[-JUDGED_CHARACTERS:].replace("\\n", " "))))
            return any(words.strip() and test(whole, words) for words in map(spaced_words, _plain_texts(target)))

        if self._share(name, holds) < least:
            return None
        # An instruction that lists every label holds the other rows' targets too.
        pairs = [(row.get(name), row[self.target], below[self.target]) for row, below in pairwise(self._judged)]
        others = [(cell, other) for cell, own, other in pairs if other != own]
        if self._share(name, partial(holds, test=str.endswith)) >= least:
            if most(holds(*pair, str.endswith) for pair in others):
                return None
            # If only the words agree, the task may be to restore the case and the punctuation.
            is_typed = self._share(name, _holds_as_typed) >= least
            return Reason("it contains the target", Ground.SURE if is_typed else Ground.GUESS)
        if most(holds(*pair) for pair in others):
            return None
        is_long = self._share(name, lambda _, target: len(_text(target).split()) >= MIN_HELD_WORDS) >= 0.5
        if is_long and not self._has_questions():
            return Reason("it contains the target", Ground.GUESS)
        self.doubts.append(
            f"{name!r} contains the target. It stays an input, on the guess that the target is to be found in it. "
            f"If new rows will not have it there, add --ignore {shell_word(name)}."
        )
        return None

    def _has_questions(self) -> bool:
        """Whether a column holds questions, whose answers are then to be found in another."""
        others = (name for name in self.table.columns if name != self.target)
        return any(self._share(name, lambda cell, _: _text(cell).endswith(("?", "？"))) >= 0.5 for name in others)

    def _share(self, name: str, test: Callable[[Any, Any], bool]) -> float:
        """Returns in which share of the rows that have both, the column's cell and the target pass the test."""
        rows: Sequence[TableRow] = [row for row in self._judged if not is_empty(row.get(name))]
        if 2 * len(rows) < len(self._judged):  # The column is sparse, so its rows must be looked for.
            rows = spread([row for row in self.labelled if not is_empty(row.get(name))], JUDGED_ROWS)
        return sum(test(row[name], row[self.target]) for row in rows) / max(1, len(rows))

    def _twin_of(self, name: str) -> str | None:
        """Returns an earlier column with the same cells, and remembers this one if there is none."""
        rows = self._rows
        alike = self._alike[_content(name, rows[:JUDGED_ROWS])]
        twin = next((other for other in alike if _content(other, rows) == _content(name, rows)), None)
        if twin is None:
            alike.append(name)
        return twin


def names_a_record(name: str) -> bool:
    """Whether a column's name is that of an id, of a row's number or of when the row was made."""
    return any(pattern.fullmatch(name) for pattern in (_ID_NAME, _PLACE_NAME, _RECORD_KEEPING))


def _holds_as_typed(cell: Any, target: Any) -> bool:
    whole = " ".join(strip_html(_text(cell)[-JUDGED_CHARACTERS:]).casefold().split())
    return any(text in whole for text in _plain_texts(target))


def _content(name: str, rows: Sequence[TableRow]) -> str:
    cells = (row.get(name) for row in rows)
    return fingerprint(["" if is_empty(cell) else _text(cell)[:JUDGED_CHARACTERS].casefold() or cell for cell in cells])


def _text(cell: Any) -> str:
    """Returns "" for a cell that is empty or has no text."""
    if type(cell) is str:
        return cell.strip()
    try:
        return "" if is_empty(cell) or getattr(cell, "shape", None) else to_text(cell)
    except ValueError:
        return ""


def _is_code(text: str) -> bool:
    return bool(_TOKEN.fullmatch(text)) and not (split_unit(text) or read_date(text) or is_number(text))


def _plain_texts(cell: Any) -> set[str]:
    try:
        return {" ".join(strip_html(text[:JUDGED_CHARACTERS]).casefold().split()) for text in references(cell)}
    except ValueError:
        return set()
