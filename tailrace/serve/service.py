"""Service and Request: the limits and the metrics, which are the same by gRPC and by REST."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod

from tailrace.serve.inference import Call
from tailrace.serve.logs import log
from tailrace.serve.manager import Manager, Target
from tailrace.serve.metrics import Metrics
from tailrace.serve.scheduler import Scheduler
from tailrace.serve.servable import Servable
from tailrace.serve.settings import Settings
from tailrace.serve.status import Code, Response, StatusError, as_status

QUEUED_BODIES = 4  # the queue holds as many bytes as this many of the largest requests


class Service:
    def __init__(self, manager: Manager, scheduler: Scheduler, metrics: Metrics | None) -> None:
        self.manager, self.scheduler, self.metrics = manager, scheduler, metrics
        self.settings: Settings = manager.settings
        self.queue: dict[Request, int] = {}  # those that have been admitted, with their bytes
        self.draining = False

    @property
    def ready(self) -> bool:
        return self.manager.ready and not self.draining


class Request(ABC):
    """A request for inference, from before its body is read until it is finished, which happens once.

    An API has it `admit`ted, reads its body, and `start`s it. From then on the scheduler finishes it, even
    if the client has gone, so it keeps its place in the queue for as long as its feeds take memory.
    """

    entrypoint: str
    model = ""  # as the metrics call it: only ever the name of a model that is served

    def __init__(self, service: Service, api: str, seconds: float) -> None:
        self.service, self.api, self.seconds = service, api, seconds
        self.deadline = time.monotonic() + seconds

    @abstractmethod
    def decode(self, body: bytes) -> Call: ...

    @abstractmethod
    def waiting(self) -> bool:
        """Whether the client still is."""

    @abstractmethod
    def send(self, response: Response) -> None:
        """From any thread."""

    def admit(self) -> None:
        queue = self.service.queue
        if len(queue) >= (most := self.service.settings.max_queued_requests):
            raise StatusError(Code.UNAVAILABLE, f"the server is overloaded: {most} requests are in its queue")
        queue[self] = 0

    def add_bytes(self, nbytes: int) -> int:
        """Counts some more of its body, and returns how much that makes."""
        queue = self.service.queue
        queue[self] += nbytes
        self.check_size(queue[self])
        if sum(queue.values()) > QUEUED_BODIES * self.service.settings.max_request_bytes:
            raise StatusError(Code.UNAVAILABLE, "the server is overloaded: its queue holds too many bytes")
        return queue[self]

    def check_size(self, nbytes: int) -> None:
        if nbytes > (most := self.service.settings.max_request_bytes):
            raise StatusError(Code.RESOURCE_EXHAUSTED, f"the body is over the limit of {most:,} bytes", 413)

    def find(self, target: Target) -> Servable:
        servable = self.service.manager.find(target)
        self.model = servable.name
        return servable

    def start(self, body: bytes) -> None:
        try:
            self.service.scheduler.submit(self.decode(body), self)
        except Exception as problem:
            self.finish(as_status(problem))

    def finish(self, response: Response) -> None:
        self.service.queue.pop(self, None)
        code = response.code if isinstance(response, StatusError) else Code.OK
        if metrics := self.service.metrics:
            metrics.request_count(self.model, code.name).inc()
            if code is Code.OK:
                took = time.monotonic() - self.deadline + self.seconds
                metrics.request_latency(self.model, self.api, self.entrypoint).observe(took * 1e6)
        if code is Code.INTERNAL:
            log.error('a request to "%s" failed: %s', self.model, response)
        self.send(response)
