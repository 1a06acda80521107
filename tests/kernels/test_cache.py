"""The compile cache can cost time, but never an answer."""

import os
import stat
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tailrace as tr
from tailrace.kernels import cache
from tests.support.forks import holds_in_a_child, needs_fork

posix = pytest.mark.skipif(os.name != "posix", reason="Windows has access lists, and no modes")

KEY = cache.digest("source", "compiler", "processor")
# Each of several processes prints a sum, and how many kernels it had to compile.
PROGRAM = """
import contextlib, os, sys, numpy as np, tailrace as tr
from tailrace.kernels import cache
import tailrace.kernels.cpu.llvm
compiled = []
cache.progress = lambda name: contextlib.nullcontext(compiled.append(name))
with tr.Graph() as graph:
    total = tr.reduce_sum(x := tr.placeholder("float16", [100]))
for _ in range(int(sys.argv[1]) - 1):
    if os.fork():
        break
answer = tr.Session(graph, threads=1).run(total, {x: np.ones(100, "float16")})
os.write(1, b"%d %d," % (answer, len(compiled)))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TAILRACE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def in_processes(count, **environment):
    command = [sys.executable, "-c", PROGRAM, str(count)]
    printed = subprocess.check_output(command, env=os.environ | environment, text=True)
    return [tuple(map(int, report.split())) for report in printed.split(",")[:-1]]


@posix
def test_an_entry_is_made_once_and_is_private(folder):
    assert cache.compiled(KEY, "kernel", lambda: b"code") == b"code"
    assert cache.compiled(KEY, "kernel", lambda: b"again") == b"code"
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())] == [0o700, 0o600]


def replace_with_another_entry(path):
    cache.write(cache.digest("other"), b"other")
    path.with_stem(cache.digest("other")).replace(path)


DAMAGE = {
    "emptied": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "altered": lambda path: path.write_bytes(path.read_bytes()[:-1] + b"!"),
    "another entry": replace_with_another_entry,
    "writable by others": pytest.param(lambda path: path.chmod(0o666), marks=posix),
    "a folder": lambda path: (path.unlink(), path.mkdir()),
    "a pipe": pytest.param(lambda path: (path.unlink(), os.mkfifo(path)), marks=posix),
}


@pytest.mark.filterwarnings("ignore:tailrace ignores")
@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_entry_is_made_again(folder, damage):
    cache.write(KEY, b"old")
    damage(*folder.iterdir())
    assert cache.compiled(KEY, "kernel", lambda: b"new") == b"new"


@posix
def test_entries_that_are_ignored_are_warned_of_once(folder):
    for key in "ab":
        cache.write(key, b"code")
        (folder / f"{key}{cache.SUFFIX}").chmod(0o664)
    with pytest.warns(UserWarning, match="others could have written") as caught:
        assert [cache.read(key) for key in "ab"] == [None, None]
    assert len(caught) == 1


BAKED = {
    "in a folder that all may read": (0o755, 0, b"code", []),
    "in root's private folder": (0o700, 0, None, ["chmod -R a+rX"]),
    "by a third user": (0o755, 4321, None, ["others could have written"]),
}


@pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="only root can change users")
@pytest.mark.parametrize(("mode", "owner", "want", "causes"), BAKED.values(), ids=BAKED)
def test_a_cache_baked_into_an_image(monkeypatch, mode, owner, want, causes):
    def as_the_service():
        os.setuid(1234)
        with warnings.catch_warnings(record=True, action="always") as caught:
            found = cache.read(KEY)
        return found == want and all(x in str(y.message) for x, y in zip(causes, caught, strict=True))

    with tempfile.TemporaryDirectory(dir="/tmp") as baked:
        monkeypatch.setenv("TAILRACE_CACHE_DIR", baked)
        os.chmod(baked, mode)
        cache.write(KEY, b"code")
        os.chown(*Path(baked).iterdir(), owner, 0)
        assert holds_in_a_child(as_the_service)


@pytest.mark.parametrize("variables", [{}, {"XDG_CACHE_HOME": "relative"}, {"TAILRACE_CACHE_DIR": "~/mine"}])
def test_without_a_home_it_is_among_the_temporary_files(monkeypatch, variables):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(pytest.importorskip("pwd"), "getpwuid", {}.__getitem__)
    assert Path(cache.folder()).parent == Path(tempfile.gettempdir())


def test_a_folder_that_cannot_be_written_is_done_without(folder):
    folder.write_text("a file, which stops even root")
    assert cache.compiled(KEY, "kernel", lambda: b"code") == b"code"
    assert cache.size() == (0, 0)


def test_the_size_is_bounded_and_the_oldest_entries_go(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 8 * cache.BLOCK_BYTES)
    monkeypatch.setattr(cache, "SWEEP_BYTES", 1)
    for i in range(30):
        cache.write(str(i), b"code")
        os.utime(folder / f"{i}{cache.SUFFIX}", (i, i))
    assert cache.size()[0] <= 8
    assert (cache.read("0"), cache.read("29")) == (None, b"code")


def test_a_deadline_ends_the_wait_for_the_compiler():
    def compile_within(seconds):
        with cache.compiling_until(time.monotonic() + seconds), cache.compiler_lock():
            return "compiled"

    with ThreadPoolExecutor() as pool:
        with cache.compiler_lock(), pytest.raises(tr.Timeout):
            pool.submit(compile_within, 0.05).result()
        assert pool.submit(compile_within, float("inf")).result() == "compiled"


def test_clearing_leaves_other_files(folder):
    cache.write(KEY, b"code")
    (folder / "notes.txt").write_text("mine")
    cache.clear()
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


@needs_fork
def test_processes_fill_it_together_and_processors_do_not_share():
    assert [total for total, _ in in_processes(8)] == [100] * 8
    assert in_processes(1) == [(100, 0)]
    if os.uname().machine == "x86_64":
        ((total, compiled),) = in_processes(1, TAILRACE_CPU="x86-64")
        assert total == 100 and compiled
