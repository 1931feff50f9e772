"""The formats that hold Arrow batches: Parquet, and Arrow's own streams and seekable files, also called Feather."""

import io
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, islice
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from graftlm.core.errors import DataError, reworded
from graftlm.core.messages import warn
from graftlm.tables.io.formats.base import OutputRow, OutputTable
from graftlm.tables.io.table_file import TableFile, check_unpacked
from graftlm.tables.table import CHUNK_BYTES, NumberedRow, Table, TableRow
from graftlm.tables.values.plain import as_text, plain

CHUNK_ROWS = 2000


def read_parquet(source: TableFile, table: Table) -> Iterator[NumberedRow]:
    table.layout = source  # The writer copies its columns from there, with their own types.
    with _open_parquet(source) as (schema, batches):
        yield from arrow_rows(table, schema.names, batches, _features(schema))


def read_arrow(source: TableFile, table: Table) -> Iterator[NumberedRow]:
    def in_small_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            check_unpacked(source.name, source.stamp[0], batch.nbytes, "save it without compression")
            rows = batch_size(len(batch), batch.nbytes)
            yield from (batch.slice(start, rows) for start in range(0, len(batch), rows))

    with _open(source, seekable := source.start.startswith(b"ARROW1")) as file:
        reader = pa.ipc.open_file(file) if seekable else pa.ipc.open_stream(file)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if seekable else reader
        features = _features(reader.schema)
        with suppress(OSError, TypeError, KeyError, ValueError):
            features = features or dict(json.loads((source.path.parent / "dataset_info.json").read_bytes())["features"])
        yield from arrow_rows(table, reader.schema.names, in_small_batches(batches), features)


def _features(schema: pa.Schema) -> dict[str, Any]:
    with suppress(TypeError, KeyError, ValueError):
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    return {}


@contextmanager
def _open(source: TableFile, seekable: bool) -> Iterator[IO[bytes]]:
    fault = f"{source.name} is damaged or cut short"
    errors = (pa.ArrowException, OSError, ValueError)
    with source.open() as file, reworded(DataError, fault, "Export or copy it again.", *errors):
        yield io.BytesIO(file.read()) if seekable and source.compressed_as else file


@contextmanager
def _open_parquet(source: TableFile) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
    with _open(source, seekable=True) as file:
        parquet = pq.ParquetFile(file, buffer_size=2**16, pre_buffer=False)
        size = sum(parquet.metadata.row_group(index).total_byte_size for index in range(parquet.num_row_groups))
        check_unpacked(source.name, source.stamp[0], size, "save it without compression")
        yield parquet.schema_arrow, parquet.iter_batches(batch_size(parquet.metadata.num_rows, size), use_threads=False)


def batch_size(rows: int, total_bytes: int) -> int:
    return max(1, min(CHUNK_ROWS, CHUNK_BYTES * rows // max(1, total_bytes)))


def arrow_rows(
    table: Table, names: list[str], batches: Iterable[Any], features: Mapping[str, Any]
) -> Iterator[NumberedRow]:
    """`features` describes the columns as Hugging Face's `Features.to_dict` does."""
    table.name_columns(names)
    for batch in batches:
        rows: list[TableRow] = [{} for _ in range(batch.num_rows)]
        for column, stored, values in zip(table.columns, names, batch.columns, strict=True):
            if pa.types.is_float32(values.type):
                values = values.cast(pa.string()).cast(pa.float64())  # This gives 59.9, not 59.900001525878906.
            fault = f"{table.name}, column {column!r} cannot be read"
            with reworded(DataError, fault, "Export it as text.", ValueError, OverflowError):
                cells = values.to_pylist()
            for row, cell in zip(rows, cells, strict=True):
                row[column] = _decode_feature(cell, features.get(stored))
        yield from ((0, row) for row in rows)


def _decode_feature(cell: Any, feature: Any) -> Any:
    """Returns a class label as its name, and a picture or recording as its bytes or else its path."""
    if isinstance(cell, dict) and cell.keys() == {"bytes", "path"}:
        return cell["bytes"] or cell["path"]
    if isinstance(cell, list) and cell and (feature or isinstance(cell[0], dict)):
        inner = feature[0] if isinstance(feature, list) else (feature or {}).get("feature")
        if isinstance(inner, dict) and inner.get("_type") == "Value":
            return cell
        return [_decode_feature(item, inner) for item in cell]
    if isinstance(cell, int) and isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
        names = feature.get("names") or []
        return None if cell < 0 else names[cell] if cell < len(names) else cell  # Unlabelled rows hold -1.
    return cell


def write(output: OutputTable, file: IO[bytes]) -> None:
    if isinstance(output.table.layout, TableFile):
        tables = _extended(output, output.table.layout, _column_types(output, list(output.new_columns)))
    else:
        types = _column_types(output, output.columns)
        tables = (pa.table(_arrays(rows, types)) for rows in output.chunks())
    first = next(tables)
    with pq.ParquetWriter(file, first.schema) as writer:
        for arrow in chain([first], tables):
            writer.write_table(arrow)


def _column_types(output: OutputTable, columns: Sequence[str]) -> dict[str, pa.DataType | None]:
    """Returns the type that holds all of a column's cells, or None if they must be written as text."""
    types = dict.fromkeys(columns, pa.null())
    # A late chunk can widen a type, so a second pass checks that the earlier chunks still fit it.
    for rows in chain(output.chunks(), output.chunks()):
        for column, known in types.items():
            types[column] = None if known is None else _widen(known, [plain(row.cells.get(column)) for row in rows])
    for column, found in types.items():
        if found is None or "struct<>" in str(found):  # Parquet has no type for an empty object.
            types[column] = None
            warn(f"No one Parquet type holds all the cells of column {column!r}, so they were written as text.")
    return types


def _widen(known: pa.DataType, cells: list[Any]) -> pa.DataType | None:
    try:
        schemas = [pa.schema({"cell": known}), pa.schema({"cell": pa.array(cells).type})]
        widened = pa.array(cells, pa.unify_schemas(schemas, promote_options="permissive").types[0]).type
    except (pa.ArrowException, OverflowError, TypeError, ValueError):
        return None
    # Arrow would turn text that stands beside bytes into bytes.
    return None if pa.types.is_binary(widened) and any(isinstance(cell, str) for cell in cells) else widened


def _arrays(rows: Sequence[OutputRow], types: Mapping[str, pa.DataType | None]) -> dict[str, pa.Array]:
    def text_or_null(cell: Any) -> str | None:
        return None if plain(cell) is None else as_text(cell)

    arrays = {}
    for column, found in types.items():
        cells = [row.convert(column, text_or_null if found is None else plain) for row in rows]
        arrays[column] = pa.array(cells, pa.string() if found is None else found)
    return arrays


def _extended(output: OutputTable, source: TableFile, types: Mapping[str, pa.DataType | None]) -> Iterator[pa.Table]:
    """Yields the source's own batches, with the new columns added or laid over its own."""
    rows = iter(output)
    with _open_parquet(source) as (schema, batches):
        for batch in batches:
            arrow = pa.Table.from_batches([batch], schema)
            for column, array in _arrays(list(islice(rows, len(batch))), types).items():
                if column in output.added:
                    arrow = arrow.append_column(column, array)
                else:
                    arrow = _replace(arrow, output.table.columns.index(column), array)
            yield arrow


def _replace(arrow: pa.Table, position: int, array: pa.Array) -> pa.Table:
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
