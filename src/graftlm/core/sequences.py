"""Small questions about runs of tokens."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, AnyStr


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Returns the length of the two sequences' common prefix."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def word_numbers(pieces: Sequence[str]) -> list[int]:
    """Returns the number of each token's word. A mark of punctuation is a word, and so is a Chinese character."""
    numbers, number, open_word = [], -1, False
    for piece in pieces:
        number += not (open_word and _joins(piece[:1]))
        open_word = _joins(piece[-1:])
        numbers.append(number)
    return numbers


def _joins(character: str) -> bool:
    return character == "\ufffd" or (character.isalnum() and character < "\u2e80")


def words_of(pieces: Sequence[str]) -> list[list[int]]:
    """Returns the indices of each word's tokens."""
    return [list(word) for _, word in groupby(range(len(pieces)), word_numbers(pieces).__getitem__)]


def overlap_length(first: AnyStr, second: AnyStr) -> int:
    """Returns the length of the longest end of `first` that `second` starts with."""
    start = first.find(second[:1])
    while start >= 0 and not second.startswith(first[start:]):
        start = first.find(second[:1], start + 1)
    return len(first) - start if start >= 0 else 0
