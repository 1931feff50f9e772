"""Arrow's own files: streams, as Hugging Face Datasets saves them, and the seekable kind, also called Feather."""

import io
import json
from collections.abc import Iterator
from contextlib import suppress

import pyarrow as pa

from graftlm.tables.io.formats.base import Format, register
from graftlm.tables.io.formats.parquet import arrow_rows, batch_size, features_of, reading_arrow
from graftlm.tables.io.table_file import TableFile, check_unpacked
from graftlm.tables.table import NumberedRow, Table


def sniff(source: TableFile) -> bool:
    return source.start.startswith((b"ARROW1\0\0", b"\xff\xff\xff\xff"))


def read(source: TableFile, table: Table) -> Iterator[NumberedRow]:
    with source.open() as file, reading_arrow(source):
        if source.start.startswith(b"ARROW1"):
            reader = pa.ipc.open_file(io.BytesIO(file.read()) if source.compression else file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = pa.ipc.open_stream(file)
        features = features_of(reader.schema)
        with suppress(OSError, TypeError, KeyError, ValueError):
            features = features or dict(json.loads((source.path.parent / "dataset_info.json").read_bytes())["features"])
        yield from arrow_rows(table, reader.schema.names, _in_small_batches(source, batches), features)


def _in_small_batches(source: TableFile, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        check_unpacked(source.name, source.stamp[0], batch.nbytes, "save it without compression")
        rows = batch_size(len(batch), batch.nbytes)
        yield from (batch.slice(start, rows) for start in range(0, len(batch), rows))


register(Format("Arrow", (".arrow", ".feather"), read, sniff=sniff, binary=True))
