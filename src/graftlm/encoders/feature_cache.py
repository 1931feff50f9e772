"""A frozen encoder's outputs on the disk, stored under a digest of the content that gave them."""

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from graftlm.core.cells import digest_of
from graftlm.core.pretrained import Reference
from graftlm.data.media.cache import has_entry, read_entry, write_entry

VERSION = 1  # Raise it when a change to decoding or pooling changes the features.
MAX_HELD_BYTES = 2**30


class FeatureCache:
    """The float32 features of one model with one set of `settings`."""

    def __init__(self, model: Reference, settings: Mapping[str, Any]) -> None:
        identity = [VERSION, model.name, model.revision, _file_stamps(Path(model.name)), settings]
        self.section = f"features/{digest_of(json.dumps(identity, sort_keys=True).encode())}"
        self._held: dict[str, bytes] = {}  # The entries that could not be written to the disk.
        self._held_bytes = 0
        self.grows = True  # The server turns it off, so that requests leave nothing behind.

    def __contains__(self, digest: str) -> bool:
        """Whether there is an entry. `get` may still find it damaged."""
        return digest in self._held or has_entry(self.section, digest)

    def get(self, digest: str) -> np.ndarray | None:
        data = self._held.get(digest) or read_entry(self.section, digest)
        return np.load(io.BytesIO(data), allow_pickle=False) if data else None

    def put(self, digest: str, features: np.ndarray) -> None:
        if not self.grows:
            return
        buffer = io.BytesIO()
        np.save(buffer, features, allow_pickle=False)
        data = buffer.getvalue()
        if not write_entry(self.section, digest, data) and self._held_bytes < MAX_HELD_BYTES:
            self._held[digest] = data
            self._held_bytes += len(data)


def _file_stamps(folder: Path) -> list[tuple[str, int, int]]:
    """A local model has no revision, so its files' sizes and times stand in for one."""
    if not (folder.is_absolute() and folder.is_dir()):
        return []
    files = sorted(path for path in folder.iterdir() if path.is_file())
    return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
