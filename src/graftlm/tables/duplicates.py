"""Forwards to the new place until the last callers have moved."""

from graftlm.tables.holdout.duplicates import Sketches, count_distinct  # noqa: F401

Marks = Sketches
