"""One server process, from loading its models to draining its requests."""

from __future__ import annotations

import asyncio
import gc
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from tailrace.executor.plugins import Plugin, load_plugins
from tailrace.executor.session import Session
from tailrace.graph.graph import Graph
from tailrace.registry.errors import FileError
from tailrace.serve.config import read_batching, read_metrics_path
from tailrace.serve.grpc_api import GrpcApi
from tailrace.serve.grpc_server import GrpcServer
from tailrace.serve.http_server import HttpServer
from tailrace.serve.logs import log
from tailrace.serve.manager import Manager
from tailrace.serve.metrics import Metrics
from tailrace.serve.ports import grpc_addresses, listen
from tailrace.serve.rest_api import RestApi
from tailrace.serve.scheduler import Scheduler
from tailrace.serve.service import Service
from tailrace.serve.settings import Settings

SPARE_THREADS = 3  # that run requests while others are slow
GC_THRESHOLD = 20_000  # objects. Python's own is fewer than a full queue's requests hold
TICK_SECONDS = 0.1


def caught_signals() -> list[int]:
    """Each signal to stop is added to it, and does nothing else."""
    caught: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: caught.append(number))
    return caught


def run_server(settings: Settings, listening: Callable[[], None], replacement: bool = False) -> None:
    """Returns after a signal. A worker that is a `replacement` serves whatever it can load."""
    load_plugins(map(Plugin.find, settings.plugins))
    Session(Graph(), settings.device).close()  # which checks the device, and imports its kernels
    gc.freeze()  # so that the collection after each unload does not walk the modules
    gc.set_threshold(GC_THRESHOLD)
    with asyncio.Runner(loop_factory=_new_loop) as runner:
        server = _Server(settings)
        try:
            runner.run(server.run(listening, replacement))
        finally:
            stopped = server.stop_threads()
            server.manager.remove_copies()
    if not stopped:  # a load or a run that nobody waits for. Python would free its memory under it
        logging.shutdown()
        os._exit(0)


def _new_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


async def _until(done: Callable[[], object]) -> None:
    while not done():
        await asyncio.sleep(TICK_SECONDS)


class _Server:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.metrics_path = read_metrics_path(settings.monitoring_config_file)
        batching = read_batching(settings.batching_parameters_file) if settings.enable_batching else None
        self.manager = Manager(settings, batching)
        width = settings.cores if settings.device == "cpu" else 1
        threads = (batching and batching.num_batch_threads) or width + SPARE_THREADS
        metrics = Metrics() if self.metrics_path else None
        self.service = Service(self.manager, Scheduler(threads, width, metrics), metrics)
        api = GrpcApi(self.service)
        self.grpc = GrpcServer(settings, api.accept, api.tell_watchers)
        self.loaded: Future[object] = Future()
        self.stopping, self.signals = threading.Event(), caught_signals()
        self.loader = threading.Thread(target=self._manage, name="load", daemon=True)

    def _manage(self) -> None:
        try:
            self.loaded.set_result(self.manager.update())
        except BaseException as problem:
            self.loaded.set_exception(problem)
        else:
            self.manager.watch(self.stopping)

    async def run(self, listening: Callable[[], None], replacement: bool) -> None:
        """The ports open only once the models are loaded, as TensorFlow Serving's do."""
        settings, service = self.settings, self.service
        self.loader.start()
        await _until(lambda: self.loaded.done() or self.signals)
        if self.signals:
            return
        self.loaded.result()
        for version in () if replacement else self.manager.failures():
            raise FileError(f"{version} cannot be served: {version.problem}")

        drain_seconds = max(settings.rest_api_timeout_in_ms, settings.grpc_timeout_in_ms) / 1e3 + 1
        rest = HttpServer(RestApi(service, self.metrics_path), drain_seconds)
        sockets = (
            [listen(settings, settings.rest_api_port, settings.workers > 1)] if settings.rest_api_port else []
        )
        service.scheduler.start()
        self.grpc.start(grpc_addresses(settings))
        serving = asyncio.create_task(rest.serve(sockets))
        listening()
        await _until(lambda: self.signals)

        log.info("draining %d request(s)", len(service.queue))
        self.stopping.set()
        service.draining = rest.should_exit = self.grpc.should_exit = True
        end = time.monotonic() + drain_seconds
        await _until(lambda: self.grpc.drained or time.monotonic() > end)
        await serving

    def stop_threads(self) -> bool:
        """Returns whether they have all ended."""
        self.stopping.set()
        self.service.scheduler.stop()
        threads = [
            x for x in (self.loader, self.grpc.thread, *self.service.scheduler.threads) if x.is_alive()
        ]
        for thread in threads:
            thread.join(1 / len(threads))
        return not (self.service.queue or any(thread.is_alive() for thread in threads))
