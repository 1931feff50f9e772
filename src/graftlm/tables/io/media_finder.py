"""Finds the files that a column names, where they are not beside the table or lack their extension."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from graftlm.core.cells import TimeSpan, is_empty, is_number
from graftlm.core.errors import DataError, Remark
from graftlm.media.files import find_file, is_data_uri, is_url, split_names
from graftlm.media.kinds import kind_by_column, kind_by_extension
from graftlm.tables.io.sources.base import files_below
from graftlm.tables.table import Table, most, spread

DEPTH, MAX_ENTRIES = 6, 2_000_000
MAX_ENTRIES_FOR_IDS = 200_000  # Any column of ids starts a search, so that one is kept short.
JUDGED_CELLS = 50
_NAMES_A_FILE = re.compile(r"(?i)(.*[\W_])?(id|file|filename|name|path|clip|wav|utt|utterance|key|sku)|.*(id|file)")

Index = dict[str, list[str]]  # By a file's name, with and without its extension: the paths of all that have it.


@dataclass(frozen=True)
class MediaFolder:
    """Where a column's files are."""

    folder: Path
    suffixes: tuple[str, ...] = ()  # What its names lack.
    index: Index | None = None  # It is set if the files are spread over subfolders.

    def find(self, name: str) -> Path | None:
        name = _relative(name)
        if self.index is not None:
            paths = [folder + file for folder, file in _matches(self.index, name)]
            return self.folder / paths[0] if len(paths) == 1 else None
        return next(filter(None, (find_file(name + suffix, self.folder) for suffix in ("", *self.suffixes))), None)


@dataclass
class MediaFinder:
    """One table's chunks share it, so a column is looked for once."""

    given: Path | None = None  # From --media.
    stored: dict[str, str] = field(default_factory=dict)  # Where training found each column's files.
    searches: bool = True
    finds_ids: bool = True  # Whether a column of unknown kind may hold ids. Rows from Python have no folder.
    download: bool = False
    named: Path | None = None  # The folder that was given as the data. Its table may lie in a subfolder.
    places: dict[str, MediaFolder | None] = field(default_factory=dict)
    indexes: dict[tuple[Path, int], Index] = field(default_factory=dict)

    def folders(self, table: Table) -> dict[str, str]:
        """Returns what a model stores."""

        def stored(folder: Path) -> Path:
            if self.given and folder.is_relative_to(self.given):
                return self.given.resolve()
            return Path(os.path.relpath(folder, table.folder))

        return {column: stored(place.folder).as_posix() for column, place in self.places.items() if place}

    def place(self, table: Table, column: str, is_media: bool) -> MediaFolder | None:
        if column in self.places and (self.places[column] or not is_media):
            return self.places[column]
        cells = list(table.filled(column).values())
        listed = (name for cell in spread(cells, JUDGED_CELLS) for name in _names(cell, table.folder) or ())
        has_copies = bool(self.given or column in self.stored)  # The files of URLs may have been downloaded to there.
        names = list(dict.fromkeys(_relative(name) if has_copies and is_url(name) else name for name in listed))
        names = list(filter(_is_path, names))
        has_extensions = most(map(kind_by_extension, names))
        if not names or not (has_extensions or is_media or self._may_be_ids(table, column, cells)):
            return None
        self.places[column] = place = self._look(table, column, names, has_extensions or is_media)
        if place and place.folder != self.given:
            ending = f", with {' or '.join(place.suffixes)} added" if place.suffixes else ""
            table.note_once(
                f"{table.name}: the files of {column!r} are in {place.folder}{ending}. "
                "--media names another folder, and --as-is media turns the search off."
            )
        return place

    def _may_be_ids(self, table: Table, column: str, cells: Sequence[Any]) -> bool:
        """Any short word or number might be the name of some file, so the column must look like one of ids."""
        if not (self.finds_ids or self.given) or not all(type(cell) in (str, int) for cell in cells):
            return False
        texts = [str(cell).strip() for cell in cells]
        if any(len(text) > 200 or " " in text for text in texts) or len(texts) > 10 * len(set(texts)):
            return False
        if kind_by_column(column) and not column.lower().endswith("id"):
            return True
        firsts = (cell for row in table.rows[:5] for cell in row.values() if isinstance(cell, str))
        if any(kind_by_extension(cell.strip()) for cell in firsts):  # Another column names the files in full.
            return False
        if kind_by_column(column):
            return True
        has_digits = all(re.search(r"\d", text) for text in texts)
        return has_digits and bool(_NAMES_A_FILE.fullmatch(column) or not any(map(is_number, texts)))

    def _look(self, table: Table, column: str, names: list[str], is_sure: bool) -> MediaFolder | None:
        def within(root: Path, max_entries: int) -> MediaFolder | None:
            if most(map(MediaFolder(root).find, names)):
                return MediaFolder(root)
            return self._search(table, column, root, names, max_entries)

        if self.given and (place := within(self.given, MAX_ENTRIES)):
            return place
        homes = {table.folder, *(shard.folder for shard in table.shards)}
        if not self.searches or most(any(find_file(name, home) for home in homes) for name in names):
            return None
        roots = [table.folder, self.named] if self.named else [table.folder]
        if column in self.stored:
            # A stored place of its own comes last: new files beside the table may be named like those of the training.
            stored = Path(self.stored[column])
            roots = [*roots, stored] if stored.is_absolute() else [table.folder / stored, *roots]
        places = (within(root, MAX_ENTRIES if is_sure else MAX_ENTRIES_FOR_IDS) for root in roots)
        return next(filter(None, places), None)

    def _search(self, table: Table, column: str, root: Path, names: list[str], limit: int) -> MediaFolder | None:
        if (root, limit) not in self.indexes:
            self.indexes[root, limit] = _index(root, limit)
        index = self.indexes[root, limit]
        found = {name: _matches(index, _relative(name)) for name in names}
        counts = Counter(folder for matches in found.values() for folder in {folder for folder, _ in matches})
        anywhere = sum(map(bool, found.values()))
        if 2 * anywhere <= len(names):
            return None
        fitting = sorted(folder for folder, count in counts.items() if count == anywhere)
        fitting = [""] if "" in fitting else fitting
        if len(fitting) == 1:
            files = [(name, file) for name in names for folder, file in found[name] if folder == fitting[0]]
            suffixes = Counter(file[len(_relative(name)) :] for name, file in files)
            return MediaFolder(root / fitting[0], tuple(suffix for suffix, _ in suffixes.most_common() if suffix))
        if all(len(matches) < 2 for matches in found.values()):
            return MediaFolder(root, index=index)
        folders = " and ".join(str(root / folder) for folder in (fitting or sorted(counts))[:4])
        fix = "Name the right folder with --media, or add --as-is media if the column names no files."
        raise SeveralPlaces(f"{table.name}, column {column!r}: files with its names are in {folders}.", fix)


class SeveralPlaces(DataError):
    """More than one folder has a column's files."""


def located_cells(table: Table, column: str, indices: Sequence[int], is_media: bool = False) -> list[Any]:
    """Returns the cells at `indices`, with the whole path of each file that is not relative to the table's folder.

    `is_media` says that the column is known to hold pictures or sounds.
    """
    cells = [table.rows[index].get(column) for index in indices]
    may_name_files = is_media or not all(isinstance(cell, str) and _is_prose(cell) for cell in cells)
    place = table.media.place(table, column, is_media) if table.media and may_name_files else None
    if not (place or table.shards):
        return cells

    def find(name: str, home: Path) -> Path | None:
        found = place.find(name) if place and (_is_path(name) or is_url(name)) else None
        return found or (find_file(name, home) if _is_path(name) else None)

    def locate(cell: Any, home: Path) -> Any:
        if isinstance(cell, TimeSpan):
            return replace(cell, recording=locate(cell.recording, home))
        if is_empty(cell) or not (names := _names(cell, place.folder if place else home)):
            return cell
        paths = [find(name, home) for name in names]
        if not (place or any(paths)):
            return cell
        missing = [place.folder.absolute() / _relative(name) if place and _is_path(name) else name for name in names]
        whole = [str(path or name) for path, name in zip(paths, missing, strict=True)]
        return whole[0] if len(whole) == 1 else whole

    homes = (table.shard_of(table.number(index)).folder if table.shards else table.folder for index in indices)
    return list(map(locate, cells, homes))


def why_unusable(table: Table, column: str) -> Remark | None:
    """Returns why none of a column's pictures can be read, if it names pictures and none can."""
    cells = located_cells(table, column, spread(list(table.filled(column)), JUDGED_CELLS))
    names = [name for cell in cells for name in _names(cell, table.folder) or ()]
    if not names or not all(kind_by_extension(re.split(r"[?#]", name)[0]) == "image" for name in names):
        return None
    if all(map(is_url, names)):
        fix = "(--download or --media would supply them)"
        return None if table.media.download else Remark("its pictures are web addresses", fix, "picture_urls")
    if any(find_file(name, table.folder) for name in names):
        return None
    return Remark("none of its pictures was found", "(--media would name their folder)", "pictures_not_found")


def _names(cell: Any, folder: Path) -> list[str] | None:
    """Returns what a cell may name files by, and None if it is of a sort that cannot."""
    if isinstance(cell, TimeSpan):
        return _names(cell.recording, folder)
    if isinstance(cell, list | tuple):
        return list(cell) if all(isinstance(item, str) for item in cell) else None
    if isinstance(cell, str):
        return split_names(cell, folder) if len(cell) < 20_000 else None
    return [str(cell)] if isinstance(cell, int | os.PathLike) else None


def _is_prose(cell: str) -> bool:
    return " " in cell.strip() and not kind_by_extension(cell.strip(" '\"];|,"))


def _is_path(name: str) -> bool:
    return len(name) < 1000 and not (is_url(name) or is_data_uri(name))


def _relative(name: str) -> str:
    """Shops start a path within their media folder with a slash. Of a URL, the file's name counts."""
    if is_url(name):
        return unquote(re.split(r"[?#]", name)[0].rpartition("/")[2])
    return name.strip().replace("\\", "/").removeprefix("./").lstrip("/")


def _index(root: Path, limit: int) -> Index:
    index = defaultdict(list)
    for path in files_below(root, DEPTH, limit):
        if kind := kind_by_extension(path):
            name = path.rpartition("/")[2]
            index[name].append(path)
            if kind != "array":  # Arrays that are named like the ids are mostly features of the sounds beside them.
                index[name.rpartition(".")[0]].append(path)
    return dict(index)


def _matches(index: Index, name: str) -> list[tuple[str, str]]:
    """Returns each file whose path ends with `name`, or with that and an extension: its folder, and that ending."""
    matches = []
    for path in index.get(name.rpartition("/")[2], ()):
        start = len(path if path.endswith(name) else path.rpartition(".")[0]) - len(name)
        if start >= 0 and path.startswith(name, start) and path[start - 1 : start] in ("", "/"):
            matches.append((path[:start], path[start:]))
    return matches
