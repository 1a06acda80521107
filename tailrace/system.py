"""The operating system: all that differs between Linux, macOS and Windows, and what a fork needs."""

from __future__ import annotations

import concurrent.futures.thread  # noqa: F401  (see no_fork)
import contextlib
import ctypes
import functools
import importlib
import math
import mmap
import os
import stat
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

WINDOWS, MACOS = sys.platform == "win32", sys.platform == "darwin"

# Forks. A child has only the thread that forked, so nobody is left there to release what the others held.

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def on_fork(in_child: Callable[[], object]) -> None:
    """Has it called in every child of a fork, for as long as the process lives."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=in_child)


def Lock() -> threading.Lock:
    """A lock that is free in a forked child. What it guards must be sound wherever its holder stops."""
    _locks.add(lock := threading.Lock())
    return lock


def RLock() -> threading.RLock:
    """The same, reentrant. If the thread that forks holds it, that thread still does in the child."""
    _locks.add(lock := threading.RLock())
    return lock


def _free_locks() -> None:
    for lock in _locks:
        if not (hasattr(lock, "_is_owned") and lock._is_owned()):
            lock._at_fork_reinit()  # as the standard library does with its own


on_fork(_free_locks)


def _awaited_lock() -> threading.RLock:
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


# A fork waits for these two, which guard what a child could neither finish nor discard. It takes the later
# one first, as everybody must, and then those of `logging` and `concurrent.futures`, which are older still.
no_fork = _awaited_lock()  # a compilation, or the import of a module
in_place = _awaited_lock()  # a change to part of a variable


@functools.cache
def imported(name: str) -> Any:
    """A module that a run is the first to need. A child would wait for ever for one that is half imported."""
    with no_fork:
        return importlib.import_module(name)


if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property as cached_property
else:

    class cached_property(functools.cached_property):
        """Python 3.11's holds a lock for the whole class while it computes."""

        def __init__(self, function: Callable[[Any], Any]) -> None:
            super().__init__(function)
            self.lock = contextlib.nullcontext()


class Ceiling:
    """A setting of the whole process, which threads lower for a while. The least that any asks for holds."""

    def __init__(self, get: Callable[[], int], put: Callable[[int], object]) -> None:
        self._get, self._put, self._lock = get, put, RLock()
        self._usual = 0
        self._asked: list[tuple[int, int]] = []  # a value, and by which thread
        on_fork(self._forget_other_threads)

    @contextlib.contextmanager
    def at_most(self, value: int) -> Iterator[None]:
        request = value, threading.get_ident()
        with self._lock:
            if not self._asked:
                self._usual = self._get()
            self._settle([*self._asked, request])
        try:
            yield
        finally:
            with self._lock:
                (rest := self._asked.copy()).remove(request)
                self._settle(rest)

    def _settle(self, asked: list[tuple[int, int]]) -> None:
        self._asked = self._asked or asked  # never empty while the setting is low, wherever a fork falls
        self._put(min([self._usual, *(value for value, _ in asked)]))
        self._asked = asked

    def _forget_other_threads(self) -> None:
        if self._asked:
            self._settle([request for request in self._asked if request[1] == threading.get_ident()])


# Cores and memory.


def usable_cores() -> int:
    """Those that the process may run on, or fewer if its container has a quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *map(math.ceil, cpu_quotas())])


def cpu_quotas(root: Path = Path("/")) -> Iterator[float]:
    """In cores, of this process's control group and those above it, in either version of cgroups."""
    try:
        groups = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return
    for _, controllers, path in groups:
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        # Version 1 may list `cpuacct,cpu` and mount `cpu,cpuacct`, or only link `cpu` to it.
        mounts = (root / "sys/fs/cgroup").glob("*cpu*") if controllers else [root / "sys/fs/cgroup"]
        group = Path(path.lstrip("/"))
        for folder in (mount / level for mount in mounts for level in (group, *group.parents)):
            with contextlib.suppress(OSError, ValueError):  # "max" means no quota, and so does -1
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    yield quota / period


@functools.cache
def amx_permitted() -> bool:
    """Asks Linux on x86-64 for the use of AMX's registers, by every thread and every fork from now on.

    Signal frames then need more room, so it refuses if a thread has too small a stack for them.
    """
    if sys.platform != "linux":
        return False
    arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    return ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0


def physical_memory() -> int:
    """The machine's, in bytes."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX, which starts with its own size
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return status[1]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def peak_memory() -> int:
    """The most bytes that this process has held at once."""
    if sys.platform == "win32":
        counters, this_process = (ctypes.c_uint64 * 9)(), ctypes.c_void_p(-1)  # PROCESS_MEMORY_COUNTERS
        ctypes.windll.kernel32.K32GetProcessMemoryInfo(this_process, counters, ctypes.sizeof(counters))
        return counters[1]
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if MACOS else 1024)


# Files.


def mapped(file: BinaryIO) -> mmap.mmap | bytes:
    """Its bytes, read as they are used. On Windows at once, since a mapped file could not be replaced."""
    if WINDOWS or not os.fstat(file.fileno()).st_size:  # an empty file cannot be mapped
        return file.read()
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def release_pages(mapping: mmap.mmap, start: int, nbytes: int) -> None:
    """Only advice, which a process that has locked its memory is refused."""
    with contextlib.suppress(OSError, AttributeError):
        mapping.madvise(mmap.MADV_DONTNEED, start - start % mmap.PAGESIZE, nbytes + start % mmap.PAGESIZE)


def cache_folder(name: str) -> str:
    """Where the user's caches belong, or among the temporary files if the user has no home."""
    usual = os.environ.get("LOCALAPPDATA", "") if WINDOWS else "~/Library/Caches" if MACOS else "~/.cache"
    for home in (os.environ.get("XDG_CACHE_HOME", ""), usual):
        if os.path.isabs(home := os.path.expanduser(home)):
            return os.path.join(home, name)
    import tempfile

    return os.path.join(tempfile.gettempdir(), name if WINDOWS else f"{name}-{os.geteuid()}")


def open_plainly(path: str, flags: int) -> int:
    """An opener that neither waits for a pipe nor follows a link."""
    return os.open(path, flags if WINDOWS else flags | os.O_NONBLOCK | os.O_NOFOLLOW)


def open_privately(path: str, flags: int) -> int:
    """An opener for a new file that only its owner may use. Root's is as readable as its folder."""
    readers = 0 if WINDOWS or os.geteuid() else os.stat(os.path.dirname(path)).st_mode & 0o044
    return os.open(path, flags, 0o600 | readers)


def trusted(status: os.stat_result) -> bool:
    """Whether only this user or root can have written it. Windows leaves that to its folder's access list."""
    shared = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return WINDOWS or (status.st_uid in (0, os.geteuid()) and not shared)


# Generated code. LLVM links an ELF object on Windows too, but only with its older linker, RuntimeDyld,
# which may put a kernel's sections too far apart for the small code model.
OBJECT_FORMAT, JIT_LINK = ("-elf", False) if WINDOWS else ("", True)

# The C functions behind native threads, each with its arguments: a number, or a name for the caller's.
# `clock` fills two words, which count the nanoseconds in CLOCK_UNITS.
C_FUNCTIONS: dict[str, tuple[Any, ...]]
if sys.platform == "win32":
    C_FUNCTIONS = {
        "start": ("CreateThread", 0, 0, "body", "argument", 0, 0),
        "yield": ("SwitchToThread",),
        "new_mutex": ("InitializeSRWLock", "mutex"),
        "lock": ("AcquireSRWLockExclusive", "mutex"),
        "try_lock": ("TryAcquireSRWLockExclusive", "mutex"),
        "unlock": ("ReleaseSRWLockExclusive", "mutex"),
        "new_condition": ("InitializeConditionVariable", "condition"),
        "wait": ("SleepConditionVariableSRW", "condition", "mutex", 0xFFFFFFFF, 0),
        "signal": ("WakeConditionVariable", "condition"),
        "clock": ("QueryPerformanceCounter", "words"),
    }
    CLOCK_UNITS = max(1, round(1e9 * time.get_clock_info("perf_counter").resolution)), 0
else:
    C_FUNCTIONS = {
        "start": ("pthread_create", "handle", 0, "body", "argument"),
        "yield": ("sched_yield",),
        "new_mutex": ("pthread_mutex_init", "mutex", 0),
        "lock": ("pthread_mutex_lock", "mutex"),
        "try_lock": ("pthread_mutex_trylock", "mutex"),
        "unlock": ("pthread_mutex_unlock", "mutex"),
        "new_condition": ("pthread_cond_init", "condition", 0),
        "wait": ("pthread_cond_wait", "condition", "mutex"),
        "signal": ("pthread_cond_signal", "condition"),
        "clock": ("clock_gettime", int(time.CLOCK_MONOTONIC), "words"),
    }
    CLOCK_UNITS = 1_000_000_000, 1
LOCKED_IS_ZERO = not WINDOWS  # in the lowest byte of what `try_lock` returns


def pinned_symbols(names: Iterable[str]) -> dict[str, Any]:
    """Addresses not to be left to the linker: a Windows process has several of `malloc` and of `pow`."""
    if not WINDOWS:
        return {}
    runtime = ctypes.CDLL("ucrtbase")
    return {
        name: ctypes.cast(runtime[name], ctypes.c_void_p).value for name in names if hasattr(runtime, name)
    }
