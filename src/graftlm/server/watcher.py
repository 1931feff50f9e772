"""Adds, replaces and removes a running server's models as their folders change.

No request names a folder, so the server still opens no path for a client. A model is loaded whole before it takes its
name, and a request keeps the model that it started with.
"""

import asyncio
import gc
import weakref
from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from graftlm.config.settings import Running
from graftlm.core.errors import GraftError, SettingError, first_line
from graftlm.core.hardware import choose_device
from graftlm.core.messages import note, warn
from graftlm.core.paths import user_path
from graftlm.model.graft import lm_dtype
from graftlm.server.context import ServerState
from graftlm.server.models import Folder, Models, ServedModel, load_served, name_of
from graftlm.storage.folder import MANIFEST, checkpoint_manifests
from graftlm.storage.models import SavedModel

POLL_SECONDS = 1.0


def models_in(roots: Sequence[Path]) -> list[Path]:
    """Returns each root that is a model, and the models right inside the others. Hidden folders are passed over."""
    found = []
    for root in roots:
        inside = sorted(path.parent for path in root.glob(f"[!.]*/{MANIFEST}"))
        found += [root] if (root / MANIFEST).is_file() else [] if checkpoint_manifests(root) else inside
    return [folder for folder in found if not folder.name.startswith("graftlm-weights-")]


def stamp_of(folder: Path) -> Hashable:
    """Returns what changes with every save of the model, and with every file that a copy adds."""
    with suppress(OSError):
        paths = [folder / MANIFEST, *folder.glob("graftlm-weights-*/**/*")]
        return frozenset((path, (status := path.stat()).st_size, status.st_mtime_ns) for path in paths)
    return object()  # It is changing right now.


class Watcher:
    def __init__(self, folders: Sequence[Folder], running: Running) -> None:
        """Make it before the first models are loaded, so that no change in between is missed."""
        self.roots, self.running = list(map(user_path, folders)), running
        if missing := next((root for root in self.roots if not root.is_dir()), None):
            fault = f"{missing} is not a folder, and only folders can be watched."
            raise SettingError(fault, "Make it, or drop --watch.")
        self._seen = self._scan()
        self._handled = dict(self._seen)
        self._retired = weakref.WeakSet[object]()

    def _scan(self) -> dict[str, tuple[Path, Hashable]]:
        """Of two folders with one name, the first counts."""
        return {name_of(folder): (folder, stamp_of(folder)) for folder in reversed(models_in(self.roots))}

    async def run(self, state: ServerState) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            try:
                await self.poll(state)
            except OSError as error:  # A network disk may be away for a while.
                warn(f"The watched folders cannot be read: {first_line(error)}.")

    async def poll(self, state: ServerState) -> None:
        """Acts only on what two scans in a row agree on, so a copy or a pair of renames is not caught halfway."""
        before, self._seen = self._seen, await asyncio.to_thread(self._scan)
        for name in dict.fromkeys([*self._seen, *self._handled]):
            if (found := self._seen.get(name)) != before.get(name) or found == self._handled.get(name):
                continue
            if found:
                self._handled[name] = found
                await self._load(state, name, found[0])
            else:
                del self._handled[name]
                self._swap(state, name, None)
        if self._retired and not any(context.served in self._retired for context in state.contexts):
            self._retired.clear()
            gc.collect()  # A model's modules refer to one another, so nothing else frees its weights.

    async def _load(self, state: ServerState, name: str, folder: Path) -> None:
        load = partial(load_served, name, folder, self.running, state.models)
        try:
            aside = await asyncio.to_thread(self._may_load_aside, folder)
            self._swap(state, name, await (asyncio.to_thread(load) if aside else state.engine.call(load)))
        except Exception as error:  # Whatever is wrong with one folder, the server goes on.
            kept = "The earlier model stays." if name in state.models else "It is tried again when it changes."
            warn(f"{folder} was not loaded: {error if isinstance(error, GraftError) else first_line(error)} {kept}")

    def _may_load_aside(self, folder: Path) -> bool:
        """Otherwise it loads between two steps, since loading sets torch's default type and disturbs a GPU's work."""
        stored, device = SavedModel.open(folder, self.running.lm), choose_device(self.running.device)
        dtype = lm_dtype(self.running.dtype or stored.spec.dtype, stored.spec.tune, stored.lm, device)
        may_round = (self.running.quantize or stored.spec.quantize) not in (None, "none")  # It loads in 16 bits.
        return device.type == "cpu" and dtype.itemsize == 4 and not may_round

    def _swap(self, state: ServerState, name: str, served: ServedModel | None) -> None:
        models = Models(state.models)
        if old := models.get(name):
            self._retired.add(old)
        if served:
            models[name] = served
        elif not models.pop(name, None):
            return
        state.models = models
        note(f"{'Removed' if not served else 'Replaced' if old else 'Added'} the model {name}.")
