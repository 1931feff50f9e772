"""Rows and targets as token ids, within a model's limits."""

from collections.abc import Sequence
from dataclasses import dataclass

from graftlm.core.cells import SYNTHETIC, Inputs
from graftlm.core.console import warn
from graftlm.data.examples import Example
from graftlm.errors import GraftError
from graftlm.lm.template import Template
from graftlm.model.columns import Columns
from graftlm.model.spec import Spec


@dataclass(frozen=True)
class Spelled:
    """An example with the ids of its references."""

    example: Example
    source_length: int
    source_cut: bool
    targets: list[list[int]]  # each ends with the end token, unless it was cut
    targets_cut: int


class Speller:
    def __init__(self, template: Template, columns: Columns, spec: Spec, context: int) -> None:
        self.template, self.columns = template, columns
        self.max_source_tokens, self.max_target_tokens = spec.max_source_tokens, spec.max_target_tokens
        self.context = context - spec.prefix_positions

    def source(self, row: Inputs) -> tuple[list[int], bool]:
        """The row's ids, and whether they were cut."""
        ids, cut = self.template.source(self.columns.spell(row), self.max_source_tokens)
        if SYNTHETIC in row:  # its tag is the end-of-text token, which no cell can spell
            ids.insert(len(self.template.vocabulary.bos), self.template.vocabulary.eos)
        return ids, cut

    def room(self, source_length: int) -> int:
        """How many target tokens fit after a source. The last needs no position, since nothing follows it."""
        return self.context - source_length + 1

    def examples(self, examples: Sequence[Example]) -> list[Spelled]:
        spelled = []
        for example in examples:
            ids, source_cut = self.source(example.inputs)
            room, targets, cut = self.room(len(ids)), [], 0
            for text in example.references:
                tokens = self.template.target(text)
                if not tokens:
                    raise GraftError(
                        f"{example.place}: the LM's tokenizer makes no tokens of the target {text[:40]!r}, "
                        "so there is nothing to learn. Correct or remove the row."
                    )
                whole = len(tokens) <= min(self.max_target_tokens, room - 1)
                # An end token after a cut would teach the model to stop in mid-sentence.
                targets.append(
                    [*tokens, self.template.end_token] if whole else tokens[: min(self.max_target_tokens, room)]
                )
                cut += not whole
            spelled.append(Spelled(example, len(ids), source_cut, targets, cut))
        return spelled

    def report_cut_sources(self, places: Sequence[str]) -> None:
        if places:
            warn(
                f"The inputs of {len(places)} row(s) were cut to {self.max_source_tokens} tokens; the first is "
                f"{places[0]}. The limit is set in training, by --max-source-tokens."
            )

    def report_cuts(self, spelled: Sequence[Spelled]) -> None:
        self.report_cut_sources([item.example.place for item in spelled if item.source_cut])
        if cut := [item for item in spelled if item.targets_cut]:
            warn(
                f"{sum(item.targets_cut for item in cut)} target(s) were cut to {self.max_target_tokens} tokens or to "
                f"the LM's context; the first is {cut[0].example.place}. The limit is set in training, by "
                "--max-target-tokens."
            )
