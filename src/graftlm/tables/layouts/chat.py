"""Conversations in a table. The last answer is the target, and the turns before it become columns."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal, Self

from graftlm.config.base import Settings
from graftlm.core.cells import is_empty
from graftlm.core.errors import DataError, SettingError
from graftlm.tables.layouts.base import Filling, Layout, Wanted, field_name, filled_cells, listed
from graftlm.tables.layouts.turns import Turn, messages_in, read_turns, roles_in, spelled, with_answer
from graftlm.tables.recipe import Recipe
from graftlm.tables.table import PlacedRow, Table, fold, match_column, most

_PARTS = ("system", "history", "user", "image", "audio")
_INSTRUCTIONS = ("system", "systeminstruction", "systemprompt", "instructions")  # Some APIs keep them apart.
_SPELLED_PARTS = re.compile(r"\s*+(\[\s*+\{|\{.{0,40}parts)", re.DOTALL)
_DEEPEST = 3  # How many objects may lie around a conversation.
_COUNTED = {
    "bad": "left out {} answer(s) that their turn marks as bad",
    "reasoning": "left out {} part(s) that hold a model's reasoning",
    "call": "{} last answer(s) call a tool, and the call's JSON is their text",
}


class Conversation(Settings):
    # What the column itself comes to hold: the last answer, the last question, or all turns as lines.
    holds: Literal["answer", "question", "transcript"]
    parts: dict[str, str] = {}  # The column of each other part.
    path: list[str] = []  # If it lies within an object: the file's column, and the keys that lead to it.
    instructions: list[str] = []  # The same for a system prompt that is kept apart from the turns.

    @property
    def is_asked(self) -> bool:
        """Whether it has a last question."""
        return self.holds == "question" or "user" in self.parts


class Chat(Layout):
    conversations: dict[str, Conversation]
    other_answers: list[str] = []

    @classmethod
    def recognise(cls, table: Table, wanted: Wanted) -> Self | None:
        conversations = dict[str, Conversation]()
        other_answers = []
        taken = list(table.columns)
        paths = [path for column in table.columns for path in _paths([column], table.first_cell(column), wanted)]
        for path in sorted(paths, key=lambda path: not wanted.is_target(".".join(path))):
            column = ".".join(path)
            cells = _cells_at(table, path)
            found = [roles for roles in map(roles_in, cells) if roles]
            if not _is_conversation(table, path, cells, found, wanted):
                continue
            is_answered = most(roles[-1] == "assistant" for roles in found)
            is_answer = wanted.is_target(column) or fold(wanted.target).startswith(fold(f"{column}_generated"))
            holds: Any = "answer" if is_answer else "question"
            if holds == "question" and (is_answered or wanted.is_named(column)):
                holds = "transcript"
                is_earlier = fold(path[-1]).endswith(("history", "context"))
                if is_answered and not is_earlier and any(map(wanted.is_target, conversations)):
                    other_answers.append(column)
            keys = {key for cell in cells for key in _parts_or_none(cell, holds)}
            is_asked = holds == "question" or "user" in keys
            beside = (other for other in paths if is_asked and other[:-1] == path[:-1] and other != path)
            apart = next((other for other in beside if _is_system(other)), [])
            parts = {"system": ".".join(apart)} if apart else {}
            parts |= {key: field_name(column, key, taken) for key in _PARTS if key in keys - parts.keys()}
            inner = path if len(path) > 1 else []
            conversations[column] = Conversation(holds=holds, parts=parts, path=inner, instructions=apart)
            taken += parts.values()
        return cls(conversations=conversations, other_answers=other_answers) if conversations else None

    def applies_to(self, table: Table) -> bool:
        names = (name for column, talk in self.conversations.items() for name in (column, *talk.path[:1]))
        return bool(table.present(names))

    def rows(self, table: Table, shaped: Table) -> Iterator[PlacedRow]:
        def found(name: str, path: list[str]) -> list[str]:
            """A new row may give an inner cell under its dotted name."""
            ways = ([column, *way[1:]] for way in ([name], path) if way and (column := match_column(way[0], own)))
            return next(ways, [])

        own = table.columns
        counts = Counter[str]()
        present = [
            (path, found(talk.parts.get("system", ""), talk.instructions) if talk.instructions else [], talk)
            for name, talk in self.conversations.items()
            if (path := found(name, talk.path))
        ]
        shaped.add_columns(name for path, _, talk in present for name in (".".join(path), *talk.parts.values()))
        shaped.set_aside |= dict.fromkeys(self.other_answers, "it holds another answer")
        for number, line, row in table.placed_rows():
            cells = dict(row)
            for path, apart, talk in present:
                try:
                    cells |= _read(cells, path, apart, talk, counts)
                except ValueError as error:
                    raise shaped.error(number, line, ".".join(path), error) from None
            yield number, line, cells
        for what in (what for what in _COUNTED if counts[what]):
            shaped.note_once(f"{table.name}: {_COUNTED[what].format(counts[what])}.")

    def describe(self, table: Table, shaped: Table) -> str:
        what = {"answer": "its last answer", "question": "its last question", "transcript": "a line for each turn"}
        return "; ".join(
            f"read the conversation in {column!r} as {what[talk.holds]}"
            + (f", with the rest in {listed(talk.parts.values())}" if talk.parts else "")
            for column, talk in self.conversations.items()
        )

    def filling(self, column: str, is_plain_text: bool) -> Filling | None:
        if column not in self.conversations:
            return None
        first, *keys = self.conversations[column].path or [column]
        return first, partial(_answered, keys)

    @property
    def asked_in(self) -> str | None:
        """The column whose conversation leads up to the answer."""
        return next((name for name, talk in self.conversations.items() if talk.is_asked), None)

    @property
    def asked_parts(self) -> dict[str, str]:
        """The columns that the text of that conversation fills, each with its part."""
        if (name := self.asked_in) is None:
            return {}
        parts = {"user": name} | self.conversations[name].parts
        return {parts[key]: key for key in ("system", "history", "user") if key in parts}

    @property
    def questions(self) -> list[str]:
        """The columns that hold a last question."""
        return [talk.parts.get("user", name) for name, talk in self.conversations.items() if talk.is_asked]

    @property
    def histories(self) -> dict[str, bool]:
        """The columns that hold several turns, each with whether the last question is among those."""
        talks = self.conversations.items()
        earlier = {talk.parts["history"]: False for _, talk in talks if "history" in talk.parts}
        return earlier | {name: True for name, talk in talks if talk.holds == "transcript"}

    def unread(self, row: Mapping[str, Any], inputs: Collection[str]) -> list[str]:
        """Returns the parts that a shaped row has, and that are not among a model's `inputs`."""
        columns = {
            talk.parts.get(key, f"{name}.{key}"): key for name, talk in self.conversations.items() for key in _PARTS
        }
        columns |= dict.fromkeys(self.questions, "user")
        return [key for column, key in columns.items() if column not in inputs and not is_empty(row.get(column))]


def chat_of(recipe: Recipe) -> Chat | None:
    """Returns the conversations that a recipe reads, if it reads any."""
    return Chat.parse(recipe.layouts["chat"]) if "chat" in recipe.layouts and "chat" not in recipe.as_is else None


def last_answer(cell: Any, is_transcript: bool) -> Any:
    """Returns the answer that ends a conversation, which `Chat` may have made a transcript. Other cells stay."""
    if roles_in(cell):
        return _split(read_turns(cell), "answer", Counter()).get("", "")
    return cell.rpartition("\nassistant: ")[2] if is_transcript and isinstance(cell, str) else cell


def _paths(path: list[str], cell: Any, wanted: Wanted) -> Iterator[list[str]]:
    """Yields the path, and those of the fields within its object."""
    yield path
    name = ".".join(path)
    is_opened = bool(wanted.fields_of(name)) or (wanted.trains and not wanted.is_named(name))
    if isinstance(cell, Mapping) and is_opened and len(path) <= _DEEPEST and not roles_in(cell):
        for key in (key for key in cell if isinstance(key, str)):
            yield from _paths([*path, key], cell[key], wanted)


def _is_system(path: Sequence[str]) -> bool:
    return fold(path[-1]).replace(" ", "") in _INSTRUCTIONS


def _cells_at(table: Table, path: Sequence[str]) -> list[Any]:
    """Returns some cells, unless the first shows that they hold no messages."""
    if not roles_in(_at(table.first_cell(path[0]), path[1:])):
        return []
    return [inner for cell in filled_cells(table, path[0]) if not is_empty(inner := _at(cell, path[1:]))]


def _is_conversation(table: Table, path: list[str], cells: list[Any], found: list[list[str]], wanted: Wanted) -> bool:
    """`found` has the roles of each of the cells that holds messages."""
    column = ".".join(path)
    roles = [role for talk in found for role in talk]
    # A list of comments has authors too, one of whom may be called Bard.
    if 2 * len(found) <= len(cells) or 5 * sum(role in ("user", "assistant") for role in roles) <= len(roles):
        if found and wanted.is_target(column) and isinstance(cells[0], list):
            fault = f"the roles {listed(dict.fromkeys(found[0]))} do not say who asks and who answers."
            raise DataError(f"{table.name}, column {column!r}: {fault}", 'Call them "user" and "assistant".')
        return False
    if _is_system(path) and len(found[0]) == 1:  # Gemini gives its system prompt the user's role, or none.
        return False
    if (fields := wanted.fields_of(column)) and wanted.trains and wanted.is_target(f"{column}.{fields[0]}"):
        has_only_words = all(isinstance(each, Mapping) and len(each) == 2 for each in messages_in(cells[0]))
        if has_only_words and found[0][1:]:
            fix = f"Give --target {column}, or make a row of every turn with --as-is chat."
            raise SettingError(f"The target {wanted.target} would teach the questions in {column!r} too.", fix)
    return not fields


def _at(cell: Any, keys: Sequence[str]) -> Any:
    for key in keys:
        cell = cell.get(key) if isinstance(cell := spelled(cell), Mapping) else None
    return cell


def _taken(fields: dict[str, Any], path: Sequence[str]) -> Any:
    """Removes a cell from a row. The objects on its way are copied, since the file's own row has them too."""
    if len(path) == 1 or not isinstance(inner := spelled(fields.get(path[0])), Mapping):
        return fields.pop(path[0], None) if len(path) == 1 else None
    cell = _taken(rest := dict(inner), path[1:])
    fields[path[0]] = rest or None
    return cell


def _read(row: dict[str, Any], path: list[str], apart: list[str], talk: Conversation, counts: Counter[str]) -> Any:
    """Takes a conversation out of the row, and returns the cells that it becomes."""
    column = ".".join(path)
    cell = _taken(row, path)
    system = _taken(row, apart) if apart else None
    turns = [Turn("system").add(spelled(system) if _has_parts(system) else system)]
    # A new row may give the text itself.
    is_text = is_empty(cell) or (isinstance(cell, str) and not (roles_in(cell) or _has_parts(cell)))
    parts = _split(turns if is_text else turns + read_turns(cell), talk.holds, counts)
    own = parts.pop("", None)
    return {column: cell if is_text else own} | {talk.parts.get(key, f"{column}.{key}"): parts[key] for key in parts}


def _has_parts(cell: Any) -> bool:
    """Whether a text spells messages or parts, as opposed to being JSON that someone said."""
    return isinstance(cell, str) and bool(_SPELLED_PARTS.match(cell))


def _parts_or_none(cell: Any, holds: str) -> dict[str, Any]:
    """A cell that cannot be read is reported with its row, later."""
    try:
        return _split(read_turns(cell), holds, Counter())
    except ValueError:
        return {}


def _split(turns: list[Turn], holds: str, counts: Counter[str]) -> dict[str, Any]:
    """Returns the parts that are not empty. That which stays in the column has the key ""."""
    counts["reasoning"] += sum(turn.kinds["reasoning"] for turn in turns)
    turns = [turn for turn in turns if turn.text or not (turn.kinds["reasoning"] or turn.role == "system")]
    if holds == "answer" and turns and turns[-1].role == "assistant" and turns[-1].is_bad:
        counts["bad"] += 1
        good = [place for place, turn in enumerate(turns) if turn.role == "assistant" and not turn.is_bad]
        turns = turns[: good[-1] + 1 if good else -1]
    files = [file for turn in turns for file in turn.files]
    parts: dict[str, Any] = {key: [source for kind, source in files if kind == key] for key in ("image", "audio")}
    if holds == "transcript":
        parts[""] = turns[0].text if len(turns) == 1 else _lines(turns)
    else:
        parts["system"] = "\n".join(turn.text for turn in turns if turn.role == "system")
        turns = [turn for turn in turns if turn.role != "system"]
        if holds == "answer" and turns and turns[-1].role == "assistant" and not turns[-1].is_bad:
            counts["call"] += bool(turns[-1].kinds["call"])
            parts[""] = turns.pop().text
        if turns and turns[-1].role == "user":
            parts["user" if holds == "answer" else ""] = turns.pop().text
        parts["history"] = _lines(turns)
    return {key: value for key, value in parts.items() if value}


def _lines(turns: list[Turn]) -> str:
    return "\n".join(f"{turn.role}: {turn.text}" for turn in turns)


def _answered(keys: Sequence[str], text: str, cell: Any) -> Any:
    if not keys:
        return with_answer(cell, text)
    fields = dict(cell) if isinstance(cell := spelled(cell), Mapping) else {}
    return fields | {keys[0]: _answered(keys[1:], text, fields.get(keys[0]))}
