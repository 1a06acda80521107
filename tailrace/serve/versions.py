"""Version: the life of one version's folder, from the first attempt to load it until its memory is free."""

from __future__ import annotations

import gc
import os
import tempfile
import time
import weakref
from enum import IntEnum

from tailrace.executor.session import Session
from tailrace.registry.errors import Error, FileError
from tailrace.serve import storage
from tailrace.serve.config import Batching, read_batching
from tailrace.serve.logs import log
from tailrace.serve.servable import Servable
from tailrace.serve.settings import Settings
from tailrace.serve.status import StatusError, as_status
from tailrace.serve.warmup import warm_up

OWN_BATCHING = os.path.join("assets.extra", "batching_params.pbtxt")


class State(IntEnum):
    LOADING = 20
    AVAILABLE = 30
    UNLOADING = 40
    END = 50


class Version:
    def __init__(self, name: str, number: int, url: str, settings: Settings) -> None:
        self.name, self.number, self.url, self.settings = name, number, url, settings
        self.state = State.LOADING
        self.problem: StatusError | None = None
        self.servable: Servable | None = None
        self._files = ""  # their fingerprint at the last attempt
        self._failures, self._failed_at = 0, 0.0
        self._copy: tempfile.TemporaryDirectory[str] | None = None  # of files in another store
        self._closing: tuple[weakref.ref[Servable], Session] | None = None

    def __str__(self) -> str:
        return f'version {self.number} of "{self.name}"'

    def due(self) -> bool:
        """Whether to try a failed one again: whenever its files change, and a few times if they do not."""
        settings = self.settings
        try:
            if storage.fingerprint(self.url) != self._files:
                self._failures = 0
                return True
        except Error:
            pass
        waited = (time.monotonic() - self._failed_at) * 1e6 >= settings.load_retry_interval_micros
        return waited and self._failures <= settings.max_num_load_retries

    def load(self, batching: Batching | None, predecessors: list[Servable]) -> None:
        """Leaves either a `servable` or a `problem`."""
        start, self.state = time.monotonic(), State.LOADING
        try:
            self.servable, self.problem = self._loaded(batching, predecessors), None
        except Exception as problem:  # whatever is wrong with one version, the others go on
            self.problem, self.state = as_status(problem), State.END
            self._failures, self._failed_at = self._failures + 1, time.monotonic()
            self.remove_copy()
            log.error("failed to load %s: %s", self, self.problem)
            return
        log.info("loaded %s from %s in %.2f s", self, self.url, time.monotonic() - start)
        for name, error in self.servable.problems.items():
            log.warning('signature "%s" of %s cannot be served: %s', name, self, error)

    def _loaded(self, batching: Batching | None, predecessors: list[Servable]) -> Servable:
        settings, self._files = self.settings, storage.fingerprint(self.url)
        if not (path := storage.local_path(self.url)):
            self._copy = tempfile.TemporaryDirectory(prefix="tailrace-", ignore_cleanup_errors=True)
            path = storage.download(self.url, self._copy.name)
        if settings.enable_per_model_batching_parameters and os.path.exists(
            own := os.path.join(path, OWN_BATCHING)
        ):
            batching = batching and read_batching(own)
        servable = Servable(self.name, self.number, path, settings, batching)
        used = {name for old in predecessors for aliases, _ in old.samples for name, _ in aliases.outputs}
        for name in used.intersection(servable.problems):
            raise servable.problems[name].copy()
        if settings.enable_model_warmup:
            warm_up(servable, path, predecessors)
        if storage.fingerprint(self.url) != self._files:
            raise FileError(f"{self.url} changed while it was being read")
        return servable

    def retire(self) -> None:
        assert self.servable
        self._closing = weakref.ref(self.servable), self.servable.session
        self.servable, self.state = None, State.UNLOADING

    def close_if_idle(self, collect: bool) -> bool:
        """It is idle when no request refers to it. Garbage may, unless that is `collect`ed first."""
        assert self._closing
        servable, session = self._closing
        if collect and servable():
            gc.collect()
        if servable():
            return False
        self._closing = None
        session.close()
        self.remove_copy()
        self.state = State.END
        log.info("unloaded %s", self)
        return True

    def remove_copy(self) -> None:
        if self._copy:
            self._copy.cleanup()
