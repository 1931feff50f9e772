"""Reads Parquet files, and the Arrow tables behind them and behind Hugging Face Datasets."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from graftlm.core.errors import GraftError, first_line
from graftlm.data.readers.grid import check_distinct, column_name
from graftlm.data.table import Table


@dataclass
class ParquetTable(Table):
    arrow: Any = None  # the columns with their own types, for writing back


def read_parquet(raw: bytes, name: str) -> ParquetTable:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        arrow = pq.ParquetFile(pa.BufferReader(raw)).read(use_threads=False)
    except (pa.ArrowException, OSError, ValueError) as error:
        raise cut_short(name, error) from error
    table = ParquetTable(name, [], [], arrow=arrow)
    fill_from_arrow(table, arrow, stored_features(arrow))
    return table


def cut_short(name: str, error: Exception) -> GraftError:
    return GraftError(f"{name} is damaged or cut short ({first_line(error)}). Export or copy it again.")


def fill_from_arrow(table: Table, arrow: Any, features: Mapping[str, Any]) -> None:
    """`features` describes columns as Hugging Face's `Features.to_dict` does."""
    import pyarrow as pa

    table.columns = [column_name(name) or f"Unnamed: {position}" for position, name in enumerate(arrow.column_names)]
    check_distinct(table.columns, table.name)
    table.rows = [{} for _ in range(arrow.num_rows)]
    for column, stored, values in zip(table.columns, arrow.column_names, arrow.columns, strict=True):
        if pa.types.is_float32(values.type):
            values = values.cast(pa.string()).cast(pa.float64())  # 59.9, not 59.900001525878906
        try:
            cells = values.to_pylist()
        except (ValueError, OverflowError) as error:
            raise GraftError(
                f"{table.name}, column {column!r} cannot be read ({first_line(error)}). Export it as text."
            ) from error
        for row, cell in zip(table.rows, cells, strict=True):
            row[column] = _plain(cell, features.get(stored))


def stored_features(arrow: Any) -> Mapping[str, Any]:
    try:
        return dict(json.loads(arrow.schema.metadata[b"huggingface"])["info"]["features"])
    except (TypeError, KeyError, ValueError):
        return {}


def _plain(cell: Any, feature: Any) -> Any:
    """A class label as its name, and a picture or recording as its bytes or else its path."""
    if isinstance(cell, dict) and cell.keys() == {"bytes", "path"}:
        return cell["bytes"] or cell["path"]
    if isinstance(cell, list) and cell and (feature or isinstance(cell[0], dict)):
        inner = feature[0] if isinstance(feature, list) else (feature or {}).get("feature")
        if isinstance(inner, dict) and inner.get("_type") == "Value":
            return cell
        return [_plain(item, inner) for item in cell]
    if isinstance(cell, int) and isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
        names = feature.get("names") or []
        # Unlabelled rows hold -1.
        return None if cell < 0 else names[cell] if cell < len(names) else cell
    return cell
