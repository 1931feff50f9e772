"""Opens the rows that a trained model is given, and checks their columns. That takes only its spec, and no torch."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import compress, count
from typing import Any

from graftlm.config.settings import Decoding, Reading
from graftlm.core.cells import is_empty
from graftlm.core.errors import DataError, SettingError, nearest
from graftlm.core.messages import note, warn
from graftlm.model.spec import ColumnSpec, Spec
from graftlm.search.constraints.parts import checked_rules
from graftlm.tables.io.formats.objects import is_instance
from graftlm.tables.io.readers import read_row
from graftlm.tables.shaping import open_table, shape_row
from graftlm.tables.table import Table, fold, match_column


def is_row(data: Any) -> bool:
    if is_instance(data, "pandas.Series"):
        return data.index.inferred_type == "string"
    return isinstance(data, Mapping) and not hasattr(data, "column_names")  # A DatasetDict is a mapping too.


def open_rows(
    spec: Spec, data: Any, reading: Reading, decoding: Decoding | None = None, targets: Sequence[str] = ()
) -> Table:
    """Opens one row, or a table of any size, that has the model's inputs. A `Table` was opened here before.

    `targets` are the columns of references, one for each of the model's targets, of which the table needs only one.
    """
    if isinstance(data, Table):
        return data
    if targets and len(targets) != len(spec.fields):
        own = ", ".join(field.name for field in spec.fields)
        fix = f"Give --target once for each of the model's targets, in their order: {own}."
        raise SettingError(f"The model has {len(spec.fields)} target(s), not {len(targets)}.", fix)
    expect = [*targets, *(quoted_columns(spec, decoding) if decoding else ())]
    if is_row(data):
        table = shape_row(read_row(data), reading, spec.recipe)
    else:
        inputs = [column.name for column in spec.columns]
        table = open_table(data, reading, [*inputs, *expect], spec.recipe, whole=False, split="test")
    check_rows(spec, table, expect)
    if targets and not any(match_column(name, table.columns) for name in targets):
        table.find(targets[0])
    return table


def quoted_columns(spec: Spec, decoding: Decoding) -> list[str]:
    """Returns the columns that the rules name. It raises if the rules contradict each other."""
    rules = checked_rules(decoding, spec.fields, spec.punctuated) if spec.is_constrained(decoding) else {}
    return list(dict.fromkeys(name for each in rules.values() for name in each.cells))


def check_rows(spec: Spec, table: Table, expect: Sequence[str]) -> None:
    check_columns(table, spec.columns, [*spec.other_columns, *expect])
    for warning in changed_constants(table, spec.constants):
        warn(warning)


def check_columns(table: Table, columns: Sequence[ColumnSpec], known: Sequence[str]) -> None:
    """New rows may lack only the columns that training rows sometimes left empty."""
    names = [spec.name for spec in columns]
    missing = [spec for spec in columns if match_column(spec.name, table.columns) is None]
    expected = set(map(fold, (*names, *known)))
    strangers = [name for name in table.columns if fold(name) not in expected and name not in table.set_aside]
    inputs = ", ".join(names)
    for spec in missing:
        if not spec.optional or (strangers and len(missing) == len(names)):
            typo = f", but has {meant!r}" if (meant := nearest(spec.name, strangers)) else ""
            fault = f"{table.name} has no column {spec.name!r}{typo}. The model's inputs are: {inputs}."
            if table.no_header:
                raise DataError(fault, table.no_header, "header")
            raise DataError(fault, "To leave one out, give it an empty value.", "missing_column")
    if strangers:
        message = f"{table.name}: the model does not read {', '.join(map(repr, strangers))}."
        if meant := next((spec.name for spec in missing if nearest(spec.name, strangers)), None):
            warn(f"{message} Did you mean its input {meant!r}, which is absent?")
        else:
            note(message)


def changed_constants(table: Table, constants: Mapping[str, str]) -> Iterator[str]:
    """The model has learned the value of a constant column by heart, and writes it whatever the row says."""
    for name, value in constants.items():
        cells = table.cells(found := match_column(name, table.columns) or "")
        changed = (not is_empty(cell) and str(cell).strip().lower() != value.lower() for cell in cells)
        if (index := next(compress(count(), changed), None)) is not None:
            yield (
                f"{table.where(index, found)}: the model does not read this column, which was {value!r} in every "
                "training row, so the text may say that instead. Train on rows with other values too."
            )
