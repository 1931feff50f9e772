"""The training rows as token ids, in flat arrays. Those of a large table are mapped from files in the cache."""

import io
import secrets
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from graftlm.core.cells import fingerprint
from graftlm.core.console import note, progress, warn
from graftlm.core.paths import cache_folder
from graftlm.core.views import View
from graftlm.data.examples import Example
from graftlm.model.preprocessor import Preprocessor, TokenizedExample, TokenizedRow

VERSION = 1  # raise it when a change to spelling changes the ids
KEPT_DAYS = 30  # since a table's tokens were last used
# Each is a file of int32.
ARRAYS = (
    "source_ids",
    "target_ids",
    "source_lengths",  # by example
    "source_cuts",
    "target_counts",
    "target_cuts",
    "target_lengths",  # by reference
)


class Tokens(View[TokenizedExample]):
    """A sequence of examples. A pair is one reference with its example's inputs, counted over them all."""

    def __init__(
        self, preprocessor: Preprocessor, examples: Sequence[Example], arrays: Mapping[str, np.ndarray]
    ) -> None:
        super().__init__(len(examples), self._spelled)
        self.preprocessor, self.examples, self.arrays = preprocessor, examples, arrays
        self.source_lengths, self.target_lengths = arrays["source_lengths"], arrays["target_lengths"]
        self._sources, self._pairs, self._targets = (
            np.r_[0, arrays[name].cumsum(dtype=np.int64)]
            for name in ("source_lengths", "target_counts", "target_lengths")
        )

    @classmethod
    def held(cls, preprocessor: Preprocessor, examples: Sequence[Example]) -> "Tokens":
        files = {name: io.BytesIO() for name in ARRAYS}
        _write(preprocessor, examples, files)
        return cls(
            preprocessor, examples, {name: np.frombuffer(own.getvalue(), np.int32) for name, own in files.items()}
        )

    @classmethod
    def cached(cls, preprocessor: Preprocessor, examples: Sequence[Example], identity: Any) -> "Tokens":
        """`identity` is all that the ids depend on."""
        folder = cache_folder() / "tokens" / fingerprint([VERSION, identity])
        with suppress(OSError, ValueError):
            tokens = cls(preprocessor, examples, _mapped(folder, len(examples)))
            with suppress(OSError):
                folder.touch()
            note(f"Using the tokens in {folder}.")
            return tokens
        try:
            _store(preprocessor, examples, folder)
            return cls(preprocessor, examples, _mapped(folder, len(examples)))
        except OSError as error:
            warn(f"Cannot write to {folder} ({error.strerror}), so the tokens are held in memory. Set GRAFTLM_CACHE.")
            return cls.held(preprocessor, examples)

    def _spelled(self, index: int) -> TokenizedExample:
        arrays, example = self.arrays, self.examples[index]
        ids = arrays["source_ids"][self._sources[index] : self._sources[index + 1]].tolist()
        row = TokenizedRow(example.inputs, self.preprocessor, ids, bool(arrays["source_cuts"][index]))
        pairs = range(self._pairs[index], self._pairs[index + 1])
        targets = [arrays["target_ids"][self._targets[pair] : self._targets[pair + 1]].tolist() for pair in pairs]
        return TokenizedExample(
            replace(example, inputs=row), len(ids), row.cut, targets, int(arrays["target_cuts"][index])
        )

    def pair(self, pair: int) -> tuple[TokenizedExample, int]:
        """Its example, and which of the references it is."""
        index = int(np.searchsorted(self._pairs, pair, side="right")) - 1
        return self[index], pair - int(self._pairs[index])

    def pair_lengths(self) -> np.ndarray:
        """Source and target tokens."""
        return self.source_lengths.repeat(self.arrays["target_counts"]) + self.target_lengths

    def cut(self) -> Iterator[TokenizedExample]:
        """The examples that lost tokens, without their ids."""
        sources, targets = self.arrays["source_cuts"], self.arrays["target_cuts"]
        for index in np.flatnonzero(sources | targets):
            yield TokenizedExample(self.examples[int(index)], 0, bool(sources[index]), [], int(targets[index]))


def _store(preprocessor: Preprocessor, examples: Sequence[Example], folder: Path) -> None:
    for old in folder.parent.glob("*"):
        with suppress(OSError):
            if time.time() - old.stat().st_mtime > KEPT_DAYS * 86400:
                shutil.rmtree(old)
    (partial := folder.with_name(f"{folder.name}-{secrets.token_hex(4)}.partial")).mkdir(parents=True)
    try:
        with ExitStack() as stack:
            _write(preprocessor, examples, {name: stack.enter_context((partial / name).open("wb")) for name in ARRAYS})
        folder.mkdir(exist_ok=True)
        for name in ARRAYS:  # another process may be putting the same there
            with suppress(PermissionError):  # and on Windows, already have it mapped
                (partial / name).replace(folder / name)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _write(preprocessor: Preprocessor, examples: Sequence[Example], files: Mapping[str, Any]) -> None:
    def put(name: str, numbers: Iterable[int]) -> None:
        files[name].write(np.fromiter(numbers, np.int32).tobytes())

    with progress("Tokenising", len(examples)) as advance:
        for start in range(0, len(examples), 256):
            items = preprocessor.examples(examples[start : start + 256])
            put("source_ids", (token for item in items for token in preprocessor.source(item.example.inputs)[0]))
            put("target_ids", (token for item in items for ids in item.targets for token in ids))
            put("source_lengths", (item.source_length for item in items))
            put("source_cuts", (item.source_cut for item in items))
            put("target_counts", (len(item.targets) for item in items))
            put("target_cuts", (item.targets_cut for item in items))
            put("target_lengths", (len(ids) for item in items for ids in item.targets))
            advance(len(items))


def _mapped(folder: Path, examples: int) -> dict[str, np.ndarray]:
    """Raises ValueError if a file was cut short, as by a power cut."""
    arrays = {name: np.asarray(np.memmap(folder / name, np.int32, "r")) for name in ARRAYS}
    sizes = dict.fromkeys(ARRAYS, examples) | {
        "source_ids": arrays["source_lengths"].sum(dtype=np.int64),
        "target_ids": arrays["target_lengths"].sum(dtype=np.int64),
        "target_lengths": arrays["target_counts"].sum(dtype=np.int64),
    }
    if any(len(arrays[name]) != size for name, size in sizes.items()):
        raise ValueError(folder)
    return arrays
