"""Finds and reads a pretrained model, on a hub or in a folder. It does not import torch."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from graftlm.core.errors import ResourceError, reworded
from graftlm.core.hub_cache import cached_snapshot, hub_answers
from graftlm.core.paths import file_digest

STAMP_SAMPLES, STAMP_BYTES = 256, 4096
CONFIG, TOKENIZER = "config.json", "tokenizer_config.json"


class Unavailable(ResourceError):
    """A model could not be fetched or read."""


@dataclass(frozen=True)
class Reference:
    """A hub name with its commit, or a folder."""

    name: str
    revision: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Reference":
        """Reads NAME@COMMIT, or a name alone."""
        match = re.fullmatch(r"(.+)@([0-9a-f]{40})", text)
        return cls(match[1], match[2]) if match else cls(text)

    @property
    def folder(self) -> Path | None:
        """Where its files are on this machine. The Hub's cache may have only some of them."""
        return Path(self.name) if Path(self.name).is_dir() else cached_snapshot(self.name, self.revision, CONFIG)

    def pinned(self) -> "Reference":
        """Returns the same model, named so that a later run from elsewhere finds the same weights."""
        from transformers.utils import cached_file

        if Path(self.name).is_dir():
            return Reference(str(Path(self.name).resolve()))
        config = self.read(lambda name, **where: Path(cached_file(name, CONFIG, **where)))
        return Reference(self.name, config.parent.name)

    def digest(self, with_config: bool) -> str | None:
        """Returns a digest of all its weights, unless they are not on this machine."""
        folder = self.folder
        paths = folder and (sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin")))
        if not (folder and paths):
            return None
        with loading(self):
            parts = [_cached_digest(path, (stat := path.stat()).st_mtime_ns, stat.st_ctime_ns) for path in paths]
            config = json.loads((folder / CONFIG).read_bytes()) if with_config else {}
        config = {key: config[key] for key in config if key not in ("transformers_version", "_name_or_path")}
        return hashlib.sha256(json.dumps([parts, config], sort_keys=True).encode()).hexdigest()

    def stamp(self) -> str | None:
        """A folder has no commit, so this returns a digest of samples of its weights, which is quick."""
        if not Path(self.name).is_dir():
            return None
        digest = hashlib.sha256()
        for path in sorted(path for path in Path(self.name).iterdir() if path.suffix in (".safetensors", ".bin")):
            size = path.stat().st_size
            with path.open("rb") as file:
                for start in range(0, size, max(size // STAMP_SAMPLES, STAMP_BYTES)):
                    file.seek(start)
                    digest.update(file.read(STAMP_BYTES))
        return digest.hexdigest()

    def read(self, reader: Callable[..., Any], **options: Any) -> Any:
        """Calls `reader` with a folder or a name, as transformers takes them. Only what the cache lacks is fetched."""
        with loading(self):
            if Path(self.name).is_dir():
                return reader(self.name, **options)
            if Path(self.name).is_absolute():
                raise Unavailable(f"The folder {self.name} is not there.", "Put the model back, or correct its path.")
            if folder := self.folder:
                with suppress(OSError, ValueError, TypeError, AttributeError):  # Each is how some loader misses a file.
                    if _is_whole(loaded := reader(str(folder), **options), folder):
                        return loaded
            if not hub_answers(self.name, self.revision, CONFIG):
                raise Unavailable(
                    f"{self.name} is not in this machine's cache, and the Hugging Face Hub cannot be reached.",
                    "Connect once. Or name a folder that holds it, as with --lm FOLDER. For a trained model, run "
                    "`graftlm export DIR --out PATH --format graftlm` on a connected machine, and bring that folder.",
                )
            return reader(self.name, revision=self.revision, **options)

    def load(self, loader: Any, **options: Any) -> Any:
        """Calls `loader.from_pretrained`, and never runs code from the model's repository."""
        return self.read(loader.from_pretrained, trust_remote_code=False, **options)

    def load_model(self, model_class: Any, config: Any = None, **options: Any) -> Any:
        """Loads a model's weights, and keeps transformers from fetching GPU kernels from the Hub to run it with."""
        from transformers import AutoConfig

        config = config or self.load(AutoConfig)
        if "/" in str(config._attn_implementation):  # Such a name is a repository that holds a kernel.
            config._attn_implementation = None
        return self.load(model_class, config=config, use_kernels=False, **options)


def _is_whole(loaded: Any, folder: Path) -> bool:
    """Without its vocabulary's files, transformers makes an empty tokenizer and raises nothing."""
    names = getattr(getattr(loaded, "tokenizer", loaded), "vocab_files_names", None)
    return not names or any((folder / name).is_file() for name in {*names.values(), "tokenizer.json"} - {TOKENIZER})


@lru_cache
def _cached_digest(path: Path, *times: int) -> str:
    """A server's models often share an LM, which is read only once while its `times` stay the same."""
    return file_digest(path)


@contextmanager
def hushed() -> Iterator[None]:
    """Turns off transformers' own bars and reports for a while."""
    from transformers.utils import logging

    level = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda factory, args, kwargs: factory(*args, **{**kwargs, "disable": True}))
    try:
        yield
    finally:
        logging.set_verbosity(level)
        logging.set_tqdm_hook(hook)


@contextmanager
def loading(reference: Reference) -> Iterator[None]:
    """Reports a failed download or an unreadable model as a user's error."""
    fix = "Give the name of a model on the Hugging Face Hub, or a folder written by save_pretrained."
    # The errors of the Hub client, safetensors and transformers share no base class.
    with reworded(Unavailable, f"Cannot load the model {reference.name!r}", fix, Exception), hushed():
        yield
