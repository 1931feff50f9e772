"""A list on the disk, for as long as this process needs it."""

import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterable
from contextlib import suppress
from typing import IO, Any, TypeVar

from graftlm.core.messages import GraftError
from graftlm.core.paths import cache_folder
from graftlm.core.views import View

T = TypeVar("T")


class DiskList(View[T]):
    """Its file has no name, so no other program can change what it unpickles, and no crash leaves the file behind."""

    def __init__(self, items: Iterable[T] = ()) -> None:
        file, ends = _nameless_file(), array("q", [0])

        def read(index: int) -> Any:
            file.seek(ends[index])
            return pickle.loads(file.read(ends[index + 1] - ends[index]))

        super().__init__(0, read)
        self._file, self._ends = file, ends
        weakref.finalize(self, file.close)
        self.extend(items)

    def extend(self, items: Iterable[T]) -> None:
        for item in items:
            data = memoryview(pickle.dumps(item, pickle.HIGHEST_PROTOCOL))
            try:
                self._file.seek(self._ends[-1])
                while data:
                    data = data[self._file.write(data) :]
            except OSError as error:
                raise _cannot_write(error) from error
            self._ends.append(self._file.tell())
            self._length += 1


def _nameless_file() -> IO[bytes]:
    """It goes in the cache if it can, since the system's temporary folder may be in memory."""
    with suppress(OSError):
        cache_folder().mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=cache_folder(), buffering=0)
    try:
        return tempfile.TemporaryFile(buffering=0)
    except OSError as error:
        raise _cannot_write(error) from error


def _cannot_write(error: OSError) -> GraftError:
    return GraftError(
        f"A large table is kept in {cache_folder()}, which cannot be written: {error.strerror}. "
        "Free some space there, or set GRAFTLM_CACHE to another folder."
    )
