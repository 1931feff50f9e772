"""What each worker does: it opens the model once, and then turns pieces of the table into pieces of the output."""

import json
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa

from graftlm.checking.check import check_table
from graftlm.cluster.pieces import Output, Piece, folder_of
from graftlm.config.settings import Decoding, Reading, Running, TrainSettings
from graftlm.core.cells import digest_of
from graftlm.core.errors import GraftError, first_line
from graftlm.core.hardware import choose_device
from graftlm.core.messages import Listener, reporting_to
from graftlm.core.paths import cache_folder
from graftlm.core.result import Assessment
from graftlm.engine.backend import Runtime
from graftlm.engine.rows import open_rows
from graftlm.engine.table_job import NewColumns, generate_table, verdict_columns
from graftlm.model.spec import Spec
from graftlm.model.verdicts import Assessor
from graftlm.storage.folder import MANIFEST
from graftlm.storage.models import SavedModel, load_model
from graftlm.tables.shaping import open_table
from graftlm.tables.table import Shard, Table
from graftlm.tables.values.plain import plain


@dataclass(frozen=True)
class Generate:
    decoding: Decoding
    only_missing: bool
    running: Running

    @property
    def is_checked(self) -> bool:
        return self.decoding.check


@dataclass(frozen=True)
class Check:
    settings: TrainSettings  # Its target is the column with the texts.
    running: Running
    is_checked = True


@dataclass(frozen=True)
class Job:
    task: Generate | Check
    reading: Reading
    spec: Spec
    folder: Path
    files: Any  # With several machines: Ray's reference to the model's files.
    output: Output


class _Warnings(Listener):
    def __init__(self) -> None:
        self.messages: list[str] = []

    def warn(self, message: str) -> None:
        self.messages.append(message)


class Worker:
    def __init__(self, job: Job) -> None:
        self.job = job

    def __call__(self, piece: Piece) -> dict[str, Any]:
        """A mistake in the data is returned, since Ray would wrap it in a traceback."""
        outcome: dict[str, Any] = {"rows": piece.rows, "texts": 0, "review": 0, "pass_means": set(), "error": None}
        with reporting_to(warnings := _Warnings()):
            try:
                arrow = piece.read()
                table, task = self._table(piece, arrow), self.job.task
                work = self._generate if isinstance(task, Generate) else self._check
                columns, verdicts = work(task, table, piece)  # type: ignore[arg-type]
                self.job.output.write(piece, _extended(arrow, table, columns))
                outcome |= {"texts": len(verdicts), "review": sum(bool(each and each.problems) for each in verdicts)}
                outcome["pass_means"] = {each.pass_means for each in verdicts if each}
            except GraftError as error:
                outcome["error"] = str(error)
        return outcome | {"warnings": warnings.messages}

    def _table(self, piece: Piece, arrow: pa.Table) -> Table:
        """Messages name a row by its shard, and by its number there."""
        name, folder = str(piece.shard), folder_of(piece.shard)
        table = open_table(
            arrow, self.job.reading, [column.name for column in self.job.spec.columns], self.job.spec.recipe
        )
        for each in filter(None, (table, table.source)):
            each.name, each.folder, each.shards = name, folder, [Shard(-piece.start, name, folder)]
        return table

    @cached_property
    def _folder(self) -> Path:
        import ray

        return unpack(ray.get(self.job.files)) if self.job.files else self.job.folder

    @cached_property
    def _runtime(self) -> Runtime:
        running = self.job.task.running
        return Runtime.of(
            load_model(self._folder, choose_device(running.device), running.dtype, lm=running.lm), running
        )

    @cached_property
    def _assessor(self) -> Assessor:
        running = self.job.task.running
        return SavedModel.open(self._folder).assessor(running.judging, choose_device(running.device))

    def _generate(self, task: Generate, table: Table, piece: Piece) -> tuple[Mapping[str, list], list]:
        model, reading, decoding, first = self._runtime.model, self.job.reading, task.decoding, piece.first_row
        table = open_rows(model, table, reading, *model.quoted(decoding))
        results = list(generate_table(self._runtime, table, reading, decoding, None, task.only_missing, False, first))
        columns = NewColumns(table, model.spec, decoding, task.only_missing, first).in_file(results)
        return columns, [result.assessment for result in results]

    def _check(self, task: Check, table: Table, piece: Piece) -> tuple[Mapping[str, list], list]:
        rows = check_table(table, self._assessor, task.settings, task.running.judging)
        found, output = {row["row"]: Assessment.from_json(row) for row in rows}, table.find(task.settings.targets[0])
        return verdict_columns(table, output, found), list(found.values())


def _extended(arrow: pa.Table, table: Table, columns: Mapping[str, Any]) -> pa.Table:
    """Every piece must give a column the same type, so that never follows from its cells."""
    own = (table.source or table).columns
    for name, cells in columns.items():
        if name not in own:
            kind = pa.float64() if getattr(cells, "has_numbers", False) else pa.string()
            arrow = arrow.append_column(name, _array(name, cells, kind))
        else:
            field = arrow.field(place := own.index(name))
            kind = pa.string() if pa.types.is_null(field.type) else field.type
            arrow = arrow.set_column(place, field.with_type(kind).with_nullable(True), _array(name, cells, kind))
    return arrow


def _array(name: str, cells: list[Any], kind: pa.DataType) -> pa.Array:
    cells = list(map(plain, cells))
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        cells = [cell if isinstance(cell, str | None) else json.dumps(cell, ensure_ascii=False) for cell in cells]
    try:
        return pa.array(cells).cast(kind)
    except (pa.ArrowException, OverflowError) as error:
        advice = "Drop --only-missing, so that it gets a new column."
        raise GraftError(f"The column {name!r} cannot hold what was written: {first_line(error)}. {advice}") from None


def pack(folder: Path, parts: Path) -> dict[str, bytes]:
    paths = [folder / MANIFEST, *(path for path in parts.rglob("*") if path.is_file())]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def unpack(files: Mapping[str, bytes]) -> Path:
    """Returns a folder in the cache, which all workers on this machine and all later jobs with the model share."""
    folder = cache_folder() / "models" / digest_of(files[MANIFEST])  # It changes with a save, and with a calibration.
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        made = Path(tempfile.mkdtemp(dir=folder.parent))
        for name, content in files.items():
            (made / name).parent.mkdir(parents=True, exist_ok=True)
            (made / name).write_bytes(content)
        with suppress(OSError):  # Another worker was quicker.
            made.rename(folder)
        shutil.rmtree(made, ignore_errors=True)
    return folder
