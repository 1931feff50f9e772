"""A run's choice of the judge and of the threshold."""

from pydantic import Field

from graftlm.config.base import Settings


class Judging(Settings):
    """How texts are judged."""

    judge: str | None = None
    """The model that judges texts: a Hugging Face name, a folder, or none. By default GRAFTLM_CHECKER names it."""
    judge_url: str | None = None
    """An OpenAI-compatible API that serves the judge. Rows and texts are sent there, with GRAFTLM_JUDGE_KEY."""
    threshold: float | None = Field(default=None, gt=0, le=1)
    """The least score that passes. By default the one that calibrate stored, or else 0.5."""
