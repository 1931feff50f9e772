"""Which pretrained models judge a model's texts."""

import os
from pathlib import Path
from typing import Literal

from graftlm.config.base import Settings
from graftlm.core.pretrained import Reference

Role = Literal["english", "multilingual", "pictures"]


class Judges(Settings):
    """Each is NAME@COMMIT, so that no upload to the Hub alters a verdict. Folders that record none have these."""

    english: str = "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli@6f5cf0a2b59cabb106aca4c287eed12e357e90eb"
    multilingual: str = "MoritzLaurer/mDeBERTa-v3-base-mnli-xnli@8adb042d524ecd5c26d3e3ba0e3fbcf7e2d0864c"
    pictures: str = "HuggingFaceTB/SmolVLM-256M-Instruct@d039ab0d4b9311b617e8ffec1d06c8464364aeb3"
    copies: str | None = None  # Where the model's folder has copies of them. Loading fills it in, and it is not saved.

    def reference(self, role: Role) -> Reference | None:
        """The environment may name another judge, or none."""
        if name := os.environ.get("GRAFTLM_PICTURE_CHECKER" if role == "pictures" else "GRAFTLM_CHECKER"):
            return None if name == "none" else Reference.parse(name)
        if self.copies and (copy := Path(self.copies, role)).is_dir():
            return Reference(str(copy))
        return Reference.parse(getattr(self, role))


DEFAULT_JUDGES = Judges()
