"""From a prompt or chat messages to a row's cells."""

import re
from typing import Any

from graftlm.config.serving import Serving
from graftlm.core.errors import GraftError
from graftlm.data.table import fold, match_column
from graftlm.serving.bodies import read_json
from graftlm.serving.checks import name_columns
from graftlm.serving.models import Served

INSTRUCTING = ("system", "developer")
_NAMING = re.compile(r"[^\W\d][\w ]{0,30}: ")


class Cells:
    """Gathers them, starting from the request's own `inputs`."""

    def __init__(self, served: Served, inputs: dict[str, Any], settings: Serving) -> None:
        self.served, self.cells, self.warnings = served, name_columns(served, inputs), list[str]()
        self.columns, self.settings = list(served.schemas), settings

    def prompt(self, text: str) -> "Cells":
        if text.strip() and not self._named(text):
            free = [name for name in self.columns if name not in self.cells and not self.served.media(name)]
            if len(free) == 1:
                self.cells[free[0]] = text
            elif free:
                lines = "\\n".join(f"{name}: ..." for name in free[:8])
                raise GraftError(f'The model has several inputs, so name them, a line each: "{lines}".')
            else:
                self.warnings.append("The text was not read: the model has no input left to take it.")
        return self

    def messages(self, messages: list[dict[str, Any]]) -> "Cells":
        if messages[-1].get("role") != "user":
            raise GraftError('The last message must have the role "user".')
        texts = [_text(message) for message in messages]
        instructions = [text for text, own in zip(texts, messages, strict=True) if own.get("role") in INSTRUCTING]
        turns = [text for text, own in zip(texts, messages, strict=True) if own.get("role") not in INSTRUCTING]
        self._files([part for part in _parts(messages[-1]) if part.get("type") != "text"])
        history = self.served.model.method_spec.named_columns.get("turns") or match_column("history", self.columns)
        if history and history not in self.cells and history not in self._spelled(turns[-1]):
            self.cells[history] = "\n".join(" ".join(turn.split()) for turn in turns)
            if any(part.get("type") != "text" for own in messages[:-1] for part in _parts(own)):
                self.warnings.append("The pictures and sounds of earlier messages were not read.")
            return self.prompt("\n".join(instructions))
        if [text for text in instructions if text.strip() and not self._named(text)]:
            self.warnings.append("A system message was not read: it names no input.")
        if len(turns) > 1:
            self.warnings.append("Only the last of the turns was read.")
        return self.prompt(turns[-1])

    def _named(self, text: str) -> bool:
        """Takes the inputs that the text names, if it does."""
        cells = self._spelled(text)
        if twice := next((name for name in cells if name in self.cells), None):
            raise GraftError(f"The input {twice!r} is given twice. Give it once.")
        self.cells |= cells
        return bool(cells)

    def _spelled(self, text: str) -> dict[str, Any]:
        """A JSON object of inputs, or lines of `name: value`."""
        try:
            cells = read_json(text, self.settings)
        except GraftError:
            if len(text) > (most := self.settings.max_characters * len(self.columns)):
                raise GraftError(
                    f"A text has {len(text):,} characters, and the limit is {most:,}. Shorten it."
                ) from None
            return self._lines(text)
        return name_columns(self.served, cells) if any(match_column(name, self.columns) for name in cells) else {}

    def _lines(self, text: str) -> dict[str, str]:
        """A line that starts with no new input's name goes on with the one before."""
        lines: dict[str, list[str]] = {}
        known = {fold(name): name for name in (*self.served.model.spec.other_columns, *self.columns)}
        colons, stray = 1 + max(name.count(":") for name in known), ""  # a name may itself hold a colon
        for line in text.strip().split("\n"):
            parts = line.split(":", colons)
            splits = ((known.get(fold(":".join(parts[:at]))), ":".join(parts[at:])) for at in range(1, len(parts)))
            if split := next(((name, rest) for name, rest in splits if name and name not in lines), None):
                lines[split[0]] = [split[1]]
            elif lines:
                lines[last := next(reversed(lines))].append(line)
                if not stray and _NAMING.match(line):
                    stray = f"The line {line[:40]!r} names no input, so it is part of {last!r}."
            else:
                return {}
        cells = {name: "\n".join(own).strip() for name, own in lines.items() if name in self.columns}
        self.warnings += [stray] if stray and cells else []
        return cells

    def _files(self, parts: list[dict[str, Any]]) -> None:
        """They fill the columns of their sort in order, and the last takes all that are left."""
        files: dict[str, list[str]] = {}
        for part in parts:
            if part.get("type") not in ("image_url", "input_audio"):
                raise GraftError(f"A part of the type {part.get('type')!r} cannot be read. Send text, images or audio.")
            sort, key = ("image", "url") if part["type"] == "image_url" else ("audio", "data")
            holder = part.get(part["type"])
            if not isinstance(data := holder.get(key) if isinstance(holder, dict) else holder, str):
                raise GraftError(f'A part of the type {part["type"]} needs {{"{part["type"]}": {{"{key}": "..."}}}}.')
            files.setdefault(sort, []).append(data)
        for sort, own in files.items():
            free = [name for name in self.columns if self.served.media(name) == sort and name not in self.cells]
            if not free:
                raise GraftError(f"The model {self.served.name!r} has no {sort} input to take that part. Leave it out.")
            self.cells |= dict(zip(free[:-1], own, strict=False))
            if rest := own[len(free) - 1 :]:
                self.cells[free[-1]] = rest


def _parts(message: dict[str, Any]) -> list[dict[str, Any]]:
    content = message.get("content") or ""
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if not isinstance(parts, list) or not all(isinstance(part, dict) for part in parts):
        raise GraftError('A message\'s "content" must be a string, or a list of parts.')
    return parts


def _text(message: dict[str, Any]) -> str:
    texts = [part.get("text") for part in _parts(message) if part.get("type") == "text"]
    if not all(isinstance(text, str) for text in texts):
        raise GraftError('A part of the type text needs a string in "text".')
    return "\n".join(map(str, texts))
