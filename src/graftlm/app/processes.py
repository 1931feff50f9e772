"""Starts and stops the worker and the training process.

Each has a pipe, which closes if the server dies. Keys go through it, so they are in no file and no command line.
"""

import _thread
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

from filelock import FileLock, Timeout

from graftlm.app import jobs
from graftlm.app.services import Service, Services, settings_for
from graftlm.app.workspace import Record, Workspace
from graftlm.core.chat_api import Role
from graftlm.core.messages import note
from graftlm.web.errors import HTTPError

TRAINING_LOCK = "training.lock"
CUT_OFF = (
    "Training was cut off, as when the machine is turned off or runs out of memory or disk space. "
    "No model was replaced. Close other programs, and go on from its last checkpoint."
)

Stoppable = Callable[[], AbstractContextManager[Any]]


class Stopped(BaseException):
    """The user wants the training to end with what it has, and not to go on later."""


class Child:
    """A process that stops once `pipe` is closed."""

    def __init__(self, target: Callable[..., None], *args: Any) -> None:
        context = multiprocessing.get_context("spawn")
        theirs, self.pipe = context.Pipe(duplex=False)
        self.process = context.Process(target=target, args=(theirs, *args))
        self.process.start()
        self.is_stopping = False
        theirs.close()

    def send(self, message: object) -> None:
        with suppress(OSError):  # It has ended.
            self.pipe.send(message)


class Processes:
    def __init__(self, workspace: Workspace, settings: Record) -> None:
        self.workspace, self.settings = workspace, settings
        self.worker: Child | None = None
        self.trainer: Child | None = None
        self.services: Services = {}  # Those that the user has connected in this run.
        self.lock = threading.RLock()  # Hold it from adding a training job until its process has started.

    def start_worker(self) -> None:
        with self.lock:
            if not _is_alive(self.worker):
                self.worker = Child(_work, self.workspace, self.settings, self.services)

    def connect(self, role: Role, service: Service | None) -> None:
        with self.lock:
            self.services.pop(role, None)
            self.services.update({role: service} if service else {})
            if self.worker:
                self.worker.send((role, service))

    def start_training(self, job: int, services: Services) -> None:
        self.trainer = Child(_train, self.workspace, self.settings, services, job)

    def stop_training(self) -> None:
        with self.lock:
            if self.trainer and not self.trainer.is_stopping:
                self.trainer.is_stopping = True
                self.trainer.send("stop")

    def status(self) -> Record:
        """Also marks a training job as failed if its process is gone. That of a killed server may still be saving."""
        with self.lock:
            if not _is_alive(self.trainer):
                with self.workspace.reading() as database:
                    is_cut = jobs.is_training(database)
                if is_cut:
                    unfinished = f"{jobs.OF_TRAINER} AND {jobs.UNFINISHED}"
                    lock = FileLock(self.workspace.folder / TRAINING_LOCK, timeout=0)
                    with suppress(Timeout, HTTPError, OSError), lock, self.workspace.writing() as database:
                        database.run(f"UPDATE jobs SET status = 'failed', error = ? WHERE {unfinished}", CUT_OFF)
            is_stopping = bool(self.trainer and self.trainer.is_stopping and _is_alive(self.trainer))
            return {"worker_died": bool(self.worker) and not _is_alive(self.worker), "stopping": is_stopping}

    def close(self) -> None:
        """Waits for a training run to save its checkpoint."""
        if self.trainer and _is_alive(self.trainer):
            self.trainer.pipe.close()
            with suppress(OSError):  # The terminal may be gone.
                note("Saving the training's checkpoint. It can go on when the app is started again.")
        if self.worker:
            self.worker.process.terminate()
        for child in filter(None, (self.worker, self.trainer)):
            child.process.join()


def _is_alive(child: Child | None) -> bool:
    return child is not None and child.process.is_alive()


def _leave_the_terminal() -> None:
    """Ctrl-C is for the server, which then stops its children in order."""
    from tqdm import tqdm

    tqdm.set_lock(threading.RLock())  # Its own lock is a semaphore, of which Python would warn when a child is ended.
    if sys.platform == "win32":
        import ctypes

        ctypes.windll.kernel32.SetConsoleCtrlHandler(None, True)
    else:
        os.setsid()
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _messages(pipe: Connection) -> Iterator[Any]:
    with suppress(EOFError, OSError):
        while True:
            yield pipe.recv()


def _work(pipe: Connection, workspace: Workspace, settings: Record, services: Services) -> None:
    def listen() -> None:
        for role, service in _messages(pipe):
            if service:
                services[role] = service
            else:
                services.pop(role, None)
        os._exit(0)  # Its work is saved in transactions, so it may end at any moment.

    _leave_the_terminal()
    threading.Thread(target=listen, daemon=True).start()
    from graftlm.app.worker import ModelWorker

    ModelWorker(workspace, settings, services).run()


def _train(pipe: Connection, workspace: Workspace, settings: Record, services: Services, job: int) -> None:
    said: list[str | None] = []

    def listen() -> None:
        said.append(next(_messages(pipe), None))
        _thread.interrupt_main()  # Unlike a signal from outside, this works on Windows too.

    @contextmanager
    def stoppable() -> Iterator[None]:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            threading.Thread(target=listen, daemon=True).start()
            yield
        except KeyboardInterrupt:
            if any(said):
                raise Stopped from None
            raise
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)

    _leave_the_terminal()
    with FileLock(workspace.folder / TRAINING_LOCK):
        from graftlm.app.trainer import run_job

        run_job(workspace, job, settings | settings_for(services), stoppable)
