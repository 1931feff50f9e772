"""Writes CSV and TSV."""

import re
from pathlib import Path

from graftlm.core.console import warn
from graftlm.data.readers.delimited import SEPARATORS, DelimitedTable
from graftlm.data.readers.formats import named_format
from graftlm.data.writers.cells import Output, as_text

_FORMULA = re.compile(r"\s*[=+\-@]\s*\S")
_NUMBER = re.compile(r"\s*[-+]\d+([.,]\d+)?([eE][-+]?\d+)?%?\s*")


def csv_bytes(output: Output) -> bytes:
    from_tsv = named_format(Path(output.table.name)) == "TSV"
    return _encode(output, "," if from_tsv else output.table.delimiter or ",")


def tsv_bytes(output: Output) -> bytes:
    return _encode(output, "\t")


def _encode(output: Output, separator: str) -> bytes:
    table = output.table
    layout = table if isinstance(table, DelimitedTable) else DelimitedTable(table.name, [], [])
    # Any separator in a header is quoted, so that no reader has to guess which one is meant.
    header = [_quote(layout.headers.get(column, column), SEPARATORS + separator) for column in output.columns]
    lines = [separator.join(header)]
    guarded = 0
    for index, row in enumerate(output.rows):
        cells = []
        for column in output.columns:
            text = output.convert(index, column, as_text)
            if output.is_new(index, column) and isinstance(row[column], str) and _would_run(text):
                text = f"'{text}"
                guarded += 1
            cells.append(_quote(text, separator))
        lines.append(separator.join(cells) or '""')  # readers skip an empty line
    if guarded:
        warn(
            f"{guarded} new cell(s) start with =, +, - or @, and got a leading apostrophe so that a spreadsheet does "
            "not run them as formulas. For the exact text, write an .xlsx, .jsonl or .parquet file."
        )
    # A file that was not plain UTF-8 probably came from Excel, which needs the mark to recognise UTF-8.
    return "".join(line + layout.newline for line in lines).encode("utf-8" if layout.plain_utf8 else "utf-8-sig")


def _would_run(text: str) -> bool:
    return bool(_FORMULA.match(text)) and not _NUMBER.fullmatch(text)


def _quote(text: str, separators: str) -> str:
    if any(character in text for character in f'{separators}"\r\n'):
        return '"' + text.replace('"', '""') + '"'
    return text
