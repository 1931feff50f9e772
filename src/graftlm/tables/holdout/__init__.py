"""Chooses the examples that are held out for validation."""
