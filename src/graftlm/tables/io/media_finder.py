"""Finds the files that a column names, where they are not beside the table or lack their extension."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from graftlm.core.cells import TimeSpan, is_empty, is_number
from graftlm.core.errors import DataError, Remark
from graftlm.core.messages import shorten
from graftlm.media.files import find_file, is_data_uri, is_url, split_names
from graftlm.media.kinds import kind_by_column, kind_by_extension
from graftlm.tables.io.sources.base import files_below
from graftlm.tables.table import Table, most, spread

DEPTH, MAX_ENTRIES = 6, 2_000_000
MAX_ENTRIES_FOR_IDS = 200_000  # Any column of ids or URLs starts a search, so that one is kept short.
JUDGED_CELLS = 50
_NAMES_A_FILE = re.compile(r"(?i)(.*[\W_])?(id|file|filename|name|path|clip|wav|utt|utterance|key|sku)|.*(id|file)")
# A web address, or a path in Magento's media folder. Copies of such files seldom keep their folders.
_ADDRESS = re.compile(r"(?i)https?://|/\w/\w/")

Parts = tuple[str, ...]  # The folders and the file's name in a path.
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


@dataclass(frozen=True)
class Copies(MediaFolder):
    """The local copies of the files that a column names by address. The longest common ending of two paths decides."""

    addresses: set[Parts] = field(default_factory=set)  # The column's own, if some file has their name.
    claims: Counter[Parts] = field(default_factory=Counter)  # How many of them have each ending.
    files: dict[str, dict[Parts, list[str]]] = field(default_factory=dict)  # By name, and then by each ending.

    def find(self, name: str) -> Path | None:
        if not _ADDRESS.match(name):
            return super().find(name)
        ending, files = self.closest(name)
        # Many sites call every picture main.jpg, and one such file is then the copy of one address at most.
        return self.folder / files[0] if len(files) == 1 and self.claims[ending] < 2 else None

    def closest(self, name: str) -> tuple[Parts, list[str]]:
        """Returns the longest ending of an address that files have, and two of them at most."""
        address = _parts(name)
        by_ending = self._named(address[-1])
        ending = next((ending for ending in _endings(address) if ending in by_ending), ())
        files = by_ending.get(ending, [])[:2]
        # The nearest come first, and one whose whole path is the ending beats those in deeper folders.
        return ending, [file for file in files if file.count("/") < len(ending)] or files

    def _named(self, name: str) -> dict[Parts, list[str]]:
        if name not in self.files:
            index = self.index or {}
            paths = index.get(name) or index.get(unicodedata.normalize("NFD", name))  # macOS decomposes accents.
            by_ending = self.files[name] = defaultdict(list)
            for path in paths or ([name] if find_file(name, self.folder) else ()):  # A file may lack an extension.
                for ending in _endings((*_parts(path)[:-1], name)):
                    by_ending[ending].append(path)
        return self.files[name]

    def add(self, names: Iterable[str]) -> None:
        for address in map(_parts, filter(_ADDRESS.match, names)):
            if address not in self.addresses and self._named(address[-1]):
                self.addresses.add(address)
                self.claims.update(_endings(address))

    def has_namesake(self, name: str) -> bool:
        return bool(_ADDRESS.match(name) and self._named(_parts(name)[-1]))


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
    ambiguous: set[str] = field(default_factory=set)  # The columns with an address that fits no one file.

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
        listed = _all_names(spread(cells, JUDGED_CELLS), table.folder)
        names = [name for name in dict.fromkeys(listed) if _is_path(name) or self._may_have_copy(column, name)]
        has_extensions = most(kind_by_extension(_relative(name)) for name in names)
        if not names or not (has_extensions or is_media or self._may_be_ids(table, column, cells)):
            return None
        self.places[column] = place = self._look(table, column, names, has_extensions or is_media)
        if place and place.folder != self.given:
            ending = f", with {' or '.join(place.suffixes)} added" if place.suffixes else ""
            table.note_once(
                f"{table.name}: the files of {column!r} are in {place.folder}{ending}. "
                "--media names another folder, and --as-is media turns the search off."
            )
        if isinstance(place, Copies):
            place.add(_all_names(cells, table.folder))
        return place

    def _may_have_copy(self, column: str, name: str) -> bool:
        """A URL's file is sought where a folder is known for it, or else beside the table if it is not fetched."""
        if not is_url(name):
            return False
        may_be_beside = self.finds_ids and not self.download and kind_by_extension(_relative(name))
        return bool(self.given or column in self.stored or may_be_beside)

    def note_ambiguous(self, table: Table, column: str, address: str) -> None:
        if column not in self.ambiguous:
            self.ambiguous.add(column)
            fault = f"no file is used where several files or addresses share a name, as for {shorten(address, 200)}."
            table.note_column(column, f"{fault} Put such files in folders that are named as in their addresses.")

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
        paths = [] if most(map(is_url, names)) else list(filter(_is_path, names))

        def within(root: Path, max_entries: int) -> MediaFolder | None:
            if most(map(MediaFolder(root).find, paths)):
                return MediaFolder(root)
            if (root, max_entries) not in self.indexes:
                self.indexes[root, max_entries] = _index(root, max_entries)
            index = self.indexes[root, max_entries]
            return _search(table, column, root, paths, index) or self._copies(Copies(root, index=index), names)

        if self.given and (place := within(self.given, MAX_ENTRIES)):
            return place
        homes = {table.folder, *(shard.folder for shard in table.shards)}
        if not self.searches or most(any(find_file(name, home) for home in homes) for name in paths):
            return None
        roots = [table.folder, self.named] if self.named else [table.folder]
        if column in self.stored:
            # A stored place of its own comes last: new files beside the table may be named like those of the training.
            stored = Path(self.stored[column])
            roots = [*roots, stored] if stored.is_absolute() else [table.folder / stored, *roots]
        limit = MAX_ENTRIES if is_sure and (paths or column in self.stored) else MAX_ENTRIES_FOR_IDS
        places = (within(root, limit) for root in roots)
        return next(filter(None, places), None)

    def _copies(self, place: Copies, names: list[str]) -> Copies | None:
        """A few copies will do, unless they may be chance namesakes of links or of files that can be fetched."""
        found = list(filter(place.has_namesake, names))
        few_will_do = not self.download and any(kind_by_extension(_relative(name)) for name in found)
        return place if few_will_do or 2 * len(found) > len(names) else None


def _search(table: Table, column: str, root: Path, names: list[str], index: Index) -> MediaFolder | None:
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
    if isinstance(place, Copies):
        place.add(names := _all_names(cells, table.folder))  # A later chunk of a large table has other addresses.
        if unclear := next((name for name in names if place.has_namesake(name) and not place.find(name)), None):
            table.media.note_ambiguous(table, column, unclear)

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
    """Returns why a column's pictures cannot be read, if none can, or few of those that it names by address."""
    cells = located_cells(table, column, spread(list(table.filled(column)), JUDGED_CELLS))
    names = _all_names(cells, table.folder)
    if not names or not all(kind_by_extension(re.split(r"[?#]", name)[0]) == "image" for name in names):
        return None
    if table.media.download and any(map(is_url, names)):
        return None
    found = sum(bool(find_file(name, table.folder)) for name in names)
    if isinstance(table.media.places.get(column), Copies) and 2 * found <= len(names):
        if column in table.media.ambiguous:
            return Remark("its pictures cannot be told apart by their names")
        fix = "(--media would name a folder with all of them)"
        return Remark("only some of its pictures were found", fix, "pictures_not_found")
    if found:
        return None
    if all(map(is_url, names)):
        return Remark("its pictures are web addresses", "(--download or --media would supply them)", "picture_urls")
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


def _all_names(cells: Iterable[Any], folder: Path) -> list[str]:
    return [name for cell in cells for name in _names(cell, folder) or ()]


def _is_prose(cell: str) -> bool:
    end = re.sub(r"[?#]\S*\Z", "", cell.strip()[-1000:]) if "://" in cell else cell  # A query follows the extension.
    return " " in cell.strip() and not kind_by_extension(end.strip(" '\"];|,"))


def _is_path(name: str) -> bool:
    return len(name) < 1000 and not (is_url(name) or is_data_uri(name))


def _relative(name: str) -> str:
    """Shops start a path within their media folder with a slash. Of a URL, the file's name counts."""
    return _parts(name)[-1] if is_url(name) else name.strip().replace("\\", "/").removeprefix("./").lstrip("/")


def _parts(name: str) -> Parts:
    """Splits a path, or a URL without its host and query."""
    path = unquote(re.split(r"[?#]", name)[0].split("/", 3)[-1]) if is_url(name) else name
    return tuple(re.split(r"[/\\]", unicodedata.normalize("NFC", path)))


def _endings(parts: Parts) -> list[Parts]:
    """Returns those that a file within the search's depth can have, the longest first."""
    return [parts[start:] for start in range(max(0, len(parts) - DEPTH - 1), len(parts))]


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
