"""A threshold with a stated error rate, from texts that the user has read."""

from graftlm.config.base import Settings


class Calibration(Settings):
    """A model stores one for each target that was calibrated."""

    threshold: float
    risk: float
    texts: int  # How many the user had read.
    judges: list[str]  # Another judge's scores are on another scale.

    @property
    def pass_means(self) -> str:
        return f"With 90% confidence, at most {self.risk:.0%} of passes are wrong, by {self.texts} of your own texts."
