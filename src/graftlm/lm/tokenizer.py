"""From text to token ids: the LM's tokenizer, made safe for users' text, and the template of a row and its target."""

import copy
import json
import re
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

from graftlm.config.base import Settings
from graftlm.core.cells import fingerprint
from graftlm.core.errors import ModelError, first_line
from graftlm.core.pretrained import Reference, Unavailable
from graftlm.core.records import Breaks, Codec
from graftlm.core.sequences import shared_length


class Tokenizer:
    def __init__(self, reference: Reference) -> None:
        from transformers import AutoTokenizer  # A model's spec needs this module, and is read before torch.

        self.name = reference.name
        self.pretrained: Any = reference.load(AutoTokenizer)
        self.lock = threading.Lock()  # Each call sets the shared tokenizer's options.
        self.size = len(self.pretrained)
        plain, marked = self.encode("a"), self.pretrained("a")["input_ids"]
        if not plain:
            raise ModelError(f"{self.name} has no tokenizer files.", "Save its tokenizer there with save_pretrained.")
        if self.pretrained.eos_token_id is None:
            fault = f"The tokenizer of {self.name} has no end-of-text token, so the model could never stop."
            raise ModelError(fault, "Set its eos_token and save it again, or choose another --lm.")
        self.eos: int = self.pretrained.eos_token_id
        self.bos: list[int] = marked[: marked.index(plain[0])]  # What the tokenizer puts before a text.
        start = len(self.decode([self.eos], markers=True))  # Some tokenizers drop the space of a token that is first.
        self._token_text = cache(lambda token: self.decode([self.eos, token], markers=True)[start:])
        self.markers = {
            token.content: index for index, token in self.pretrained.added_tokens_decoder.items() if token.special
        }

    def encode(self, text: str, markers: bool = False) -> list[int]:
        """Without `markers`, the name of a special token in `text` is encoded as ordinary text."""
        with self.lock:
            encoded = self.pretrained(text, add_special_tokens=False, split_special_tokens=not markers, verbose=False)
        return encoded["input_ids"]

    def decode(self, ids: Sequence[int], markers: bool = False) -> str:
        with self.lock:
            return self.pretrained.decode(
                list(ids), skip_special_tokens=not markers, clean_up_tokenization_spaces=False
            )

    def token_texts(self, ids: Sequence[int]) -> list[str]:
        return list(map(self._token_text, ids))

    def digest(self) -> str:
        """Returns a digest that is equal for tokenizers that give the same ids."""
        with self.lock:
            backend = getattr(self.pretrained, "backend_tokenizer", None)
            return fingerprint([backend.to_str() if backend else self.pretrained.get_vocab(), self.bos, self.eos])

    def save(self, folder: Path) -> None:
        self.pretrained.save_pretrained(folder)
        for template in folder.rglob("*.jinja"):  # A model stores its rendered chat template instead.
            template.unlink()


QUESTION, ANSWER = "GRAFTLMQUESTION", "GRAFTLMANSWER"
# Without these words before an added instruction, a small LM follows the examples and ignores it.
OVERRIDING = "New instruction, which overrides the style of your earlier answers: "
LONG_TEXT = 50_000  # In characters. Of a longer text, only as much is tokenized as may be kept.
_TURN = re.compile(r"\n(?=(?:system|user|assistant|tool): )")
_DIALOGUE = re.compile(r"\[|[^\W\d][\w .-]{0,30}: ")  # A firm's history is none, and is cut like any other text.
# Only the tuned models of these families have a chat template, but some of them do not declare its end token.
TEMPLATE_MEANS_TUNED = ("gemma", "recurrent_gemma")


def row_lines(cells: Mapping[str, str]) -> str:
    """Returns a row as the LM reads it, when nothing is cut."""
    return "\n".join(f"{name}: {text}" for name, text in cells.items())


class Demonstration(Settings):
    """A row and its text, which the LM is shown before each new row."""

    row: str  # As `row_lines` gives it.
    text: str  # With several targets, it is in the codec's form.
    request: str | None = None  # It answers this in place of the frame's request.


class Frame(Settings):
    """The fixed text around a row. A model stores it, so a chat template's date or version cannot change it."""

    chat: bool
    opening: str  # The chat template before the user's words.
    prompt: str  # It precedes the lines of the first row, which with examples is an example's.
    cue: str  # What precedes the target: its column's name, or the chat template up to the assistant's words.
    end_token: int
    lead: str = ""  # What the chat template puts between the cue and the assistant's words.
    fields: dict[str, int] = {}  # With several targets: the number of line breaks that end each.
    request: str = ""  # It follows the lines of every row.
    instruction: str = ""  # The user's own words, when they are not `prompt`. The LM reads them only in `request`.
    examples: list[Demonstration] = []
    # The chat template before an earlier answer, and between that and the user's next words, if it can hold those.
    around_answer: tuple[str, str] | None = None

    @property
    def users_words(self) -> str:
        """They support a text, which neither graftlm's own wording nor an example does."""
        return self.instruction or self.prompt

    def words(self, row: str | Demonstration, is_first: bool, instruction: str = "", gap: str = "\n\n") -> str:
        """Returns the user's turn for a row's lines or an example. `instruction` is one that is added for a run."""
        lines, request = (row, None) if isinstance(row, str) else (row.row, row.request)
        start = "\n".join(filter(None, (self.prompt if is_first else "", lines)))
        added = OVERRIDING + instruction if instruction and not is_first else instruction
        return gap.join(filter(None, (start, request or self.request, added)))

    def messages(self, row: str, instruction: str = "") -> list[dict[str, str]]:
        """Returns the conversation that asks for a row's text, in the form of a chat API."""
        turns: list[str] = []
        for example in self.examples:
            turns += [self.words(example, not turns), example.text]
        turns.append(self.words(row, not turns, instruction))
        return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]

    def for_fields(self, breaks: Breaks) -> "Frame":
        """Each field starts a line with its name, so the cue names none."""
        return self.replace(fields=dict(breaks), **({} if self.chat else {"cue": "Output:\n"}))


def make_frame(tokenizer: Tokenizer, target: str, prompt: str | None, chat: bool) -> Frame:
    if not (chat and tokenizer.pretrained.chat_template):
        return Frame(chat=False, opening="", prompt=prompt or "", cue=f"{target}:", end_token=tokenizer.eos)
    try:
        render = partial(_rendered, tokenizer, QUESTION not in _rendered(tokenizer, False, QUESTION))
        opening, cue = render(QUESTION).split(QUESTION)
        before, closing = render(QUESTION, ANSWER).split(ANSWER)
    except Exception as error:  # A chat template is a program, and may raise anything.
        fault = f"The chat template of {tokenizer.name} cannot be used: {first_line(error)}."
        raise ModelError(fault, "Add --set chat=false.") from error
    markers = set(tokenizer.markers.values())
    end = next((token for token in tokenizer.encode(closing, markers=True) if token in markers), tokenizer.eos)
    frame = Frame(chat=True, opening=opening, prompt=prompt or "", cue=cue, end_token=end)
    with suppress(Exception):  # A template that holds only one exchange still serves a model without examples.
        _, answer, _ = render(QUESTION, ANSWER, QUESTION).split(QUESTION)
        earlier, after = answer.split(ANSWER)
        earlier = cue if earlier.rstrip(" ") == cue.rstrip(" ") else earlier  # A target brings its own space.
        has_end = any(marker in after for marker in tokenizer.markers)
        frame = frame.replace(around_answer=(earlier, after if has_end else tokenizer.decode([end], True) + after))
    between = before.rpartition(QUESTION)[2]
    if between.startswith(cue) and any(between[len(cue) :].endswith(marker) for marker in tokenizer.markers):
        return frame.replace(cue=between)  # gpt-oss would choose its channel itself, and a target is the final one.
    return frame.replace(lead=" ") if between == f"{cue} " and cue.endswith(":") else frame


def learned_template(frame: Frame, tokenizer: Tokenizer, lm: Reference, config: Any) -> bool:
    """Whether the LM was tuned on its chat template. Qwen's base models, for one, ship that of their tuned siblings.

    Such an LM never learned to write the template's end token, so it gets plain lines instead. A tuned LM names the
    end of a turn as an end of its text, in its tokenizer, its config or its generation config.
    """
    from transformers import GenerationConfig

    ends = [getattr(each, "eos_token_id", None) for each in (config, config.get_text_config())]
    if frame.end_token == tokenizer.eos or config.model_type.startswith(TEMPLATE_MEANS_TUNED):
        return True
    with suppress(Unavailable):  # That file is optional.
        ends.append(lm.load(GenerationConfig).eos_token_id)
    return any(frame.end_token in (end if isinstance(end, list | tuple) else [end]) for end in ends)


def _rendered(tokenizer: Tokenizer, in_parts: bool, *texts: str) -> str:
    """Renders turns of the user and the assistant. The templates of some multimodal LMs take only lists of parts."""
    turns = [
        {"role": ("user", "assistant")[at % 2], "content": [{"type": "text", "text": text}] if in_parts else text}
        for at, text in enumerate(texts)
    ]
    # Targets hold no reasoning, so a template that can open a reasoning block is told not to.
    asking = {"add_generation_prompt": True, "enable_thinking": False} if len(turns) % 2 else {}
    return tokenizer.pretrained.apply_chat_template(turns, tokenize=False, **asking)


class Template:
    """Tokenizes rows and targets, in the same way for training and for generation."""

    def __init__(self, tokenizer: Tokenizer, frame: Frame, histories: Mapping[str, bool] | None = None) -> None:
        """`histories` are the columns that hold turns, each with whether its last turn is the one to answer."""
        self.tokenizer, self.frame, self.histories = tokenizer, frame, histories or {}
        self.end_token, self._instruction, self._room = frame.end_token, "", sys.maxsize
        self._anchor_ids, self.around = cache(tokenizer.encode), cache(self._around)
        self._earlier: list[int] = []  # The examples, up to the last one's text.
        self._turn_start = frame.opening  # What lies between those and the user's words.
        for example in frame.examples:
            cue, after = self._around_answer()
            self._earlier, self._turn_start = self._up_to_answer(example, cue) + self.target(example.text), after
        self.overhead = len(self._join([]))  # The number of tokens in a row that has no lines.
        if not self.overhead:
            raise ModelError(f"The chat template of {tokenizer.name} adds no text.", "Add --set chat=false.")
        ids = tokenizer.encode(frame.cue, markers=frame.chat)
        self.cue_length = max(1, min(len(ids), self.overhead))
        self.decoder_start = tokenizer.bos + ids[-self.cue_length :]  # A target follows this if the LM reads no input.
        self.opening = self._with_bos(self._earlier + tokenizer.encode(self._turn_start.rstrip(" "), markers=True))
        first, second = self._join(["a"]), self._join(["b"])
        self.beginning = tuple(first[: shared_length(first, second)])  # What precedes the lines of every row.

    def _around_answer(self) -> tuple[str, str]:
        if not self.frame.chat:
            return self.frame.cue, self.tokenizer.decode([self.end_token], markers=True) + "\n\n"
        if not self.frame.around_answer:
            fault = f"The chat template of {self.tokenizer.name} has no earlier turns, so it cannot show examples."
            raise ModelError(fault, "Add --examples 0, or choose another --lm.")
        return self.frame.around_answer

    def instructed(self, instruction: str, room: int = sys.maxsize) -> Self:
        """Returns the template with an instruction at the end of the row's own turn, and at most `room` for lines."""
        if not instruction:
            return self
        other = copy.copy(self)
        other._instruction, other._room = instruction, room
        other.overhead = len(other._join([]))
        return other

    def source(self, fields: Mapping[str, str], limit: int | None = None) -> tuple[list[int], bool]:
        """Returns the ids of the row's `name: value` lines and the cue, and whether the lines were cut.

        The lines get `limit` tokens. A history first loses its oldest turns, and then the longest lines are cut.
        The prompt and the cue never are.
        """
        return self._fit(fields, limit)[1:]

    def around_row(self) -> tuple[str, str, str]:
        """Returns the template as text: up to the row's own turn, from there to its lines, and after them."""
        frame, before = self.frame, self.frame.opening
        for index, example in enumerate(frame.examples):
            cue, after = self._around_answer()
            space = "" if frame.fields else frame.lead if frame.chat else " "
            before += "".join([*self._turn(example, cue, not index), space, example.text, after])
        start, _, end = "".join(self._turn("\0", frame.cue, not frame.examples)).partition("\0")
        return before, start, end

    def with_media(self, ids: list[int], media: Sequence[int]) -> list[int]:
        """Puts the tokens of pictures or sounds at the start of the row's own turn."""
        start = shared_length(ids, self.opening)
        return [*ids[:start], *media, *ids[start:]]

    def source_length(self, fields: Mapping[str, str]) -> int:
        """Returns the tokens of the row's lines before any cut. Those of a long text are estimated from its start."""
        beyond = sum(self._tokens_beyond_start(text) for text in fields.values())
        return len(self.source({name: text[:LONG_TEXT] for name, text in fields.items()})[0]) - self.overhead + beyond

    def target_length(self, text: str) -> int:
        return len(self.target(text[:LONG_TEXT])) + self._tokens_beyond_start(text)

    def _tokens_beyond_start(self, text: str) -> int:
        beyond = len(text) - LONG_TEXT
        return len(self.tokenizer.encode(text[:LONG_TEXT])) * beyond // LONG_TEXT if beyond > 0 else 0

    def _start_of(self, text: str, limit: int | None) -> str:
        """Returns the text, or a start of it that is so far over `limit` tokens that the same ones are kept."""
        size = LONG_TEXT
        while limit is not None and size < len(text) and len(self.tokenizer.encode(text[:size])) < 2 * limit + 100:
            size *= 2
        return text if limit is None else text[:size]

    def line_spans(self, fields: Mapping[str, str], limit: int | None = None) -> dict[str, list[range]]:
        """Returns where each line of each cell lies among the ids of `source`, as ranges of negative indices."""
        kept, ids, _ = self._fit(fields, limit)

        def end_of(lines: list[str]) -> int:
            # One of these marks differs from what follows `lines` in the row.
            return min(shared_length(ids, self._join([*lines, mark])) for mark in "~^") - len(ids)

        spans: dict[str, list[range]] = {}
        lines, end = [], end_of([])
        for name, cell in kept.items():
            for line in cell.split("\n"):
                lines.append(line)
                start, end = end, max(end, end_of(lines))
                turns = spans.setdefault(name, [])
                if turns and not line.strip():  # A blank line belongs to the turn before it.
                    start = turns.pop().start
                turns.append(range(start, end))
        return spans

    def paragraph_ids(self, text: str) -> list[int]:
        """Returns the ids of a blank line and of `text`, where those follow a sentence."""
        return self._after("a", f"\n\n{text}")

    def line_ids(self, text: str) -> list[int]:
        """Returns the ids that `text` has at the start of a line."""
        return self._after("a\n", text)

    def _fit(self, fields: Mapping[str, str], limit: int | None) -> tuple[dict[str, str], list[int], bool]:
        limit = limit and min(limit, self._room)
        whole = kept = {name: f"{name}: {self._start_of(text, limit)}" for name, text in fields.items()}
        ids = self._join(list(whole.values()))
        if limit is None or len(ids) - self.overhead <= limit:
            return whole, ids, False
        for name in (name for name in self.histories if name in whole and _DIALOGUE.match(fields[name])):
            whole = kept = self._with_newest(whole, name, fields[name], limit)
            if len(ids := self._join(list(whole.values()))) - self.overhead <= limit:
                return whole, ids, True
        tokens = {name: self.tokenizer.encode(line) for name, line in whole.items()}
        share = _fair_share([len(line) + 1 for line in tokens.values()], limit)
        while len(ids) - self.overhead > limit:  # Text that is cut and joined again can take a few more tokens.
            share -= 1
            cut = {
                name: whole[name] if len(line) <= share else self.tokenizer.decode(line[:share]).rstrip("\ufffd")
                for name, line in tokens.items()
            }
            kept = {name: line for name, line in cut.items() if line and share > 0}
            ids = self._join(list(kept.values()))
        return kept, ids, True

    def _with_newest(self, lines: dict[str, str], name: str, history: str, limit: int) -> dict[str, str]:
        """Returns the lines with as many of a history's last turns as the other lines leave room for."""

        def with_turns(turns: list[str]) -> dict[str, str]:
            return lines | {name: f"{name}: {joined([*system, *turns])}"}

        def room(turns: list[str]) -> int:
            return limit + self.overhead - len(self._join(list(with_turns(turns).values())))

        turns, joined = _turns_of(history)
        system = [self._start_of(turns.pop(0), limit)] if turns[1:] and turns[0].startswith("system: ") else []
        limit += max(0, limit // 4 - room([]))  # Other lines that leave it less than a quarter are then cut too.
        kept, left = [self._start_of(turns.pop(), limit)], room([])
        left -= len(self.tokenizer.encode(kept[0]))
        while turns and left >= 0:  # This takes one turn too many, since the counts of single turns are rough.
            kept.insert(0, self._start_of(turns.pop(), limit))
            left -= len(self.tokenizer.encode(kept[0]))
        while (left := room(kept)) < 0 and kept[1:]:
            del kept[0]
        while left < 0 and kept[0] and not self.histories[name]:  # The question needs the room more than this turn.
            kept = [self.tokenizer.decode(self.tokenizer.encode(kept[0])[:left]).rstrip("\ufffd")]
            left = room(kept)
        return with_turns(kept) if kept[0] else {other: line for other, line in lines.items() if other != name}

    def target(self, text: str, limit: int | None = None) -> list[int]:
        """Returns the tokens that follow the cue, without the end token. Some beyond `limit` may be missing."""
        text = self._start_of(text, limit)
        if self.frame.fields:  # No token spans two pieces, so a search always knows which field it is in.
            (values, unended), ids = Codec(self.frame.fields).split_growing(text), list[int]()
            for name, value in values.items():
                start, end = self.around(name)
                ids += start + self.value(value) + ([] if name == unended else end)
            if ids:
                return ids
        return self._after(self.frame.cue[-20:], (self.frame.lead if self.frame.chat else " ") + text)

    def _around(self, field: str) -> tuple[list[int], list[int]]:
        """Returns the tokens before a field's value, and those after it."""
        return self.line_ids(f"{field}:"), self._after("a", "\n") * self.frame.fields[field]

    def value(self, text: str) -> list[int]:
        return self._after("a:", f" {text}") if text else []

    def _after(self, anchor: str, text: str) -> list[int]:
        """Each tokenizer treats a text's first word in its own way, so the text is tokenized after another."""
        joined, start = self.tokenizer.encode(anchor + text), self._anchor_ids(anchor)
        return joined[len(start) :] if joined[: len(start)] == start else self.tokenizer.encode(text)

    def text(self, ids: Sequence[int]) -> str:
        """Decodes the tokens of a target."""
        return self.tokenizer.decode([token for token in ids if token != self.end_token]).lstrip()

    def _join(self, lines: list[str]) -> list[int]:
        return self._up_to_answer("\n".join(lines), self.frame.cue)

    def _up_to_answer(self, row: str | Demonstration, cue: str) -> list[int]:
        """Returns the ids of the examples, and of a turn for the row's lines."""
        start, encode = self._turn_start, self.tokenizer.encode
        body, cue = self._turn(row, cue, not self._earlier)
        if not (self.frame.chat or self._earlier):
            return self.tokenizer.bos + encode(body)
        if any(marker in body for marker in self.tokenizer.markers):  # A cell must not end the user's turn.
            ids = encode(start, markers=True) + encode(body) + encode(cue, markers=True)
        else:
            ids = encode(start + body + cue, markers=True)
        return self._with_bos(self._earlier + ids)

    def _turn(self, row: str | Demonstration, cue: str, is_first: bool) -> tuple[str, str]:
        """Returns a turn's plain text, and the chat template that follows it."""
        words = self.frame.words(row, is_first, self._instruction, "\n\n" if self.frame.chat else "\n")
        return (words, cue) if self.frame.chat else (f"{words}\n{cue}" if words else cue, "")

    def _with_bos(self, ids: list[int]) -> list[int]:
        return ids if ids[: len(self.tokenizer.bos)] == self.tokenizer.bos else self.tokenizer.bos + ids


def _turns_of(history: str) -> tuple[list[str], Callable[[list[str]], str]]:
    """Returns the turns, and what joins them again. A turn is a list's item, a role's words, or else a line."""
    with suppress(ValueError, RecursionError):
        if history.startswith("[") and (items := json.loads(history)):
            return [json.dumps(item, ensure_ascii=False) for item in items], lambda turns: f"[{', '.join(turns)}]"
    return _TURN.split(history) if _TURN.match(f"\n{history}") else history.split("\n"), "\n".join


def _fair_share(lengths: list[int], budget: int) -> int:
    """Returns the largest cap at which the capped lengths add up to at most `budget`."""
    for index, length in enumerate(sorted(lengths)):
        if length * (len(lengths) - index) > budget:
            return budget // (len(lengths) - index)
        budget -= length
    return max(lengths)
