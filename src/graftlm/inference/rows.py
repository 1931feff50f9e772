"""Rows that a trained model is given: opening, checking and encoding them."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from graftlm.config.training import Reading
from graftlm.core.cells import Inputs, fingerprint
from graftlm.core.console import note, warn
from graftlm.core.errors import GraftError, nearest
from graftlm.data.readers.objects import fill_from_mappings
from graftlm.data.table import Table, fold, match_column
from graftlm.inference.backend import Runtime
from graftlm.model.columns import Columns, filled
from graftlm.model.graft import Graft
from graftlm.model.parsing import open_table, origin_of, parse_rows, report_broken


def is_row(data: Any) -> bool:
    if (pandas := sys.modules.get("pandas")) and isinstance(data, pandas.Series):
        return data.index.inferred_type == "string"
    return isinstance(data, Mapping) and not hasattr(data, "column_names")  # a DatasetDict is a mapping too


def open_rows(model: Graft, data: Any, reading: Reading, *expect: str) -> Table:
    """`data` is a table or one row. It must have the model's inputs, and should have the columns `expect`."""
    if is_row(data):
        table = Table("The input", [], [])
        fill_from_mappings(table, [dict(data)])
    else:
        table = open_table(data, reading, [*model.columns.names, *expect])
    check_columns(table, model.columns, [*model.spec.other_columns, *expect])
    return table


def check_columns(table: Table, columns: Columns, known: Sequence[str]) -> None:
    """New rows may lack only the columns that training rows sometimes left empty."""
    missing = [spec for spec, _ in columns if match_column(spec.name, table.columns) is None]
    strangers = [name for name in table.columns if not any(fold(name) == fold(own) for own in (*columns.names, *known))]
    for spec in missing:
        if not spec.optional or (strangers and len(missing) == len(columns.names)):
            raise GraftError(
                f"{table.name} has no column {spec.name!r}"
                + (f", but has {typo!r}" if (typo := nearest(spec.name, strangers)) else "")
                + f". The model's inputs are: {', '.join(columns.names)}. To leave one out, give it an empty value."
            )
    if strangers:
        message = f"{table.name}: the model does not read {', '.join(map(repr, strangers))}."
        if meant := next((spec.name for spec in missing if nearest(spec.name, strangers)), None):
            warn(f"{message} Did you mean its input {meant!r}, which is absent?")
        else:
            note(message)


def prepare(runtime: Runtime, table: Table, rows: Sequence[Inputs]) -> None:
    for spec, encoder in runtime.model.columns:
        if remark := encoder.remark(filled(spec.name, rows)):
            warn(f"{table.name}, column {spec.name!r}: {remark}")
    if runtime.distributed.world_size > 1:
        runtime.distributed.require_equal(
            fingerprint(rows), "The processes were given different rows. Give each of them the whole table."
        )
    runtime.model.columns.prepare(rows, runtime.distributed)


def read_rows(
    runtime: Runtime, table: Table, reading: Reading, indices: Sequence[int] | None = None
) -> Mapping[int, Inputs]:
    """The values of the rows at `indices`, by index. Broken rows are absent, if they may be skipped."""
    model, indices = runtime.model, range(len(table.rows)) if indices is None else indices
    parsed = parse_rows(table, model.columns, origin_of(table, reading), indices)
    report_broken(parsed.broken, reading.skip_broken, len(table.rows) > 1)
    prepare(runtime, table, list(parsed.rows.values()))
    rows = {index: model.preprocessor.known(row) for index, row in parsed.rows.items()}
    if cut := [index for index, row in rows.items() if row.cut]:
        model.preprocessor.report_cut_sources(len(cut), table.where(cut[0]))
    if empty := [table.where(index) for index, row in parsed.rows.items() if not row]:
        warn(f"{len(empty)} row(s) have no inputs, so nothing guides their text; the first is {empty[0]}.")
    return rows
