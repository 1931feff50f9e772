"""Checks of a text against its row. They need no trained generator."""
