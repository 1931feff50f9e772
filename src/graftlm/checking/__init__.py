"""Checks, scores and calibrates texts that were written anywhere."""
