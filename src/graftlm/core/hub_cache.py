"""The Hugging Face Hub's cache on this machine, which is read before the Hub is asked. It does not import torch."""

from contextlib import suppress
from pathlib import Path


def cached_snapshot(repository: str, revision: str | None, file: str) -> Path | None:
    """Returns the cache's folder for a revision, if it has `file`. The folder is named after its commit."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # The name is none that the Hub could have.
        if isinstance(found := try_to_load_from_cache(repository, file, revision=revision), str):
            return Path(found).parent
    return None


def hub_answers(repository: str, revision: str | None, file: str) -> bool:
    """Asks once. Without a network, a download would try each of its files again and again, for minutes."""
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError

    try:
        with suppress(HfHubHTTPError, HFValidationError):  # The download explains a refusal, and a wrong name.
            get_hf_file_metadata(hf_hub_url(repository, file, revision=revision), timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception:  # Which HTTP library raises depends on the version of the Hub's client.
        return False
    return True
