"""The input kind for a date. The LM reads it as it is written."""

import datetime
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graftlm.core.cells import Formatted, Origin, to_text
from graftlm.core.errors import DataError
from graftlm.core.messages import shorten
from graftlm.encoders.base import encoders
from graftlm.encoders.number import QuantityEncoder
from graftlm.tables.values.dates import day_comes_first, read_date
from graftlm.tables.values.number_formats import shared_format, shown

PERIODS = (7, 365.2425)  # In days. The vectors tell the weekday and the season, besides how late the date is.
EXAMPLE = "2024-03-05"


@encoders.register("date")
class DateEncoder(QuantityEncoder):
    class Options(QuantityEncoder.Options):
        day_first: bool | None = None
        """Whether 01/02/2024 is in February. By default the column's other dates decide, and failing that it is."""

    values_are, feature_count = "date", 1 + 2 * len(PERIODS)

    def parse(self, cell: Any, origin: Origin) -> str:
        text = to_text(cell)
        if (date := read_date(cell)) is None:
            fix = "Write it as 2024-03-05, empty the cell, or train with this column as text."
            raise DataError(f"{shorten(text)!r} is not a date.", fix)
        if "format" in self.stats and not isinstance(cell, Formatted) and text == date.isoformat():
            cell = shown(date, self.stats["format"])
        return cell if isinstance(cell, Formatted) else text

    def json_schema(self) -> dict[str, Any]:
        return {"type": "string", "description": f"A date, such as {self.stats['example']}"}

    def fit(self, values: Sequence[str]) -> dict[str, Any]:
        day_first = day_comes_first(values) is not False if self.options.day_first is None else self.options.day_first
        days = np.fromiter((_day(value, day_first) for value in values or [EXAMPLE]), np.float64)
        stats = {"day_first": day_first, "centre": float(np.median(days)), "scale": float(days.std() or 1)}
        stats |= {"example": str(values[0]) if values else EXAMPLE}
        return self.stats_without_cells(stats | shared_format(values))

    def stats_without_cells(self, stats: dict[str, Any]) -> dict[str, Any]:
        """The example is a made-up date, in the column's own form if that is all digits and marks."""
        example = re.sub(r"\d+", lambda digits: "2001" if len(digits[0]) == 4 else "01", stats["example"])
        if "format" in stats:
            example = to_text(shown(datetime.date.fromisoformat(EXAMPLE), stats["format"]))
        elif any(map(str.isalpha, example)) or not read_date(example):
            example = EXAMPLE
        return super().stats_without_cells(stats | {"example": example})

    def describe(self, values: Sequence[str]) -> dict[str, Any]:
        days = {_day(value, self.stats["day_first"]) for value in set(values)}
        return {"min": str(datetime.date.fromordinal(min(days))), "max": str(datetime.date.fromordinal(max(days)))}

    def collate_column(self, values: Sequence[str]) -> Tensor:
        def features(day: int) -> list[float]:
            waves = [wave(math.tau * day / period) for period in PERIODS for wave in (math.sin, math.cos)]
            return [self.distance(day), *waves]

        return torch.tensor([features(_day(value, self.stats["day_first"])) for value in values])


def _day(value: str, day_first: bool) -> int:
    date = read_date(value, day_first)
    assert date
    return date.toordinal()
