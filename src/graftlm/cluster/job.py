"""Runs a job's pieces on a pool of Ray Data's actors. Ray starts a dead worker again, and gives it its piece again."""

import logging
import math
import os
import pickle
import sys
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

from graftlm.cluster.pieces import Piece, PieceStore, Place, divide
from graftlm.cluster.worker import Outcome, ShardJob, ShardWorker, pack
from graftlm.config.settings import Decoding
from graftlm.core.cells import fingerprint
from graftlm.core.errors import GraftError, ResourceError, SettingError, first_line, reworded
from graftlm.core.messages import note, progress, warn
from graftlm.core.paths import user_path
from graftlm.core.result import note_pass_means
from graftlm.storage.migrations import earlier_job_digests
from graftlm.verdict.judges.panel import Panel

SHOWN_WARNINGS, RETRIES = 10, 5
READING = {"media", "download", "skip_broken", "as_is"}  # The other settings are about text files, or pick rows.


def run_job(job: ShardJob, data: Any, out: Any, workers: int, resume: bool) -> dict[str, int]:
    """Returns the number of `rows`, and of this run's `texts` and those of them to `review`."""
    if not isinstance(workers, int) or workers < 1:
        raise SettingError(f"There cannot be {workers!r} workers.", "--workers takes a whole number from 1.")
    if other := min(job.reading.model_dump(exclude_defaults=True).keys() - READING, default=None):
        raise SettingError("Workers read whole Parquet files.", f"So --{other} cannot be used. Drop it, or --workers.")
    if "shop" in job.model.spec.recipe.layouts:
        fault = "A shop's export has a product in several rows, which workers would part."
        raise SettingError(fault, "Drop --workers.")
    pieces, folder = divide(data), Place.of(out)
    done = PieceStore(folder).begin(resume)
    stores = (PieceStore(folder, digest) for digest in job_digests(job))
    store = max(stores, key=lambda store: len(done.intersection(map(store.path, pieces))))
    if len(missing := [piece for piece in pieces if store.path(piece) not in done]) < len(pieces):
        note(f"Resuming: {len(pieces) - len(missing)} of {len(pieces)} pieces are already written.")
    elif done:
        warn(f"The model, the settings or the shards have changed, so the pieces in {folder} are written anew.")
    try:
        counts = _run(_with_absolute_paths(job), store, missing, workers) if missing else Counter()
    except GraftError as error:
        if store.abandon():
            error.fix = f"{error.fix} The finished pieces are in {folder}, and --resume keeps them.".strip()
            error.args = (f"{error.fault} {error.fix}",)
        raise
    store.finish(pieces)
    rows, texts, review = sum(piece.rows for piece in pieces), counts["texts"], counts["review"]
    reviews = f" {review} of the {texts} texts of this run need review." if review else ""
    note(f"Wrote {rows} rows to {folder}, in {len(pieces)} file(s).{reviews}")
    return {"rows": rows, "texts": texts, "review": review}


def job_digests(job: ShardJob) -> list[str]:
    """Pieces are stored under the first, which no newer setting or moved folder changes. The rest may resume."""
    # A job that a broken row ended may resume with skip_broken.
    settings = job.task, job.running.replace(lm=None), job.reading.replace(skip_broken=False)
    spec = job.model.spec.model_dump_json(exclude_defaults=True, exclude={"judges", "calibrations"})
    dumps = [each.model_dump_json(exclude_defaults=True) for each in settings]
    own = [job.model.manifest["sha256"], spec, job.only_missing, dumps]
    if isinstance(job.task, Decoding) and not job.task.judges:
        return [fingerprint(own), *earlier_job_digests(job.model.manifest["training"], job.only_missing, *settings)]
    # A checked piece holds verdicts, so one from another judge or threshold is of no use.
    judges = Panel(job.model.spec.judges, job.running.judging).names()
    return [fingerprint([own, repr(judges), repr(job.model.spec.calibrations)])]


def _with_absolute_paths(job: ShardJob) -> ShardJob:
    """A worker has another working folder."""
    names = {"lm": job.running.lm, "judge": None if job.running.judge_url else job.running.judge}
    found = {key: user_path(name).absolute() for key, name in names.items() if name and user_path(name).is_dir()}
    model = replace(job.model, folder=job.model.folder.absolute(), parts=job.model.parts.absolute())
    return replace(job, model=model, running=job.running.replace(**found))


def _run(job: ShardJob, store: PieceStore, pieces: Sequence[Piece], workers: int) -> Counter[str]:
    counts, warnings, meanings = Counter[str](), set[str](), set[str | None]()
    with (
        closing(_outcomes(job, store, pieces, min(workers, len(pieces)))) as outcomes,
        progress("Working", sum(piece.rows for piece in pieces)) as advance,
    ):
        for outcome in outcomes:
            if outcome.error:
                raise outcome.error
            for warning in (each for each in outcome.warnings if each not in warnings):
                warnings.add(warning)
                if len(warnings) <= SHOWN_WARNINGS:
                    warn(warning)
            counts.update(outcome.verdicts)
            meanings |= outcome.pass_means
            advance(outcome.rows)
    if len(warnings) > SHOWN_WARNINGS:
        warn(f"{len(warnings) - SHOWN_WARNINGS} more warnings came from the workers.")
    note_pass_means(sorted(meanings, key=str))
    return counts


class _Actor(ShardWorker):
    """Ray Data's rows are plain values, so a piece and its outcome travel as bytes."""

    is_new = True

    def __call__(self, row: Any) -> dict[str, Any]:
        import ray

        piece, is_first, self.is_new = pickle.loads(row["piece"]), self.is_new, False
        was_killed = is_first and ray.get_runtime_context().was_current_actor_reconstructed
        if was_killed and self.store.count_retry(piece) > RETRIES:  # Ray would go on for ever.
            fault = f"Workers died {RETRIES} times at {piece.shard}, row {piece.start + 1} or later."
            error = ResourceError(fault, "They may lack memory, so lower --workers.")
            return {"outcome": pickle.dumps(Outcome(0, error=error))}
        return {"outcome": pickle.dumps(self.work(piece))}


def _outcomes(
    job: ShardJob, store: PieceStore, pieces: Sequence[Piece], workers: int
) -> Generator[Outcome, None, None]:
    with _connected() as ray:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        files = ray.put(pack(job.model)) if len(nodes) > 1 else None
        rows = [{"piece": pickle.dumps(piece)} for piece in pieces]
        dataset = ray.data.from_items(rows, override_num_blocks=len(rows))
        dataset.context.enable_progress_bars = False
        # A worker takes one piece at a time, so that none waits behind a slow one at the end.
        pool = ray.data.ActorPoolStrategy(size=workers, max_tasks_in_flight_per_actor=1)
        options = _resources(job.running.device, workers, nodes)
        try:
            done = dataset.map(_Actor, fn_constructor_args=[job, store, files], compute=pool, **options)
            for batch in done.iter_batches(batch_size=None, prefetch_batches=0, batch_format="pyarrow"):
                yield from map(pickle.loads, batch["outcome"].to_pylist())
        except ray.exceptions.RayError as error:
            reason = first_line(getattr(error, "cause", None) or error).rstrip(".")
            fix = "Every machine needs this version of graftlm, and memory for its workers' models."
            raise ResourceError(f"A worker failed: {reason}.", fix) from error


def _resources(device: str, workers: int, nodes: list[dict]) -> dict[str, Any]:
    """Each worker gets a GPU if there are enough, and as many cores as leave room for all the others."""
    gpus = int(device != "cpu" and sum(node.get("GPU", 0) for node in nodes) >= workers)

    def places(cores: int) -> float:
        return sum(min(node.get("CPU", 0) // cores, node.get("GPU", 0) if gpus else math.inf) for node in nodes)

    if places(1) < workers:
        fault = f"Ray has {places(1):.0f} cores for {workers} workers."
        raise ResourceError(fault, "Lower --workers, or add machines.")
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
        if is_own:
            with reworded(ResourceError, "Ray cannot be reached", "Check RAY_ADDRESS.", Exception):
                ray.init(address or "local", logging_level="ERROR", include_dashboard=False, log_to_driver=False)
        logger.setLevel(logging.CRITICAL)
        yield ray
    finally:
        logger.setLevel(level)
        if is_own:
            ray.shutdown()
