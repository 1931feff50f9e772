"""A loaded model with a sheet: it writes and checks the sheet's rows, as `generate --check` and `check` do."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from graftlm.app.workspace import Record
from graftlm.config.settings import Decoding
from graftlm.core.cells import Inputs, Origin
from graftlm.core.result import Assessment, FieldText, Result
from graftlm.engine.backend import Runtime
from graftlm.engine.generate import generate
from graftlm.engine.rows import under_rules
from graftlm.model.new_rows import check_columns
from graftlm.model.parsing import Broken, field_texts, parse_rows, with_quoted
from graftlm.model.spec import Spec
from graftlm.tables.table import Table, Totals, match_column
from graftlm.tables.values.numbers import mark_clue

OTHER_CANDIDATES, MOST_BEAMS = 3, 12
SAMPLING = {"temperature": 0.8, "beams": 1}

OnDrafts = Callable[[dict[int, dict[str, str]]], None]


def shape_of(spec: Spec) -> Record:
    """Returns what a review must know of a model in order to open the sheet and to write it back."""
    inputs = [column.name for column in spec.columns]
    fields = [field.model_dump(mode="json") for field in spec.fields]
    shape = {"inputs": inputs, "fields": fields, "strip_html": spec.strip_html}
    return shape | {"recipe": spec.recipe.model_dump(mode="json")}


def as_settings(rules: Mapping[str, Record]) -> Record:
    """Turns the page's rules, which are by target, into decoding settings."""
    settings: dict[str, list[Any]] = {}
    for target, own in rules.items():
        for kind, value in own.items():
            for item in filter(None, value if isinstance(value, list) else [value]):
                settings.setdefault(kind, []).append((target, item))
    return settings


def broken(message: str) -> Record:
    """Returns the outcome for a row that cannot be written."""
    return {"texts": None, "problems": [{"kind": "broken", "column": None, "span": None, "message": message}]}


class Writer:
    """Rows are named by their numbers in the sheet. An outcome has `texts`, by target, and the keys of a verdict."""

    def __init__(self, runtime: Runtime, table: Table, worded: Callable[[str], str] = str) -> None:
        self.runtime, self.model, self.table, self.worded = runtime, runtime.model, table, worded
        check_columns(table, self.model.spec.columns, table.columns)
        self.indices = {table.number(index): index for index in range(len(table.rows))}
        self.decoding = self.model.spec.decoding.replace(check=True)
        # A few rows are read at a time, but the whole column decides what 1.234 means.
        self._totals = {
            found: Totals(marks=set(filter(None, map(mark_clue, _distinct_texts(table.cells(found))))))
            for spec, encoder in self.model.columns
            if encoder.values_are == "number" and (found := match_column(spec.name, table.columns))
        }

    def set_rules(self, rules: Mapping[str, Record]) -> None:
        """Raises if they cannot be met, and then keeps the rules that it had."""
        settings = as_settings(rules)
        # The least length that a round of learning has set gives way to a rule about the length or the form.
        settings |= {"min_new_tokens": 0} if settings.keys() & {"max_chars", "pattern"} else {}
        decoding = self.model.spec.decoding.overridden({"check": True, **settings})
        with_quoted(self.table, self.model.columns, {}, self.model.quoted(decoding))
        self.decoding = decoding

    def originals(self) -> list[dict[str, str]]:
        """Returns the texts that each row of the sheet has already."""
        rows = field_texts(self.table, self.model.spec.fields, self.model.spec.strip_html)[0]
        return [{name: texts[0] for name, texts in row.items() if texts} for row in rows]

    def warm_up(self) -> None:
        """Loads what the first text would otherwise have to wait for."""
        rows = self._parse(list(self.indices)[:1], keep_filled=False)[0]
        self._generate(rows, self.decoding.overridden({"check": False, "max_new_tokens": 2}))
        for inputs in rows.values():
            for target in (assessor := self.runtime.assessor(self.decoding)).checkers:
                assessor.text(inputs, "It is here.", target)

    def write(self, numbers: Sequence[int], keep_filled: bool, on_drafts: OnDrafts | None = None) -> dict[int, Record]:
        """`on_drafts` is given the texts before the check, which may choose others."""
        rows, outcomes = self._parse(numbers, keep_filled)
        results = self._generate(rows, self.decoding, on_drafts)
        return outcomes | {number: self._outcome(result) for number, result in zip(rows, results, strict=True)}

    def others(self, number: int, known: Sequence[Any], count: int, keep_filled: bool, seed: int) -> list[Record]:
        """Returns up to `count` outcomes whose texts are not `known`. They are sampled once the beams are used up."""
        rows, outcomes = self._parse([number], keep_filled)
        if outcomes:
            return [outcomes[number]]
        found: list[Record] = []
        width = len(known) + count
        searches: list[Record] = [{"n": width}] if self.decoding.temperature == 0 and width <= MOST_BEAMS else []
        for search in (*searches, {**SAMPLING, "n": count + 1, "seed": seed}):
            for candidate in self._generate(rows, self.decoding.overridden(search))[0].candidates:
                if (outcome := self._outcome(candidate))["texts"] not in (*known, *(each["texts"] for each in found)):
                    found.append(outcome)
            if len(found) >= count:
                break
        return found[:count]

    def check(self, rows: Sequence[Record], only_rules: bool) -> dict[int, Record]:
        """Returns the outcomes of texts that may be the user's own. With `only_rules`, their other problems stay."""
        parsed, outcomes = self._parse([row["number"] for row in rows], keep_filled=False)
        assessor = self.runtime.assessor(self.decoding)
        for row in (row for row in rows if row["number"] in parsed):
            inputs, texts = parsed[row["number"]], {}
            for name in (field.name for field in self.model.spec.fields):
                is_given = name not in row["texts"] or row["texts"][name] == row["original"].get(name)
                texts[name] = FieldText(row["texts"].get(name, ""), 1.0, is_given=is_given)
            if only_rules and "broken" not in row["kinds"]:
                outcome: Record = {"problems": [problem.as_json() for problem in assessor.broken(inputs, texts)]}
                kept = [problem for problem in row["problems"] if problem["kind"] != "rule"]
            else:
                outcome = assessor.texts(inputs, texts).as_json()
                kept = [problem for problem in self._found_in_writing(row) if problem not in outcome["problems"]]
            outcomes[row["number"]] = outcome | {"problems": outcome["problems"] + kept}
        return outcomes

    def _found_in_writing(self, row: Record) -> Iterator[Record]:
        """Only the search knows that it ran out of room or doubted a value, so that stays while the text does."""
        spec, written = self.model.spec, row["written"] or {}
        values = [field.name for field in spec.fields if field.kind != "text" or not written.get(field.name)]
        for problem in row["problems"]:
            name = problem.get("field", spec.target)
            is_of_search = problem["kind"] == ("unchecked" if problem.get("field") in values else "unfinished")
            if is_of_search and row["texts"].get(name) == written.get(name):
                yield problem

    def _parse(self, numbers: Sequence[int], keep_filled: bool) -> tuple[dict[int, Inputs], dict[int, Record]]:
        """Returns the inputs of the sound rows, and the outcomes of the others."""
        known = [number for number in numbers if number in self.indices]
        part = replace(self.table.part([self.indices[number] for number in known]), totals=self._totals)
        rows, faults = parse_rows(part, self.model.columns, Origin(part.folder), range(len(known)))
        empty = [index for index, row in rows.items() if not row]
        rows, clashes = under_rules(self.model, part, rows, self.decoding, keep_filled)
        advice = "Fill the row in and load the sheet again, or type the text."
        faults += clashes + [Broken(known[index], "", f"It has no inputs to write from. {advice}") for index in empty]
        outcomes = {fault.row: broken(self.worded(fault.message)) for fault in reversed(faults)}
        lost = broken("This model reads the sheet differently, and has no such row. Type the text.")
        outcomes |= {number: lost for number in numbers if number not in self.indices}
        return {known[index]: row for index, row in rows.items() if known[index] not in outcomes}, outcomes

    def _generate(
        self, rows: Mapping[int, Inputs], decoding: Decoding, on_drafts: OnDrafts | None = None
    ) -> list[Result]:
        def on_written(results: dict[int, Result]) -> None:
            if on_drafts:
                on_drafts({index + 1: self._outcome(result)["texts"] for index, result in results.items()})

        if not rows:
            return []
        self.model.prepare(list(rows.values()), self.runtime.distributed)
        tokenized = list(map(self.model.preprocessor.tokenize_row, rows.values()))
        return generate(self.runtime, tokenized, decoding, [number - 1 for number in rows], on_written=on_written)

    def _outcome(self, result: Result) -> Record:
        texts = {name: each.text for name, each in result._texts.items()}
        return {"texts": texts} | (result.assessment or Assessment(0.0, [])).as_json()


def _distinct_texts(cells: Sequence[Any]) -> set[str]:
    return {cell.strip() for cell in cells if isinstance(cell, str)}
