"""Conversations: OpenAI's messages, ShareGPT's turns, and TRL's prompt and completion."""

import ast
import json
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple, Self

from graftlm.config.base import Settings
from graftlm.core.cells import is_empty, to_text
from graftlm.core.messages import shorten
from graftlm.data.formats.base import plain
from graftlm.data.layouts.base import Filling, Layout, Wanted, add_columns, field_name, filled_cells, first_cell, listed
from graftlm.data.table import PlacedRow, Table, fold, match_column

_KEYS = (("role", "content"), ("from", "value"))
_ROLES = {"human": "user", "prompter": "user", "developer": "system"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai", "bard", "bing"), "assistant")
_SPELLED = re.compile(r"\s*\[\s*\{")
_PARTS = ("system", "history", "user", "image")


class Turn(NamedTuple):
    role: str
    text: str
    images: list[Any]
    is_learned: bool  # OpenAI's format marks an answer that is not to be learned with a weight of 0.


class Conversation(Settings):
    # What the column itself comes to hold: the last answer, the last question, or all turns as lines.
    holds: Literal["answer", "question", "transcript"]
    parts: dict[str, str] = {}  # The column of each other part.


class Chat(Layout):
    conversations: dict[str, Conversation]
    other_answers: list[str] = []

    @classmethod
    def recognise(cls, table: Table, wanted: Wanted) -> Self | None:
        conversations, other_answers, taken = dict[str, Conversation](), [], list(table.columns)
        columns = [column for column in table.columns if _as_list(first_cell(table, column))]
        for column in sorted(columns, key=lambda column: not wanted.is_target(column)):
            cells = filled_cells(table, column)
            talks = [turns for turns in map(_turns_or_none, cells) if turns]
            roles = {turn.role for turns in talks for turn in turns}
            if len(talks) < 0.9 * len(cells) or not roles & {"user", "assistant"} or wanted.fields_of(column):
                continue
            is_answered = 2 * sum(turns[-1].role == "assistant" for turns in talks) > len(talks)
            is_answer = wanted.is_target(column) or fold(wanted.target).startswith(fold(f"{column}_generated"))
            holds: Any = "answer" if is_answer else "question"
            if holds == "question" and (is_answered or wanted.is_named(column)):
                holds = "transcript"
                other_answers += [column] * (is_answered and any(map(wanted.is_target, conversations)))
            keys = {key for turns in talks for key in _split(turns, holds)}
            parts = {key: field_name(column, key, taken) for key in _PARTS if key in keys}
            conversations[column] = Conversation(holds=holds, parts=parts)
            taken += parts.values()
        return cls(conversations=conversations, other_answers=other_answers) if conversations else None

    def applies_to(self, table: Table) -> bool:
        return any(match_column(column, table.columns) for column in self.conversations)

    def rows(self, table: Table, shaped: Table) -> Iterator[PlacedRow]:
        present = {
            found: talk for name, talk in self.conversations.items() if (found := match_column(name, table.columns))
        }
        add_columns(shaped, (name for talk in present.values() for name in talk.parts.values()))
        shaped.set_aside |= dict.fromkeys(self.other_answers, "it holds another answer")
        for number, line, row in table.placed_rows():
            cells = dict(row)
            for column, talk in present.items():
                if is_empty(cell := row.get(column)) or (isinstance(cell, str) and not _SPELLED.match(cell)):
                    continue  # A new row may give the text itself.
                try:
                    parts = _split(_turns(cell), talk.holds)
                except ValueError as error:
                    raise shaped.error(number, line, column, error) from None
                cells[column] = parts.pop("", None)
                cells |= {talk.parts.get(key, f"{column}.{key}"): value for key, value in parts.items()}
            yield number, line, cells

    def describe(self, table: Table, shaped: Table) -> str:
        what = {"answer": "its last answer", "question": "its last question", "transcript": "a line for each turn"}
        return "; ".join(
            f"read the conversation in {column!r} as {what[talk.holds]}"
            + f", with the rest in {listed(talk.parts.values())}" * bool(talk.parts)
            for column, talk in self.conversations.items()
        )

    def filling(self, column: str, is_plain_text: bool) -> Filling | None:
        return (column, _answered) if column in self.conversations else None

    @property
    def asked_in(self) -> str | None:
        """The column whose conversation leads up to the answer."""
        asking = (name for name, talk in self.conversations.items() if talk.holds == "question" or "user" in talk.parts)
        return next(asking, None)

    @property
    def questions(self) -> list[str]:
        """The columns that hold a last question."""
        talks = self.conversations.items()
        return [
            talk.parts.get("user", name) for name, talk in talks if talk.holds == "question" or "user" in talk.parts
        ]

    def unread(self, row: Mapping[str, Any], inputs: Collection[str]) -> list[str]:
        """Returns the parts that a shaped row has, and that are not among a model's `inputs`."""
        columns = {
            talk.parts.get(key, f"{name}.{key}"): key for name, talk in self.conversations.items() for key in _PARTS
        }
        columns |= dict.fromkeys(self.questions, "user")
        return [key for column, key in columns.items() if column not in inputs and not is_empty(row.get(column))]


def _as_list(cell: Any) -> list[Any] | None:
    """A CSV file holds the messages as JSON, or as Python or numpy prints them."""
    cell = plain(cell)
    if isinstance(cell, str) and _SPELLED.match(cell):
        for parse in (json.loads, ast.literal_eval, lambda text: ast.literal_eval(re.sub(r"\}\s+\{", "}, {", text))):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                cell = parse(cell.strip())
                break
    return list(cell) if isinstance(cell, list | tuple) and cell and isinstance(cell[0], Mapping) else None


def _turns_or_none(cell: Any) -> list[Turn] | None:
    with suppress(ValueError):
        return _turns(cell)
    return None


def _turns(cell: Any) -> list[Turn]:
    if (messages := _as_list(cell)) is None:
        raise ValueError(f"{shorten(repr(cell), 40)} is no list of messages. Mend the cell, or empty it")
    return list(map(_turn, messages))


def _turn(message: Any) -> Turn:
    keys = next(
        (keys for keys in _KEYS if isinstance(message, Mapping) and isinstance(message.get(keys[0]), str)), None
    )
    if keys is None or not (keys[1] in message or message.get("tool_calls") or message.get("function_call")):
        raise ValueError(f'the message {shorten(repr(message), 40)} lacks "role" or "content". Add them, or remove it')
    content, texts, images = plain(message.get(keys[1])), [], []
    for part in content if isinstance(content, list) else [content]:
        kind = part.get("type", "text") if isinstance(part, Mapping) else None
        if kind in ("image", "image_url"):
            source = part.get("image_url") or part.get("image") or part.get("url") or part.get("path")
            images += [source.get("url", source) if isinstance(source, Mapping) else source] * (source is not None)
        elif kind not in (None, "text", "input_text", "output_text"):
            raise ValueError(
                f"a message has a part of the type {kind!r}. Give text and images, or a column for that part"
            )
        elif not is_empty(text := part.get("text", part) if kind else part):
            texts.append(to_text(text))
    role, calls = message[keys[0]].strip().lower(), message.get("tool_calls") or message.get("function_call")
    text = "\n".join([*texts, to_text(calls)] if calls else texts)
    return Turn(_ROLES.get(role, role), text, images, message.get("weight") != 0)


def _split(turns: list[Turn], holds: str) -> dict[str, Any]:
    """Returns the parts that are not empty. That which stays in the column has the key ""."""
    if holds == "answer" and turns[-1].role == "assistant" and not turns[-1].is_learned:
        learned = [place for place, turn in enumerate(turns) if turn.role == "assistant" and turn.is_learned]
        turns = turns[: learned[-1] + 1 if learned else -1]
    parts: dict[str, Any] = {"image": [image for turn in turns for image in turn.images]}
    if holds == "transcript":
        parts[""] = turns[0].text if len(turns) == 1 else _lines(turns)
    else:
        parts["system"] = "\n".join(turn.text for turn in turns if turn.role == "system")
        turns = [turn for turn in turns if turn.role != "system"]
        if holds == "answer" and turns and turns[-1].role == "assistant":
            parts[""] = turns.pop().text
        if turns and turns[-1].role == "user":
            parts["user" if holds == "answer" else ""] = turns.pop().text
        parts["history"] = _lines(turns)
    return {key: value for key, value in parts.items() if value}


def _lines(turns: list[Turn]) -> str:
    return "\n".join(f"{turn.role}: {turn.text}" for turn in turns)


def _answered(text: str, cell: Any) -> Any:
    """Adds the answer as a turn in the style of the others, in the place of a blank one or of the row's own."""
    messages = _as_list(cell) or []
    if messages and (last := _turn(messages[-1])).role == "assistant" and (last.is_learned or not last.text):
        messages.pop()
    is_share_gpt = bool(messages) and "from" in messages[0]
    return [*messages, {"from": "gpt", "value": text} if is_share_gpt else {"role": "assistant", "content": text}]
