"""`graftlm.train`, `graftlm.load` and the other functions of the public API.

Importing torch takes seconds. So each function first checks what needs only its settings, its table and a model's
manifest, and then imports the modules that do the work.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from graftlm.checking.tables import open_outputs, open_texts
from graftlm.config.base import Names
from graftlm.config.judging import Judging, with_check
from graftlm.config.rules import with_schemas_read
from graftlm.config.serving import Serving
from graftlm.config.settings import Dtype, Reading, Running, TrainSettings
from graftlm.core import messages
from graftlm.core.errors import ModelError, SettingError
from graftlm.core.extras import require_extra
from graftlm.core.launch import launched
from graftlm.core.notebook import Scores
from graftlm.core.paths import Location, user_path
from graftlm.evaluation.report import OF_LIKELIHOOD, choose_metrics
from graftlm.model.spec import Spec
from graftlm.storage.folder import CARD, check_run_destination, find_model, locked, open_spec, read_manifest
from graftlm.tables.destination import Destination
from graftlm.tables.io.sources.find import check_exists
from graftlm.tables.io.writers import check_page
from graftlm.tables.table import Table
from graftlm.training.opening import open_training_table
from graftlm.training.settings import parse_settings, read_settings
from graftlm.verdict.calibration import Calibration

if TYPE_CHECKING:
    from graftlm.encoders.base import Encoder
    from graftlm.engine.frames import Verdicts
    from graftlm.generator import Generator
    from graftlm.model.verdicts import Assessor
    from graftlm.storage.models import SavedModel

E = TypeVar("E", bound="type[Encoder]")
TargetColumns = str | Sequence[str] | Mapping[str, str | None] | None


def train(
    data: Any,
    target: TargetColumns = None,
    out: Location | None = None,
    *,
    valid: Any = None,
    unpaired: Any = None,
    overwrite: bool = False,
    resume: bool = False,
    push: str | None = None,
    public: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> Generator:
    """Trains a model to write `target`, which is one column of `data` or several, and saves it to any `out`.

    `data` and `valid` are a file's path, a list of dicts, a DataFrame or a Dataset. `settings` are the flags of
    `graftlm train` and the keys of its `--set`, with underscores; `config` names a TOML file of them.

    `unpaired` holds texts without inputs, for back-translation. `resume` goes on from the checkpoint in `out`.
    `push` is a name on the Hub to upload the model as, which is private unless `public`.
    """
    with messages.quiet(quiet):
        given = read_settings(settings | {"target": target})
        folder = None if out is None else user_path(out)
        if (resume or push) and not folder:
            raise SettingError(f"{'resume' if resume else 'push'} needs out.", "Name the folder of the run.")
        if public and not push:
            raise SettingError("public is about the Hub.", "Add --push OWNER/NAME, or drop --public.")
        if folder and not launched():  # Of several processes, only the first may lock the folder.
            with locked(folder):
                check_run_destination(folder, overwrite or resume)
        table = _first_look(data, valid, given, is_new=not resume)
        from graftlm.core.distributed import init_distributed
        from graftlm.generator import Generator
        from graftlm.storage.hub import Repository
        from graftlm.training.job import RunFolder
        from graftlm.training.run import run_training

        chosen, options = parse_settings(given)
        if repository := Repository(push, private=not public) if push else None:
            repository.check()
        runtime = run_training(data, valid, unpaired, chosen, options, RunFolder(folder, overwrite, resume), table)
        if repository and folder and not init_distributed(runtime.model.device).rank:
            repository.push(runtime.model, folder / CARD)
    return Generator(runtime)


def _first_look(data: Any, valid: Any, given: Mapping[str, Any], is_new: bool = True) -> Table | None:
    """Refuses a missing file, and returns the training table if the common settings alone say how it is read.

    They do not if a run resumes or starts from a model, or has keys that only a method or a step can know. Several
    processes read it later too, when they have agreed which of them prints.
    """
    settings = TrainSettings.taken_from(others := dict(given))
    if settings.from_:
        read_manifest(find_model(settings.from_))
    check_exists(data)
    check_exists(valid)
    return open_training_table(data, settings) if is_new and not (others or settings.from_ or launched()) else None


def load(
    folder: Location,
    *,
    device: str = "auto",
    dtype: Dtype | None = None,
    quantize: str | None = None,
    engine: str = "auto",
    lm: Location | None = None,
    judge: Location | None = None,
    judge_url: str | None = None,
    threshold: float | None = None,
) -> Generator:
    """Opens a model folder, or fetches one by its name on the Hub. `dtype` is that of the LM's weights.

    `quantize` is "int8" or "int4" to round them, for speed and memory on a CPU, or "none". By default it is what
    training chose. `engine` overrules the choice of path. `lm` is the folder that the model's base LM has moved to.
    `judge`, `judge_url` and `threshold` decide the verdicts, in place of what the model stores.
    """
    judging = {"judge": judge, "judge_url": judge_url, "threshold": threshold}
    running = Running.parse({"dtype": dtype, "quantize": quantize, "engine": engine} | judging)
    read_manifest(path := find_model(folder))
    from graftlm.core.hardware import choose_device
    from graftlm.engine.backend import Runtime
    from graftlm.generator import Generator
    from graftlm.storage.models import load_model

    model = load_model(path, choose_device(device), dtype, lm=lm, quantize=running.quantize)
    return Generator(Runtime.of(model, running))


def inspect(
    data: Any, target: TargetColumns = None, *, valid: Any = None, quiet: bool = False, **settings: Any
) -> dict[str, Any]:
    """Returns what `train` would make of `data` with the same settings, as `graftlm inspect --json` prints it."""
    with messages.quiet(quiet):
        table = _first_look(data, valid, given := read_settings(settings | {"target": target}))
        from graftlm.training.inspect.report import inspect_table

        return inspect_table(data, valid, *parse_settings(given), table)


def measure(
    data: Any,
    target: str,
    output: str,
    *,
    input: Any = (),
    metric: Names | None = None,
    classifier: Any = None,
    quiet: bool = False,
    **reading: Any,
) -> dict[str, Any]:
    """Scores the texts in the column `output`, wherever they were written, against the references in `target`.

    `input` names the input columns, for the metrics that need them. It returns what `Generator.evaluate` does.
    """
    with messages.quiet(quiet):
        settings, names = _about(reading, target=target, input=input), choose_metrics(metric)
        if name := next((name for name in names if name in OF_LIKELIHOOD), None):
            raise SettingError(f"The metric {name} needs a model.", "Drop it, or use `graftlm evaluate`.")
        table = open_outputs(data, output, settings)
        from graftlm.checking.measure import measure_table

        return Scores(measure_table(table, output, names, classifier, settings))


def check(
    data: Any,
    output: str,
    *,
    model: Generator | Location | None = None,
    input: Any = (),
    ignore: Names = (),
    must_state: Names = (),
    judge: Location | None = None,
    judge_url: str | None = None,
    threshold: float | None = None,
    out: Location | None = None,
    overwrite: bool = False,
    report: Location | None = None,
    quiet: bool = False,
    **reading: Any,
) -> Verdicts:
    """Returns the verdict on each text in the column `output`, as `graftlm check --json` prints it.

    With a `model`, the inputs and what must be stated are that model's. `out` is a table to write with the verdicts,
    which replaces an unrelated file only with `overwrite`, and `report` a web page.
    """
    with messages.quiet(quiet):
        settings = _about(reading, target=output, input=input, ignore=ignore, must_state=must_state)
        if page := None if report is None else user_path(report):
            check_page(page)
        judging = Judging.parse({"judge": judge, "judge_url": judge_url, "threshold": threshold})
        table = open_texts(data, _spec(found := _found(model)), settings)
        destination = None if out is None else Destination(table, user_path(out), overwrite)
        from graftlm.checking.check import check_table
        from graftlm.engine.frames import Verdicts

        assessor = _assessor(_opened(found), judging) if found else None
        return Verdicts(check_table(table, assessor, settings, judging, destination, page)).of(data, output)


def calibrate(
    data: Any,
    output: str,
    label: str,
    *,
    model: Generator | Location | None = None,
    risk: float = 0.05,
    input: Any = (),
    ignore: Names = (),
    must_state: Names = (),
    judge: Location | None = None,
    judge_url: str | None = None,
    quiet: bool = False,
    **reading: Any,
) -> dict[str, Any]:
    """Finds the lowest threshold at which, with 90% confidence, at most `risk` of the passed texts are wrong.

    The column `label` marks the texts in `output` as right or wrong. A `model` that is a folder stores the threshold,
    and a `Generator` uses and saves it from then on. It returns what `graftlm calibrate --json` prints.
    """
    with messages.quiet(quiet):
        settings = _about(reading, target=output, input=input, ignore=ignore, must_state=must_state)
        judging = Judging.parse({"judge": judge, "judge_url": judge_url})
        found = _found(model)
        if isinstance(model, str) and found != user_path(model):
            raise ModelError(f"{model} is on the Hub, so it cannot store a threshold.", "Download it to a folder.")
        if isinstance(risk, bool) or not isinstance(risk, int | float) or not 0 < risk < 1:
            raise SettingError(
                f"The risk cannot be {risk!r}.", "--risk is a share between 0 and 1, such as 0.05 for 5%."
            )
        table = open_texts(data, _spec(found), settings, label)
        from graftlm.checking.calibrate import calibrate_table

        if found is None:
            return calibrate_table(table, label, risk, None, settings, judging, None)
        opened = _opened(found)
        return calibrate_table(
            table, label, risk, _assessor(opened, judging), settings, judging, partial(_keep, opened)
        )


def _about(reading: Mapping[str, Any], **columns: Any) -> TrainSettings:
    """Joins the settings that read a table with the roles of its columns."""
    return TrainSettings.parse(Reading.parse(reading).explicit() | columns)


def _found(model: Generator | Location | None) -> Generator | Path | None:
    return find_model(model) if isinstance(model, str | os.PathLike) else model


def _spec(model: Generator | Path | None) -> Spec | None:
    if model is None:
        return None
    return open_spec(model) if isinstance(model, Path) else model._model.spec


def _opened(model: Generator | Path) -> Generator | SavedModel:
    from graftlm.storage.models import SavedModel

    return SavedModel.open(model) if isinstance(model, Path) else model


def _assessor(model: Generator | SavedModel, judging: Judging) -> Assessor:
    from graftlm.core.hardware import choose_device
    from graftlm.storage.models import SavedModel

    if isinstance(model, SavedModel):
        return model.assessor(judging, choose_device("auto"))
    assessor = model._runtime.assessor(model._model.spec.decoding)
    return replace(assessor, judging=assessor.judging.overridden(dict(judging)))


def _keep(model: Generator | SavedModel, target: str, calibration: Calibration) -> None:
    from graftlm.storage.models import SavedModel

    if isinstance(model, SavedModel):
        return model.save_calibration(target, calibration)
    spec = model._model.spec
    model._model.spec = spec.replace(calibrations=spec.calibrations | {target: calibration})


def generate_shards(
    model: Location,
    data: Any,
    *,
    out: Location,
    workers: int,
    only_missing: bool = False,
    resume: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> dict[str, int]:
    """Generates for Parquet shards on Ray, with the model folder loaded in each worker, and writes shards to `out`.

    `data` and `out` are paths or addresses in an object store. It returns the counts `rows`, `texts` and `review`.
    """
    require_extra("ray", "ray", "--workers")
    from graftlm.cluster.job import ShardJob, run_job
    from graftlm.storage.models import SavedModel

    settings = with_check(settings)
    running, reading = Running.taken_from(settings), Reading.taken_from(settings)
    with messages.quiet(quiet):
        stored = SavedModel.open(find_model(model))
        decoding = stored.spec.decoding.overridden(with_schemas_read(settings))
        return run_job(ShardJob(stored, decoding, running, reading, only_missing), data, out, workers, resume)


def check_shards(
    data: Any,
    output: str,
    *,
    model: Location,
    out: Location,
    workers: int,
    must_state: Names = (),
    resume: bool = False,
    quiet: bool = False,
    **reading: Any,
) -> dict[str, int]:
    """Checks the texts in Parquet shards on Ray, as `generate_shards` writes them. The model makes all judge alike."""
    require_extra("ray", "ray", "--workers")
    from graftlm.cluster.job import ShardJob, run_job
    from graftlm.storage.models import SavedModel

    running = Running.parse(dict(Judging.taken_from(reading)))
    settings = _about(reading, target=output, must_state=must_state)
    with messages.quiet(quiet):
        job = ShardJob(SavedModel.open(find_model(model)), settings, running, Reading.parse(reading))
        return run_job(job, data, out, workers, resume)


def compare(
    data: Any,
    target: TargetColumns = None,
    *,
    test: Any,
    out: Location,
    method: Names,
    lm: Names | None = None,
    seeds: Sequence[int] | str | None = None,
    rows: Sequence[int] | str | None = None,
    valid: Any = None,
    metric: Names | None = None,
    classifier: Any = None,
    quiet: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Trains each method on the same rows and budget, and scores it on `test` beside two floors.

    A method is NAME or NAME:KEY=VALUE,KEY=VALUE. It writes its tables and page to `out`, and returns results.json's
    object. A run that `out` already holds is not repeated, and one that fails has an `error`.
    """
    names = choose_metrics(metric)
    for table in (data, valid, test):
        check_exists(table)
    from graftlm.research.compare.plan import Axes
    from graftlm.research.compare.run import run_comparison

    axes = Axes.parse(method, lm, seeds, rows)
    with messages.quiet(quiet):
        args = settings | {"target": target}
        return run_comparison((data, valid, test), args, axes, names, classifier, user_path(out))


def serve(*folders: Location, quiet: bool = False, **settings: Any) -> None:
    """Serves model folders over HTTP, until Ctrl-C or SIGTERM. `settings` are the flags of `graftlm serve`."""
    running, serving = Running.taken_from(settings), Serving.parse(settings)
    for folder in () if serving.watch else folders:
        read_manifest(find_model(folder))
    from graftlm.server.server import run_server

    with messages.quiet(quiet):
        run_server(folders, serving, running)


def register_encoder(kind: str) -> Callable[[E], E]:
    """A class decorator that makes an `Encoder` the input kind `kind`."""
    from graftlm.encoders.base import Encoder, encoders

    def register(encoder: E) -> E:
        if not (isinstance(encoder, type) and issubclass(encoder, Encoder)):
            raise SettingError(f"The kind {kind!r} is no Encoder.", "Make it a subclass of graftlm.Encoder.")
        if kind in encoders.items and encoders[kind].__module__.startswith("graftlm."):
            raise SettingError(f"The kind {kind!r} is built in.", "Give yours another name.")
        encoders.register(kind)(encoder)
        return encoder

    return register
