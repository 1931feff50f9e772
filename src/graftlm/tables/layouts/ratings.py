"""Finds what says that an answer is bad or cancelled, and an annotation's other bookkeeping.

The same words also describe things, as a review's `label` and an order's `cancelled` do. So a column counts only
where the target is plainly an answer, or where the column is named after the target.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from graftlm.core.cells import is_empty
from graftlm.tables.table import Table, fold, fold_words

_ANSWER = re.compile(r"(.* )?(completion|response|answer|output|reply|assistant)s?( text)?")
_PROMPT = re.compile(r"(.* )?(prompt|instruction)( text)?")
_QUESTION = re.compile(r"(.* )?(question|query)( text)?")
_OF_A_QUESTION = re.compile("label|score|vote|correct|accepted|approved|rejected")  # These may be what the answer says.
# Each of these is yes for a good answer, unless it is in `_AGAINST`.
_OPINION = re.compile(
    r"(is |was |user |human )?(label|kto tag|(un)?desirable|feedback|rating|vote|score|thumbs?( ?up| ?down)?|"
    r"(dis)?liked?|good|bad|helpful|correct|accepted|approved|rejected)"
)
_STATE = re.compile(r"(is |was )?(cancell?ed|skipped|discarded|status|weight|train(ing)?|loss mask)")
# Of a review, `review_approved` is a verdict, but `review_label` is its sentiment.
_VERDICT = re.compile(r"(is |was )?(approved|accepted|rejected|cancell?ed|skipped|discarded|status|feedback)")
_AGAINST = re.compile(r".*(undesirable|down|dislike|bad|rejected|cancel|skipped|discarded)")
_YES = re.compile(r"true|yes|1|good|positive|(thumbs? ?)?up(vote)?|liked?|accept(ed)?|approved?|desirable|👍")
_NO = re.compile(r"false|no|0|-1|bad|negative|(thumbs? ?)?down(vote)?|disliked?|reject(ed)?|ignore|undesirable|👎")
_UNRATED = {"none", "null", "neutral", "unrated", "n/a"}
_ENDED = re.compile(r"cancell?ed|skipped|discarded|rejected|failed|incomplete")
_THUMBS = re.compile("thumb|👍|👎")
_OF_AN_ANNOTATION = re.compile(
    r"annotator( id)?|annotation id|completed by|lead time|was cancelled|ground truth|(input|task) hash|"
    r"(session|view) id|timestamp"
)
_LABEL_STUDIO = re.compile(r"(annotations|completions)\.result\.")


def marks_turn_bad(message: Mapping[str, Any]) -> bool:
    """A turn's `label` may number its class, and its `score` or `rating` be on any scale, so their 0 says nothing."""
    inner = (message[key] for key in ("feedback", "annotation", "metadata") if isinstance(message.get(key), Mapping))
    fields = (item for each in (message, *inner) for item in each.items())
    marks = {fold_words(str(key)): _word(value) for key, value in fields if isinstance(value, str | int | float)}
    return any(
        _is_bad(name, word)
        and not (name in ("label", "score") and word != "false")
        and (name, word) not in (("rating", "0"), ("vote", "0"))
        for name, word in marks.items()
        if _OPINION.fullmatch(name) or _STATE.fullmatch(name)
    )


def bad_marks(table: Table, targets: Sequence[str]) -> dict[str, set[str]]:
    """Returns the columns that judge the targets, each with the values that mark an answer as bad."""
    if not table.recognises("ratings"):
        return {}
    chats = table.recipe.layouts.get("chat", {}).get("conversations", {})
    is_annotated = bool(_bookkeeping(table, targets))
    steps = [fold_words(step) for step in targets[0].split(".")]
    is_record = is_annotated or fold(targets[0]) in map(fold, chats)  # A row is about its answer, and about no thing.
    is_answer = any(map(_ANSWER.fullmatch, steps))
    names = [fold_words(column.rpartition(".")[2]) for column in table.columns if is_answer]
    has_prompt = any(map(_PROMPT.fullmatch, names))
    has_question = any(map(_QUESTION.fullmatch, names))
    marks = {}
    for column in (column for column in table.columns if column not in targets):
        path = [fold_words(step) for step in column.split(".")]
        path = path[:-1] if path[1:] and path[-1] in ("value", "type") else path  # As in `feedback.value`.
        name = path[-1].removeprefix(f"{steps[-1]} ")
        is_own = name != path[-1] and (is_answer or bool(_VERDICT.fullmatch(name)))
        is_own = is_own or (is_answer and len(path) > 1 and path[:-1] == steps[: len(path) - 1])
        if name == "answer" and is_annotated:  # Prodigy's is accept, reject or ignore.
            name = "accepted"
        is_opinion = bool(_OPINION.fullmatch(name))
        if not (is_opinion or _STATE.fullmatch(name)) or (is_annotated and path[0] == "data" and len(path) > 1):
            continue
        words = {_word(cell) for cell in table.filled(column).values()} - _UNRATED
        has_thumbs = "feedback" in name and any(map(_THUMBS.search, words))
        is_binary = all(_YES.fullmatch(word) or _NO.fullmatch(word) for word in words)
        is_asked = has_prompt or (has_question and not _OF_A_QUESTION.search(name))
        if name == "label" and words & {"positive", "negative"}:  # That is a sentiment.
            continue
        if (is_record or is_own or (is_opinion and (is_asked or has_thumbs))) and (is_binary or name == "status"):
            bad = {word for word in words if _is_bad(name, word)} - ({"0"} if "-1" in words else set())
            bad -= set() if is_record else {"failed"}  # A message's delivery may have failed.
            if (bad or is_binary) and words and not _names_classes(table, column, bad, targets[0]):
                marks[column] = bad
    return marks


def is_marked(row: Mapping[str, Any], marks: Mapping[str, set[str]]) -> bool:
    return any(_word(row.get(column)) in bad for column, bad in marks.items())


def not_inputs(table: Table, targets: Sequence[str]) -> dict[str, str]:
    """Returns the columns that are about the answer and not about what it says, each with that reason."""
    kept = _bookkeeping(table, targets) if table.recognises("ratings") else []
    reasons = dict.fromkeys(kept, "it is an annotation's bookkeeping")
    return reasons | dict.fromkeys(bad_marks(table, targets), "it says whether the answer is to be learned")


def _bookkeeping(table: Table, targets: Sequence[str]) -> list[str]:
    """Returns the columns of an annotation tool's export that a new task does not have."""
    if _LABEL_STUDIO.match(targets[0]) and any(name.startswith("data.") for name in table.columns):
        # A task with several text fields has a row for each, which `from_name` tells apart.
        return [name for name in table.columns if not (name.startswith("data.") or name.endswith(".from_name"))]
    if targets[0].endswith(".responses"):  # This is Argilla's.
        return [name for name in table.columns if name.startswith(f"{targets[0]}.")]
    found = [name for name in table.columns if _OF_AN_ANNOTATION.fullmatch(fold_words(name.rpartition(".")[2]))]
    is_export = any(re.search("annotat|hash|was cancelled", fold(name)) for name in found)
    return found if is_export and len(found) > 1 else []


def _is_bad(name: str, word: str) -> bool:
    return bool((_ENDED if name == "status" else _YES if _AGAINST.match(name) else _NO).fullmatch(word))


def _names_classes(table: Table, column: str, bad: set[str], target: str) -> bool:
    """If all good rows have one answer that no bad row has, such as "spam", the column is that answer's class."""
    sides: tuple[list[str], list[str]] = [], []
    for row in (row for row in table.rows if not is_empty(row.get(target))):
        sides[_word(row.get(column)) in bad].append(str(row[target]))
    return len(sides[0]) > 2 and len(set(sides[0])) == 1 == len(set(sides[1])) and sides[0][0] != sides[1][0]


def _word(cell: Any) -> str:
    """Argilla lists a status for each annotator, of whom there is usually one."""
    text = str(cell[0] if isinstance(cell, list) and len(cell) == 1 else cell)[:40]
    return fold_words(text).removesuffix(".0").replace("thumbs-", "thumbs ")
