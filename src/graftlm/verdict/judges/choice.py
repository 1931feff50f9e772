"""Which pretrained models judge a model's texts."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Literal, get_args

from graftlm.config.base import Settings
from graftlm.core.pretrained import Reference, Unavailable, loading
from graftlm.verdict.judges.base import registered_key

Role = Literal["english", "summaries", "multilingual", "pictures"]  # The first two read English facts, and prose.
VARIABLES = dict.fromkeys(get_args(Role), "GRAFTLM_CHECKER") | {"pictures": "GRAFTLM_PICTURE_CHECKER"}
NAME_FILE = "judge.txt"  # It says what a copy is a copy of.


class Judges(Settings):
    """Each is NAME@COMMIT, so that no upload to the Hub alters a verdict."""

    english: str = "MoritzLaurer/deberta-v3-base-zeroshot-v2.0@8e7e5af5983a0ddb1a5b45a38b129ab69e2258e8"
    summaries: str = "MoritzLaurer/deberta-v3-large-zeroshot-v2.0@cf44676c28ba7312e5c5f8f8d2c22b3e0c9cdae2"
    multilingual: str = "MoritzLaurer/mDeBERTa-v3-base-mnli-xnli@8adb042d524ecd5c26d3e3ba0e3fbcf7e2d0864c"
    pictures: str = "google/siglip-base-patch16-224@7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed"
    copies: dict[Role, str] = {}  # Where the model's folder has copies. Loading fills it in, and it is not saved.

    def source(self, role: Role) -> str:
        """Returns the name or the folder to load. The environment may name another judge, or "none"."""
        role = self._at_hand(role)
        return os.environ.get(VARIABLES[role]) or self.copies.get(role) or getattr(self, role)

    def reference(self, role: Role) -> Reference | None:
        """A registered judge has no files to load or to copy."""
        return None if (name := self.source(role)) == "none" or registered_key(name) else Reference.parse(name)

    def name(self, role: Role) -> str | None:
        """A copy that does not say what it is of is of the recorded judge."""
        role, reference = self._at_hand(role), self.reference(role)
        if reference and reference.name == self.copies.get(role) and not Path(reference.name, NAME_FILE).is_file():
            return getattr(self, role)
        return name_of(reference) if reference else None

    def _at_hand(self, role: Role) -> Role:
        """A folder with copies must work offline. If it has no judge of summaries, its English one reads them."""
        return "english" if role == "summaries" and "english" in self.copies and role not in self.copies else role


DEFAULT_JUDGES = Judges()


@cache
def name_of(reference: Reference) -> str:
    """Returns NAME@COMMIT, also for a copy. Another folder has a digest of its weights in place of the commit."""
    if (folder := Path(reference.name)).is_dir():
        with loading(reference):
            if (folder / NAME_FILE).is_file():
                return (folder / NAME_FILE).read_text(encoding="utf-8").strip()
            return f"{folder.resolve().name}@{reference.stamp()}"
    with suppress(Unavailable):  # Loading reports that.
        reference = reference if reference.revision else reference.pinned()
    return f"{reference.name}@{reference.revision}" if reference.revision else reference.name
