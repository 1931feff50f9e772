"""The texts of a long job, kept as they are written, so that an interrupted job need not write them again."""

import json
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from graftlm.config.decoding import Decoding
from graftlm.core.cells import Inputs, fingerprint
from graftlm.core.console import note, warn
from graftlm.decoding.search import Hypothesis
from graftlm.inference.backend import Runtime

VERSION = 1


class Journal:
    """A folder beside `out`, with a file for each process that has worked on it.

    A text is kept under a digest of the model, the settings, the row and its place. So whatever has changed since is
    simply written anew.
    """

    def __init__(self, out: Path, runtime: Runtime, resume: bool) -> None:
        self.folder = out.with_name(f"{out.name}.unfinished")
        self.path: Path | None = self.folder / f"{secrets.token_hex(4)}.jsonl"
        self.model, self.told = _digest(runtime), False
        self.kept: dict[str, list[Hypothesis]] = {}
        if resume:
            self.kept = {key: own for part in runtime.distributed.all_gather(self._read) for key, own in part.items()}
        elif self.folder.is_dir():
            note(f"{self.folder} holds the texts of an interrupted run. --resume would keep them.")

    def keys(self, rows: Mapping[int, Inputs], settings: Decoding) -> dict[int, str]:
        job = fingerprint([VERSION, self.model, settings.model_dump_json()])
        return {index: fingerprint([job, index, row]) for index, row in rows.items()}

    def recall(self, keys: Mapping[int, str]) -> dict[int, list[Hypothesis]]:
        found = {index: self.kept[key] for index, key in keys.items() if key in self.kept}
        if found:
            note(f"Resuming: {len(found)} of {len(keys)} rows are already written.")
        elif self.kept and not self.told:
            warn(f"The texts in {self.folder} are from another model, other settings or other rows, and are not used.")
        self.told = True
        return found

    def add(self, key: str, texts: Sequence[Hypothesis]) -> None:
        if self.path is None:
            return
        try:
            self.folder.mkdir(exist_ok=True)
            with self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps([key, [[own.tokens, own.logprobs, own.finish_reason] for own in texts]]) + "\n")
        except OSError as error:
            warn(
                f"Cannot write to {self.folder} ({error.strerror}), so the job could not resume from here on.", own=True
            )
            self.path = None

    def remove(self) -> None:
        for path in self._files():
            with suppress(OSError):
                path.unlink()
        with suppress(OSError):
            self.folder.rmdir()

    def _files(self) -> list[Path]:
        return sorted(self.folder.glob(f"{'[0-9a-f]' * 8}.jsonl"))

    def _read(self) -> Mapping[str, list[Hypothesis]]:
        kept = {}
        for path in self._files():
            for line in path.read_bytes().splitlines():
                with suppress(ValueError, TypeError):  # the last line, if the process was killed in it
                    key, texts = json.loads(line)
                    kept[key] = [Hypothesis(tuple(ids), tuple(own), sum(own), reason) for ids, own, reason in texts]
        return kept


def _digest(runtime: Runtime) -> str:
    """Returns a digest of the model's description and of samples of its weights."""
    model, int8 = runtime.model, bool(runtime.backend.int8_kernel)
    tensors = (own.detach() for own in (*model.parameters(), *model.own_weights().values()))
    samples = [own.flatten()[:: max(1, own.numel() // 64)].float().tolist() for own in tensors]
    return fingerprint([model.spec.model_dump_json(), str(model.lm.dtype), int8, repr(samples)])
