"""Workers: server processes that share the ports, under a supervisor that replaces any that dies."""

from __future__ import annotations

import multiprocessing
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection, wait

from tailrace.registry.errors import Error
from tailrace.serve.logs import log, start_logging
from tailrace.serve.metrics import SHARED_FOLDER
from tailrace.serve.server import TICK_SECONDS, caught_signals, run_server
from tailrace.serve.settings import Settings

RESTART_SECONDS = 1  # the least time between two starts of one worker


class _Worker:
    def __init__(self, settings: Settings, cores: list[int], replacement: bool) -> None:
        self.cores = cores
        context = multiprocessing.get_context("spawn")  # gRPC does not survive a fork
        self.reports, theirs = context.Pipe(duplex=False)
        self.process = context.Process(target=_work, args=(settings, cores, theirs, replacement))
        self.process.start()
        self.started = time.monotonic()
        theirs.close()

    def report(self) -> Error | None:
        """Why it did not start."""
        try:
            return self.reports.recv()
        except EOFError:
            self.process.join()
            return Error(f"a worker ended with status {self.process.exitcode} as it started")


def _work(settings: Settings, cores: list[int], reports: Connection, replacement: bool) -> None:
    os.sched_setaffinity(0, cores)
    start_logging(settings)
    threading.Thread(target=_follow_supervisor, daemon=True).start()
    try:
        run_server(settings, lambda: reports.send(None), replacement)
    except Error as error:
        if replacement:
            log.error("cannot start: %s", error)
        reports.send(Error(str(error)))
        raise SystemExit(1) from None


def _follow_supervisor() -> None:
    if supervisor := multiprocessing.parent_process():
        supervisor.join()
        os.kill(os.getpid(), signal.SIGTERM)


def deal_cores(settings: Settings, allowed: list[int]) -> list[list[int]]:
    """Where each worker may run. Its threads pass a request along faster on a few cores of its own.

    Under a quota, other containers would choose the same few, so the system is left to place them.
    """
    workers = settings.workers
    if settings.cores < len(allowed) or len(allowed) % workers or settings.threads > len(allowed) // workers:
        return [allowed] * workers
    share = len(allowed) // workers
    return [allowed[start : start + share] for start in range(0, len(allowed), share)]


def supervise(settings: Settings, listening: Callable[[], None]) -> None:
    signals, shares = caught_signals(), deal_cores(settings, sorted(os.sched_getaffinity(0)))
    settings = replace(settings, cores=max(1, settings.cores // settings.workers))
    with tempfile.TemporaryDirectory(prefix="tailrace-") as figures:
        os.environ[SHARED_FOLDER] = figures
        workers = [_Worker(settings, cores, False) for cores in shares]
        try:
            starting = {worker.reports: worker for worker in workers}
            while starting and not signals:
                for reports in wait(list(starting), TICK_SECONDS):
                    if (error := starting.pop(reports).report()) and not signals:  # type: ignore[call-overload]
                        raise error
            if not starting:
                listening()
            while not signals:
                _replace_dead(workers, settings)
                time.sleep(TICK_SECONDS)
        finally:
            for worker in workers:
                worker.process.terminate()
            for worker in workers:
                worker.process.join()


def _replace_dead(workers: list[_Worker], settings: Settings) -> None:
    for index, worker in enumerate(workers):
        if not worker.process.is_alive() and time.monotonic() > worker.started + RESTART_SECONDS:
            log.error(
                "worker %d ended with status %d; starting another",
                worker.process.pid,
                worker.process.exitcode,
            )
            workers[index] = _Worker(settings, worker.cores, True)
