"""How a row and its target are spelled as tokens."""

from collections.abc import Mapping, Sequence

from graftlm.config.base import Settings
from graftlm.core.errors import GraftError, first_line
from graftlm.lm.tokenizer import Tokenizer

QUESTION, ANSWER = "GRAFTLMQUESTION", "GRAFTLMANSWER"


class Frame(Settings):
    """The fixed text around a row. A model stores it, so a chat template's date or version cannot change it."""

    chat: bool
    opening: str  # the chat template before the user's words
    prompt: str
    cue: str  # `target:`, or the chat template up to the assistant's words
    end_token: int


def make_frame(tokenizer: Tokenizer, target: str, prompt: str | None, chat: bool) -> Frame:
    if not (chat and tokenizer.pretrained.chat_template):
        return Frame(chat=False, opening="", prompt=prompt or "", cue=f"{target}:", end_token=tokenizer.eos)
    turns = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]
    try:
        # Targets hold no reasoning, so a template that can open a reasoning block is told not to.
        asked = tokenizer.pretrained.apply_chat_template(
            turns[:1], add_generation_prompt=True, tokenize=False, enable_thinking=False
        )
        opening, cue = asked.split(QUESTION)
        closing = tokenizer.pretrained.apply_chat_template(turns, tokenize=False).split(ANSWER)[1]
    except Exception as error:  # a template is a program, and raises what it likes
        raise GraftError(
            f"The chat template of {tokenizer.name} cannot be used: {first_line(error)}. Add --set chat=false."
        ) from error
    markers = set(tokenizer.markers.values())
    end = next((token for token in tokenizer.encode(closing, markers=True) if token in markers), tokenizer.eos)
    return Frame(chat=True, opening=opening, prompt=prompt or "", cue=cue, end_token=end)


class Template:
    """Spells rows and targets, the same way in training and in generation."""

    def __init__(self, tokenizer: Tokenizer, frame: Frame) -> None:
        self.tokenizer, self.frame = tokenizer, frame
        self.end_token = frame.end_token
        self.overhead = len(self._join([]))  # tokens of a row with no lines
        if not self.overhead:
            raise GraftError(f"The chat template of {tokenizer.name} adds no text. Add --set chat=false.")
        self.cue_length = max(1, min(len(tokenizer.encode(frame.cue, markers=frame.chat)), self.overhead))
        self.opening = tokenizer.bos + tokenizer.encode(frame.cue, markers=frame.chat)[-self.cue_length :]
        self._anchor = frame.cue[-20:]
        self._anchor_ids = tokenizer.encode(self._anchor)

    def source(self, fields: Mapping[str, str], limit: int | None = None) -> tuple[list[int], bool]:
        """The row as `name: value` lines, ending in the cue, and whether it was cut.

        The lines get `limit` tokens. The longest are cut first, and the prompt and the cue never are.
        """
        _, ids, cut = self._fit(fields, limit)
        return ids, cut

    def line_spans(self, fields: Mapping[str, str], limit: int | None = None) -> dict[str, list[range]]:
        """For each cell that `source` keeps, which of its ids each of the cell's lines takes, counted from the end."""
        kept, ids, _ = self._fit(fields, limit)

        def end_of(lines: list[str]) -> int:
            others = (self._join([*lines, mark]) for mark in "~^")  # one at least parts from the row after these lines
            parting = (i for other in others for i, (a, b) in enumerate(zip(ids, other, strict=False)) if a != b)
            return min(parting, default=len(ids)) - len(ids)

        spans: dict[str, list[range]] = {}
        lines, end = [], end_of([])
        for name, cell in kept.items():
            for line in cell.split("\n"):
                lines.append(line)
                start, end = end, max(end, end_of(lines))
                own = spans.setdefault(name, [])
                own.append(
                    range(own.pop().start if own and not line.strip() else start, end)
                )  # a blank line is no turn
        return spans

    def line_ids(self, text: str) -> list[int]:
        """`text` as it is spelled at the start of a line."""
        start = self.tokenizer.encode("a\n")
        joined = self.tokenizer.encode(f"a\n{text}")
        return joined[len(start) :] if joined[: len(start)] == start else self.tokenizer.encode(text)

    def _fit(self, fields: Mapping[str, str], limit: int | None) -> tuple[dict[str, str], list[int], bool]:
        whole = kept = {name: f"{name}: {text}" for name, text in fields.items()}
        ids = self._join(list(whole.values()))
        if limit is None or len(ids) - self.overhead <= limit:
            return whole, ids, False
        tokens = {name: self.tokenizer.encode(line) for name, line in whole.items()}
        share = _fair_share([len(line) + 1 for line in tokens.values()], limit)
        while len(ids) - self.overhead > limit:  # text that is cut and joined can tokenise a little longer
            share -= 1
            cut = {
                name: whole[name] if len(own) <= share else self.tokenizer.decode(own[:share]).rstrip("\ufffd")
                for name, own in tokens.items()
            }
            kept = {name: line for name, line in cut.items() if line and share > 0}
            ids = self._join(list(kept.values()))
        return kept, ids, True

    def target(self, text: str) -> list[int]:
        """The tokens that follow the cue, without the end token."""
        # Tokenisers treat a text's first word specially, each in its own way, so it is spelled after the cue.
        text = text if self.frame.chat else f" {text}"
        joined, start = self.tokenizer.encode(self._anchor + text), len(self._anchor_ids)
        return joined[start:] if joined[:start] == self._anchor_ids else self.tokenizer.encode(text)

    def text(self, ids: Sequence[int]) -> str:
        """The inverse of `target`."""
        return self.tokenizer.decode([token for token in ids if token != self.end_token]).lstrip()

    def _join(self, lines: list[str]) -> list[int]:
        frame, encode = self.frame, self.tokenizer.encode
        lines = [frame.prompt, *lines] if frame.prompt else lines
        if not frame.chat:
            return self.tokenizer.bos + encode("\n".join([*lines, frame.cue]))
        body = "\n".join(lines)
        if any(marker in body for marker in self.tokenizer.markers):  # a cell must not end the user's turn
            ids = encode(frame.opening, markers=True) + encode(body) + encode(frame.cue, markers=True)
        else:
            ids = encode(frame.opening + body + frame.cue, markers=True)
        return ids if ids[: len(self.tokenizer.bos)] == self.tokenizer.bos else self.tokenizer.bos + ids


def _fair_share(lengths: list[int], budget: int) -> int:
    """The largest cap at which the capped lengths add up to at most `budget`."""
    for index, length in enumerate(sorted(lengths)):
        if length * (len(lengths) - index) > budget:
            return budget // (len(lengths) - index)
        budget -= length
    return max(lengths)
