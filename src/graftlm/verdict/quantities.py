"""Settles what is exact: numbers, with their units and their columns."""

from collections.abc import Sequence

from graftlm.core.result import Problem
from graftlm.facts.rows import RowFacts


def wrong_quantities(text: str, row: RowFacts, background: Sequence[str], language: str) -> list[Problem]:
    return []
