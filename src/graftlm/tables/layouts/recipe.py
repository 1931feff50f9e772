"""Forwards to the new place until the last callers have moved."""

from graftlm.tables.recipe import Recipe  # noqa: F401
