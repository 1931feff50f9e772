"""The judges of a run. Each is loaded once, when it is first asked for."""

import os
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache
from pathlib import PureWindowsPath
from typing import Any, get_args

import torch

from graftlm.config.judging import Judging
from graftlm.core.cells import fingerprint
from graftlm.core.chat_api import KEYS, address
from graftlm.core.messages import note, warn
from graftlm.core.pretrained import Reference, Unavailable
from graftlm.verdict.judges.api import ApiJudge
from graftlm.verdict.judges.base import TextJudge, judges, registered_key
from graftlm.verdict.judges.choice import DEFAULT_JUDGES, VARIABLES, Judges, Role, name_of
from graftlm.verdict.judges.classifier import Classifier
from graftlm.verdict.judges.pictures import PictureJudge

CPU = torch.device("cpu")
NO_TEXTS = "Texts cannot be checked by meaning, so none will pass. {} --judge names the model."
NO_PICTURES = "Pictures cannot support a text's claims. {} GRAFTLM_PICTURE_CHECKER names the model."

load_classifier, load_pictures, load_api = cache(Classifier), cache(PictureJudge), cache(ApiJudge)
_loading = threading.Lock()


@dataclass(frozen=True)
class Panel:
    stored: Judges = DEFAULT_JUDGES
    judging: Judging = field(default_factory=Judging)
    device: torch.device = CPU

    def __post_init__(self) -> None:
        if (url := self.judging.judge_url) and not registered_key(self.judging.judge or "", url):
            address(url, "judge")

    def name(self, role: Role) -> str | None:
        """Returns the name under which the judge's fit and a calibration are kept, or None if there is no judge.

        It is NAME@COMMIT, api:MODEL or KEY:NAME. It has no path and no URL, since a model's folder stores it.
        """
        if role == "pictures":
            return self.stored.name(role)
        name, url = self.judging.judge or self.stored.source(role), self.judging.judge_url
        if (key := registered_key(name, url)) or url:
            path = PureWindowsPath(name)  # A server may call a model by its path. This class takes both slashes.
            model = f"{path.name}@{fingerprint(name)}" if path.root else name
            return f"{key or 'api'}:{model}"
        if not self.judging.judge:
            return self.stored.name(role)
        return None if name == "none" else name_of(Reference.parse(name))

    def names(self, roles: Iterable[Role] = get_args(Role)) -> dict[Role, str | None]:
        return {role: self.name(role) for role in roles}

    def for_texts(self, role: Role) -> TextJudge | None:
        """A judge that the user has named must load. Without a default one, texts are unchecked."""
        name, url = self.judging.judge or self.stored.source(role), self.judging.judge_url
        with _loading:
            if key := registered_key(name, url):
                return _load_registered(key, name, url, self.device)
            if url:
                return load_api(name, url, os.environ.get(KEYS["judge"], "").strip())
            if self.judging.judge or os.environ.get(VARIABLES[role]):
                return None if name == "none" else load_classifier(Reference.parse(name), self.device)
            return _if_available(load_classifier, self.stored.reference(role), self.device, NO_TEXTS)

    def for_pictures(self) -> PictureJudge | None:
        """It always runs on this machine."""
        with _loading:
            return _if_available(load_pictures, self.stored.reference("pictures"), self.device, NO_PICTURES)


def unload_judges() -> None:
    """Lets go of the networks. Each is loaded again when it is next asked for."""
    for loaded in _NETWORKS:
        loaded.cache_clear()


@cache
def _load_registered(key: str, name: str, url: str | None, device: torch.device) -> TextJudge:
    return judges[key](name, url, device)


@cache
def _if_available(load: Callable[..., Any], reference: Reference | None, device: torch.device, warning: str) -> Any:
    if reference and not reference.folder:
        note(f"The judge {reference.name} will be downloaded from the Hugging Face Hub.")
    try:
        return reference and load(reference, device)
    except Unavailable as error:
        warn(warning.format(error))
        return None


_NETWORKS = load_classifier, load_pictures, _if_available
