"""Gives verdicts on texts that were written anywhere. A model's folder may say what they must state."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from graftlm.checking.outside_texts import checker_for
from graftlm.checking.tables import no_evidence, target_column, target_of
from graftlm.config.judging import Judging
from graftlm.config.settings import TrainSettings
from graftlm.core.cells import Inputs, Origin, is_empty, to_text
from graftlm.core.errors import DataError
from graftlm.core.messages import note, progress
from graftlm.core.result import Assessment, note_pass_means
from graftlm.engine.table_job import verdict_columns
from graftlm.evaluation.pages.render import shown_inputs, write_page
from graftlm.model.column_specs import column_specs
from graftlm.model.columns import Columns
from graftlm.model.parsing import parse_rows, report_broken, with_quoted
from graftlm.model.verdicts import Assessor, evidence_of
from graftlm.tables.destination import Destination
from graftlm.tables.schema.inputs import choose_schema
from graftlm.tables.schema.misleading import names_a_record
from graftlm.tables.table import Table, match_column
from graftlm.training.lexicons import named_fields
from graftlm.verdict.evidence import Evidence
from graftlm.web.pages import render


class Texts:
    """A table's texts and rows, and the checker that they are held to. `labels` are columns that are no evidence."""

    def __init__(
        self, table: Table, assessor: Assessor | None, settings: TrainSettings, judging: Judging, *labels: str
    ) -> None:
        self.output = output = target_column(table, settings)
        self.target = target_of(assessor.spec, output) if assessor else output
        self.columns = columns = assessor.columns if assessor else table_columns(table, output, settings, labels)
        rows, broken = parse_rows(table, columns, Origin(table.folder, settings.download), range(len(table.rows)))
        report_broken(broken, settings.skip_broken)
        self.rows = with_quoted(table, columns, rows, assessor.rules_by_target[self.target].cells if assessor else ())
        self.texts = {index: output_text(table, index, output) for index in rows}
        if assessor and settings.must_state:
            assessor = _requiring(assessor, self.target, settings.must_state, rows.values())
        self.assessor = assessor
        if assessor:
            self.checker = assessor.checkers[self.target]
        else:
            columns.fit(inputs := list(rows.values()))
            self.checker = checker_for(columns, inputs, list(self.texts.values()), settings, judging)

    def assess(self, indices: Collection[int]) -> dict[int, Assessment]:
        found = {}
        with progress("Checking", len(indices)) as advance:
            for index in indices:
                row, text = self.rows[index], self.texts[index]
                if self.assessor:
                    found[index] = self.assessor.text(row, text, self.target)
                else:
                    found[index] = self.checker(text, evidence_of(self.columns, row))
                advance()
        return found


def output_text(table: Table, index: int, column: str) -> str:
    cell = table.rows[index].get(column)
    if isinstance(cell, list | tuple | dict) and cell:
        fault = f"{table.where(index, column)}: an output is one text, not several."
        raise DataError(fault, "Give a text in each cell.")
    return "" if is_empty(cell) else table.convert(to_text, cell, index, column)


def check_table(
    table: Table,
    assessor: Assessor | None,
    settings: TrainSettings,
    judging: Judging,
    destination: Destination | None = None,
    report: Path | None = None,
) -> list[dict[str, Any]]:
    """Takes a table from `open_texts`. `assessor` is the model's, if there is one, and has its own `judging`."""
    texts = Texts(table, assessor, settings, judging)
    if destination:
        destination.try_out({})
    found = texts.assess(texts.rows)
    note_pass_means(each.pass_means for each in found.values())
    if destination:
        columns = verdict_columns(table, texts.output, {table.number(at) - 1: each for at, each in found.items()})
        note(f"Wrote {destination.write(columns)}, with the verdicts in {_listed(columns)}.")
    if report:
        write_page(report, _page(table, texts, found))
    return [{"row": table.number(at) - 1, "text": texts.texts[at], **each.as_json()} for at, each in found.items()]


def _page(table: Table, texts: Texts, found: Mapping[int, Assessment]) -> str:
    return render(
        "checking/check.html",
        output=texts.output,
        items=[{"place": table.where(at), "at": at, "found": each} for at, each in found.items()],
        kinds=Counter(kind for each in found.values() for kind in {p.kind for p in each.problems}).most_common(),
        meanings=list(dict.fromkeys(each.pass_means for each in found.values())),
        threshold=texts.checker.threshold,
        texts=texts.texts,
        cells=lambda at: shown_inputs(texts.columns, texts.rows[at]),
    )


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names))


def _requiring(assessor: Assessor, target: str, names: list[str], rows: Iterable[Inputs]) -> Assessor:
    """Other required facts give other scores, so a calibration keeps its threshold and loses its promise."""
    columns = assessor.columns
    fields = named_fields(names, [Evidence(columns.all_to_text(row)).row for row in rows], columns.names)
    spec, judging = assessor.spec, assessor.judging.replace(threshold=assessor.checkers[target].threshold)
    lexicons = spec.lexicons | {target: spec.lexicons[target].replace(must_state=fields)}
    return replace(assessor, spec=spec.replace(lexicons=lexicons, calibrations={}), judging=judging)


def table_columns(table: Table, output: str, settings: TrainSettings, labels: Collection[str]) -> Columns:
    named = {match_column(name, table.columns) for name in (*settings.ignore, *settings.must_state, *labels)}
    others = {} if settings.input else {n: why for n, why in no_evidence(table, output).items() if n not in named}
    if others:
        reasons = ", ".join(f"{name!r} ({why})" for name, why in others.items())
        note(f"No evidence for a text: {reasons}.")
    schema = choose_schema(table, settings.replace(ignore=[*settings.ignore, *labels, *others]))
    # An id teaches a model nothing, but a text may quote it.
    ids = [name for name in schema.left_out if names_a_record(name) and not settings.input]
    ids = [name for name in ids if not all(map(is_empty, table.cells(name)))]
    if not settings.input:
        note(f"Checking against {_listed([*schema.inputs, *ids])}. --input names other columns.")
    # Nothing is learned from the cells, so they are judged as they were typed, with their units and leading zeros.
    given = {match_column(word.rpartition(":")[0], table.columns) for word in settings.input}  # As in COL:KIND.
    parsed = [name for name, (kind, _) in schema.inputs.items() if kind in ("number", "date") and name not in given]
    schema = replace(schema, inputs=schema.inputs | dict.fromkeys([*parsed, *ids], ("text", "as typed")))
    return Columns(column_specs(table, schema, settings))
