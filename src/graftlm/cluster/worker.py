"""What each worker does: it opens the model once, and then turns pieces of the table into pieces of the output."""

import json
import shutil
import tempfile
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa

from graftlm.checking.check import check_table
from graftlm.checking.tables import open_texts
from graftlm.cluster.pieces import Piece, PieceStore
from graftlm.config.settings import Decoding, Reading, Running, TrainSettings
from graftlm.core.cells import digest_of
from graftlm.core.errors import GraftError, OutputError, reworded
from graftlm.core.hardware import choose_device
from graftlm.core.messages import Listener, reporting_to
from graftlm.core.paths import cache_folder
from graftlm.core.result import Assessment
from graftlm.engine.backend import Runtime
from graftlm.engine.table_job import NewColumns, generate_table, verdict_columns
from graftlm.model.new_rows import check_rows
from graftlm.model.verdicts import Assessor
from graftlm.storage.folder import MANIFEST
from graftlm.storage.models import SavedModel, load_model
from graftlm.tables.shaping import open_table
from graftlm.tables.table import Shard, Table
from graftlm.tables.values.plain import plain


@dataclass(frozen=True)
class ShardJob:
    model: SavedModel
    task: Decoding | TrainSettings  # How to write texts, or else how to check those in the settings' target.
    running: Running
    reading: Reading
    only_missing: bool = False


@dataclass
class Outcome(Listener):
    """What became of a piece. A mistake in the data is part of it, since Ray would wrap that in a traceback."""

    rows: int
    verdicts: Counter[str] = field(default_factory=Counter)  # The numbers of `texts`, and of those to `review`.
    pass_means: set[str | None] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)
    error: GraftError | None = None

    def warn(self, message: str) -> None:
        self.warnings.append(message)


class ShardWorker:
    def __init__(self, job: ShardJob, store: PieceStore, files: Any = None) -> None:
        """With several machines, `files` is Ray's reference to the model's files."""
        self.job, self.store, self.files = job, store, files

    def work(self, piece: Piece) -> Outcome:
        with reporting_to(outcome := Outcome(piece.rows)):
            try:
                table, task = self._table(piece, arrow := piece.read()), self.job.task
                if isinstance(task, Decoding):
                    columns, verdicts = self._generate(task, table, piece.first_row)
                else:
                    columns, verdicts = self._check(task, table)
                self.store.write(piece, _extended(arrow, table, columns))
                outcome.verdicts.update(texts=len(verdicts), review=sum(bool(v and v.problems) for v in verdicts))
                outcome.pass_means = {each.pass_means for each in verdicts if each}
            except GraftError as error:
                outcome.error = error
        return outcome

    def _table(self, piece: Piece, arrow: pa.Table) -> Table:
        """Messages name a row by its shard, and by its number there. Paths are relative to a shard on a disk."""
        name, spec = str(piece.shard), self.job.model.spec
        folder = Path() if piece.shard.scheme else Path(piece.shard.path).parent
        table = open_table(arrow, self.job.reading, [column.name for column in spec.columns], spec.recipe)
        for each in filter(None, (table, table.source)):
            each.name, each.folder, each.shards = name, folder, [Shard(-piece.start, name, folder)]
        return table

    @cached_property
    def _folder(self) -> Path:
        import ray

        return _unpack(ray.get(self.files)) if self.files else self.job.model.folder

    @cached_property
    def _runtime(self) -> Runtime:
        running = self.job.running
        model = load_model(
            self._folder, choose_device(running.device), running.dtype, None, running.lm, running.quantize
        )
        return Runtime.of(model, running)

    @cached_property
    def _assessor(self) -> Assessor:
        return SavedModel.open(self._folder).assessor(self.job.running.judging, choose_device(self.job.running.device))

    def _generate(self, decoding: Decoding, table: Table, first: int) -> tuple[Mapping[str, list], list]:
        model, reading, only_missing = self._runtime.model, self.job.reading, self.job.only_missing
        check_rows(model.spec, table, model.quoted(decoding))
        results = list(generate_table(self._runtime, table, reading, decoding, None, only_missing, False, first))
        columns = NewColumns(table, model.spec, decoding, only_missing, first).in_file(results)
        return columns, [result.assessment for result in results]

    def _check(self, settings: TrainSettings, table: Table) -> tuple[Mapping[str, list], list]:
        rows = check_table(
            open_texts(table, self._assessor.spec, settings), self._assessor, settings, self.job.running.judging
        )
        found = {row["row"]: Assessment.from_json(row) for row in rows}
        return verdict_columns(table, table.find(settings.targets[0]), found), list(found.values())


def _extended(arrow: pa.Table, table: Table, columns: Mapping[str, Any]) -> pa.Table:
    """Every piece must give a column the same type, so that never follows from its cells."""
    own = (table.source or table).columns
    for name, cells in columns.items():
        if name not in own:
            kind = pa.float64() if getattr(cells, "has_numbers", False) else pa.string()
            arrow = arrow.append_column(name, _array(name, cells, kind))
        else:
            old = arrow.field(place := own.index(name))
            kind = pa.string() if pa.types.is_null(old.type) else old.type
            arrow = arrow.set_column(place, old.with_type(kind).with_nullable(True), _array(name, cells, kind))
    return arrow


def _array(name: str, cells: list[Any], kind: pa.DataType) -> pa.Array:
    cells = list(map(plain, cells))
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        cells = [cell if isinstance(cell, str | None) else json.dumps(cell, ensure_ascii=False) for cell in cells]
    fault, fix = f"The column {name!r} cannot hold what was written", "Drop --only-missing, so that it gets a new one."
    with reworded(OutputError, fault, fix, pa.ArrowException, OverflowError):
        return pa.array(cells).cast(kind)


def pack(model: SavedModel) -> dict[str, bytes]:
    paths = [model.folder / MANIFEST, *(path for path in model.parts.rglob("*") if path.is_file())]
    return {path.relative_to(model.folder).as_posix(): path.read_bytes() for path in paths}


def _unpack(files: Mapping[str, bytes]) -> Path:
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
