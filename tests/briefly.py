"""Models for the tests that are about a model's folder or its inputs, and not about what it has learned."""

from support import train


def train_briefly(rows, lm, method="psa", **settings):
    """One step, without closing scores. Such a model seldom ends a text, so its texts are kept short."""
    decoding = {"max_new_tokens": 6} | settings.pop("decoding", {})
    return train(rows, lm, method, **{"steps": 1, "summary_rows": 0, "decoding": decoding} | settings)
