"""Finds the examples that are the same or nearly so, by small arrays that stand for a table of any size.

Near duplicates are found by MinHash over runs of five letters, with bands (Broder 1997).
"""

import string
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from graftlm.core.cells import Formatted, fingerprint
from graftlm.tables.examples import firsts

GRAM, BANDS, BAND = 5, 10, 3
ALIKE = 0.7  # Two texts are near duplicates if this share of their minima agree.
JUDGED_CHARACTERS = 4000
# With fewer letters, one changed word makes another text. Inputs need more, since records repeat their keys.
NEAR_TEXT_LETTERS, NEAR_INPUT_LETTERS = 40, 200
LABEL_LETTERS, LABEL_ROWS = 30, 20  # A text so short that is so common is a class, and ties no rows together.
_NO_LETTERS = (string.punctuation + string.whitespace).encode()
_FACTORS = np.random.default_rng(0).integers(2**31, size=BANDS * BAND, dtype=np.uint32) * np.uint32(2) + np.uint32(1)

Links = tuple[np.ndarray, np.ndarray]  # The two ends of each link, as indices of examples.


class Sketches:
    """Takes the examples a chunk at a time. Its hashes hold within one process."""

    def __init__(self) -> None:
        self.count = 0
        self._parts = defaultdict[str, list[np.ndarray]](list)

    def add(self, examples: Sequence[Any]) -> None:
        def put(name: str, numbers: Any) -> None:
            self._parts[name].append(np.fromiter(numbers, np.int64))

        rows = [example.inputs for example in examples]
        references = [example.references for example in examples]
        if not set(map(type, chain.from_iterable([row.values() for row in rows]))) <= {str, Formatted}:
            rows = [{name: _as_text(cell) for name, cell in row.items()} for row in rows]
        put("keys", keys := [hash(tuple(row.items())) for row in rows])
        put("rows", map(hash, zip(keys, map(tuple, references), strict=True)))
        put("groups", [0 if example.group is None else hash(example.group) | 1 for example in examples])
        put("counts", map(len, references))
        texts = _letters(chain.from_iterable(references))
        inputs = _letters(["".join(row.values()) for row in rows])
        put("texts", map(hash, texts))
        put("letters", map(len, texts))
        put("inputs", map(hash, inputs))
        numbers = np.arange(self.count, self.count + len(examples))
        of_texts = "text", texts, NEAR_TEXT_LETTERS, numbers.repeat(self._parts["counts"][-1])
        for name, some, least, owners in (of_texts, ("input", inputs, NEAR_INPUT_LETTERS, numbers)):
            long = [place for place, text in enumerate(some) if len(text) >= least]
            self._parts[f"{name} owners"].append(owners[long])
            self._parts[f"{name} minima"].append(_minima([some[place] for place in long]))
        self.count += len(examples)

    def __getitem__(self, name: str) -> np.ndarray:
        """Of each example: "keys" (its inputs), "rows" (with its texts), "groups" and "counts" (of texts)."""
        if len(parts := self._parts[name]) != 1:
            parts[:] = [np.concatenate(parts) if parts else np.zeros(0, np.int64)]
        return parts[0]

    @cached_property
    def distinct_inputs(self) -> int:
        return count_distinct(self["keys"])

    def same_inputs(self) -> Links:
        return np.arange(self.count), firsts(self["keys"])

    def same_group(self) -> Links:
        members = np.flatnonzero(self["groups"])
        return members, members[firsts(self["groups"][members])]

    def same_text(self) -> Links:
        owners = np.arange(self.count).repeat(self["counts"])
        first = firsts(self["texts"])
        is_class = (self["letters"] <= LABEL_LETTERS) & (np.bincount(first)[first] >= LABEL_ROWS)
        return owners[~is_class], owners[first[~is_class]]

    def near_texts(self) -> Links:
        return _near(self["text owners"], self["text minima"])

    def near_inputs(self) -> Links:
        one, other = _near(self["input owners"], self["input minima"])
        return np.r_[np.arange(self.count), one], np.r_[firsts(self["inputs"]), other]


def count_distinct(values: np.ndarray) -> int:
    ordered = np.sort(values)  # This is several times as fast as np.unique.
    return int((ordered[1:] != ordered[:-1]).sum()) + bool(len(values))


def _as_text(cell: Any) -> str:
    return cell if isinstance(cell, str) else fingerprint(cell)


def _letters(texts: Iterable[str]) -> list[bytes]:
    """Returns the start of each text in lower case, without spaces and punctuation."""
    return [text[:JUDGED_CHARACTERS].lower().encode("utf-8", "replace").translate(None, _NO_LETTERS) for text in texts]


def _minima(texts: Sequence[bytes]) -> np.ndarray:
    """Returns 16 bits of each text's least gram under each of the hash functions."""
    minima = np.empty((len(texts), len(_FACTORS)), np.uint16)
    gap = b"\0" * (GRAM - 1)
    for start in range(0, len(texts), 256):  # This many stay in the processor's cache.
        some = texts[start : start + 256]
        data = gap + gap.join(some) + bytes(8)
        words: np.ndarray = np.ndarray(len(data) - 8, "<u8", data, strides=(1,))
        grams = words & np.uint64(2 ** (8 * GRAM) - 1)
        grams = (grams * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)).astype(np.uint32)
        starts = np.cumsum([0, *(len(gap) + len(text) for text in some[:-1])])
        for place, factor in enumerate(_FACTORS):
            minima[start : start + 256, place] = np.minimum.reduceat(grams * factor, starts)
    return minima


def _near(owners: np.ndarray, minima: np.ndarray) -> Links:
    """Texts that agree in a whole band are compared, each with the first and with the one before it."""
    same = firsts(minima.astype(np.int64) @ _FACTORS.astype(np.int64) ** 2) if len(owners) else owners
    unlike = np.flatnonzero(same == np.arange(len(owners)))
    ones = [np.arange(len(owners))]
    others = [same]
    for band in range(BANDS if len(unlike) else 0):
        keys = minima[unlike, band * BAND : (band + 1) * BAND].astype(np.int64) @ (1 << 16 * np.arange(BAND))
        order = np.argsort(keys, kind="stable")
        is_repeat = np.r_[False, keys[order[1:]] == keys[order[:-1]]]
        places = np.flatnonzero(is_repeat)
        order = unlike[order].astype(np.int32)
        starts = np.maximum.accumulate(np.where(is_repeat, 0, np.arange(len(order))))[places]
        for one, other in ((places, places - 1), (places[starts < places - 1], starts[starts < places - 1])):
            alike = (minima[order[one]] == minima[order[other]]).sum(1, dtype=np.uint8) >= ALIKE * len(_FACTORS)
            ones.append(order[one[alike]])
            others.append(order[other[alike]])
    return owners[np.concatenate(ones)], owners[np.concatenate(others)]
