"""Forwards to the new place until the last callers have moved."""

from graftlm.tables.holdout.split import Split, overlap, split  # noqa: F401
