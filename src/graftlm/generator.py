"""The object that users hold."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, overload

from graftlm.config.decoding import Decoding
from graftlm.config.training import Reading
from graftlm.core.cells import Inputs, spell
from graftlm.core.console import quiet, warn
from graftlm.core.result import Result
from graftlm.data.table import Table
from graftlm.errors import GraftError
from graftlm.evaluation.evaluate import choose_metrics, evaluate
from graftlm.model import writing
from graftlm.model.graft import Graft
from graftlm.model.parsing import check_columns, open_table, parse_examples, parse_rows, remark_on, report_broken
from graftlm.model.scoring import score_targets
from graftlm.storage.models import save_model

Row = Mapping[str, Any]


class Generator:
    """A trained model. Get one from `graftlm.train` or `graftlm.load`.

    Where a method takes rows, it takes a list of dicts, a file's path, a DataFrame or a Dataset. Its keyword
    arguments are the decoding and reading settings, and `quiet=True` hides progress.
    """

    def __init__(self, model: Graft, record: dict[str, Any], self_contained: bool) -> None:
        self._model, self._record, self._self_contained = model, record, self_contained

    @property
    def target(self) -> str:
        """The column that the model writes."""
        return self._model.spec.target

    @property
    def inputs(self) -> dict[str, str]:
        """Each input column's kind."""
        return {column.name: column.kind for column in self._model.spec.columns}

    @property
    def decoding(self) -> dict[str, Any]:
        """The decoding defaults that training stored."""
        return self._model.spec.decoding.model_dump()

    def __repr__(self) -> str:
        spec = self._model.spec
        return f"Generator(target={self.target!r}, inputs={self.inputs}, lm={spec.lm!r}, method={spec.method!r})"

    @overload
    def generate(self, rows: Row, **settings: Any) -> Result: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, rows: Any, **settings: Any) -> list[Result]: ...
    def generate(self, rows: Any, **settings: Any) -> Result | list[Result]:
        """A result for one row, given as a dict, or a list of results for many, in order."""
        with quiet(settings.pop("quiet", False)):
            reading, decoding = self._settings(settings)
            results = writing.write(self._model, self._parse(rows, reading), decoding)
        return results[0] if isinstance(rows, Mapping) else results

    def stream(self, row: Row, **settings: Any) -> Iterator[str]:
        """Pieces of text as they are written. They join to what `generate` gives."""
        with quiet(settings.pop("quiet", False)):
            reading, decoding = self._settings(settings)
            if not isinstance(row, Mapping) or decoding.n > 1:
                raise GraftError("stream writes one text for one row, given as a dict. Use generate for more.")
            return writing.stream(self._model, self._parse(row, reading)[0], decoding)

    @overload
    def score(self, rows: Row, texts: str, **settings: Any) -> Result: ...
    @overload
    def score(self, rows: Any, texts: Sequence[str], **settings: Any) -> list[Result]: ...
    def score(self, rows: Any, texts: str | Sequence[str], **settings: Any) -> Result | list[Result]:
        """How likely each text is as the whole target of its row. One row may be given many texts."""
        model = self._model
        with quiet(settings.pop("quiet", False)):
            inputs = self._parse(rows, Reading.parse(settings))
            many = [texts] if isinstance(texts, str) else list(texts)
            if not all(isinstance(text, str) for text in many):
                raise GraftError("score takes each text as a string.")
            if not isinstance(rows, Mapping) and len(inputs) != len(many):
                raise GraftError(f"score got {len(inputs)} rows and {len(many)} texts. Give one text for each row.")
            ids = [[*(model.template.target(spell(t)) if t.strip() else []), model.template.end_token] for t in many]
            targets = [ids] if isinstance(rows, Mapping) else [[own] for own in ids]
            for index, (row, own) in enumerate(zip(inputs, targets, strict=True)):
                if (longest := max(map(len, own), default=0)) > (room := model.speller.room(len(model.speller.source(row)[0]))):
                    raise GraftError(f"A text of row {index + 1} has {longest} tokens, and {room} fit the LM. Shorten it.")
            scores = [values for own in score_targets(model, inputs, targets) for values in own]
        results = [writing.to_result(model, *pair, "stop") for pair in zip(ids, scores, strict=True)]
        return results[0] if isinstance(texts, str) and isinstance(rows, Mapping) else results

    def evaluate(
        self, data: Any, *, target: str | None = None, metric: Sequence[str] | str | None = None, **settings: Any
    ) -> dict[str, Any]:
        """The object that `graftlm evaluate --json` prints. `target` names the column with the references."""
        model, names, target = self._model, choose_metrics(metric), target or self.target
        with quiet(settings.pop("quiet", False)):
            reading, decoding = self._settings(settings)
            table = self._open(data, reading, target)
            labelled = parse_examples(table, model.columns, reading, target, model.spec.strip_html)
            labelled.report(table, target, reading.skip_broken)
            self._prepare(table, [example.inputs for example in labelled.examples])
            report, _ = evaluate(model, labelled.examples, names, decoding)
        for message in report["warnings"]:
            warn(message)
        return report

    def save(self, out: str | os.PathLike[str], *, overwrite: bool = False, self_contained: bool | None = None) -> None:
        """Writes a model folder. With `self_contained`, frozen pretrained weights are copied into it."""
        whole = self._self_contained if self_contained is None else self_contained
        save_model(self._model, self._record, Path(out), overwrite, whole)

    def _settings(self, given: Mapping[str, Any]) -> tuple[Reading, Decoding]:
        reading = {key: value for key, value in given.items() if key in Reading.model_fields}
        decoding = {key: value for key, value in given.items() if key not in reading}
        return Reading.parse(reading), self._model.spec.decoding.overridden(decoding)

    def _open(self, data: Any, reading: Reading, *expect: str) -> Table:
        if isinstance(data, Mapping) and not hasattr(data, "column_names"):  # a DatasetDict is a mapping too
            table = Table("The input", [str(key) for key in data], open_table([{**data, "": 0}], reading, ()).rows)
        else:
            table = open_table(data, reading, [*self.inputs, *expect])
        check_columns(table, self._model.columns, self._model.spec.other_columns)
        return table

    def _prepare(self, table: Table, rows: Sequence[Inputs]) -> None:
        remark_on(table, self._model.columns, rows)
        self._model.columns.prepare(rows)

    def _parse(self, data: Any, reading: Reading) -> list[Inputs]:
        if isinstance(data, list | tuple) and not data:
            return []
        if reading.skip_broken:
            raise GraftError("skip_broken would leave results out of line with their rows. Mend or remove those rows.")
        table = self._open(data, reading)
        return list(self._parse_some(table, reading, range(len(table.rows))).values())

    def _parse_some(self, table: Table, reading: Reading, indices: Sequence[int]) -> dict[int, Inputs]:
        """The values of those rows that are not broken, by index."""
        parsed = parse_rows(table, self._model.columns, reading, indices)
        report_broken(parsed.broken, reading.skip_broken)
        self._prepare(table, list(parsed.rows.values()))
        speller = self._model.speller
        speller.report_cut_sources([table.where(i) for i, row in parsed.rows.items() if speller.source(row)[1]])
        if empty := [index for index, row in parsed.rows.items() if not row]:
            warn(f"{len(empty)} row(s) have no inputs, so nothing guides their text; the first is {table.where(empty[0])}.")
        return parsed.rows
