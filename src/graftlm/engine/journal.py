"""Keeps each generated text until the table is written, so that an interrupted run need not generate it again."""

import json
import secrets
import sqlite3
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from filelock import FileLock
from torch import Tensor

from graftlm.config.base import Settings
from graftlm.config.settings import Decoding
from graftlm.core.cells import Digest, Inputs, fingerprint
from graftlm.core.messages import note, warn
from graftlm.core.records import Row
from graftlm.core.views import DiskList
from graftlm.engine.backend import Runtime
from graftlm.search.search import Hypothesis

# These may differ between two runs that write the same texts. Samples of the LM's weights stand for where it lies.
NO_EFFECT = {"lm", "lm_revision", "lm_stamp", "judges", "calibrations"}


class Journal:
    """A folder beside `out`, with a file for each process that has worked on it.

    A text is kept under a digest of the model, the settings and the row, followed by the row's place. So whatever has
    changed since is simply generated anew. A setting counts only while it is off its default, so that adding one to
    graftlm changes no digest.
    """

    def __init__(self, out: Path, runtime: Runtime, resume: bool, indices: Sequence[int]) -> None:
        """`indices` are those of all the rows to generate for."""
        self.folder = out.with_name(f"{out.name}.unfinished")
        self.path = self.folder / f"{secrets.token_hex(4)}.jsonl"
        self.can_write = True
        self.lock = _lock(self.path)  # It tells other jobs for the same table that this one is still running.
        self.sizes = dict[Path, int]()  # Those of the files that were read.
        self.earlier_keys = runtime.model.earlier_keys
        self.weights = _weights(runtime)
        self.model = fingerprint([_off_default(runtime.model.spec, NO_EFFECT), *self.weights])
        self.distributed, self.indices = runtime.distributed, indices
        if not resume and self.folder.is_dir():
            note(f"{self.folder} holds the texts of an interrupted run. --resume would keep them.")
        self.entries: Sequence[tuple[str, list[Hypothesis]]] = DiskList(self._read()) if resume else []
        self.index = _Index(key for key, _ in self.entries)
        self.resuming = any(self.distributed.all_gather(lambda: len(self.entries)))

    def keys(self, rows: Mapping[int, Inputs], settings: Decoding) -> dict[int, str]:
        run = fingerprint([self.model, _off_default(settings)])
        return {index: f"{fingerprint([run, *_cells(row)])}:{index}" for index, row in rows.items()}

    def recall(self, rows: Mapping[int, Inputs], settings: Decoding) -> dict[int, list[Hypothesis]]:
        """Returns the texts that any process has, since each machine may see only its own files."""
        parts = self.distributed.all_gather(lambda: dict(self._find(rows, settings))) if self.resuming else []
        return {index: texts for part in parts for index, texts in part.items()}

    def report_finished(self, batches: Iterable[Mapping[int, Inputs]], settings: Decoding) -> int:
        """Notes how many of the rows already have their texts, and returns that number."""
        finished = total = 0
        for rows in batches if self.resuming else ():
            finished += len(self.recall(rows, settings))
            total += len(rows)
        if finished:
            note(f"Resuming: {finished} of {total} rows are already written.")
        elif self.resuming:
            warn(f"The texts in {self.folder} are from another model, other settings or other rows, and are not used.")
        return finished

    def add(self, key: str, texts: Sequence[Hypothesis]) -> None:
        if not self.can_write:
            return
        line = json.dumps([key, [[text.tokens, text.logprobs, text.finish_reason] for text in texts]])
        try:
            self.folder.mkdir(exist_ok=True)
            with self.path.open("a", encoding="utf-8") as file:
                file.write(line + "\n")
            if not self.lock.is_locked:
                self.lock.acquire()
        except OSError as error:
            message = f"Cannot write to {self.folder} ({error.strerror}), so the job could not resume from here on."
            warn(message, every_rank=True)
            self.can_write = False

    def remove(self) -> None:
        """Deletes the files of this job, those that it has resumed, and those of jobs that have ended."""
        self.lock.release()
        for path in self._files():
            with suppress(OSError):  # A lock that is held raises TimeoutError.
                with nullcontext() if self.sizes.get(path) == path.stat().st_size else _lock(path):
                    path.unlink()
                Path(_lock(path).lock_file).unlink()
        with suppress(OSError):
            self.folder.rmdir()

    def _files(self) -> list[Path]:
        return sorted(self.folder.glob(f"{'[0-9a-f]' * 8}.jsonl"))

    def _read(self) -> Iterator[tuple[str, list[Hypothesis]]]:
        for path in self._files():
            with suppress(FileNotFoundError), path.open("rb") as file:  # Another job may just have ended.
                for line in file:
                    with suppress(ValueError, TypeError):  # A process that was killed may have left half a line.
                        key, texts = json.loads(line)
                        found = [Hypothesis(tuple(ids), tuple(logs), sum(logs), end) for ids, logs, end in texts]
                        yield str(key), found
                self.sizes[path] = file.tell()

    def _find(self, rows: Mapping[int, Inputs], settings: Decoding) -> Iterator[tuple[int, list[Hypothesis]]]:
        """A row takes the texts that were written in its place, and failing that any of an equal row."""
        keys, found = self.keys(rows, settings), set[int]()
        digested = {index: _cells(row) for index, row in rows.items()}
        earlier = self.earlier_keys(self.weights, settings, digested, self.indices)
        in_place = (("key", index, key) for index, key in chain(keys.items(), earlier))
        moved = (("row", index, key.partition(":")[0]) for index, key in keys.items())
        for column, index, value in chain(in_place, moved):
            if index not in found and (entry := self.index.take(column, value, keys[index])) is not None:
                found.add(index)
                yield index, self.entries[entry][1]


class _Index:
    """Finds a journal's entries by their `key`, or by its first part, the `row`. It spills to a temporary file."""

    def __init__(self, keys: Iterable[str]) -> None:
        self.database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self.database.close)
        self.database.execute("CREATE TABLE entries (number INTEGER PRIMARY KEY, key, row)")
        entries = ((number, key, key.partition(":")[0]) for number, key in enumerate(keys))
        self.database.executemany("INSERT INTO entries VALUES (?, ?, ?)", entries)
        self.database.executescript("CREATE INDEX keys ON entries (key); CREATE INDEX rows ON entries (row)")

    def take(self, column: str, value: str, key: str) -> int | None:
        """Returns an entry's number. From now on only `key` finds it, so that equal rows share no text."""
        for (number,) in self.database.execute(f"SELECT number FROM entries WHERE {column} = ? LIMIT 1", [value]):
            self.database.execute("UPDATE entries SET key = ?, row = NULL WHERE number = ?", [key, number])
            return number
        return None


def _lock(path: Path) -> FileLock:
    return FileLock(Path(tempfile.gettempdir(), f"graftlm-{path.stem}.lock"), timeout=0, thread_local=False)


def _cells(row: Inputs) -> list[Any]:
    """Returns all that a row's text depends on."""
    if isinstance(row, Row) and (row.quoted or row.given):
        return [row, row.quoted, row.given]
    return [row]


def _off_default(settings: Settings, exclude: set[str] | None = None) -> str:
    return json.dumps(settings.model_dump(mode="json", exclude=exclude, exclude_defaults=True), sort_keys=True)


def _weights(runtime: Runtime) -> list[Any]:
    """Returns the type of the model's weights, and samples of them."""
    model = runtime.model
    read = model.lm.rounded.read if model.lm.rounded else Tensor.detach
    tensors = map(read, (*model.parameters(), *model.adapter_state_dict().values()))
    form = {None: False, "int8": True, "int4": "int4"}[model.lm.quantize]  # Journals store these values.
    samples = [tensor.flatten()[:: max(1, tensor.numel() // 64)].float().tolist() for tensor in tensors]
    return [str(model.lm.asked_dtype if model.lm.rounded else model.lm.dtype), form, Digest(fingerprint(repr(samples)))]
