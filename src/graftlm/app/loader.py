"""Loads the worker's models. Those on one frozen LM share it, so a new instruction or example loads no weights."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from filelock import FileLock

from graftlm.app.examples import takes_examples, with_corrections
from graftlm.app.processes import TRAINING_LOCK
from graftlm.app.workspace import Record, Workspace
from graftlm.config.judging import Judging
from graftlm.config.settings import Running
from graftlm.core.hardware import choose_device, release_memory
from graftlm.engine.backend import Backend, Runtime
from graftlm.storage.models import SavedModel, Shared, load_model


@dataclass(frozen=True)
class Loaded:
    runtime: Runtime
    stored: SavedModel
    parts: Mapping[Hashable, Any]  # What another model on the same LM can share.
    examples: int | None  # How many corrections it is shown, or None if it takes none.
    source: tuple[object, ...]  # It is loaded again when this changes.


class Loader:
    def __init__(self, workspace: Workspace, device: str) -> None:
        self.workspace, self.asked, self.device = workspace, device, torch.device("cpu")
        self.loaded: dict[int, Loaded] = {}
        # It is held while a model is on a GPU, so that a trainer starts only when that memory is free again.
        self.gpu_lock = FileLock(workspace.folder / TRAINING_LOCK, thread_local=False)

    def load(self, model: Record, corrections: Sequence[Record], judging: Judging, keep: int = 0) -> Loaded:
        """Any other model but that of `keep` leaves the memory first, unless it has the same LM."""
        id, known = model["id"], self.loaded.get(model["id"])
        corrections = corrections if known is None or known.examples is not None else []
        source = model["about"].get("made"), [(row["cells"], row["texts"]) for row in corrections]
        if known and known.source == source:
            return known
        is_known = known and known.source[0] == source[0]
        stored = known.stored if known and is_known else SavedModel.open(self.workspace.folder / model["folder"])
        shared = Shared(*(each.parts for each in self.loaded.values() if each.stored.spec.lm == stored.spec.lm))
        self.loaded, known = {other: each for other, each in self.loaded.items() if other == keep}, None
        release_memory(self.device)
        self.device = choose_device(self.asked)
        if self.device.type != "cpu":
            self.gpu_lock.acquire()
        shown, count = stored, 0 if takes_examples(stored) else None
        if corrections and count is not None:
            tokenizer = shared.get(stored.digests("tokenizer"), stored.tokenizer)
            shown, count = with_corrections(stored, tokenizer, corrections, judging, self.device)
        graft = load_model(shown, self.device, shared=shared)
        runtime = Runtime(graft, Backend.shared(graft, Running(), shared.get))
        source = source if count is not None else (source[0], [])
        self.loaded[id] = Loaded(runtime, stored, shared.used, count, source)
        return self.loaded[id]

    def release(self) -> None:
        self.loaded = {}
        release_memory(self.device)
        self.gpu_lock.release(force=True)
