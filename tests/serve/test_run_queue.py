import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from tailrace.serve import run_queue
from tailrace.serve.run_queue import Bell, RunQueue
from tests.support.serving import PATIENCE


@dataclass(eq=False)
class Work:
    due: float


def locked(method, *arguments):
    with method.__self__.lock:
        return method(*arguments)


@pytest.fixture
def queue():
    """Of width 1. Its `soon` has another thread take some work."""
    queue = RunQueue(1)
    with ThreadPoolExecutor(4) as pool:
        queue.soon = lambda bell=None: pool.submit(locked, queue.take, bell or Bell())
        yield queue
        locked(queue.stop)


def test_work_is_taken_as_it_falls_due(queue):
    now, bell = time.monotonic(), Bell()
    never, later, first, second = works = [Work(now + wait) for wait in (1e18, 0.05, 0, 0)]
    for work in works:
        locked(queue.put, work)
    assert [queue.soon(bell).result(PATIENCE) for _ in range(3)] == [first, second, later]
    assert time.monotonic() >= later.due
    taken = queue.soon(bell)
    locked(queue.hasten, never)
    assert taken.result(PATIENCE) is never


def test_quick_work_stays_on_one_thread(queue, monkeypatch):
    monkeypatch.setattr(run_queue, "SLOW_SECONDS", PATIENCE)
    locked(queue.put, Work(0))
    queue.soon(bell := Bell()).result(PATIENCE)
    other = queue.soon()
    for _ in range(20):
        locked(queue.put, work := Work(0))
        assert queue.soon(bell).result(PATIENCE) is work
    locked(queue.stop)
    assert other.result(PATIENCE) is None


def test_slow_work_holds_nothing_up(queue):
    taken, works = [queue.soon() for _ in range(4)], [Work(0) for _ in range(4)]
    for work in works:
        locked(queue.put, work)
    assert {future.result(PATIENCE) for future in taken} == {*works}
