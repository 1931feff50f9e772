"""Runs a job's pieces on a pool of Ray Data's actors. Ray starts a dead worker again, and gives it its piece again."""

import logging
import math
import os
import pickle
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

from graftlm.cluster.pieces import Output, Piece, Place, divide, find_shards
from graftlm.cluster.worker import Check, Generate, Job, Worker, pack
from graftlm.config.released import as_released
from graftlm.config.settings import Reading
from graftlm.core.cells import fingerprint
from graftlm.core.errors import GraftError, first_line
from graftlm.core.messages import note, progress, warn
from graftlm.core.paths import user_path
from graftlm.core.result import note_pass_means
from graftlm.storage.models import SavedModel
from graftlm.verdict.judges.choice import DEFAULT_JUDGES
from graftlm.verdict.judges.panel import Panel

SHOWN_WARNINGS, RETRIES = 10, 5
READING = {"media", "download", "skip_broken", "as_is"}  # The other settings are about text files, or pick rows.


def run_job(
    task: Generate | Check, model: SavedModel, data: Any, out: Any, reading: Reading, workers: int, resume: bool
) -> dict[str, int]:
    """Returns the number of `rows`, and of this run's `texts` and those of them to `review`."""
    if not isinstance(workers, int) or workers < 1:
        raise GraftError(f"--workers takes a whole number from 1, and not {workers!r}.")
    if other := min(reading.model_dump(exclude_defaults=True).keys() - READING, default=None):
        raise GraftError(f"Workers read whole Parquet files, so --{other} cannot be used. Drop it, or --workers.")
    if "shop" in model.spec.recipe.layouts:
        raise GraftError("A shop's export has a product in several rows, which workers would part. Drop --workers.")
    pieces, output = divide(find_shards(data), identity(task, model, reading)), Output(Place.of(out))
    folders = {"lm": task.running.lm, "judge": None if task.running.judge_url else task.running.judge}
    found = {key: user_path(name).absolute() for key, name in folders.items() if name and user_path(name).is_dir()}
    task = replace(task, running=task.running.replace(**found))  # A worker has another working folder.
    done = output.begin(resume)
    if len(missing := [piece for piece in pieces if piece.key not in done]) < len(pieces):
        note(f"Resuming: {len(pieces) - len(missing)} of {len(pieces)} pieces are already written.")
    elif done:
        warn(f"The model, the settings or the shards have changed, so the pieces in {output.folder} are written anew.")
    try:
        job = Job(task, reading, model.spec, model.folder.absolute(), None, output)
        counts = _run(job, model, missing, workers) if missing else Counter()
    except GraftError as error:
        kept = f" The finished pieces are in {output.folder}, and --resume keeps them." * output.abandon()
        raise GraftError(f"{error}{kept}") from error
    output.finish(pieces)
    rows = sum(piece.rows for piece in pieces)
    review = f" {counts['review']} of the {counts['texts']} texts of this run need review." * bool(counts["review"])
    note(f"Wrote {rows} rows to {output.folder}, in {len(pieces)} file(s).{review}")
    return {"rows": rows, "texts": counts["texts"], "review": counts["review"]}


def identity(task: Generate | Check, model: SavedModel, reading: Reading) -> str:
    """Pieces are stored under this digest, so neither a newer setting nor a moved folder may change it."""
    # A checked piece holds verdicts, so one from before they had scores, or from another judge, is of no use.
    judges = [repr(Panel(model.spec.judges, task.running.judging).names())] if task.is_checked else []
    calibrations = model.spec.calibrations if task.is_checked else {}
    task = replace(task, running=task.running.replace(lm=None))
    task = replace(task, **as_released(vars(task), 5))
    spec = as_released(model.spec.replace(judges=DEFAULT_JUDGES, calibrations=calibrations), 5)
    read_as = as_released(reading.replace(skip_broken=False), 5)  # A job that a broken row ended may resume with that.
    return fingerprint([model.manifest["sha256"], spec.model_dump_json(), repr(task), repr(read_as), *judges])


def _run(job: Job, model: SavedModel, pieces: Sequence[Piece], workers: int) -> Counter[str]:
    counts, warnings, meanings = Counter[str](), set[str](), set[str]()
    with _connected() as ray, progress("Working", sum(piece.rows for piece in pieces)) as advance:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        if len(nodes) > 1:
            job = replace(job, files=ray.put(pack(model.folder, model.parts)))
        with closing(_outcomes(job, pieces, min(workers, len(pieces)), nodes)) as outcomes:  # type: ignore[type-var]
            for outcome in outcomes:
                if outcome["error"]:
                    raise GraftError(outcome["error"])
                for warning in (each for each in outcome["warnings"] if each not in warnings):
                    warnings.add(warning)
                    if len(warnings) <= SHOWN_WARNINGS:
                        warn(warning)
                counts.update({key: outcome[key] for key in ("texts", "review")})
                meanings |= outcome["pass_means"]
                advance(outcome["rows"])
    if len(warnings) > SHOWN_WARNINGS:
        warn(f"{len(warnings) - SHOWN_WARNINGS} more warnings came from the workers.")
    note_pass_means(sorted(meanings))
    return counts


class _Actor(Worker):
    """Ray Data's rows are plain values, so a piece and its outcome travel as bytes."""

    is_new = True

    def __call__(self, row: Any) -> dict[str, Any]:
        import ray

        piece, is_first, self.is_new = pickle.loads(row["piece"]), self.is_new, False
        was_killed = is_first and ray.get_runtime_context().was_current_actor_reconstructed
        if was_killed and self.job.output.count_retry(piece) > RETRIES:  # Ray would go on for ever.
            message = f"Workers died {RETRIES} times at {piece.shard}, row {piece.start + 1} or later."
            return {"outcome": pickle.dumps({"error": f"{message} They may lack memory, so lower --workers."})}
        return {"outcome": pickle.dumps(super().__call__(piece))}


def _outcomes(job: Job, pieces: Sequence[Piece], workers: int, nodes: list[dict]) -> Iterator[dict[str, Any]]:
    import ray.data

    rows = [{"piece": pickle.dumps(piece)} for piece in pieces]
    dataset = ray.data.from_items(rows, override_num_blocks=len(rows))
    dataset.context.enable_progress_bars = False
    # A worker takes one piece at a time, so that none waits behind a slow one at the end.
    pool = ray.data.ActorPoolStrategy(size=workers, max_tasks_in_flight_per_actor=1)
    options = _resources(job, workers, nodes)
    try:
        for batch in dataset.map(_Actor, fn_constructor_args=[job], compute=pool, **options).iter_batches(
            batch_size=None, prefetch_batches=0, batch_format="pyarrow"
        ):
            yield from map(pickle.loads, batch["outcome"].to_pylist())
    except ray.exceptions.RayError as error:
        reason = first_line(getattr(error, "cause", None) or error).rstrip(".")
        advice = "Every machine needs this version of graftlm, and memory for its workers' models."
        raise GraftError(f"A worker failed: {reason}. {advice}") from error


def _resources(job: Job, workers: int, nodes: list[dict]) -> dict[str, Any]:
    """Each worker gets a GPU if there are enough, and as many cores as leave room for all the others."""
    wants_gpu = job.task.running.device != "cpu"
    gpus = int(wants_gpu and sum(node.get("GPU", 0) for node in nodes) >= workers)

    def places(cores: int) -> float:
        return sum(min(node.get("CPU", 0) // cores, node.get("GPU", 0) if gpus else math.inf) for node in nodes)

    if places(1) < workers:
        raise GraftError(f"Ray has {places(1):.0f} cores for {workers} workers. Lower --workers, or add machines.")
    most = int(max(node.get("CPU", 0) for node in nodes))
    return {"num_gpus": gpus, "num_cpus": max(cores for cores in range(1, most + 1) if places(cores) >= workers)}


@contextmanager
def _connected() -> Iterator[Any]:
    """Yields Ray, on the caller's connection, or on the cluster in RAY_ADDRESS, or else started here for the job."""
    if not (address := os.environ.get("RAY_ADDRESS")) and "ray" not in sys.modules:
        # Ray reads these when it is imported. It then listens only on loopback, and reports nothing to its makers.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray.data

    is_own, logger = not ray.is_initialized(), logging.getLogger("ray.data")
    level = logger.level
    try:
        try:
            if is_own:
                ray.init(address or "local", logging_level="ERROR", include_dashboard=False, log_to_driver=False)
        except (OSError, ValueError, RuntimeError) as error:
            raise GraftError(f"Ray cannot be reached: {first_line(error)} Check RAY_ADDRESS.") from error
        logger.setLevel(logging.CRITICAL)
        yield ray
    finally:
        logger.setLevel(level)
        if is_own:
            ray.shutdown()
