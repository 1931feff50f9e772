"""The lists that `generate` and `check` return. A notebook shows them, and they join their table as a DataFrame."""

from typing import Any, Self

from graftlm.core.errors import DataError, ResourceError
from graftlm.core.notebook import SHOWN_ROWS, texts_html
from graftlm.core.result import VERDICT_COLUMNS, Assessment, Result, shown
from graftlm.engine.table_job import NewColumns, numbered
from graftlm.tables.io.formats.objects import is_instance
from graftlm.tables.values.plain import plain


class Results(list[Result]):
    _origin: tuple[Any, NewColumns] | None = None  # The data that they were generated for, and its new columns.

    def to_pandas(self) -> Any:
        """Returns the table with the columns that `out` would get. A DataFrame is copied, with its index and types."""
        if self._origin is None:
            raise DataError("Only the results that generate gives for some rows have a table to join.")
        try:
            import pandas
        except ImportError:
            raise ResourceError("A DataFrame needs pandas.", "Run `pip install pandas`.") from None
        data, new = self._origin
        file = new.table.source or new.table
        if is_instance(data, "pandas.DataFrame"):
            if len(data) != file.length:
                raise DataError(
                    "The DataFrame has gained or lost rows since its texts were written.", "Generate again."
                )
            frame = data.copy()
        else:
            rows = [{name: plain(cell) for name, cell in row.items()} for chunk in file.chunks() for row in chunk.rows]
            frame = pandas.DataFrame(rows, columns=file.columns)
        # A table's names are tidied, and a DataFrame's named index comes before its columns.
        labels = dict(zip(reversed(file.columns), reversed(frame.columns), strict=False))
        for name, cells in new.in_file(self).items():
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
        self._frame = data if is_instance(data, "pandas.DataFrame") else None
        self._output = output
        return self

    def to_pandas(self) -> Any:
        """Returns a copy of the checked DataFrame, with the columns of the verdicts, the problems and the scores."""
        if self._frame is None:
            raise DataError("The data was no DataFrame.", "Use pandas.DataFrame(verdicts), or give check an `out`.")
        frame = self._frame.copy()
        rows = {row["row"]: Assessment.from_json(row).as_cells() for row in self}
        for part in VERDICT_COLUMNS:
            cells = [rows[index][part] if index in rows else None for index in range(len(frame))]
            names = numbered(f"{self._output}_{part}")
            frame[next(name for name in names if name not in frame.columns)] = cells
        return frame

    def __reduce__(self) -> Any:
        return Verdicts, (list(self),)

    def _repr_html_(self) -> str:
        rows = [row | {"texts": {"text": row["text"]}} for row in self[:SHOWN_ROWS]]
        return texts_html(rows, len(self), sum(row["verdict"] == "pass" for row in self))
