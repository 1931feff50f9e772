"""A training table, checked and split. No LM is needed for this."""

from dataclasses import dataclass
from typing import Any

from graftlm.config.training import TrainSettings
from graftlm.core.console import warn
from graftlm.data.examples import Example, has_few_inputs, overlap, split
from graftlm.data.numbers import decimal_mark
from graftlm.data.schema import InputColumn, Schema, choose_schema, named_columns
from graftlm.data.table import Table, match_column
from graftlm.encoders.base import encoders
from graftlm.errors import GraftError, choices
from graftlm.model.columns import Columns
from graftlm.model.new_rows import check_columns
from graftlm.model.parsing import Labelled, open_table, parse_examples
from graftlm.model.spec import ColumnSpec


@dataclass
class Dataset:
    table: Table
    schema: Schema
    columns: Columns  # fitted, and not yet built
    labelled: Labelled
    few_inputs: bool
    train: list[Example]
    valid: list[Example]

    @property
    def other_columns(self) -> list[str]:
        return [name for name in self.table.columns if name not in self.columns.names]


def read_dataset(
    data: Any, valid: Any, settings: TrainSettings, lenient: bool = False, overlap_known: bool = False
) -> Dataset:
    """Blank and broken rows of `data` are left in `labelled`, for the caller to report.

    With `lenient`, broken rows of `valid` give a warning instead of an error.
    """
    table = open_table(data, settings, named_columns(settings))
    schema = choose_schema(table, settings)
    columns = Columns(column_specs(table, schema, settings))

    def parse(source: Table) -> Labelled:
        return parse_examples(source, columns, settings, schema.target, settings.strip_html, schema.group)

    labelled = parse(table)
    if any(encoder.checks_after_fit for _, encoder in columns):
        columns.fit([example.inputs for example in labelled.examples])
        labelled = parse(table)
    few_inputs = has_few_inputs(labelled.examples)
    train, held = split(labelled.examples, settings.valid_share if valid is None else 0, few_inputs, settings.seed)
    columns.fit([example.inputs for example in train])
    dataset = Dataset(table, schema, columns, labelled, few_inputs, train, held)
    if valid is not None:
        other = open_table(valid, settings, [schema.target])
        check_columns(other, columns, dataset.other_columns)
        given = parse(other)
        given.report(other, schema.target, settings.skip_broken or lenient)
        dataset.valid = given.examples
        if not overlap_known and (shared := overlap(train, given.examples, few_inputs)):
            warn(
                f"{len(shared)} of {len(given.examples)} validation rows overlap with the training rows, in their "
                f"inputs or group; the first is {shared[0].place}. Validation scores will be too good."
            )
    return dataset


def column_specs(table: Table, schema: Schema, settings: TrainSettings) -> list[ColumnSpec]:
    names = [column.name for column in schema.inputs]
    by_column = {}
    for name, options in settings.columns.items():
        if (found := match_column(name, names)) is None:
            raise GraftError(f"The setting columns.{name} names no input column. {choices(name, names)}")
        by_column[found] = options
    for kind, options in settings.kinds.items():
        if unknown := sorted(options.keys() - encoders[kind].Options.model_fields.keys()):
            encoders[kind].Options.parse({unknown[0]: options[unknown[0]]}, f"kinds.{kind}.")
    specs = []
    for column in schema.inputs:
        options = settings.kinds.get(column.kind, {}) | by_column.get(column.name, {})
        options |= _as_text(column, settings)
        mark = decimal_mark(table.cells(column.name)) if column.kind == "number" else None
        specs.append(ColumnSpec(name=column.name, kind=column.kind, options=options, decimal_mark=mark))
    return specs


def _as_text(column: InputColumn, settings: TrainSettings) -> dict[str, Any]:
    """The options that turn a column's vectors off, if the user asked for text alone."""
    if not settings.as_text:
        return {}
    kind = encoders[column.kind]
    if not kind.spellable:
        raise GraftError(
            f"--as-text cannot spell the {column.kind} column {column.name!r}. Drop the flag or the column."
        )
    wanted = {"read": True, "project": False, "model": None}
    return {key: value for key, value in wanted.items() if key in kind.Options.model_fields}
