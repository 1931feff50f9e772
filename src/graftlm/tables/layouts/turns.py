"""The one reader of a chat's messages, however an API or a data set spells their turns and parts."""

import ast
import json
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from graftlm.core.cells import is_empty, to_text, too_deep
from graftlm.core.messages import shorten
from graftlm.tables.layouts.ratings import marks_turn_bad
from graftlm.tables.values.plain import plain, typed_float

ROLES = {"human": "user", "prompter": "user", "customer": "user", "developer": "system"}
ROLES |= dict.fromkeys(("gpt", "chatgpt", "bot", "chatbot", "model", "ai", "agent", "bard", "bing"), "assistant")
ROLE_KEYS = ("role", "from", "speaker", "author", "sender")
TEXT_KEYS = ("content", "value", "parts", "text", "message", "utterance", "refusal")
_SPELLED = re.compile(r"""\s*+(\[\s*+)?\{|\s*+\[\s*+[(\[]\s*+["']""")
_LOADS = partial(json.loads, parse_float=typed_float)
# LangChain and OpenAI's Responses name a role by a type.
_TYPES = {"human": "user", "ai": "assistant", "system": "system", "tool": "tool", "reasoning": "assistant"}
_TYPES |= {"function_call": "assistant", "function_call_output": "tool"}
# What a part holds, by its type or, in Gemini's and Bedrock's spelling, by its key. Both lose case and underscores.
_KINDS = {
    **dict.fromkeys(("text", "inputtext", "outputtext", "multimodaltext", "refusal", "value", "content"), "text"),
    **dict.fromkeys(("image", "imageurl", "inputimage"), "image"),
    **dict.fromkeys(("audio", "audiourl", "inputaudio"), "audio"),
    **dict.fromkeys(("inlinedata", "filedata"), "file"),
    **dict.fromkeys(("tooluse", "toolcall", "functioncall"), "call"),
    **dict.fromkeys(("toolresult", "functionresponse", "functioncalloutput"), "result"),
    **dict.fromkeys(("thinking", "redactedthinking", "reasoning", "reasoningcontent"), "reasoning"),
    **dict.fromkeys(("cachepoint", "stepstart"), "nothing"),
}
_SOURCES = ("source", "url", "uri", "fileuri", "s3location", "path", "data", "base64", "value", "bytes")


@dataclass
class Turn:
    role: str
    is_bad: bool = False  # Whether the data marks it as not to be learned.
    texts: list[str] = field(default_factory=list)
    files: list[tuple[str, Any]] = field(default_factory=list)  # Each picture or sound, after "image" or "audio".
    kinds: Counter[str] = field(default_factory=Counter)  # How many parts of each kind it has.

    @property
    def text(self) -> str:
        return "\n".join(filter(None, self.texts))

    def add(self, content: Any) -> "Turn":
        """Reads a text, a part or a list of parts. It raises ValueError at a part that it does not know."""
        if isinstance(content := plain(content), list | tuple):
            for part in content:
                self.add(part)
        elif isinstance(content, Mapping):
            self._add_part(_filled(content))
        elif not is_empty(content):
            self.texts.append(to_text(content))
            self.kinds["text"] += 1
        return self

    def _add_part(self, part: dict[str, Any]) -> None:
        keys = {_folded(key): value for key, value in part.items()}
        named = part.get("type", part.get("content_type"))
        name = _folded(named) if named else next((key for key in keys if key in _KINDS), "")
        kind = "reasoning" if part.get("thought") else _KINDS.get(name, "text" if "parts" in part and not name else "")
        if kind == "text" and (key := _first(part, TEXT_KEYS)):
            self.add(part[key])
            return
        if kind in ("image", "audio", "file"):
            kind = self._add_file(kind, name, keys)
        elif kind in ("call", "result") or (not kind and self.role == "tool"):  # These are JSON by nature.
            inner = keys.get(name, part) if kind else part
            self.texts.append(_result_text(inner) if kind == "result" else to_text(inner))
        elif part and (not kind or (kind == "text" and len(part) > 1)):
            what = f"of the type {shorten(str(named), 30)!r}" if named and not kind else shorten(repr(part), 60)
            raise ValueError(f"a message's part {what} cannot be read. Give text, images or audio, or remove it")
        self.kinds[kind] += 1

    def _add_file(self, kind: str, name: str, keys: dict[str, Any]) -> str:
        """Follows the keys that lead to an address or to the file's bytes. Base64 becomes a data: URI."""
        source: Any = keys
        media, key = "", ""
        while isinstance(source, Mapping):
            source = {_folded(key): value for key, value in _filled(source).items()}
            media = str(source.get("mimetype") or source.get("mediatype") or media)
            key = _first(source, (name, f"{kind}url", kind, *_SOURCES)) or ""
            source = source.get(key)
        kind = media.partition("/")[0] if kind == "file" else kind
        if kind not in ("image", "audio"):
            raise ValueError(f"a message's file of the type {shorten(media, 30)!r} cannot be read. Remove it")
        if isinstance(source, str) and key in ("data", "base64", "bytes") and not source.startswith("data:"):
            source = f"data:{media or f'{kind}/*'};base64,{source}"
        if source is not None:
            self.files.append((kind, source))
        elif name != kind or keys.keys() - {"type", "index"}:  # TRL only marks the place of a file in another column.
            raise ValueError(f"a message's {kind} part has no url or data. Add one, or remove the part")
        return kind


def spelled(cell: Any) -> Any:
    """A CSV file holds lists and objects as JSON, or as Python or numpy prints them."""
    if isinstance(cell := plain(cell), str) and _SPELLED.match(cell):
        for parse in (_LOADS, ast.literal_eval, lambda text: ast.literal_eval(re.sub(r"\}\s+\{", "}, {", text))):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(cell.strip())
    return cell


def messages_in(cell: Any) -> list[Any]:
    """A cell may hold a lone message, if that has nothing but a role and its content."""
    if isinstance(cell, Mapping):
        return [cell] if _filled(cell).keys() <= {"role", "from", "content", "value", "parts"} else []
    if isinstance(cell, np.ndarray) and cell.dtype.kind in "biuf":  # It may hold millions of numbers.
        return []
    return list(cell) if isinstance(cell := spelled(cell), list | tuple) else []


def roles_in(cell: Any) -> list[str]:
    """Returns the roles of what are messages in a cell, whether or not their parts can be read."""
    return [role for message in messages_in(cell) for role, _, _ in _opened(message)]


def read_turns(cell: Any) -> list[Turn]:
    """Raises ValueError at anything that it cannot read."""
    if not (messages := messages_in(cell)) or too_deep(messages):
        raise ValueError("it is no list of messages. Mend the cell, or empty it")
    turns = []
    for message in messages:
        if not (opened := _opened(message)):
            shown = shorten(repr(message), 40)
            raise ValueError(f'the message {shown} lacks "role" or "content". Add them, or remove it')
        for role, content, fields in opened:
            turn = Turn(role, marks_turn_bad(fields)).add(to_text(content) if _is_structured(content) else content)
            if calls := plain(fields.get("tool_calls")) or fields.get("function_call"):
                turn.texts.append(to_text(calls))
                turn.kinds["call"] += 1
            if turn.kinds.keys() == {"result"}:  # Several APIs send a tool's result as the user's turn.
                turn.role = "tool"
            turns.append(turn)
    return turns


def with_answer(cell: Any, text: str) -> Any:
    """Adds the answer as a turn in the spelling of the others, in the place of a blank one or of the row's own."""
    messages = messages_in(cell)
    answers = [message for message in messages if "assistant" in roles_in([message])]
    like: Any = (answers or messages or [{}])[-1]
    answer = _answer_like(like, text)
    last = read_turns(messages[-1:])[-1] if messages else Turn("user")
    own = messages.pop() if last.role == "assistant" and not (last.is_bad and last.text) else None
    if isinstance(own, Mapping) and (key := _first(answer, TEXT_KEYS)):
        # Its other fields stay, and so do the parts of an answer that has no words.
        has_parts = last.kinds and not last.text and isinstance(own.get(key), list) and isinstance(answer[key], list)
        answer = {**own, **answer} | ({key: [*own[key], *answer[key]]} if has_parts else {})
    return answer if isinstance(cell, Mapping) and not messages else [*messages, answer]


def _answer_like(message: Any, text: str) -> Any:
    if isinstance(message, list | tuple):
        return ["ai" if message[0] in ("human", "ai") else "assistant", text]
    message = dict(message)
    if pair := _pair_keys(message):
        return message | {pair[1]: text}
    if "lc" in message and isinstance(message.get("id"), list):
        return message | {"id": [*message["id"][:-1], "AIMessage"], "kwargs": {"content": text, "type": "ai"}}
    if isinstance(message.get("data"), Mapping):
        return {"type": "ai", "data": {"content": text, "type": "ai"}}
    filled = _filled(message)
    role_key = _first(filled, ROLE_KEYS) or ("type" if filled.get("type") in ("human", "ai") else "role")
    key = _first(filled, TEXT_KEYS[:-1]) or "content"
    role = filled.get(role_key)
    if roles_in([message]) != ["assistant"] or role is None:
        role = "model" if key == "parts" else {"from": "gpt", "type": "ai"}.get(role_key, "assistant")
    if not isinstance(parts := plain(filled.get(key)), list) or not parts:
        return {role_key: role, key: text}
    part = next((_filled(part) for part in parts if isinstance(part, Mapping) and _first(part, TEXT_KEYS)), {})
    if not part and isinstance(parts[0], Mapping):
        part = {"type": "text"} if "type" in parts[0] else {"text": ""}
    kind = {"type": "output_text" if str(part["type"]).endswith("put_text") else "text"} if "type" in part else {}
    return {role_key: role, key: [kind | {"value" if "value" in part else "text": text} if part else text]}


def _opened(message: Any) -> list[tuple[str, Any, dict[str, Any]]]:
    """Returns the role, the content and the other fields of each turn in a message. What is no message has none."""
    if isinstance(message := plain(message), list | tuple) and len(message) == 2 and isinstance(message[0], str):
        return [(_role(message[0]), message[1], {})] if _role(message[0]) in ("user", "assistant", "system") else []
    if not isinstance(message, Mapping):
        return []
    fields = _filled(message)
    inner = fields.get("kwargs", fields.get("data"))
    if isinstance(inner, Mapping) and not _first(fields, ROLE_KEYS):  # LangChain stores messages so.
        named = fields["id"][-1:] if isinstance(fields.get("id"), list) else [fields.get("type")]
        message = fields = {"type": "".join(map(str, named)).removesuffix("Message").lower()} | _filled(inner)
    role: Any = fields.get(_first(fields, ROLE_KEYS) or "")
    role = role.get("role") if isinstance(role, Mapping) else role
    if role is None and (kind := str(fields.get("type"))) in _TYPES:
        role = _TYPES[kind]
        if kind in ("reasoning", "function_call", "function_call_output"):
            return [(role, fields, fields)]
    if role is None and (pair := _pair_keys(message)):
        return [(_role(key), fields.get(key), fields) for key in ("system", *pair) if key in fields or key in pair]
    role = "user" if role is None and fields.keys() == {"parts"} else role  # That is Gemini's default.
    if isinstance(role, str) and _first(message, (*TEXT_KEYS, "tool_calls", "function_call")):
        content = next((fields[key] for key in TEXT_KEYS if not is_empty(fields.get(key))), None)
        return [(_role(role), spelled(content) if _is_spelled_parts(content) else content, fields)]
    return []


def _is_structured(content: Any) -> bool:
    """Whether a turn's content is an object of the user's own, such as an answer in JSON, and not a lone part."""
    keys = set(map(_folded, _filled(content))) if isinstance(content, Mapping) else set()
    return bool(keys) and keys.isdisjoint(("type", "contenttype", "parts", "text")) and not keys <= _KINDS.keys()


def _is_spelled_parts(content: Any) -> bool:
    """A format with one type for a column holds a list of parts as its JSON. Other JSON is what someone said."""
    if not (isinstance(content, str) and re.match(r"""\[\{["']type["']: ?["']\w{0,7}text["'],""", content)):
        return False
    parts = parts if isinstance(parts := spelled(content), list) else [None]
    return all(isinstance(part, Mapping) and set(map(_folded, _filled(part))) <= {"type", *_KINDS} for part in parts)


def _pair_keys(message: Mapping[str, Any]) -> tuple[str, str] | None:
    """Returns the keys of a message that holds a question and its answer, as {"human": ..., "assistant": ...} does."""
    asks = _first(message, ("user", "human"))
    answers = _first(message, ("assistant", "bot", "gpt", "ai"))
    return (asks, answers) if asks and answers and isinstance(message[asks], str) else None


def _result_text(result: Any) -> str:
    said = result.get(_first(result, ("content", "output", "response"))) if isinstance(result, Mapping) else result
    return Turn("tool").add(said).text


def _role(name: str) -> str:
    return ROLES.get(name := name.strip().lower(), name)


def _filled(fields: Mapping[Any, Any]) -> dict[str, Any]:
    """Arrow and Parquet give every object the keys of all the others, with nulls."""
    return {key: value for key, value in fields.items() if value is not None}


def _first(fields: Mapping[str, Any], keys: tuple[str, ...]) -> str | None:
    return next((key for key in keys if key in fields), None)


def _folded(name: Any) -> str:
    return str(name).replace("_", "").replace("-", "").lower()
