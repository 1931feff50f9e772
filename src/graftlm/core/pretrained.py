"""What the LM and pretrained encoders have in common: they come from a hub or a folder."""

import hashlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from graftlm.core.messages import GraftError, first_line

STAMP_SAMPLES, STAMP_BYTES = 256, 4096


class Unavailable(GraftError):
    """A model could not be fetched or read."""


@dataclass(frozen=True)
class Reference:
    """A hub name with its commit, or a folder."""

    name: str
    revision: str | None = None

    def pinned(self) -> "Reference":
        """Returns the same model, named so that a later run from elsewhere finds the same weights."""
        from transformers.utils import cached_file

        if Path(self.name).is_dir():
            return Reference(str(Path(self.name).resolve()))
        with loading(self):
            config = cached_file(self.name, "config.json", revision=self.revision)
        return Reference(self.name, Path(config).parent.name)  # The Hub's cache keeps it in snapshots/<commit>/.

    def stamp(self) -> str | None:
        """A folder has no commit, so this returns a digest of samples of its weights, which any tuning changes."""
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

    def load(self, loader: Any, **options: Any) -> Any:
        """Calls `loader.from_pretrained`, and never runs code from the model's repository."""
        with loading(self):
            return loader.from_pretrained(self.name, revision=self.revision, trust_remote_code=False, **options)

    def load_model(self, model_class: Any, config: Any = None, **options: Any) -> Any:
        """Loads a model's weights, and keeps transformers from fetching GPU kernels from the Hub to run it with."""
        from transformers import AutoConfig

        config = config or self.load(AutoConfig)
        if "/" in str(config._attn_implementation):  # Such a name is a repository that holds a kernel.
            config._attn_implementation = None
        return self.load(model_class, config=config, use_kernels=False, **options)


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
    try:
        with hushed():
            yield
    except GraftError:
        raise
    except Exception as error:  # The errors of the Hub client, safetensors and transformers share no base class.
        raise Unavailable(
            f"Cannot load the model {reference.name!r}: {first_line(error).rstrip('.')}. "
            "Give the name of a model on the Hugging Face Hub, or a folder written by save_pretrained."
        ) from error


class Pretrained(nn.Module):
    """Holds pretrained weights. A model folder has a copy when they were tuned, and else only the reference."""

    reference: Reference
    tuned: bool

    def export(self, folder: Path, weights: bool) -> None:
        """Writes what must be kept to `folder`: with `weights`, all that loading from there needs."""
        raise NotImplementedError

    def added_weights(self) -> dict[str, Tensor]:
        """Returns the weights that were added to the pretrained ones, such as LoRA's, by their names in this module."""
        return {}

    def share(self, get: Callable[[Hashable, Callable[[], Any]], Any]) -> None:
        """A server calls this on loading. `get(key, load)` returns what its other models have loaded under `key`."""
