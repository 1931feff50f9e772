"""A training run from start to end: it reads the table, and has a teacher, a comparison or one plan take it on."""

import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from graftlm.config.settings import TrainSettings
from graftlm.core.distributed import init_distributed
from graftlm.core.hardware import choose_device, memory_advice
from graftlm.core.messages import note, warn
from graftlm.core.paths import user_path
from graftlm.engine.backend import Runtime
from graftlm.methods.base import Method
from graftlm.storage.folder import check_run_destination, checkpoint_manifests, is_finished, locked, read_manifest
from graftlm.tables.io.sources.find import names_in
from graftlm.tables.table import Table
from graftlm.training.clock import Deadline
from graftlm.training.dataset import read_dataset
from graftlm.training.job import Job, RunFolder
from graftlm.training.loop.trackers import check_trackers
from graftlm.training.routes.comparison import Comparison
from graftlm.training.routes.likely import deciding
from graftlm.training.routes.teaching import taught

# Unless these are given, a run that resumes takes them from its start, since their defaults may be others by then.
KEPT_ON_RESUME = ("lm", "chat", "lean", "for_facts", "perceive", "quantize")
NAMING_A_ROUTE = {"lm", "tune", "method", "from_", "teacher"}
LESS_MEMORY = (
    "Try --set micro_batch_tokens=512, --set gradient_checkpointing=true, --tune lora, --set lm_bits=4, "
    "lower limits on tokens, or a smaller --lm."
)


def run_training(
    data: Any,
    valid: Any,
    unpaired: Any,
    settings: TrainSettings,
    options: Method.Options,
    out: RunFolder,
    table: Table | None = None,
) -> Runtime:
    """`table` is `data`, if that is open already."""
    device, folder = choose_device(settings.device), out.path
    check_trackers(settings)
    distributed = init_distributed(device)
    deadline, on_main = Deadline.after(settings.minutes, distributed), distributed.on_main_process
    goes_on = out.resume and not out.overwrite
    with distributed.running(device), memory_advice(LESS_MEMORY), ExitStack() as stack:
        if folder:
            on_main(lambda: stack.enter_context(locked(folder)))
            on_main(lambda: check_run_destination(folder, out.overwrite or out.resume))
        earlier = on_main(partial(_earlier_run, folder)) if folder and goes_on else {}
        is_open = not (chosen := deciding(settings, options)) and unpaired is None
        is_open = is_open and distributed.world_size == 1 and (not earlier or "comparison" in earlier)
        given, settings = settings, _as_started(settings, earlier.get("settings", {}))
        dataset = read_dataset(data, valid, settings, table)
        for doubt in dataset.schema.doubts:
            warn(doubt)
        dataset.report(settings)
        tables = {"data": _paths(data), "valid": _paths(valid)}
        job = Job(options, out, device, distributed, deadline, earlier, tables, unpaired)
        if is_open:
            return Comparison(job, dataset, given.replace(as_is=settings.as_is), settings).run()
        if chosen and NAMING_A_ROUTE.isdisjoint(chosen):
            note(f"No other route is tried, since you have set {', '.join(chosen)}.")
        if settings.teacher:
            dataset, settings = taught(job, dataset, settings)
        return job.run(job.prompted(job.plan(dataset, settings)))[0]


def _paths(data: Any) -> list[str]:
    """Returns a table's files or folder on this machine, where export looks for them. An address may hold a secret."""
    paths = list(map(user_path, names_in(data)))
    return [str(path.absolute()) for path in paths] if all(map(os.path.exists, paths)) else []


def _earlier_run(folder: Path) -> dict[str, Any]:
    """Returns the `_identity` of the run in the folder, if there is one."""
    if manifests := checkpoint_manifests(folder):
        return read_manifest(manifests[0].parent).get("run", {})
    return read_manifest(folder)["training"].get("run", {}) if is_finished(folder) else {}


def _as_started(settings: TrainSettings, started: dict[str, Any]) -> TrainSettings:
    """A run goes on with the defaults of its start, and recognises in its table only what it did then."""
    kept = {key: started[key] for key in KEPT_ON_RESUME if key in started and key not in settings.model_fields_set}
    return settings.replace(as_is=[*settings.as_is, *started["as_is"]], **kept) if started else settings
