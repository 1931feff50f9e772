"""A loaded model with a sheet: it writes and checks the sheet's rows, as `generate --check` and `check` do."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from graftlm.app.rows import problem
from graftlm.app.workspace import Record
from graftlm.config.settings import Decoding
from graftlm.core.cells import Inputs, Origin
from graftlm.core.messages import shorten
from graftlm.core.result import UNTRUE, Assessment, FieldText, Result
from graftlm.engine.backend import Runtime
from graftlm.engine.generate import generate
from graftlm.engine.rows import under_rules
from graftlm.facts.words import sentence_spans, sentences_at, without
from graftlm.model.new_rows import check_columns
from graftlm.model.parsing import Broken, field_texts, parse_rows, with_quoted
from graftlm.model.spec import Spec
from graftlm.tables.table import Table, Totals, match_column
from graftlm.tables.values.numbers import mark_clue
from graftlm.training.routes.texts import content_stems
from graftlm.verdict.closest import Passages

OTHER_CANDIDATES, MOST_BEAMS = 3, 12
SENTENCES, SENTENCE_TOKENS = 6, 80  # So many are sampled for one that is written again, and this long at most.
PASSAGE_CHARACTERS = 400
PLAINLY = "Write plainly, in the words of the facts above, and add nothing to them."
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
    return {"texts": None, "score": 0.0, "problems": [problem("broken", message)]}


class Writer:
    """Rows are named by their numbers in the sheet. An outcome has `texts`, by target, and the keys of a verdict."""

    def __init__(self, runtime: Runtime, table: Table, worded: Callable[[str], str] = str) -> None:
        self.runtime, self.model, self.table, self.worded = runtime, runtime.model, table, worded
        check_columns(table, self.model.spec.columns, table.columns)
        self.indices = {table.number(index): index for index in range(len(table.rows))}
        self.rules: Mapping[str, Record] = {}
        self.decoding = self.model.spec.decoding.replace(check=True)
        # A few rows are read at a time, but the whole column decides what 1.234 means.
        self._totals = {
            found: Totals(marks=set(filter(None, map(mark_clue, _distinct_texts(table.cells(found))))))
            for spec, encoder in self.model.columns
            if encoder.values_are == "number" and (found := match_column(spec.name, table.columns))
        }

    def use(self, runtime: Runtime) -> None:
        """Takes the same model with other examples or another judge."""
        is_same, self.runtime, self.model = runtime.model is self.model, runtime, runtime.model
        if not is_same:
            self.set_rules(self.rules)

    def set_rules(self, rules: Mapping[str, Record]) -> None:
        """Raises if they cannot be met, and then keeps the rules that it had."""
        settings = as_settings(rules)
        # The least length that a round of learning has set gives way to a rule about the length or the form.
        settings |= {"min_new_tokens": 0} if settings.keys() & {"max_chars", "pattern"} else {}
        decoding = self.model.spec.decoding.overridden({"check": True, **settings})
        with_quoted(self.table, self.model.columns, {}, self.model.quoted(decoding))
        self.rules, self.decoding = rules, decoding

    def originals(self) -> list[dict[str, str]]:
        """Returns the texts that each row of the sheet has already."""
        rows = field_texts(self.table, self.model.spec.fields, self.model.spec.strip_html)[0]
        return [{name: texts[0] for name, texts in row.items() if texts} for row in rows]

    def warm_up(self, with_judge: bool) -> None:
        """Loads what the first text would otherwise have to wait for."""
        rows = self._parse(list(self.indices)[:1], keep_filled=False)[0]
        self._generate(rows, self.decoding.overridden({"check": False, "max_new_tokens": 2}))
        for inputs in rows.values() if with_judge else ():
            for target in (assessor := self.runtime.assessor(self.decoding)).checkers:
                assessor.text(inputs, "It is here.", target)

    def write(self, numbers: Sequence[int], keep_filled: bool, on_drafts: OnDrafts | None = None) -> dict[int, Record]:
        """`on_drafts` is given the texts before the check, which may choose others."""
        rows, outcomes = self._parse(numbers, keep_filled)
        results = zip(rows.items(), self._generate(rows, self.decoding, on_drafts), strict=True)
        return outcomes | {number: self._of_result(inputs, result) for (number, inputs), result in results}

    def others(self, number: int, known: Sequence[Any], count: int, keep_filled: bool, seed: int) -> list[Record]:
        """Returns up to `count` outcomes whose texts are not `known`. They are sampled once the beams are used up."""
        rows, outcomes = self._parse([number], keep_filled)
        if outcomes:
            return [outcomes[number]]
        found: list[Record] = []
        width = len(known) + count
        has_beams = self.decoding.temperature == 0 and width <= MOST_BEAMS and not self.decoding.trim
        searches: list[Record] = [{"n": width}] if has_beams else []  # Trimming would make most beams equal.
        for search in (*searches, {**SAMPLING, "n": count + 1, "seed": seed}):
            for candidate in self._generate(rows, self.decoding.overridden(search))[0].candidates:
                if _texts(candidate._whole or candidate) not in (*known, *(each["texts"] for each in found)):
                    found.append(self._of_result(rows[number], candidate))
            if len(found) >= count:
                break
        return found[:count]

    def with_other_sentence(self, row: Record) -> list[Record]:
        """Returns the row's texts with new sentences in place of its `sentence`, the best first, and then with none."""
        rows, outcomes = self._parse([row["number"]], keep_filled=False)
        if outcomes:
            return list(outcomes.values())
        inputs, name, (start, end) = rows[row["number"]], row["sentence"]["field"], row["sentence"]["span"]
        text, assessor = row["texts"][name], self.runtime.assessor(self.decoding).remembering()

        def outcome(new: str) -> Record:
            texts = row["texts"] | {name: new}
            found = assessor.texts(inputs, self._as_fields(row | {"texts": texts}))
            return self._outcome(inputs, texts, found)

        def rank(sentence: str) -> tuple[int, int]:
            """The LM did not see what follows, so it may have said that too."""
            return len(written[sentence]["problems"]), len(content_stems(sentence) & content_stems(text[end:]))

        new = dict.fromkeys(self._sentences(inputs, name, text[:start], row["revision"]))
        written = {each: outcome(text[:start] + each + text[end:]) for each in new if each not in text}
        found = [written[each] for each in sorted(written, key=rank)[: OTHER_CANDIDATES - 1]]
        found += [outcome(rest)] if (rest := without(text, [(start, end)])) else []
        return [each for each in found if each["texts"] not in row["rejections"]]

    def _sentences(self, inputs: Inputs, name: str, before: str, seed: int) -> list[str]:
        """Samples sentences that go on from `before`. Of several targets, they are taken from whole new texts."""
        model = self.model
        search: Record = {**SAMPLING, "n": SENTENCES, "seed": seed, "check": False, "steer": False}
        if not model.spec.codec.is_bare:
            [result] = self._generate({1: inputs}, self.decoding.overridden(search))
            place = len(sentence_spans(before))
            texts = [_texts(each)[name] for each in result.candidates]
            return [
                text[slice(*spans[min(place, len(spans) - 1)])] for text in texts if (spans := sentence_spans(text))
            ]
        model.prepare([inputs], self.runtime.distributed)
        takes_advice = model.spec.frame.chat and model.spec.decoding.trim and model.spec.main_lexicon.english
        row = model.preprocessor.tokenize_row(inputs, PLAINLY if takes_advice else "")
        row.pieces = model.preprocessor.pieces(row)
        row.ids += model.template.target(before.rstrip(" ")) if before else []
        search |= {"max_sentences": 1, "min_new_tokens": 2, "max_new_tokens": SENTENCE_TOKENS}
        [result] = generate(self.runtime, [row], Decoding(worn=self.decoding.worn, **search))
        texts = [each.text for each in result.candidates if each.finish_reason == "stop"]
        return [text[slice(*spans[0])] for text in texts if (spans := sentence_spans(text))]

    def check(self, rows: Sequence[Record]) -> dict[int, Record]:
        """Returns the outcomes of texts that may be the user's own."""
        parsed, outcomes = self._parse([row["number"] for row in rows], keep_filled=False)
        assessor = self.runtime.assessor(self.decoding)
        for row in (row for row in rows if row["number"] in parsed):
            found = assessor.texts(inputs := parsed[row["number"]], self._as_fields(row))
            outcome = self._outcome(inputs, row["texts"], found)
            if kept := [each for each in self._found_in_writing(row) if each not in outcome["problems"]]:
                outcome |= {"problems": outcome["problems"] + kept, "score": 0.0}
            outcomes[row["number"]] = outcome
        return outcomes

    def broken_rules(self, rows: Sequence[Record]) -> dict[int, list[Record]]:
        """Holds each row's texts, or else the sheet's own, to the rules. A row that cannot be read is left out."""
        parsed, assessor = self._parse([row["number"] for row in rows], False)[0], self.runtime.assessor(self.decoding)
        return {
            row["number"]: [each.as_json() for each in assessor.broken(parsed[row["number"]], self._as_fields(row))]
            for row in rows
            if row["number"] in parsed
        }

    def _as_fields(self, row: Record) -> dict[str, FieldText]:
        texts, original = row["texts"] or row["original"], row["original"]
        return {
            name: FieldText(texts.get(name, ""), 1.0, is_given=name not in texts or texts[name] == original.get(name))
            for name in (field.name for field in self.model.spec.fields)
        }

    def _found_in_writing(self, row: Record) -> Iterator[Record]:
        """Only the search knows that it ran out of room or doubted a value, so that stays while the text does."""
        spec, written = self.model.spec, row["written"] or {}
        values = [field.name for field in spec.fields if field.kind != "text" or not written.get(field.name)]
        for each in row["problems"]:
            name = each.get("field", spec.target)
            is_of_search = each["kind"] == ("unchecked" if each.get("field") in values else "unfinished")
            if is_of_search and row["texts"].get(name) == written.get(name):
                yield each

    def _parse(self, numbers: Sequence[int], keep_filled: bool) -> tuple[dict[int, Inputs], dict[int, Record]]:
        """Returns the inputs of the sound rows, and the outcomes of the others."""
        known = [number for number in numbers if number in self.indices]
        part = replace(self.table.part([self.indices[number] for number in known]), totals=self._totals)
        rows, faults = parse_rows(part, self.model.columns, Origin(part.folder), range(len(known)))
        empty = [index for index, row in rows.items() if not row]
        rows, clashes = under_rules(self.model, part, rows, self.decoding, keep_filled)
        advice = "Correct its cells, or type the text."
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
                on_drafts({index + 1: _texts(result) for index, result in results.items()})

        if not rows:
            return []
        self.model.prepare(list(rows.values()), self.runtime.distributed)
        tokenized = list(map(self.model.preprocessor.tokenize_row, rows.values()))
        return generate(self.runtime, tokenized, decoding, [number - 1 for number in rows], on_written=on_written)

    def _of_result(self, inputs: Inputs, result: Result) -> Record:
        """What trimming leaves of a damaged text may pass, and yet be no use. A reviewer can mend the whole one."""
        if whole := result._whole:
            return self._outcome(inputs, _texts(whole), self.runtime.assessor(self.decoding).result(inputs, whole))
        return self._outcome(inputs, _texts(result), result.assessment or Assessment(0.0, []))

    def _outcome(self, inputs: Inputs, texts: dict[str, str], found: Assessment) -> Record:
        """The problem of a doubted claim also gets its `sentence`, and the part of the row that comes `closest`."""
        outcome: Record = {"texts": texts, **found.as_json()}
        passages = cache(lambda: Passages(self.model.columns.evidence(inputs)))
        for each, said in zip(found.problems, outcome["problems"], strict=True):
            said["message"] = self.worded(each.message) if each.kind == "rule" else each.message
            text = texts[each.field or self.model.spec.target]
            if each.kind in UNTRUE and each.span and (spans := sentences_at(text, [each.span])):
                said |= {"sentence": list(spans[0]), "closest": None}
                if closest := passages().closest(text[slice(*each.span)], text[slice(*spans[0])], each.column):
                    said["closest"] = {"column": closest.column, "text": shorten(closest.text, PASSAGE_CHARACTERS)}
        return outcome


def _texts(result: Result) -> dict[str, str]:
    return {name: each.text for name, each in result._texts.items()}


def _distinct_texts(cells: Sequence[Any]) -> set[str]:
    return {cell.strip() for cell in cells if isinstance(cell, str)}
