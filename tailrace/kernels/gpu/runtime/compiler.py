"""CUDA C++ to machine code, through NVRTC. It needs no GPU."""

from __future__ import annotations

import functools
import re
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from tailrace.kernels import cache
from tailrace.kernels.gpu import constants
from tailrace.registry.errors import DeviceError

SOURCES = Path(__file__).parent.parent  # where the paths of includes start
OPTIONS: tuple[str, ...] = (
    "--std=c++17",
    "--device-as-default-execution-space",
    "--device-int128",
    "--minimal",
)
OPTIONS += tuple(f"-D{name}={value}" for name, value in vars(constants).items() if name.isupper())
TARGETS = {90: "sm_90a"}  # with the instructions that only this architecture has
PATIENCE = 120  # seconds, for one kernel. Most take a fraction of one

_abandoned: dict[tuple[str, int], Future[bytes]] = {}


def compiled(name: str, text: str, architecture: int) -> bytes:
    """A cubin for a compute capability such as 90."""
    key = cache.digest(text, _included(text), OPTIONS, TARGETS, _version(), architecture)
    return cache.compiled(key, name, lambda: compile_text(name, text, architecture))


def compile_text(name: str, text: str, architecture: int) -> bytes:
    """NVRTC cannot be interrupted, so it gets a thread that can be left behind, once for each text."""
    _check_architecture(architecture)
    first = (text, architecture) not in _abandoned
    outcome = Future[bytes]() if first else _abandoned[text, architecture]
    if first:
        threading.Thread(target=_settle, args=(outcome, name, text, architecture), daemon=True).start()
    try:
        return outcome.result(PATIENCE if first else 0)
    except TimeoutError:
        _abandoned[text, architecture] = outcome
        raise DeviceError(
            f"{_title()} has not finished compiling {name} after {PATIENCE} s, and may never do so;"
            f" {_upgrade()}, then restart this process, where it still occupies a core"
        ) from None


def _check_architecture(architecture: int) -> None:
    known = _checked(nvrtc.nvrtcGetSupportedArchs())
    if architecture in known:
        return
    if architecture > min(known):
        cure = _upgrade()
    elif _version()[0] > 12:
        cure = 'install "tailrace[gpu-cuda12]" in place of "tailrace[gpu-cuda13]"'
    else:
        cure = 'use device="cpu"'
    raise DeviceError(f"{_title()} does not know this GPU's compute capability, {architecture / 10}; {cure}")


def _title() -> str:
    return "NVRTC {}.{}".format(*_version())


def _upgrade() -> str:
    if _version()[0] > 12:
        return 'get a newer one for "tailrace[gpu-cuda13]" with `pip install --upgrade nvidia-cuda-nvrtc`'
    return 'install "tailrace[gpu-cuda13]" in place of "tailrace[gpu-cuda12]"'


def _settle(outcome: Future[bytes], name: str, text: str, architecture: int) -> None:
    try:
        outcome.set_result(_compile(name, text, architecture))
    except Exception as problem:
        outcome.set_exception(problem)


def _compile(name: str, text: str, architecture: int) -> bytes:
    files = _files()
    program = _checked(
        nvrtc.nvrtcCreateProgram(text.encode(), name.encode(), len(files), [*files.values()], [*files])
    )
    try:
        target = TARGETS.get(architecture, f"sm_{architecture}")
        options = [option.encode() for option in (*OPTIONS, f"--gpu-architecture={target}")]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise DeviceError(f"NVRTC cannot compile {name}:\n{log[:-1].decode(errors='replace')}")
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@functools.cache
def _files() -> dict[bytes, bytes]:
    paths = sorted(SOURCES.rglob("*.cu*"))
    return {path.relative_to(SOURCES).as_posix().encode(): path.read_bytes() for path in paths}


def _included(text: str) -> list[str]:
    return [_digest(name) for name in re.findall(r'^#include "(.+)"', text, re.MULTILINE)]


@functools.cache
def _digest(file: str) -> str:
    text = _files()[file.encode()].decode()
    return cache.digest(text, _included(text))


@functools.cache
def _version() -> tuple[int, int]:
    return nvrtc.nvrtcVersion()[1:]


def _checked(returned: tuple[Any, ...]) -> Any:
    if returned[0]:
        raise DeviceError(f"NVRTC failed: {returned[0].name}")
    return returned[-1]
