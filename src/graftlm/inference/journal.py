"""Keeps each generated text until the table is written, so that an interrupted run need not generate it again."""

import json
import secrets
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from graftlm.config.settings import Decoding
from graftlm.core.cells import Inputs, fingerprint
from graftlm.core.messages import note, warn
from graftlm.core.records import Row
from graftlm.core.views import DiskList
from graftlm.decoding.search import Hypothesis
from graftlm.inference.backend import Runtime

VERSION = 2  # Version 1 gave a row's place among the rows to generate for, and not its index in the table.


class Journal:
    """A folder beside `out`, with a file for each process that has worked on it.

    A text is kept under a digest of the model, the settings, the row and its place. So whatever has changed since is
    simply generated anew.
    """

    def __init__(self, out: Path, runtime: Runtime, resume: bool, indices: Sequence[int]) -> None:
        """`indices` are those of all the rows to generate for."""
        self.folder = out.with_name(f"{out.name}.unfinished")
        self.path: Path | None = self.folder / f"{secrets.token_hex(4)}.jsonl"
        self.model, self.distributed, self.indices = _digest(runtime), runtime.distributed, indices
        if not resume and self.folder.is_dir():
            note(f"{self.folder} holds the texts of an interrupted run. --resume would keep them.")
        # The texts stay on the disk, and are found by a binary search over their keys' hashes.
        self.entries: Sequence[tuple[str, list[Hypothesis]]] = DiskList(self._read()) if resume else []
        hashes = np.fromiter((hash(key) for key, _ in self.entries), np.int64)
        self.order, self.hashes = hashes.argsort(), np.sort(hashes)
        self.resuming = any(self.distributed.all_gather(lambda: len(self.entries)))

    def keys(self, rows: Mapping[int, Inputs], settings: Decoding, version: int = VERSION) -> dict[int, str]:
        run = fingerprint([version, self.model, settings.model_dump_json(exclude=_unused(settings))])
        places = {index: bisect_left(self.indices, index) if version == 1 else index for index in rows}
        return {index: fingerprint([run, places[index], row, *_other_cells(row)]) for index, row in rows.items()}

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
        if self.path is None:
            return
        line = json.dumps([key, [[text.tokens, text.logprobs, text.finish_reason] for text in texts]])
        try:
            self.folder.mkdir(exist_ok=True)
            with self.path.open("a", encoding="utf-8") as file:
                file.write(line + "\n")
        except OSError as error:
            message = f"Cannot write to {self.folder} ({error.strerror}), so the job could not resume from here on."
            warn(message, every_rank=True)
            self.path = None

    def remove(self) -> None:
        for path in self._files():
            with suppress(OSError):
                path.unlink()
        with suppress(OSError):
            self.folder.rmdir()

    def _files(self) -> list[Path]:
        return sorted(self.folder.glob(f"{'[0-9a-f]' * 8}.jsonl"))

    def _read(self) -> Iterator[tuple[str, list[Hypothesis]]]:
        for path in self._files():
            with path.open("rb") as file:
                for line in file:
                    with suppress(ValueError, TypeError):  # A process that was killed may have left half a line.
                        key, texts = json.loads(line)
                        found = [Hypothesis(tuple(ids), tuple(logs), sum(logs), end) for ids, logs, end in texts]
                        yield str(key), found

    def _find(self, rows: Mapping[int, Inputs], settings: Decoding) -> Iterator[tuple[int, list[Hypothesis]]]:
        for index, key in [*self.keys(rows, settings, version=1).items(), *self.keys(rows, settings).items()]:
            if (position := self.hashes.searchsorted(hash(key))) < len(self.hashes):
                stored_key, texts = self.entries[self.order[position]]
                if stored_key == key:
                    yield index, texts


def _other_cells(row: Inputs) -> list[Any]:
    return [row.quoted, row.given] if isinstance(row, Row) and (row.quoted or row.given) else []


def _digest(runtime: Runtime) -> str:
    """Returns a digest of the model's description and of samples of its weights."""
    model, int8 = runtime.model, bool(runtime.backend.kernel and runtime.backend.kernel.int8)
    tensors = (tensor.detach() for tensor in (*model.parameters(), *model.adapter_state_dict().values()))
    samples = [tensor.flatten()[:: max(1, tensor.numel() // 64)].float().tolist() for tensor in tensors]
    unused: Any = {"decoding": _unused(model.spec.decoding), "lexicon": model.spec.lexicon is None or set()}
    unused |= {} if model.spec.fields else {"fields": True, "lexicons": True, "frame": {"fields"}}
    return fingerprint([model.spec.model_dump_json(exclude=unused), str(model.lm.dtype), int8, repr(samples)])


def _unused(settings: Decoding) -> set[str]:
    """A newer setting is left out of the digests while it is off, so that an earlier release's journal still counts."""
    return set() if settings.steer else {"steer"}
