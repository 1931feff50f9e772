"""A run's choice of the judge and of the threshold."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, model_validator

from graftlm.config.base import Settings


class JudgeChoice(Settings):
    """Which model judges. Training takes these too."""

    judge: str | None = None
    """The model that judges texts: a Hugging Face name, which may be NAME@COMMIT, a folder, or none. By default
    GRAFTLM_CHECKER names it. A model keeps the one that it was trained with, unless that is behind a URL."""
    judge_url: str | None = Field(default=None, exclude=True, repr=False)  # No dump has it, so nothing stores it.
    """An OpenAI-compatible API that serves the judge. Rows and texts are sent there, with GRAFTLM_JUDGE_KEY."""

    @model_validator(mode="after")
    def _url_has_a_model(self) -> Self:
        return self.only_with(self.judge not in (None, "", "none"), "judge", "judge_url")

    @property
    def judging(self) -> "Judging":
        """Only these settings, of a class that has others too."""
        return Judging.parse({name: getattr(self, name, None) for name in Judging.model_fields})


class Judging(JudgeChoice):
    """How texts are judged."""

    threshold: float | None = Field(default=None, gt=0, le=1)
    """The least score that passes. By default the one that calibrate stored, or else 0.5."""

    def overridden(self, changes: Mapping[str, Any]) -> "Judging":
        """Another judge is not sought at this one's address."""
        given = {key: value for key, value in changes.items() if value is not None}
        return self.replace(**({"judge_url": None} if given.get("judge", self.judge) != self.judge else {}) | given)


def with_check(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Whoever names a judge or a threshold for some texts wants them checked."""
    is_asked = any(settings.get(name) is not None for name in Judging.model_fields)
    return {"check": True, **settings} if is_asked else dict(settings)
