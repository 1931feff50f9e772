"""Forwards to the new place until the last callers have moved."""

from graftlm.tables.destination import Destination  # noqa: F401
