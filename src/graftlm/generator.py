"""The object that users hold."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, overload

from graftlm.config.base import Names
from graftlm.config.exporting import Exporting
from graftlm.config.judging import Judging, with_check
from graftlm.config.rules import with_schemas_read
from graftlm.config.settings import Decoding, Reading
from graftlm.core import messages
from graftlm.core.cells import Inputs
from graftlm.core.distributed import ALONE, init_distributed
from graftlm.core.errors import DataError, GraftError, SettingError
from graftlm.core.messages import note, quiet, warn
from graftlm.core.notebook import Scores
from graftlm.core.paths import Location, user_path
from graftlm.core.result import Result, note_pass_means
from graftlm.engine.backend import Runtime
from graftlm.engine.frames import Results
from graftlm.engine.generate import stream
from graftlm.engine.rows import read_rows
from graftlm.engine.score import score_texts
from graftlm.engine.table_job import NewColumns, generate_table
from graftlm.model.new_rows import is_row, open_rows
from graftlm.storage.models import save_model
from graftlm.tables.io.writers import check_page, check_writable

OneRow = Mapping[str, Any]


class Generator:
    """A trained model. Get one from `graftlm.train` or `graftlm.load`.

    Where a method takes rows, it takes a list of dicts, a file's path, a DataFrame or a Dataset. Its keyword
    arguments are the decoding and reading settings, and `quiet=True` hides progress. With `distributed=True`, the
    processes of `torchrun` or `accelerate launch` share the rows of `generate` and `evaluate`. Each gets all results.
    Those two also take `judge`, `judge_url` and `threshold`, over what `load` was given.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._model = runtime, runtime.model

    @property
    def target(self) -> str:
        """The column that the model writes, or the first of several."""
        return self._model.spec.target

    @property
    def targets(self) -> dict[str, str]:
        """The kind of each column that the model writes."""
        return {field.name: field.kind for field in self._model.spec.fields}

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
    def generate(self, rows: OneRow, **settings: Any) -> Result: ...  # type: ignore[overload-overlap]
    @overload
    def generate(self, rows: Any, **settings: Any) -> Results: ...
    def generate(
        self,
        rows: Any,
        *,
        out: Location | None = None,
        only_missing: bool = False,
        resume: bool = False,
        overwrite: bool = False,
        **settings: Any,
    ) -> Result | Results:
        """Returns a result for one row, given as a dict, or a list of results for many, in order.

        `out` names a file for the table with the new text. `only_missing` keeps filled targets, and writes the rest.
        `resume` keeps the texts that an interrupted run for `out` had generated. `overwrite` lets `out` replace an
        unrelated file.
        """
        results = Results()
        results.extend(self._generate_iter(rows, out, only_missing, resume, overwrite, results, **settings))
        return results[0] if is_row(rows) else results

    def _generate_iter(
        self,
        rows: Any,
        out: Location | None,
        only_missing: bool,
        resume: bool,
        overwrite: bool,
        kept: Results | None = None,
        /,
        **settings: Any,
    ) -> Iterator[Result]:
        """Yields `generate`'s results as they come, so that the command need not hold those of a large table."""
        if resume and out is None:
            raise SettingError("resume needs out, beside which a job keeps its texts.")
        finish_reasons, meanings, settings = Counter[str](), dict[str | None, None](), with_check(settings)
        with self._working(settings) as runtime:
            reading, decoding = self._settings(settings)
            if out is not None:
                runtime.distributed.on_main_process(partial(check_writable, out := user_path(out)))
            elif isinstance(rows, list | tuple) and not rows:
                return
            table, broken = open_rows(self._model.spec, rows, reading, decoding), 0
            if kept is not None:
                kept._origin = rows, NewColumns(table, self._model.spec, decoding, only_missing)
            for result in generate_table(runtime, table, reading, decoding, out, only_missing, resume, None, overwrite):
                finish_reasons[result.finish_reason] += 1
                broken += any(candidate._broken for candidate in result.candidates)
                meanings |= dict.fromkeys(candidate.pass_means for candidate in result.candidates)
                yield result
            note_pass_means(meanings if decoding.check else ())
            if broken:
                warn(f"For {broken} row(s), no text was found that obeys the rules. Their verdict is review.")
            if cut := finish_reasons["length"]:
                note(f"{cut} text(s) reached the length limit: {decoding.max_new_tokens} tokens, or the LM's context.")
        if is_row(rows) and not finish_reasons:
            raise SettingError("The row was skipped, so there is no result.", "Drop only_missing and skip_broken.")

    @overload
    def stream(self, row: OneRow, *, fields: Literal[True], **settings: Any) -> Iterator[tuple[str, str]]: ...
    @overload
    def stream(self, row: OneRow, **settings: Any) -> Iterator[str]: ...
    def stream(self, row: OneRow, *, fields: bool = False, **settings: Any) -> Iterator[Any]:
        """Yields pieces of text as they are generated. They join to the text that `generate` returns.

        With `fields`, it yields the pieces of every target, each as a pair of the target's name and the piece.
        """
        with quiet(silent := settings.pop("quiet", False)):
            reading, decoding = self._settings(settings)
            if settings.get("check"):  # A model that trims by default gives its text in one piece.
                raise SettingError("check chooses among whole texts, so it cannot stream.", "Drop one of the two.")
            if not is_row(row) or decoding.n > 1:
                raise SettingError("Streaming writes one text for one row.", "Leave it out for more.")
            pieces = stream(self._runtime, self._every_row(row, reading, decoding)[0], decoding, silent)
        return pieces if fields else (piece for name, piece in pieces if name == self.target)

    @overload
    def score(self, rows: OneRow, texts: str, **settings: Any) -> Result: ...
    @overload
    def score(self, rows: Any, texts: Sequence[str], **settings: Any) -> list[Result]: ...
    def score(self, rows: Any, texts: str | Sequence[str], **settings: Any) -> Result | list[Result]:
        """Returns how likely each text is as the whole target of its row. One row may be given many texts."""
        with quiet(settings.pop("quiet", False)):
            inputs = self._every_row(rows, Reading.parse(settings))
            many = [texts] if isinstance(texts, str) else list(texts)
            if not all(isinstance(text, str) for text in many):
                raise DataError("score takes each text as a string.")
            if not is_row(rows) and len(inputs) != len(many):
                raise DataError(f"score got {len(inputs)} rows and {len(many)} texts.", "Give one text for each row.")
            results = score_texts(self._runtime, inputs, [many] if is_row(rows) else [[text] for text in many])
        return results[0] if isinstance(texts, str) and is_row(rows) else Results(results)

    def evaluate(
        self,
        data: Any,
        *,
        target: Names | None = None,
        metric: Names | None = None,
        classifier: Any = None,
        report: Location | None = None,
        **settings: Any,
    ) -> dict[str, Any]:
        """Returns the object that `graftlm evaluate --json` prints. `target` names the columns of the references.

        `classifier` judges the metric `accuracy`: a table of real texts with their labels, or a model's name.
        `report` names an HTML file to write.
        """
        from graftlm.evaluation.evaluate import evaluate_table
        from graftlm.evaluation.pages.evaluation import evaluation_page
        from graftlm.evaluation.pages.render import write_page
        from graftlm.evaluation.report import choose_metrics

        with self._working(settings) as runtime:
            if report is not None:
                runtime.distributed.on_main_process(partial(check_page, report := user_path(report)))
            names, (reading, decoding) = choose_metrics(metric), self._settings(settings)
            columns = [target] if isinstance(target, str) else list(target or self.targets)
            examples, scores = evaluate_table(runtime, data, columns, names, classifier, reading, decoding)
            for message in scores["warnings"]:
                warn(message)
            try:
                if report is not None and not runtime.distributed.rank:
                    write_page(Path(report), evaluation_page(replace(runtime, distributed=ALONE), examples, scores))
            except GraftError as error:  # The scores took long, and are still good.
                warn(f"The report was not written. {error}")
        return Scores(scores)

    def save(self, out: Location, *, overwrite: bool = False, self_contained: bool | None = None) -> None:
        """Writes a model folder. With `self_contained`, it holds the frozen pretrained weights and the checkers."""
        whole = self._model.self_contained if self_contained is None else self_contained
        save_model(self._model, user_path(out), overwrite, whole)

    def export(
        self, out: Location, *, data: Any = None, valid: Any = None, quiet: bool = False, **settings: Any
    ) -> dict[str, Any]:
        """Writes a folder: `format` is "transformers", "gguf" with `bits` 16 or 8, or "graftlm" for offline use.

        For another engine, a model with learned vectors is first tuned without them, on `data` or else on its training
        table. It returns the `warnings` about what the engine does not do, and after such a tuning the scores on
        `validation` rows.
        """
        from graftlm.storage.export import check_export, export_model
        from graftlm.training.for_export import tuned_without_vectors

        model, folder, exporting, report = self._model, user_path(out), Exporting.parse(settings), dict[str, Any]()
        with messages.quiet(quiet):
            check_export(model, folder, exporting, as_text=True)
            if model.columns.projecting and exporting.format != "graftlm":
                model, report["validation"] = tuned_without_vectors(model, data, valid, exporting.steps)
            elif data is not None or valid is not None or exporting.steps:
                note("The export needs no tuning, so it reads no table.")
            return {"warnings": export_model(model, folder, exporting)} | report

    def push_to_hub(self, name: str, *, private: bool = True, token: str | None = None, quiet: bool = False) -> str:
        """Uploads the model and its card as OWNER/NAME on the Hugging Face Hub, and returns its address."""
        from graftlm.storage.hub import Repository

        with messages.quiet(quiet):
            return Repository(name, private, token).push(self._model)

    def explain(self, **settings: Any) -> str:
        """Says which path decodes, and why it is not a faster one."""
        self._settings(settings)  # They are checked, although every search runs on the same path.
        model, path = self._model, self._runtime.backend.explain()
        reason = model.record.get("why_rounded") if model.lm.quantize == model.spec.quantize else None
        form = f"in {model.lm.quantize}" if model.lm.quantize else "unrounded"
        return f"{path}. The LM is {form}: {reason}" if reason else path

    @contextmanager
    def _working(self, settings: dict[str, Any]) -> Iterator[Runtime]:
        """Takes `quiet`, `distributed` and the judging out of the settings, and yields the runtime they ask for."""
        judging = self._runtime.judging.overridden({name: settings.pop(name, None) for name in Judging.model_fields})
        distributed = init_distributed(self._model.device) if settings.pop("distributed", False) else ALONE
        with quiet(settings.pop("quiet", False)), distributed.running(self._model.device):
            yield replace(self._runtime, distributed=distributed, judging=judging)

    def _settings(self, settings: dict[str, Any]) -> tuple[Reading, Decoding]:
        return Reading.taken_from(settings), self._model.spec.decoding.overridden(with_schemas_read(settings))

    def _every_row(self, data: Any, reading: Reading, decoding: Decoding | None = None) -> list[Inputs]:
        if isinstance(data, list | tuple) and not data:
            return []
        if reading.skip_broken:
            raise SettingError("skip_broken works in train, generate and evaluate.", "Here, mend or remove those rows.")
        table = open_rows(self._model.spec, data, reading, decoding)
        return list(read_rows(self._runtime, table, reading, settings=decoding)[1])
