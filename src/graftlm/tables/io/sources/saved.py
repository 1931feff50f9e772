"""A folder that `save_to_disk` of Hugging Face Datasets wrote."""

import json
from pathlib import Path

from graftlm.core.errors import GraftError, first_line

STATE, SPLITS = "state.json", "dataset_dict.json"


def is_saved(folder: Path) -> bool:
    return (folder / STATE).is_file() and (folder / "dataset_info.json").is_file()


def saved_files(folder: Path) -> list[Path]:
    """The folder may also hold the caches of `map`, so only the files that its state lists count."""
    return [folder / name for name in _names(folder / STATE, "_data_files")]


def saved_splits(folder: Path) -> list[str]:
    return _names(folder / SPLITS, "splits") if (folder / SPLITS).is_file() else []


def _names(path: Path, key: str) -> list[str]:
    try:
        items = json.loads(path.read_bytes())[key]
        names = [Path(item if isinstance(item, str) else item["filename"]).name for item in items]
        if not names:
            raise ValueError("it lists nothing")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise GraftError(f"{path} is damaged ({first_line(error)}). Save the data set again.") from error
    return names
