"""Sends the losses to TensorBoard, Weights & Biases or MLflow, through Accelerate's trackers."""

import json
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from graftlm.config.settings import TrainSettings
from graftlm.core.distributed import DistributedContext
from graftlm.core.errors import ResourceError, first_line
from graftlm.core.messages import warn
from graftlm.core.paths import user_path

PROJECT = "graftlm"


def check_trackers(settings: TrainSettings) -> None:
    if missing := next((name for name in settings.log_with if find_spec(name) is None), None):
        fix = f"Run `pip install {missing}`, or drop it."
        raise ResourceError(f"log_with names {missing}, which is not installed.", fix)


class Trackers:
    def __init__(self) -> None:
        self.live: dict[str, Any] = {}

    def log(self, values: Mapping[str, float | None], step: int) -> None:
        numbers = {key: value for key, value in values.items() if value is not None}
        self.each(lambda tracker: tracker.log(numbers, step=step))

    def each(self, call: Callable[[Any], None]) -> None:
        for name, tracker in list(self.live.items()):
            try:
                call(tracker)
            except Exception as error:  # A server that is down must not end the run.
                warn(f"Training goes on without {name}, which failed: {first_line(error)}")
                del self.live[name]

    @contextmanager
    def tracking(self, settings: TrainSettings, out: Path | None, distributed: DistributedContext) -> Iterator[None]:
        if not settings.log_with:
            yield
            return
        from accelerate.state import PartialState

        was_unset = not PartialState._shared_state  # Trackers need this global state. A caller may set it up later.
        try:
            PartialState()
            distributed.on_main_process(lambda: self._start(settings, out))
            yield
        finally:
            self.each(lambda tracker: tracker.finish())
            if was_unset:
                PartialState._reset_state()

    def _start(self, settings: TrainSettings, out: Path | None) -> None:
        from accelerate.tracking import MLflowTracker, TensorBoardTracker, WandBTracker

        run, logs = out.absolute().name if out else time.strftime("%Y%m%d-%H%M%S"), user_path(settings.log_dir)
        if out and (logs / run).resolve().is_relative_to(out.resolve()):  # A model folder holds only the model.
            run, logs = f"{run}-logs", out.absolute().parent
        makers = {
            "tensorboard": lambda: TensorBoardTracker(run, logs),
            "wandb": lambda: WandBTracker(os.environ.get("WANDB_PROJECT", PROJECT), name=run),
            "mlflow": lambda: MLflowTracker(PROJECT, run_name=run),
        }
        config = settings.model_dump(exclude_none=True)
        nested = {key: value for key, value in config.items() if isinstance(value, list | dict)}
        config |= {key: json.dumps(value, default=str) for key, value in nested.items()}
        for name in settings.log_with:
            try:
                (tracker := makers[name]()).start()
                self.live[name] = tracker
                tracker.store_init_configuration(config)
            except Exception as error:  # The services' errors share no base class.
                fix = "Set it up, or drop it from log_with."
                raise ResourceError(f"Cannot log to {name}: {first_line(error)}", fix) from error
