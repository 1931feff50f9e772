"""What every judge is asked, and what it answers."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from graftlm.core.registry import Registry

if TYPE_CHECKING:
    import torch


class Pair(NamedTuple):
    evidence: Any  # A text, or a picture for a judge of pictures.
    claim: str


class Judgement(NamedTuple):
    """Two probabilities. The rest is that the evidence leaves the claim open."""

    supported: float
    contradicted: float | None = None  # A judge with two classes cannot tell.


class TextJudge:
    """A new judge is a subclass with `takes` and `__call__`, in a file of this package, under `@judges.register(KEY)`.

    Its fit and its calibrations are kept under KEY:NAME. What no such judge takes is read as a model behind an
    OpenAI-compatible API if it has a URL, and otherwise as a Hugging Face classifier.
    """

    capacity = 8000  # The most that it reads of a pair, by `length`. This many bytes fit a context of 4,096 tokens.

    @classmethod
    def takes(cls, name: str, url: str | None) -> bool:
        """Whether it is the judge that a user means by --judge and --judge-url."""
        raise NotImplementedError

    def __init__(self, name: str, url: str | None, device: "torch.device") -> None:
        """It is made once, and may then be called from several threads."""

    def length(self, text: str) -> int:
        return len(text.encode(errors="replace"))

    def __call__(self, pairs: Sequence[Pair]) -> list[Judgement | None]:
        """Returns None for a pair that it could not read whole, or got no answer for."""
        raise NotImplementedError


judges: Registry[type[TextJudge]] = Registry("judge", on_demand=__package__)


def registered_key(name: str, url: str | None = None) -> str | None:
    """Returns the key of the registered judge that takes this name and URL, if there is one."""
    return next((key for key, kind in judges.all().items() if kind.takes(name, url)), None)
