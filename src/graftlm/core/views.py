"""Sequences that compute an item when it is asked for, so that a table on the disk can stand in for a list."""

import gc
import pickle
import tempfile
import weakref
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain, islice
from typing import IO, Any, TypeVar

from graftlm.core.errors import ResourceError
from graftlm.core.paths import cache_folder

T = TypeVar("T")
U = TypeVar("U")

SAMPLE = 20_000  # This many rows stand for a larger table, where a choice needs no exact count.
FITTED_ROWS = 2000  # Or this many, where each row may hold a large array or a picture.
CHUNK_ROWS = 4096
BLOCK_BYTES = 8192


class View(Sequence[T]):
    """Code that may be given a view must not make a list of it. The functions below keep it on the disk."""

    def __init__(self, length: int, item: Callable[[int], T]) -> None:
        self._length, self._item = length, item

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        chosen = range(self._length)[index]
        return list(map(self._item, chosen)) if isinstance(chosen, range) else self._item(chosen)

    def __iter__(self) -> Iterator[T]:
        return map(self._item, range(self._length))


def mapped(items: Sequence[T], change: Callable[[T], U]) -> Sequence[U]:
    """Returns a list for a list, and otherwise a view. So do `picked` and `chained`."""
    if isinstance(items, list):
        return list(map(change, items))
    return View(len(items), lambda index: change(items[index]))


def picked(items: Sequence[T], indices: Any) -> Sequence[T]:
    if isinstance(items, list):
        return [items[index] for index in indices]
    return View(len(indices), lambda index: items[indices[index]])


def chained(first: Sequence[T], second: Sequence[T]) -> Sequence[T]:
    if isinstance(first, list):
        return [*first, *second]
    return View(len(first) + len(second), lambda i: first[i] if i < len(first) else second[i - len(first)])


def chunks(length: int) -> Iterator[range]:
    """Yields the indices of as many rows as may be in memory at once."""
    return (range(start, min(start + CHUNK_ROWS, length)) for start in range(0, length, CHUNK_ROWS))


def sample(items: Sequence[T], most: int = SAMPLE) -> list[T]:
    """Returns all items, or `most` from all over. The steps are uneven, so that rows which take turns are all met."""
    if len(items) <= most:
        return list(items)
    share = len(items) / most
    return [items[int((place + place * 0.6180339887 % 1) * share)] for place in range(most)]


def to_fit(items: Sequence[T]) -> list[T]:
    """Returns a list as it is, and a sample of a table on the disk."""
    return items if isinstance(items, list) else sample(items, FITTED_ROWS)


@contextmanager
def rare_collections() -> Iterator[None]:
    """Rows are many small objects without cycles. Collecting garbage as often as usual takes a fifth of the time."""
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and max(usual[0], 200_000), *usual[1:])
    try:
        yield
    finally:
        gc.set_threshold(*usual)


class DiskList(View[T]):
    """A list on the disk, for as long as this process needs it.

    Its file has no name, so no other program can change what it unpickles, and no crash leaves the file behind.
    """

    def __init__(self, items: Iterable[T] = ()) -> None:
        self._file = _nameless_file()
        # Items are pickled in small blocks. These hold each block's end in the file, and its first item's index.
        self._ends, self._starts, self._length = array("q", [0]), array("q"), 0
        self._unpicklable: dict[int, list[T]] = {}  # A user's encoder may make such values. They stay in memory.
        self._last: tuple[int, list[T]] = (-1, [])
        self._block_items = 1
        weakref.finalize(self, self._file.close)
        self.extend(items)

    def _item(self, index: int) -> T:  # type: ignore[override]
        number = bisect_right(self._starts, index) - 1
        if (last := self._last)[0] != number:
            last = self._last = number, self._block(number)
        return last[1][index - self._starts[number]]

    def __iter__(self) -> Iterator[T]:
        return chain.from_iterable(map(self._block, range(len(self._starts))))

    def _block(self, number: int) -> list[T]:
        if number in self._unpicklable:
            return self._unpicklable[number]
        self._file.seek(self._ends[number])
        return pickle.loads(self._file.read(self._ends[number + 1] - self._ends[number]))

    def extend(self, items: Iterable[T]) -> None:
        remaining = iter(items)
        while block := list(islice(remaining, self._block_items)):
            try:
                data = memoryview(pickle.dumps(block, pickle.HIGHEST_PROTOCOL))
                self._block_items = max(1, min(2 * self._block_items, len(block) * BLOCK_BYTES // len(data)))
            except (pickle.PicklingError, AttributeError, TypeError):
                data, self._unpicklable[len(self._starts)] = memoryview(b""), block
            try:
                self._file.seek(self._ends[-1])
                while data:
                    data = data[self._file.write(data) :]
            except OSError as error:
                raise _cannot_write(error) from error
            self._ends.append(self._file.tell())
            self._starts.append(self._length)
            self._length += len(block)


def _nameless_file() -> IO[bytes]:
    """It goes in the cache if it can, since the system's temporary folder may be in memory."""
    with suppress(OSError):
        cache_folder().mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=cache_folder(), buffering=0)
    try:
        return tempfile.TemporaryFile(buffering=0)
    except OSError as error:
        raise _cannot_write(error) from error


def _cannot_write(error: OSError) -> ResourceError:
    return ResourceError(
        f"A large table is kept in {cache_folder()}, which cannot be written: {error.strerror}.",
        "Free some space there. Or set GRAFTLM_CACHE to another folder.",
    )
