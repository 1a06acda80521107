"""Heap: memory that kernels take as they go, and that lasts until its workspace begins another run.

It is for what is held by address, such as a string, which may be copied to any buffer and outlive the
iteration that made it. Each thread fills a chunk of its own. A launch that uses it says `allocates=True`.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tailrace.kernels.cpu.llvm import (
    CACHE_LINE,
    Pointer,
    Value,
    forever,
    larger,
    leave_if,
    loop,
    otherwise,
    subroutine,
    variable,
    when,
    worker,
)
from tailrace.kernels.cpu.llvm.jit import load
from tailrace.kernels.cpu.llvm.launch import SYMBOL, frame
from tailrace.kernels.cpu.llvm.text import Module, call, do, function
from tailrace.kernels.cpu.runtime.workspace import BUDGET, HEAP
from tailrace.registry.dtypes import int64, uint8

CHUNK_BYTES = 8 << 10
# A chunk's first words: the address of the one before, the bytes that had been taken before it, and its size.
BEFORE, AGE, SIZE, CHUNK_WORDS = range(4)
# The words of each thread: where its free bytes start and end, and its latest chunk.
TOP, END, LATEST = range(3)
WORDS = 2 * CACHE_LINE // 8
TAKEN = WORDS // 2  # among the first thread's: the bytes of all the chunks that there have ever been


class Heap:
    def __init__(self, threads: int) -> None:
        self._words = np.zeros(threads * WORDS, int64)
        self.address = self._words.ctypes.data
        self.empty = functools.partial(_emptier(), self.address, threads)

    def __del__(self) -> None:
        if "empty" in vars(self):
            self.empty()


def _words() -> Pointer:
    return Pointer.at(frame()[HEAP], int64)


def now() -> Value:
    """The heap's clock, which counts the bytes that have been taken."""
    return _words()[TAKEN]


def allocate(nbytes: Value, fail: Callable[[], Any]) -> Pointer:
    """At least one byte, with no alignment. Past `max_memory` it runs `fail`, which must leave the kernel."""
    own = _words() + worker() * WORDS
    with when(own[TOP] + nbytes > own[END], likely=False), when(~_add_chunk(own, nbytes)):
        fail()
    start = own[TOP]
    own[TOP] = start + nbytes
    return Pointer.at(start, uint8)


@subroutine
def _add_chunk(own: Pointer, needed: Value) -> Value:
    nbytes, chunk = larger(needed + CHUNK_WORDS * 8, CHUNK_BYTES), variable(0)
    with when((frame() + BUDGET).fetch_add(-nbytes) >= nbytes):
        chunk.set(Value(call("i64", "malloc", nbytes.typed), int64))
    with when(chunk.get() != 0):
        start = Pointer.at(chunk.get(), int64)
        start[BEFORE], start[AGE], start[SIZE] = own[LATEST], (_words() + TAKEN).fetch_add(nbytes), nbytes
        own[TOP], own[END], own[LATEST] = (start + CHUNK_WORDS).address, chunk.get() + nbytes, chunk.get()
    return chunk.get() != 0


@contextlib.contextmanager
def replacing(since: Value, threads: Value) -> Iterator[None]:
    """Frees the chunks that were taken from that time until now. The code inside copies what it needs."""
    until = now()
    _close_chunks(_words(), threads)
    yield
    frame()[BUDGET] += _free_chunks(_words(), threads, since, until)


def _close_chunks(words: Pointer, threads: Value) -> None:
    with loop(0, threads * WORDS, WORDS) as at:
        words[at + TOP] = words[at + END] = 0


def _free_chunks(words: Pointer, threads: Value, since: Any, until: Value) -> Value:
    """It gives their bytes."""
    freed = variable(0)
    with loop(0, threads * WORDS, WORDS) as at:
        link = variable(words + at + LATEST)
        with forever():
            leave_if((address := link.get()[0]) == 0)
            leave_if((chunk := Pointer.at(address, int64))[AGE] < since)
            with when(chunk[AGE] < until):
                link.get()[0] = chunk[BEFORE]
                freed.add(chunk[SIZE])
                call("void", "free", address.typed)
            with otherwise():
                link.set(chunk + BEFORE)
    return freed.get()


@functools.cache
def _emptier() -> Any:
    return ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(load("empty_heap", "empty_heap", _trace))


def _trace() -> str:
    module = Module()
    with function(module, f"{SYMBOL}(ptr %words, i64 %threads)"):
        words, threads = Pointer("%words", int64), Value("%threads", int64)
        _close_chunks(words, threads)
        _free_chunks(words, threads, 0, words[TAKEN])
        do("ret void")
    return str(module)
