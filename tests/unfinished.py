"""The unfinished run that tests/fixtures/checkpoint-N hold, beside their tiny LM."""

from support import COLOURS, overfit

SETTINGS = {"method": "deep-fusion", "width": 8, "steps": 4, "valid": COLOURS[:2], "validate_every": 1}


def train_run(folder, **more):
    return overfit(COLOURS, folder / "lm", out=folder / "run", **SETTINGS, **more)
