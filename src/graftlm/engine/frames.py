"""The lists that `generate` and `check` return. A notebook shows them, and they join their table as a DataFrame."""

from dataclasses import dataclass
from itertools import count
from typing import Any, Self

from graftlm.config.settings import Decoding
from graftlm.core.errors import GraftError
from graftlm.core.notebook import SHOWN_ROWS, texts_html
from graftlm.core.result import VERDICT_COLUMNS, Assessment, Result, shown
from graftlm.engine.table_job import new_columns
from graftlm.model.spec import Spec
from graftlm.tables.io.formats.objects import is_instance
from graftlm.tables.table import Table
from graftlm.tables.values.plain import plain


@dataclass(frozen=True)
class Origin:
    data: Any
    table: Table
    spec: Spec
    decoding: Decoding
    only_missing: bool


class Results(list[Result]):
    _origin: Origin | None = None

    def to_pandas(self) -> Any:
        """Returns the table with the columns that `out` would get. A DataFrame is copied, with its index and types."""
        if (origin := self._origin) is None:
            raise GraftError("Only the results that generate gives for some rows have a table to join.")
        try:
            import pandas
        except ImportError:
            raise GraftError("A DataFrame needs pandas. Run `pip install pandas`.") from None
        file = origin.table.source or origin.table
        if is_instance(origin.data, "pandas.DataFrame"):
            if len(origin.data) != file.length:
                raise GraftError("The DataFrame has gained or lost rows since its texts were written. Generate again.")
            frame = origin.data.copy()
        else:
            rows = [{name: plain(cell) for name, cell in row.items()} for chunk in file.chunks() for row in chunk.rows]
            frame = pandas.DataFrame(rows, columns=file.columns)
        # A table's names are tidied, and a DataFrame's named index comes before its columns.
        labels = dict(zip(reversed(file.columns), reversed(frame.columns), strict=False))
        for name, cells in new_columns(origin.table, origin.spec, origin.decoding, origin.only_missing, self).items():
            frame[labels.get(name, name)] = list(map(plain, cells))
        return frame

    def _repr_html_(self) -> str:
        rows = [shown(candidate, result.row) for result in self[:SHOWN_ROWS] for candidate in result.candidates]
        verdicts = [candidate.verdict for result in self for candidate in result.candidates]
        return texts_html(rows, len(verdicts), verdicts.count("pass") if verdicts and all(verdicts) else None)

    def __reduce__(self) -> Any:
        """A copy or a pickle leaves the table out."""
        return Results, (list(self),)


class Verdicts(list[dict[str, Any]]):
    """What `check` returns: a list, which a notebook shows as a table."""

    _frame: Any = None
    _output = ""

    def of(self, data: Any, output: str) -> Self:
        """Remembers the DataFrame that was checked, if the data is one."""
        self._frame, self._output = data if is_instance(data, "pandas.DataFrame") else None, output
        return self

    def to_pandas(self) -> Any:
        """Returns a copy of the checked DataFrame, with the columns of the verdicts, the problems and the scores."""
        if self._frame is None:
            raise GraftError("The data was no DataFrame. Use pandas.DataFrame(verdicts), or give check an `out`.")
        frame, rows = self._frame.copy(), {row["row"]: Assessment.from_json(row).as_cells() for row in self}
        for part in VERDICT_COLUMNS:
            cells = [rows[index][part] if index in rows else None for index in range(len(frame))]
            names = (f"{self._output}_{part}" + f"_{number}" * (number > 1) for number in count(1))
            frame[next(name for name in names if name not in frame.columns)] = cells
        return frame

    def __reduce__(self) -> Any:
        return Verdicts, (list(self),)

    def _repr_html_(self) -> str:
        rows = [row | {"texts": {"text": row["text"]}} for row in self[:SHOWN_ROWS]]
        return texts_html(rows, len(self), sum(row["verdict"] == "pass" for row in self))
