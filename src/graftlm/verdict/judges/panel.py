"""The judges of a run. Each is loaded once, when it is first asked for."""

import threading
from dataclasses import dataclass, field
from functools import cache

import torch

from graftlm.config.judging import Judging
from graftlm.core.messages import warn
from graftlm.core.pretrained import Reference, Unavailable
from graftlm.verdict.judges.base import Judge, TextJudge
from graftlm.verdict.judges.choice import DEFAULT_JUDGES, Judges, Role
from graftlm.verdict.judges.classifier import Classifier

CPU = torch.device("cpu")
_loading = threading.Lock()


@dataclass(frozen=True)
class Panel:
    stored: Judges = DEFAULT_JUDGES
    judging: Judging = field(default_factory=Judging)
    device: torch.device = CPU

    def name(self, role: Role) -> str | None:
        """Returns the name under which the judge's fit and a calibration are kept, or None if there is no judge."""
        reference = self._reference(role)
        return reference and reference.name

    def for_texts(self, role: Role) -> TextJudge | None:
        reference = self._reference(role)
        with _loading:
            return load_classifier(reference, self.device) if reference else None

    def for_pictures(self) -> Judge | None:
        return None

    def _reference(self, role: Role) -> Reference | None:
        if role != "pictures" and (name := self.judging.judge):
            return None if name == "none" else Reference.parse(name)
        return self.stored.reference(role)


@cache
def load_classifier(reference: Reference, device: torch.device) -> TextJudge | None:
    try:
        return Classifier(reference, device)
    except Unavailable as error:
        warn(f"Texts cannot be checked by meaning, so none will pass. {error} --judge names the model.")
        return None
