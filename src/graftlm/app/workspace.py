"""The folder in which the app keeps everything: a SQLite database, the sheets and the models."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from graftlm.app.migration import migrate
from graftlm.core.errors import DataError, OutputError, ResourceError
from graftlm.web.errors import HTTPError

FORMAT_VERSION = 2
DATABASE = "workspace.sqlite"
APPLICATION_ID = int.from_bytes(b"grlm")
WAIT_SECONDS = 60  # A change waits this long for another process's.
_JSON = {"reading", "columns", "notes", "cells", "about", "targets", "shape", "rules", "texts", "problems", "written"}
_JSON |= {"candidates", "original", "old", "new", "request", "progress", "result"}
_JSON |= {"was", "rejections", "sentence", "trust"}
LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")

Record = dict[str, Any]


class CannotSave(HTTPError):
    def __init__(self, reason: object) -> None:
        fix = "Free some space on the workspace's disk, and try again. All that was shown as saved is safe."
        super().__init__(507, f"That could not be saved ({reason}).", fix)


class Database:
    """One transaction. A list or a dict that is given as a value is stored as JSON."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def run(self, query: str, *values: Any) -> sqlite3.Cursor:
        stored = [json.dumps(value) if isinstance(value, dict | list) else value for value in values]
        return self._connection.execute(query, stored)

    def all(self, query: str, *values: Any) -> list[Record]:
        cursor = self.run(query, *values)
        names = [column[0] for column in cursor.description]
        return [
            {name: json.loads(cell) if cell and name in _JSON else cell for name, cell in zip(names, row, strict=True)}
            for row in cursor
        ]

    def first(self, query: str, *values: Any) -> Record | None:
        return next(iter(self.all(query, *values)), None)

    def value(self, query: str, *values: Any) -> Any:
        return next(self.run(query, *values), [None])[0]

    def get(self, table: str, id: int | None) -> Record:
        if (record := self.first(f"SELECT * FROM {table} WHERE id = ?", id)) is None:
            raise HTTPError(
                404, f"That is not among the workspace's {table}, and may have been removed.", "Reload the page."
            )
        return record

    def insert(self, table: str, **values: Any) -> int:
        query = f"INSERT INTO {table} ({', '.join(values)}) VALUES ({', '.join('?' * len(values))})"
        return self.run(query, *values.values()).lastrowid or 0

    def update(self, table: str, id: int, **values: Any) -> None:
        self.run(f"UPDATE {table} SET {', '.join(f'{name} = ?' for name in values)} WHERE id = ?", *values.values(), id)

    def setting(self, name: str) -> Any:
        return self.value("SELECT value FROM settings WHERE name = ?", name)

    def set(self, **values: int | None) -> None:
        for name, value in values.items():
            self.run("UPDATE settings SET value = ? WHERE name = ?", value, name)


class Workspace:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()

    def stored(self, path: Path) -> str:
        """Returns a path as the database holds it. `self.folder / stored` leads back to it."""
        return path.relative_to(self.folder).as_posix() if path.is_relative_to(self.folder) else str(path)

    def connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self.folder / DATABASE, timeout=WAIT_SECONDS, isolation_level=None)
        connection.execute("PRAGMA synchronous = FULL")  # A change is on the disk before it is shown as saved.
        return connection

    @contextmanager
    def reading(self) -> Iterator[Database]:
        with closing(self.connect()) as connection:
            connection.execute("BEGIN")
            yield Database(connection)

    @contextmanager
    def writing(self) -> Iterator[Database]:
        """Saves all of the block's changes, or none."""
        try:
            with closing(self.connect()) as connection:
                connection.execute("BEGIN IMMEDIATE")
                yield Database(connection)
                connection.execute("UPDATE settings SET value = value + 1 WHERE name = 'version'")
                connection.execute("COMMIT")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                fault = "The workspace is busy, so that was not saved."
                raise HTTPError(503, fault, "Try again in a moment.") from None
            if error.sqlite_errorcode == sqlite3.SQLITE_ERROR:  # That is a fault in a query, and not of the disk.
                raise
            raise CannotSave(error) from error

    def get(self, table: str, id: int) -> Record:
        with self.reading() as database:
            return database.get(table, id)

    def all(self, query: str, *values: Any) -> list[Record]:
        with self.reading() as database:
            return database.all(query, *values)

    def update(self, table: str, id: int, **values: Any) -> None:
        with self.writing() as database:
            database.update(table, id, **values)

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Makes the workspace if it is new, and keeps a second server out of it."""
        with ExitStack() as held:
            try:
                self._check_folder()
                self.folder.mkdir(parents=True, exist_ok=True)
                held.enter_context(FileLock(self.folder / "app.lock", timeout=0))
                # While this stays open, SQLite keeps the files that it needs to read, even if the disk fills up.
                self._check_format(held.enter_context(closing(self.connect())))
            except Timeout:
                fix = "Use its page, stop it, or choose another --workspace."
                raise ResourceError(f"Another app has {self.folder} open.", fix) from None
            except (OSError, sqlite3.DatabaseError) as error:
                fault = f"Cannot open the workspace {self.folder}: {getattr(error, 'strerror', error)}."
                fix = "Free some space if its disk is full, or choose another --workspace."
                raise OutputError(fault, fix) from None
            yield

    def _check_folder(self) -> None:
        if self.folder.exists() and not (self.folder / DATABASE).exists():
            names = (path.name for path in self.folder.iterdir() if path.name not in (*LITTER, "app.lock"))
            if other := min(names, default=None):
                fault = f"{self.folder} holds other files, such as {other}."
                raise OutputError(fault, "Give --workspace a new folder.")

    def _check_format(self, connection: sqlite3.Connection) -> None:
        database, schema = Database(connection), files(__package__).joinpath("schema.sql").read_text(encoding="utf-8")
        if not database.value("SELECT count(*) FROM sqlite_master"):
            marks = f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT_VERSION};"
            connection.executescript(f"PRAGMA journal_mode = WAL; BEGIN; {schema} {marks} COMMIT;")
        if database.value("PRAGMA application_id") != APPLICATION_ID:
            raise DataError(f"{self.folder / DATABASE} is not graftlm's.", "Choose another --workspace.")
        if (version := database.value("PRAGMA user_version")) > FORMAT_VERSION:
            fault = f"{self.folder} has format version {version}, and this graftlm reads up to {FORMAT_VERSION}."
            raise DataError(fault, "Upgrade graftlm.")
        if version < FORMAT_VERSION:
            migrate(connection, schema, version, FORMAT_VERSION)
