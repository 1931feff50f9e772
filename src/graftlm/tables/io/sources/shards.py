"""Several files with the same columns, read one after the other."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from graftlm.core.errors import GraftError
from graftlm.core.messages import shorten
from graftlm.tables.io.sources.base import Source
from graftlm.tables.io.sources.file import detect_format, file_source
from graftlm.tables.io.table_file import Request, TableFile
from graftlm.tables.table import NumberedRow, Shard, Table, fold


def shards_source(paths: Sequence[Path], request: Request, name: str) -> Source:
    if len(paths) == 1:
        return file_source(paths[0], request)
    stamps: dict[Path, tuple[int, int]] = {}

    def read(table: Table) -> Iterator[NumberedRow]:
        rows, first, said = 0, None, set[str]()
        for path in paths:
            file, shard = TableFile(path, request), Table(str(path))
            if stamps.setdefault(path, file.stamp) != file.stamp:
                raise GraftError(f"{path} was changed while it was in use. Run again, with --resume if it applies.")
            table.shards.append(Shard(rows, shard.name, path.parent))
            for row in detect_format(file, shard.notes).read(file, shard):
                rows += 1
                yield row
            _check_columns(first := first or shard, shard)
            table.notes += [note for note in shard.notes if note.removeprefix(shard.name) not in said]
            said.update(note.removeprefix(shard.name) for note in shard.notes)
            table.delimiter, table.lists_are_text = first.delimiter, first.lists_are_text
            table.no_header = first.no_header

    folder = Path(os.path.commonpath([path.absolute().parent for path in paths]))
    note = f"{name}: read {len(paths)} files as one table, from {paths[0].name} to {paths[-1].name}."
    return Source(name, folder, read, notes=[note])


def _check_columns(first: Table, shard: Table) -> None:
    """JSON declares no columns, and its rows may differ in any case."""
    theirs, own = (set(map(fold, table.columns)) for table in (first, shard))
    if theirs and own and theirs != own:
        odd = next(name for name in (*first.columns, *shard.columns) if fold(name) in theirs ^ own)
        fix = shard.no_header or "Give only files that have the same columns."
        raise GraftError(f"{shard.name} and {first.name} differ: only one has the column {shorten(odd)!r}. {fix}")
