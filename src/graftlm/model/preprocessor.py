"""Rows and targets as token ids, within a model's limits."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from graftlm.core.cells import SYNTHETIC, Inputs
from graftlm.core.encoded import Encoded
from graftlm.core.errors import DataError, SettingError
from graftlm.core.messages import warn
from graftlm.core.records import Instruction, Row, instruction_of
from graftlm.facts.words import ends_with_mark
from graftlm.lm.media import Percept
from graftlm.lm.pieces import Pieces
from graftlm.lm.tokenizer import Template
from graftlm.model.columns import Columns
from graftlm.model.perception import Perception
from graftlm.model.spec import Spec
from graftlm.tables.examples import Example
from graftlm.tables.layouts.chat import chat_of
from graftlm.tables.recipe import Recipe
from graftlm.tables.table import match_column

MOST_ASKED = 1 / 4  # The instructions before a row in pieces may take this share of its positions.


@dataclass(frozen=True)
class TokenizedExample:
    """An example with the ids of its references."""

    example: Example
    source_length: int
    source_cut: bool
    targets: list[list[int]]  # Each ends with the end token, unless it was cut.
    targets_cut: int


class TokenizedRow(Row):
    """A row's inputs with its token ids, so that it is tokenized once. A changed copy is a plain dict again."""

    def __init__(self, row: Inputs, preprocessor: "Preprocessor", ids: list[int], cut: bool) -> None:
        super().__init__(row)
        self.like(row)
        self.preprocessor, self.ids, self.cut = preprocessor, ids, cut
        self.vectors: Encoded | None = None  # The server computes these on another thread, before the step.
        self.percepts: list[Percept] | None = None
        self.pieces: Pieces | None = None  # Training sets it, to say which pieces get gradients.
        self.parts: list[tuple[str, str]] | None = None  # Map-reduce keeps them here, and their texts too.
        self.part_texts: list[str] = []


def histories_of(recipe: Recipe, columns: Columns, method_options: Mapping[str, Any]) -> dict[str, bool]:
    """Returns the columns that hold a dialogue's turns, each with whether its last turn is the one to answer."""
    dialogue = method_options.get("turns") or match_column("history", columns.names)
    chat = chat_of(recipe)
    return ({dialogue: True} if dialogue else {}) | (chat.histories if chat else {})


class Preprocessor:
    def __init__(
        self, template: Template, columns: Columns, spec: Spec, context: int, perception: Perception | None = None
    ) -> None:
        self.template, self.columns, self.perception = template, columns, perception
        self.max_source_tokens, self.max_target_tokens = spec.max_source_tokens, spec.max_target_tokens
        self.context, self.whole_tokens = context - spec.prefix_positions, spec.whole_tokens
        # An added instruction takes nothing of this room, which the longest row leaves for a usual text.
        self.text_room = min(spec.decoding.max_new_tokens, self.context - template.overhead - spec.source_positions)

    def source(self, row: Inputs) -> tuple[list[int], bool]:
        """Returns the row's ids, and whether they were cut."""
        if isinstance(row, TokenizedRow) and row.preprocessor is self:
            return list(row.ids), row.cut
        template = self.template.instructed(*instruction_of(row))
        ids, cut = template.source(cells := self.columns.to_text(row), self.max_source_tokens)
        if self._is_long(template, ids):
            if len(cells) > 1 and not template.histories:
                # The short cells come last, where they are read with all of the pieces in view.
                cells = dict(sorted(cells.items(), key=lambda cell: -len(cell[1])))
                ids, cut = template.source(cells, self.max_source_tokens)
            ids[len(template.beginning) : len(template.beginning)] = self._asked_first(template, row)
        if self.perception and (media := self.perception.tokens(row)):
            ids = self.template.with_media(ids, media)
            if len(ids) >= self.context:
                raise DataError(
                    f"A row's {self.perception.tower.sense} inputs take {len(media):,} tokens, which with its other "
                    f"inputs is more than the LM's context of {self.context:,}.",
                    "Give the row fewer or shorter ones.",
                )
        if SYNTHETIC in row:  # Its tag is the end-of-text token, which no cell can contain.
            ids.insert(len(self.template.tokenizer.bos), self.template.tokenizer.eos)
        return ids, cut

    def pieces(self, row: Inputs) -> Pieces | None:
        """Returns how the row is divided, unless it is read whole."""
        return getattr(row, "pieces", None) or self._pieces(row, self.source(row)[0])

    def _pieces(self, row: Inputs, ids: Sequence[int]) -> Pieces | None:
        if not self.whole_tokens or not self._is_long(template := self.template.instructed(*instruction_of(row)), ids):
            return None
        start, asked = len(template.beginning), len(self._asked_first(template, row))

        def ends_sentence(index: int) -> bool:
            [text] = template.tokenizer.token_texts([ids[index]])
            return "\n" in text or ends_with_mark(text)

        lines = range(start + asked, start + len(ids) - template.overhead)
        return Pieces.of(lines, self.whole(template) - asked, ends_sentence)

    def _is_long(self, template: Template, ids: Sequence[int]) -> bool:
        return bool(self.whole_tokens) and len(ids) - template.overhead > self.whole(template)

    def whole(self, template: Template) -> int:
        """Returns the most tokens that a row's lines may have, to be read whole. `template` has its instruction."""
        room = self.context - template.overhead - self.text_room
        return min(self.whole_tokens or room, room)

    def _asked_first(self, template: Template, row: Inputs) -> list[int]:
        """The instructions that follow a row also precede one in pieces, unless they would take much of its room."""
        words = "".join(f"{each}\n\n" for each in (self.template.frame.instruction, instruction_of(row).text) if each)
        ids = self.template.tokenizer.encode(words)
        return ids if len(ids) <= MOST_ASKED * self.whole(template) else []

    def room(self, row: Inputs) -> int:
        """Returns how many target tokens fit after a row. The last needs no position, since nothing follows it."""
        pieces = self._pieces(row, ids := self.source(row)[0])
        return self.context - len(ids) + (pieces.shift if pieces else 0) + 1

    def instruction(self, text: str) -> Instruction:
        """Where the LM's context is short, an added instruction takes its room from the longest rows."""
        overhead = self.template.instructed(text).overhead
        if text and (room := self.context - overhead - self.text_room) < 1:
            fault = f"The prompt takes {overhead - self.template.overhead:,} tokens, and leaves the LM none for a row."
            raise SettingError(fault, f"Shorten it by well over {-room:,} tokens.")
        return Instruction(text, room) if text and not self.whole_tokens else Instruction(text)

    def tokenize_row(self, row: Inputs, prompt: str = "") -> TokenizedRow:
        """`prompt` is the instruction that a run adds."""
        if prompt and prompt != instruction_of(row).text:
            row = Row(row).like(row)
            row.instruction = self.instruction(prompt)
        return TokenizedRow(row, self, *self.source(row))

    def example(self, example: Example) -> TokenizedExample:
        row = self.tokenize_row(example.inputs)
        room, targets, cut = self.room(row), [], 0
        for text in example.references:
            tokens = self.template.target(text, self.max_target_tokens)
            if not tokens:
                raise DataError(
                    f"{example.place}: the LM's tokenizer makes no tokens of the target {text[:40]!r}, "
                    "so there is nothing to learn.",
                    "Correct or remove the row.",
                )
            whole = len(tokens) <= min(self.max_target_tokens, room - 1)
            # An end token after a cut would teach the model to stop in mid-sentence.
            targets.append([*tokens, self.template.end_token] if whole else tokens[: min(self.max_target_tokens, room)])
            cut += not whole
        return TokenizedExample(replace(example, inputs=row), len(row.ids), row.cut, targets, cut)

    def examples(self, examples: Sequence[Example]) -> list[TokenizedExample]:
        return list(map(self.example, examples))

    def report_cut_sources(self, count: int, first: str, prompt: str = "") -> None:
        if count:
            limit, fix = self.max_source_tokens, "The limit is set in training, by --max-source-tokens."
            if (room := self.instruction(prompt).room) < (limit or 0):
                limit, fix = room, "A shorter --prompt would leave them more of the LM's context."
            warn(f"The inputs of {count} row(s) were cut to {limit} tokens; the first is {first}. {fix}")

    def report_cuts(self, examples: Iterable[TokenizedExample], prompt: str = "") -> None:
        sources = targets = 0
        first_source = first_target = ""
        for item in examples:
            sources, targets = sources + item.source_cut, targets + item.targets_cut
            first_source = first_source or (item.example.place if item.source_cut else "")
            first_target = first_target or (item.example.place if item.targets_cut else "")
        self.report_cut_sources(sources, first_source, prompt)
        if targets:
            warn(
                f"{targets} target(s) were cut to {self.max_target_tokens} tokens or to the LM's context; the first is "
                f"{first_target}. The limit is set in training, by --max-target-tokens."
            )
