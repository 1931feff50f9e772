"""A run's choice of the judge and of the threshold."""

from typing import Any

from pydantic import Field, field_validator

from graftlm.config.base import Settings


class JudgeChoice(Settings):
    """Which model judges. Training takes these too."""

    judge: str | None = None
    """The model that judges texts: a Hugging Face name, a folder, or none. By default GRAFTLM_CHECKER names it."""
    judge_url: str | None = Field(default=None, exclude=True, repr=False)  # No dump has it, so nothing stores it.
    """An OpenAI-compatible API that serves the judge. Rows and texts are sent there, with GRAFTLM_JUDGE_KEY."""

    @field_validator("judge", mode="before")
    @classmethod
    def _judge_name(cls, value: Any) -> Any:
        return str(value) if hasattr(value, "__fspath__") else value

    @property
    def judging(self) -> "Judging":
        return Judging(judge=self.judge, judge_url=self.judge_url)


class Judging(JudgeChoice):
    """How texts are judged."""

    threshold: float | None = Field(default=None, gt=0, le=1)
    """The least score that passes. By default the one that calibrate stored, or else 0.5."""

    def overridden(self, changes: dict[str, Any]) -> "Judging":
        """Another judge is not sought at this one's address."""
        given = {key: value for key, value in changes.items() if value is not None}
        return self.replace(**({"judge_url": None} if given.get("judge", self.judge) != self.judge else {}) | given)
