"""Sequences that compute an item when it is asked for, so that a table on the disk can stand in for a list."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
U = TypeVar("U")

SAMPLE = 20_000  # This many rows stand for a larger table, where a choice needs no exact count.
FITTED_ROWS = 2000  # Or this many, where each row may hold a large array or a picture.
CHUNK_ROWS = 4096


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
