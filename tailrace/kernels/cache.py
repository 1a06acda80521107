"""Compiled code on disk, for every device.

The cache can only ever cost time. An entry that is damaged, unreadable or unwritable is made again,
and one that anyone but the user or root could have written is ignored, since what is in it gets executed.
"""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
import random
import stat
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

from tailrace import system
from tailrace.registry.errors import Timeout

MAX_BYTES = 512 << 20
KEPT_SHARE = 0.75  # of MAX_BYTES, after the least recently used entries have gone
SWEEP_BYTES = 8 << 20  # written, on average, between two looks at the total
BLOCK_BYTES = 4096  # the least that a file takes on disk
SUFFIX = ".tailrace"  # nothing else in the folder is counted or removed
CHECKSUM_BYTES = hashlib.sha256().digest_size

# Entered with a kernel's name around each compilation. The command line sets it to show progress.
progress: Callable[[str], AbstractContextManager[Any]] = contextlib.nullcontext
_warned: set[str] = set()  # folders
_deadline: ContextVar[float | None] = ContextVar("deadline", default=None)


@contextlib.contextmanager
def compiling_until(deadline: float | None) -> Iterator[None]:
    """After that time by `time.monotonic`, this thread starts no compilation."""
    token = _deadline.set(deadline)
    try:
        yield
    finally:
        _deadline.reset(token)


@contextlib.contextmanager
def compiler_lock() -> Iterator[None]:
    """The right to use a compiler that serves one thread at a time, and that a fork must not interrupt."""
    deadline = _deadline.get()
    left = math.inf if deadline is None else deadline - time.monotonic()
    if left <= 0 or not system.no_fork.acquire(timeout=left if left < threading.TIMEOUT_MAX else -1):
        raise Timeout("the run did not finish within its timeout, while its kernels were compiled")
    try:
        yield
    finally:
        system.no_fork.release()


def folder() -> str:
    chosen = os.path.expanduser(os.environ.get("TAILRACE_CACHE_DIR", ""))
    return chosen if chosen and not chosen.startswith("~") else system.cache_folder("tailrace")


def digest(*parts: object) -> str:
    """A key for everything that an entry depends on: its source, the compiler and the processor."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:40]


def compiled(key: str, name: str, make: Callable[[], bytes]) -> bytes:
    """The entry for `key`, which comes from `digest`. `make` compiles it if there is none."""
    data = read(key)
    if data is None:
        with progress(name):
            data = make()
        write(key, data)
    return data


def read(key: str) -> bytes | None:
    try:
        with open(_path(key), "rb", buffering=0, opener=system.open_plainly) as file:
            if not stat.S_ISREG((status := os.fstat(file.fileno())).st_mode):
                return None
            if not system.trusted(status):
                _ignore("others could have written them: only root or this user may own them or write them")
                return None
            content = file.readall()
    except PermissionError:
        _ignore("this user may not read them; its owner can run `chmod -R a+rX` on it")
        return None
    except OSError:
        return None
    data = content[CHECKSUM_BYTES:]
    return data if content[:CHECKSUM_BYTES] == _checksum(key, data) else None


def write(key: str, data: bytes) -> None:
    """Readers see all of an entry or none of it, however many processes write it at once."""
    draft = _path(f"{key}-{os.urandom(8).hex()}")
    try:
        os.makedirs(folder(), mode=0o700, exist_ok=True)
        with open(draft, "xb", opener=system.open_privately) as file:
            file.write(_checksum(key, data) + data)
        os.replace(draft, _path(key))
    except OSError:
        _remove(draft)
    # By chance, because a count would start again in each short-lived process.
    if random.SystemRandom().random() * SWEEP_BYTES < max(len(data), BLOCK_BYTES):
        _sweep()


def size() -> tuple[int, int]:
    """How many entries there are, and their bytes."""
    entries = _entries()
    return len(entries), sum(status.st_size for _, status in entries)


def clear() -> None:
    for path, _ in _entries():
        _remove(path)


def _path(key: str) -> str:
    return os.path.join(folder(), key + SUFFIX)


def _ignore(cause: str) -> None:
    if folder() not in _warned:
        _warned.add(folder())
        warnings.warn(
            f"tailrace ignores entries of its compile cache, {folder()}, since {cause}", stacklevel=1
        )


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def _entries() -> list[tuple[str, os.stat_result]]:
    found = []
    with contextlib.suppress(OSError), os.scandir(folder()) as listing:
        for entry in listing:
            if entry.name.endswith(SUFFIX):
                with contextlib.suppress(OSError):  # another process has just removed it
                    found.append((entry.path, entry.stat(follow_symlinks=False)))
    return found


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


def _sweep() -> None:
    entries = sorted(_entries(), key=lambda entry: max(entry[1].st_atime, entry[1].st_mtime))
    sizes = [max(status.st_size, BLOCK_BYTES) for _, status in entries]
    total = sum(sizes)
    if total <= MAX_BYTES:
        return
    for (path, _), nbytes in zip(entries, sizes):
        if total > MAX_BYTES * KEPT_SHARE:
            _remove(path)
            total -= nbytes
