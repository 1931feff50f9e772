"""Writes JSON and JSON Lines."""

from graftlm.data.readers.json_rows import WrappedTable
from graftlm.data.writers.cells import Output, as_json


def json_lines_bytes(output: Output) -> bytes:
    return _encode("".join(f"{row}\n" for row in _rows(output)))


def json_bytes(output: Output) -> bytes:
    text = "[\n" + ",\n".join(f"  {row}" for row in _rows(output)) + "\n]"
    if isinstance(table := output.table, WrappedTable) and table.wrapper:
        parts = {key: text if key == table.key else as_json(value) for key, value in table.wrapper.items()}
        text = "{" + ", ".join(f"{as_json(key)}: {part}" for key, part in parts.items()) + "}"
    return _encode(text + "\n")


def _rows(output: Output) -> list[str]:
    return [
        "{" + ", ".join(f"{as_json(column)}: {output.convert(index, column, as_json)}" for column in row) + "}"
        for index, row in enumerate(output.rows)
    ]


def _encode(text: str) -> bytes:
    # Python's escape for half of a surrogate pair is also JSON's.
    return text.encode("utf-8", "backslashreplace")
