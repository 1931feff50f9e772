"""A model by its folder, or by its name on the Hugging Face Hub."""

import os
import re
from pathlib import Path

from graftlm.core.errors import GraftError, first_line
from graftlm.core.paths import user_path
from graftlm.storage.folder import MANIFEST, read_manifest

_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[\w./-]+))?", re.ASCII)


def find_model(name: str | os.PathLike[str]) -> Path:
    """OWNER/NAME, with or without @REVISION, is fetched unless a folder OWNER is here."""
    match = _NAME.fullmatch(name) if isinstance(name, str) else None
    if not match or Path(Path(name).parts[0]).exists():
        return user_path(name)
    from huggingface_hub import hf_hub_download, snapshot_download

    try:
        folder = Path(hf_hub_download(match["repository"], MANIFEST, revision=match["revision"])).parent
        wanted = [MANIFEST, f"{read_manifest(folder)['parts']}/*"]  # and not the weights of earlier uploads
        # The hub's cache is snapshots/<commit>/.
        return Path(snapshot_download(match["repository"], revision=folder.name, allow_patterns=wanted))
    except GraftError:
        raise
    except Exception as error:  # the hub client's errors share no base class
        raise GraftError(
            f"{name} is not a folder, and the Hugging Face Hub gave no graftlm model of that name "
            f"({first_line(error).rstrip('.')}). Give the folder that `graftlm train --out` wrote."
        ) from error
