"""Which columns are inputs, and of what kind."""

import re
from dataclasses import dataclass

from graftlm.config.training import TrainFlags
from graftlm.core.cells import is_empty, is_number, to_text
from graftlm.core.console import shorten
from graftlm.core.errors import GraftError, choices
from graftlm.data.media.kinds import guess_kind
from graftlm.data.misleading import why_left_out
from graftlm.data.numbers import may_be_number
from graftlm.data.table import Table, match_column

MAX_LABELS = 1000
MAX_LABEL_WORDS = 5
_NOTHING = re.compile(r"\[\]|-|n/?a|nan|none|null", re.IGNORECASE)  # these say nothing of a column's kind
_CODE = re.compile(r"0\d+")  # 007 is not the number 7


@dataclass(frozen=True)
class InputColumn:
    name: str
    kind: str
    reason: str


@dataclass(frozen=True)
class Schema:
    target: str
    group: str | None
    inputs: list[InputColumn]
    left_out: dict[str, str]  # each with its reason


def named_columns(flags: TrainFlags) -> list[str]:
    """The names that the header should have, which tell it from title rows."""
    return [name for name in (flags.target, flags.group, *flags.ignore) if name]


def choose_schema(table: Table, flags: TrainFlags) -> Schema:
    if flags.target is None:
        raise GraftError(f"Name the column to write with --target. {choices('', table.columns)}")
    target = table.find(flags.target)
    group = table.find(flags.group) if flags.group else None
    ignored = {table.find(name) for name in flags.ignore}
    roles = dict.fromkeys(ignored, "ignored") | {group: "the group", target: "the target"}
    if group == target or target in ignored:
        raise GraftError(f"{target!r} is the target, so it cannot also be ignored or be the group.")
    asked = dict(_split_kind(table, word) for word in flags.input)
    stated = dict(_split_kind(table, word) for word in flags.kind)
    if bare := next((name for name, kind in stated.items() if not kind), None):
        raise GraftError(f"--kind {bare} names no kind. Write it as COL:KIND, such as {bare}:label.")
    if clash := next((name for name in asked | stated if name in roles), None):
        raise GraftError(f"{clash!r} is {roles[clash]}, so it cannot also be an input. Name it once.")
    others = [name for name in table.columns if name not in roles]
    left_out = {
        name: reason
        for name in others
        if name not in asked | stated
        and (reason := "--input does not name it" if asked else why_left_out(table, name, target, len(others) == 1))
    }
    asked = (asked or dict.fromkeys(name for name in others if name not in left_out)) | stated
    if not asked:
        reasons = "".join(f" {name!r} is left out: {reason}." for name, reason in left_out.items())
        raise GraftError(
            f"{table.name} has no input column beside {target!r}.{reasons} Add one, or name it with --input."
        )
    inputs = [InputColumn(name, *((kind, "as given") if kind else _infer(table, name))) for name, kind in asked.items()]
    return Schema(target, group, inputs, left_out)


def _split_kind(table: Table, word: str) -> tuple[str, str | None]:
    """COL or COL:KIND, where COL may itself hold a colon."""
    name, colon, kind = word.rpartition(":")
    if not colon or match_column(word, table.columns):
        return table.find(word), None
    return table.find(name), kind


def is_word(text: str) -> bool:
    """Whether it keeps its column from being one of numbers."""
    return not (is_number(text) or may_be_number(text)) or bool(_CODE.fullmatch(text))


def is_short(text: str) -> bool:
    """Enough for a label."""
    return len(text) <= 60 and len(text.split()) <= MAX_LABEL_WORDS


def _infer(table: Table, name: str) -> tuple[str, str]:
    cells = {index: cell for index, cell in enumerate(table.cells(name)) if not is_empty(cell)}
    given = [cell for cell in cells.values() if not (isinstance(cell, str) and _NOTHING.fullmatch(cell.strip()))]
    if media := guess_kind(given[:: max(1, len(given) // 50)], table.folder, name):
        return media
    texts = []
    for index, cell in cells.items():
        try:
            texts.append(to_text(cell))
        except ValueError as error:
            raise GraftError(f"{table.where(index, name)}: {error}.") from None
    words = [text for text in texts if is_word(text)]
    if texts and not words:
        return "number", "every value is a number"
    aside = f"; {shorten(words[0], 30)!r} is not a number" if 0 < len(words) < len(texts) / 2 else ""
    distinct = set(texts)
    short, filled = all(map(is_short, distinct)), table.totals[name].filled if name in table.totals else len(texts)
    few = len(distinct) <= min(MAX_LABELS, filled / 2) or (len(distinct) <= 10 and not any(" " in t for t in distinct))
    if texts and short and few:
        return "label", f"{len(distinct)} distinct short values{aside}"
    rows = f"{len(texts)} {'sampled ' * bool(table.totals)}rows"
    return "text", f"{len(distinct)} distinct values in {rows}{'' if short else ', some long'}{aside}"
