"""A list on the disk, for as long as this process needs it."""

import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from graftlm.core.errors import GraftError
from graftlm.core.paths import cache_folder
from graftlm.core.views import View

T = TypeVar("T")


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise GraftError(
            f"A large table is kept in {cache_folder()}, which cannot be written: {error.strerror}. "
            "Free some space there, or set GRAFTLM_CACHE to another folder."
        ) from error


def _nameless() -> Any:
    """In the cache, since the system's temporary folder may be in memory."""
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=cache_folder(), buffering=0)
    except OSError:
        return tempfile.TemporaryFile(buffering=0)


class DiskList(View[T]):
    """Its file has no name, so no other program can change it, and no crash leaves it behind."""

    def __init__(self, items: Iterable[T]) -> None:
        ends = array("q", [0])
        with _writing():
            file = _nameless()
        weakref.finalize(self, file.close)
        for item in items:
            data = memoryview(pickle.dumps(item, pickle.HIGHEST_PROTOCOL))
            ends.append(ends[-1] + len(data))
            with _writing():
                while data:
                    data = data[file.write(data) :]

        def read(index: int) -> T:
            file.seek(ends[index])
            return pickle.loads(file.read(ends[index + 1] - ends[index]))

        super().__init__(len(ends) - 1, read)
