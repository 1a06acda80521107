"""Scheduler: gathers calls into batches, and runs those on its threads."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Hashable
from functools import partial
from typing import Protocol

from tailrace.registry.errors import Timeout
from tailrace.serve.batching import NotByRows, run_merged
from tailrace.serve.inference import Call
from tailrace.serve.logs import log
from tailrace.serve.metrics import Metrics
from tailrace.serve.run_queue import Bell, RunQueue
from tailrace.serve.signatures import Arrays
from tailrace.serve.status import Code, Response, StatusError, as_status


class Client(Protocol):
    """Whoever waits for a call's response."""

    api: str
    deadline: float

    def waiting(self) -> bool: ...

    def finish(self, response: Response) -> None: ...


Job = tuple[Call, Client]


class Batch:
    """With a key, it takes more jobs until it is full, or a thread starts on it."""

    def __init__(self, key: Hashable | None, jobs: list[Job], timeout: float = 0) -> None:
        self.key, self.jobs, self.rows = key, jobs, 0
        self.opened = time.monotonic()
        self.due = self.opened + timeout


class Scheduler:
    def __init__(self, threads: int, width: int, metrics: Metrics | None) -> None:
        self._metrics, self._queue = metrics, RunQueue[Batch](width)
        self._open: dict[Hashable, Batch] = {}
        self._waiting_rows: Counter[str] = Counter()  # for each model
        self.threads = [threading.Thread(target=self._work, name="run", daemon=True) for _ in range(threads)]

    def start(self) -> None:
        for thread in self.threads:
            thread.start()

    def submit(self, call: Call, client: Client) -> None:
        """Unless it raises, one of the threads will finish the client's request."""
        key = call.batch_key()
        with self._queue.lock:
            if key is None:
                self._queue.put(Batch(None, [(call, client)]))
            else:
                self._join(key, call, client)

    def stop(self) -> None:
        with self._queue.lock:
            self._queue.stop()

    def _join(self, key: Hashable, call: Call, client: Client) -> None:
        name, limits, rows = call.servable.name, call.servable.batching, len(call.feeds[0])
        assert limits
        waiting = self._waiting_rows[name]
        if waiting and waiting + rows > limits.max_enqueued_batches * limits.max_batch_size:
            raise StatusError(Code.UNAVAILABLE, f'the queue of batches for "{name}" is full')
        batch = self._open.get(key)
        if batch is None or batch.rows + rows > limits.max_batch_size:
            if batch:
                self._queue.hasten(batch)
            batch = self._open[key] = Batch(key, [], limits.batch_timeout_micros / 1e6)
            self._queue.put(batch)
        batch.jobs.append((call, client))
        batch.rows += rows
        self._waiting_rows[name] += rows
        if batch.rows >= limits.max_batch_size:
            self._queue.hasten(batch)

    def _work(self) -> None:
        bell = Bell()
        while batch := self._take(bell):
            if batch.key and self._metrics:
                self._metrics.batch_size(batch.jobs[0][0].servable.name).observe(batch.rows)
                self._metrics.queuing_latency("batch").observe((time.monotonic() - batch.opened) * 1e6)
            self._run_jobs(batch.jobs, merged=batch.key is not None)
            del batch  # so that an idle thread refers to no servable

    def _take(self, bell: Bell) -> Batch | None:
        with self._queue.lock:
            batch = self._queue.take(bell)
            if batch and batch.key:
                self._waiting_rows[batch.jobs[0][0].servable.name] -= batch.rows
                if self._open.get(batch.key) is batch:
                    del self._open[batch.key]
            return batch

    def _run_jobs(self, jobs: list[Job], merged: bool) -> None:
        """A batch that fails is halved until the jobs that are to blame stand alone."""
        if not (jobs := [job for job in jobs if _still_wanted(job[1])]):
            return
        call, client = jobs[0]
        servable = call.servable
        run = partial(self._run, call, client.api, max([client.deadline for _, client in jobs]))
        try:
            if merged and servable.batching:
                results = run_merged([call.feeds for call, _ in jobs], servable.batching, run)
            else:
                results = [run(call.feeds)]
        except NotByRows:
            names = {name for name, _ in call.aliases.outputs}
            log.warning(
                '%s of "%s" gives no row for each row, so it will not be batched', names, servable.name
            )
            servable.unbatched |= names
            for job in jobs:
                self._run_jobs([job], merged=False)
        except Exception as problem:
            if len(jobs) == 1:
                client.finish(as_status(problem))
            else:
                self._run_jobs(jobs[: len(jobs) // 2], merged)
                self._run_jobs(jobs[len(jobs) // 2 :], merged)
        else:
            for (call, client), arrays in zip(jobs, results):
                client.finish(_response(call, arrays))

    def _run(self, call: Call, api: str, deadline: float, feeds: Arrays) -> Arrays:
        start = time.monotonic()
        if start >= deadline:
            raise Timeout("the request waited past its deadline")
        results = call.servable.run(call.aliases, feeds, deadline - start)
        if self._metrics:
            took = time.monotonic() - start
            self._metrics.runtime_latency(call.servable.name, api, "tailrace").observe(took * 1e6)
        return results


def _still_wanted(client: Client) -> bool:
    """If not, its request is finished here."""
    if time.monotonic() >= client.deadline:
        client.finish(StatusError(Code.DEADLINE_EXCEEDED, "the request waited past its deadline"))
    elif not client.waiting():
        client.finish(StatusError(Code.CANCELLED, "the client went away"))
    else:
        return True
    return False


def _response(call: Call, results: Arrays) -> Response:
    try:
        return call.respond(results)
    except Exception as problem:
        return as_status(problem)
