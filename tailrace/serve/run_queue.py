"""RunQueue: work in the order in which it is due, and the choice of which thread takes it, and when."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from bisect import insort
from operator import attrgetter
from queue import Empty, SimpleQueue
from typing import Generic, Protocol, TypeVar

SLOW_SECONDS = 0.01

Bell = SimpleQueue[None]  # a thread's own, which wakes it


class Timed(Protocol):
    due: float


Work = TypeVar("Work", bound=Timed)


class RunQueue(Generic[Work]):
    """Only `width` threads work at once, since more would only contend for the device and for Python's lock.

    One that has been at its work for `SLOW_SECONDS` does not count, so it holds nothing up. Call every method
    with the `lock` held.
    """

    def __init__(self, width: int) -> None:
        self.lock, self._width, self._stopped = threading.Lock(), width, False
        self._waiting: list[Work] = []
        self._busy: dict[Bell, float] = {}  # since when
        self._idle: dict[Bell, float] = {}  # until when. The last has the warmest cache

    def put(self, work: Work) -> None:
        insort(self._waiting, work, key=attrgetter("due"))
        self._wake()

    def hasten(self, work: Work) -> None:
        """Makes it due now."""
        if work.due > (now := time.monotonic()):
            self._waiting.remove(work)
            work.due = now
            self.put(work)

    def take(self, bell: Bell) -> Work | None:
        """Says that the thread's last work is done, and waits for more. The lock is free meanwhile."""
        self._busy.pop(bell, None)
        while not self._stopped:
            if (start := self._next_start()) <= (now := time.monotonic()):
                self._busy[bell], work = now, self._waiting.pop(0)
                self._wake()
                return work
            self._idle[bell] = start
            self.lock.release()
            with contextlib.suppress(Empty):
                bell.get(timeout=None if start - now > threading.TIMEOUT_MAX else start - now)
            self.lock.acquire()
            self._idle.pop(bell, None)
        return None

    def stop(self) -> None:
        self._stopped = True
        for bell in self._idle:
            bell.put(None)

    def _next_start(self) -> float:
        if not self._waiting:
            return math.inf
        due, starts = self._waiting[0].due, [*self._busy.values()]
        return due if len(starts) < self._width else max(due, starts[-self._width] + SLOW_SECONDS)

    def _wake(self) -> None:
        """A thread, unless one will wake in time by itself."""
        if self._idle and self._next_start() < min(self._idle.values()):
            self._idle.popitem()[0].put(None)
