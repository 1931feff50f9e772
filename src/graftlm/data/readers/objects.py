"""Reads tables that are already in memory: lists of dicts, DataFrames and Hugging Face Datasets."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from graftlm.core.console import shorten
from graftlm.core.errors import GraftError
from graftlm.data.readers.grid import check_distinct, column_name
from graftlm.data.readers.parquet import fill_from_arrow
from graftlm.data.table import Table, fold


def read_object(data: Any) -> Table:
    table = Table("the data", [], [])
    # Whoever holds such an object has imported its library, so this never needs to.
    pandas, datasets, arrow = (sys.modules.get(name) for name in ("pandas", "datasets", "pyarrow"))
    if pandas and isinstance(data, pandas.DataFrame):
        _fill_from_frame(table, data)
    elif datasets and isinstance(data, datasets.DatasetDict | datasets.IterableDatasetDict):
        splits = ", ".join(map(str, data))
        raise GraftError(f"The data has splits ({splits}). Pass one of them, such as data[{next(iter(data), '')!r}].")
    elif datasets and isinstance(data, datasets.IterableDataset):
        raise GraftError("The data is a stream, which may not end. Load it without streaming=True.")
    elif datasets and isinstance(data, datasets.Dataset):
        # The Arrow view follows shuffles and filters, and leaves pictures and recordings undecoded.
        fill_from_arrow(table, data.with_format("arrow")[:], data.features.to_dict())
    elif arrow and isinstance(data, arrow.Table):
        fill_from_arrow(table, data, {})
    elif isinstance(data, Iterable) and not isinstance(data, Mapping | bytes) and not hasattr(data, "read"):
        fill_from_mappings(table, data)
    else:
        raise GraftError(
            f"A {type(data).__name__} is not a table. Pass a path, a DataFrame, a Dataset or a list of dicts, "
            "one for each row."
        )
    return table


def fill_from_mappings(table: Table, rows: Iterable[Any]) -> None:
    """Fills `table` with copies of `rows`. Its columns are their keys, in order of appearance."""
    names: dict[Any, str] = {}
    pandas = sys.modules.get("pandas")
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise GraftError(
                f"{table.where(index)}: {shorten(repr(row), 40)} is not a row. "
                'Write each row with its column names: {"column": "value"}.'
            )
        for key in row:
            if key not in names:
                try:
                    names[key] = column_name(key) or f"Unnamed: {len(names)}"
                except ValueError as error:
                    raise GraftError(f"{table.where(index)}, the key {shorten(repr(key))}: {error}.") from None
        cells = {
            names[key]: None if pandas and (cell is pandas.NA or cell is pandas.NaT) else cell
            for key, cell in row.items()
        }
        if len(cells) < len(row):
            check_distinct([names[key] for key in row], table.where(index))
        table.rows.append(cells)
    table.columns = list(dict.fromkeys(names.values()))
    check_spellings(table)


def check_spellings(table: Table) -> None:
    """Keys that differ only in case, and never share a row, would be read as two half-empty columns."""
    first: dict[str, str] = {}
    for column in table.columns:
        other = first.setdefault(fold(column), column)
        if other != column and not any(column in row and other in row for row in table.rows):
            index = next(index for index, row in enumerate(table.rows) if column in row)
            raise GraftError(
                f"{table.where(index)} has the key {column!r}, and earlier rows {other!r}. Use one of them."
            )


def _fill_from_frame(table: Table, frame: Any) -> None:
    # A named index, as set_index leaves it, is data. A nameless one only counts rows.
    if named := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(level=named)
    table.columns = [column_name(label) or f"Unnamed: {position}" for position, label in enumerate(frame.columns)]
    check_distinct(table.columns, table.name)
    table.rows = [{} for _ in range(len(frame))]
    for position, column in enumerate(table.columns):
        series = frame.iloc[:, position]
        narrow = str(series.dtype).lower() in ("float16", "float32")
        # Widening a float32 directly would turn 59.9 into 59.900001525878906.
        cells = list(series.array) if narrow else series.tolist()
        for row, cell, missing in zip(table.rows, cells, series.isna().tolist(), strict=True):
            row[column] = None if missing else float(str(cell)) if narrow else cell
