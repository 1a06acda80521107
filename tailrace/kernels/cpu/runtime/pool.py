"""The thread pool: spreads a launch's tasks over native threads.

A team has a seat for each thread, and the caller takes seat 0. It deals each seat a range of tasks, so
that a thread meets the same data in launch after launch. Whoever runs out steals from the far end of
another's range, and so the caller waits only for tasks that have begun, never for a thread to turn up.

There are as many teams as the cores can carry. A caller that finds them all busy works alone.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import numpy as np

from tailrace.kernels.cpu.llvm import (
    Callback,
    Pointer,
    Value,
    constant,
    forever,
    jit,
    leave,
    leave_if,
    loop,
    otherwise,
    smaller,
    stack,
    subroutine,
    target,
    variable,
    when,
    where,
)
from tailrace.kernels.cpu.llvm.launch import frame, invoke
from tailrace.kernels.cpu.llvm.text import call
from tailrace.kernels.cpu.runtime.blocks import aligned
from tailrace.registry.dtypes import int8, int64
from tailrace.system import C_FUNCTIONS, CLOCK_UNITS, LOCKED_IS_ZERO, on_fork, usable_cores

SPIN_NS = 500_000  # before a worker sleeps. Waking one costs some 100 us, and Python between two plans less
PAUSES_PER_YIELD = 256  # a thread that waits for longer may be keeping the one it waits for off the core

# A pool is a block of words, then its teams. A team is a block, then a block for each seat. What
# different threads write lies two cache lines apart.
BLOCK = 64
CALLERS = 0  # of a pool
BUSY, STARTED, WORDS, FRAME, TASKS, DONE = 0, 1, 16, 17, 18, 32  # of a team
RANGE, ASLEEP, MUTEX, CONDITION, TEAM, NUMBER = 0, 16, 24, 32, 48, 49  # of a seat

# A range is one word, so that one compare-and-swap claims a task: the seats in use, the stop, the start.
TASK_BITS = 26
TASK_MASK = (1 << TASK_BITS) - 1
MOST_SEATS = 1024


def spread_arguments(threads: int) -> tuple[Any, ...]:
    """For `spread`, before the count of tasks."""
    memory, *sizes = _pool(min(threads, MOST_SEATS))
    return memory.ctypes.data, *sizes, _serve().address(()) if threads > 1 else 0


@functools.cache
def _pool(threads: int) -> tuple[np.ndarray, int, int]:
    teams = max(1, usable_cores() // threads)
    memory = aligned(8 * BLOCK * (1 + teams * (1 + threads)))
    memory.fill(0)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))  # workers outlive the interpreter
    on_fork(lambda: memory.fill(0))  # so each team starts its threads anew
    return memory, teams, threads


@jit
def spread(
    address: Value, teams: Value, threads: Value, serve: Value, tasks: Value, kernel: Callback
) -> None:
    pool = Pointer.at(address, int64)
    # Each other caller needs a core too.
    seats = smaller(smaller(tasks, threads), teams * threads - (pool + CALLERS).fetch_add(1))
    found = variable(pool)
    with loop(where(seats > 1, teams, 0)) as i:
        team = pool + BLOCK * (1 + i * (1 + threads))
        with when((team + BUSY).compare_swap(0, 1)):
            found.set(team)
            leave()
    team = found.get()
    with when(team.address == address), loop(tasks) as task:
        invoke(kernel.words, frame(), task, tasks, constant(0), kernel.words)
    with when(team.address != address):
        with when(team[STARTED] == 0, likely=False):
            _start(team, threads, serve)
        team[WORDS], team[FRAME], team[TASKS], team[DONE] = kernel.words.address, frame().address, tasks, 0
        with loop(seats) as number:
            start, stop = tasks * number // seats, tasks * (number + 1) // seats
            (_seat(team, number) + RANGE).publish((seats << TASK_BITS | stop) << TASK_BITS | start)
        _work(team, constant(0), seats)
        waited = variable(0)
        with forever():
            leave_if((team + DONE).atomic_load() == tasks)
            waited.add(1)
            relax(waited.get())
        (team + BUSY).publish(0)
    (pool + CALLERS).fetch_add(-1)


def _seat(team: Pointer, number: Value) -> Pointer:
    return team + BLOCK * (1 + number)


def _c(purpose: str, **given: Pointer | Value) -> Value:
    """Calls the system's function for that purpose, and gives the lowest byte of its result."""
    name, *parameters = C_FUNCTIONS[purpose]
    arguments = [given[x] if isinstance(x, str) else constant(x) for x in parameters]
    return Value(call("i8", name, *[x.typed for x in arguments]), int8)


def _on_seat(purpose: str, seat: Pointer) -> Value:
    return _c(purpose, mutex=seat + MUTEX, condition=seat + CONDITION)


def _start(team: Pointer, threads: Value, serve: Value) -> None:
    """If the system refuses a thread, the others steal its share."""
    team[STARTED] = 1
    with loop(1, threads) as number:
        seat = _seat(team, number)
        seat[TEAM], seat[NUMBER] = team.address, number
        _on_seat("new_mutex", seat)
        _on_seat("new_condition", seat)
        _c("start", handle=stack(int64, 1), body=serve, argument=seat)


def _unpack(word: Value) -> tuple[Value, Value, Value]:
    return word >> 2 * TASK_BITS, word >> TASK_BITS & TASK_MASK, word & TASK_MASK


def _offers(word: Value, number: Value) -> Value:
    seats, stop, start = _unpack(word)
    return (start < stop) & (number < seats)


@subroutine
def _work(team: Pointer, me: Value, seats: Value) -> None:
    """Runs tasks until none is left to claim."""
    finished = variable(0)
    with loop(seats) as distance:
        place = _seat(team, where(me + distance < seats, me + distance, me + distance - seats)) + RANGE
        with forever():
            word = place.atomic_load()
            leave_if(~_offers(word, me))
            _, stop, start = _unpack(word)
            with when(place.compare_swap(word, where(distance == 0, word + 1, word - (1 << TASK_BITS)))):
                # Only a claim keeps the launch from ending, so only now is it safe to read.
                _wake_children(team, me, seats)
                words, run = Pointer.at(team[WORDS], int64), Pointer.at(team[FRAME], int64)
                invoke(words, run, where(distance == 0, start, stop - 1), team[TASKS], me, words)
                finished.add(1)
    with when(finished.get() > 0):
        (team + DONE).fetch_add(finished.get())


def _wake_children(team: Pointer, me: Value, seats: Value) -> None:
    """Seats form a tree, since each wake-up is a system call. A missed one is tried at the next task."""
    with loop(2 * me + 1, smaller(2 * me + 3, seats)) as number:
        seat = _seat(team, number)
        asleep = (seat + ASLEEP).atomic_load() != 0
        with when(asleep, likely=False), when((_on_seat("try_lock", seat) == 0) == LOCKED_IS_ZERO):
            (seat + ASLEEP).publish(0)
            _on_seat("unlock", seat)
            _on_seat("signal", seat)


@jit
def _serve() -> None:
    """A worker's life. The system passes its seat where a kernel has its words."""
    seat = Pointer("%words", int64)
    team, me = Pointer.at(seat[TEAM], int64), seat[NUMBER]
    waited, idle_since = variable(0), variable(0)
    with forever():
        word = (seat + RANGE).atomic_load()
        with when(_offers(word, me)):
            _work(team, me, _unpack(word)[0])
            waited.set(0)
        with otherwise():
            waited.add(1)
            relax(waited.get())
            with when(waited.get() % PAUSES_PER_YIELD == 0):
                now = nanoseconds()
                idle_since.set(now, waited.get() == PAUSES_PER_YIELD)
                with when(now - idle_since.get() > SPIN_NS):
                    _sleep(seat, me)
                    waited.set(0)


def _sleep(seat: Pointer, me: Value) -> None:
    _on_seat("lock", seat)
    (seat + ASLEEP).atomic("xchg", 1)
    with when(~_offers((seat + RANGE).atomic_load(), me)):
        _on_seat("wait", seat)
    (seat + ASLEEP).publish(0)
    _on_seat("unlock", seat)


def relax(waited: Value) -> None:
    if target.X86:
        call("void", "llvm.x86.sse2.pause")
    elif target.ARM:
        call("void", "llvm.aarch64.isb", ("i32", "15"))  # `yield` does nothing on most cores
    with when(waited % PAUSES_PER_YIELD == 0):
        _c("yield")


def nanoseconds() -> Value:
    words = stack(int64, 2)
    words[1] = 0
    _c("clock", words=words)
    return words[0] * CLOCK_UNITS[0] + words[1] * CLOCK_UNITS[1]
