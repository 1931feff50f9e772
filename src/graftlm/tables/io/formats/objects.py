"""Tables that are already in memory: lists of dicts, DataFrames, Arrow tables and Hugging Face Datasets."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from graftlm.core.errors import DataError
from graftlm.tables.table import NumberedRow, Table, TableRow


def is_instance(data: Any, class_path: str) -> bool:
    """Whoever holds such an object has imported its library, so this never needs to."""
    library, name = class_path.split(".")
    return isinstance(data, getattr(sys.modules.get(library), name, ()))


def read_object(data: Any, table: Table) -> Iterator[NumberedRow]:
    if is_instance(data, "pandas.DataFrame"):
        yield from _frame_rows(data, table)
    elif is_instance(data, "datasets.DatasetDict") or is_instance(data, "datasets.IterableDatasetDict"):
        fix = f"Pass one of them, such as data[{next(iter(data), '')!r}]."
        raise DataError(f"The data has splits ({', '.join(map(str, data))}).", fix)
    elif is_instance(data, "datasets.IterableDataset"):
        raise DataError("The data is a stream, which may not end.", "Load it without streaming=True.")
    elif is_instance(data, "datasets.Dataset"):
        from graftlm.tables.io.binary.parquet import arrow_rows, batch_size

        # The Arrow view follows shuffles and filters, and leaves pictures and recordings undecoded.
        batches = data.with_format("arrow").iter(batch_size(data.data.num_rows, data.data.nbytes))
        yield from arrow_rows(table, data.column_names, batches, data.features.to_dict())
    elif is_instance(data, "pyarrow.Table"):
        from graftlm.tables.io.binary.parquet import arrow_rows

        yield from arrow_rows(table, data.column_names, [data], {})
    elif isinstance(data, Iterable) and not isinstance(data, Mapping | bytes) and not hasattr(data, "read"):
        yield from ((0, row) for row in data)
    else:
        fix = "Pass a path, a DataFrame, a Dataset or a list of dicts, one for each row."
        raise DataError(f"A {type(data).__name__} is not a table.", fix)


def _frame_rows(frame: Any, table: Table) -> Iterator[NumberedRow]:
    # A named index, as set_index leaves it, is data. A nameless one only counts rows.
    if named := [name for name in frame.index.names if name is not None and name not in frame.columns]:
        frame = frame.reset_index(level=named)
    table.name_columns(frame.columns)
    rows: list[TableRow] = [{} for _ in range(len(frame))]
    for position, column in enumerate(table.columns):
        series = frame.iloc[:, position]
        narrow = str(series.dtype).lower() in ("float16", "float32")
        # Widening a float32 directly would turn 59.9 into 59.900001525878906.
        cells = list(series.array) if narrow else series.tolist()
        for row, cell, missing in zip(rows, cells, series.isna().tolist(), strict=True):
            row[column] = None if missing else float(str(cell)) if narrow else cell
    return ((0, row) for row in rows)
