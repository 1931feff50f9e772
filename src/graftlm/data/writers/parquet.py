"""Writes Parquet."""

import json
from contextlib import suppress
from typing import Any

from graftlm.core.console import warn
from graftlm.data.readers.parquet import ParquetTable
from graftlm.data.writers.cells import Output, as_text, plain


def parquet_bytes(output: Output) -> bytes:
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = output.table
    if isinstance(table, ParquetTable) and table.arrow.shape == (len(table.rows), len(table.columns)):
        arrow = table.arrow
        for column in output.given:
            if column in output.added:
                arrow = arrow.append_column(column, _array(output, column))
            else:
                arrow = _replace(arrow, table.columns.index(column), _array(output, column))
    else:
        arrow = pa.table({column: _array(output, column) for column in output.columns})
    sink = pa.BufferOutputStream()
    pq.write_table(arrow, sink)
    return bytes(sink.getvalue())


def _array(output: Output, column: str) -> Any:
    import pyarrow as pa

    with suppress(pa.ArrowException, OverflowError, TypeError, ValueError):
        array = pa.array([plain(row.get(column)) for row in output.rows])
        # Arrow would make text beside bytes into bytes, and Parquet has no type for an empty object.
        mixed = pa.types.is_binary(array.type) and any(isinstance(row.get(column), str) for row in output.rows)
        if not mixed and "struct<>" not in str(array.type):
            return array
    texts = [
        None if plain(row.get(column)) is None else output.convert(index, column, as_text)
        for index, row in enumerate(output.rows)
    ]
    warn(f"No one Parquet type holds all the cells of column {column!r}, so they were written as text.")
    return pa.array(texts, pa.string())


def _replace(arrow: Any, position: int, array: Any) -> Any:
    import pyarrow as pa

    field = arrow.field(position)
    if pa.types.is_string(array.type) and pa.types.is_large_string(field.type):
        array = array.cast(field.type)
    if array.type == field.type:
        return arrow.set_column(position, field.with_nullable(True), array)
    # pandas and datasets keep their own record of each type, and would force the old one on the new cells.
    metadata = dict(arrow.schema.metadata or {})
    with suppress(KeyError, TypeError, ValueError):
        record = json.loads(metadata[b"pandas"])
        record["columns"] = [entry for entry in record["columns"] if entry["name"] != field.name]
        metadata[b"pandas"] = json.dumps(record)
    with suppress(KeyError, TypeError, ValueError):
        record = json.loads(metadata[b"huggingface"])
        del record["info"]["features"][field.name]
        metadata[b"huggingface"] = json.dumps(record)
    return arrow.set_column(position, field.name, array).replace_schema_metadata(metadata)
