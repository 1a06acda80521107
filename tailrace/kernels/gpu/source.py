"""What a launch on the GPU can run: a function in a `.cu` file, or a library's call.

A kernel is a `DEVICE void` function, usually a template. Its `__global__` entry is generated, which
leaves the runtime free to choose how addresses reach it, and to call several from one entry.

    SCAN_CU = Source("scan.cu")
    step.launch(SCAN_CU["scan_rows", x.dtype, "Sum"], x, *step.outputs, width, blocks=rows)

| In `step.launch` | In C++ |
|---|---|
| Buffer | a pointer to its first element, of its dtype |
| int, bool, Size | int64 |
| float | double |
| tuple of N of those | `Ints<N>` |
| Fault | `Fault` |
| None | `nullptr` |

The options are `blocks` and `threads` (a number or up to three), `shared` (bytes, for `dynamic_shared`),
`resident` (blocks that must fit on a multiprocessor, which caps registers), `cluster` (blocks that run
together, from Hopper on), `weights` (an argument to prefetch if it is constant), `early` (see
runtime/entry.py) and those of runtime/stitch.py. Of these, only `work` and the first number of `blocks` may
be symbolic.
A launch of no blocks is skipped. No template argument is symbolic, so one kernel serves a whole bucket.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tailrace.registry import DType


class Functor(NamedTuple):
    """A generated struct, which the kernel gets in place of a launch's last `fields` arguments."""

    name: str
    definition: str
    fields: int


class Code(NamedTuple):
    file: str
    function: str
    parameters: tuple[str, ...] = ()  # of the template
    functor: Functor | None = None

    def __str__(self) -> str:
        return f"{self.function}<{', '.join(self.parameters)}>" if self.parameters else self.function


@dataclass(frozen=True)
class Source:
    """A file, by its path from this folder. Index it with a function's name and its template arguments."""

    file: str

    def __getitem__(self, key: str | tuple[Any, ...]) -> Code:
        function, *parameters = (key,) if isinstance(key, str) else key
        return Code(self.file, function, tuple(map(spelled, parameters)))


@dataclass(frozen=True)
class Library:
    """`call(stream, *arguments)` gets addresses for buffers, and must only enqueue work on that stream.

    It may be called just once, while the stream is captured, so it takes its memory from `step.scratch`.
    `prepare` is then called first, on the same thread and device, for whatever a capture forbids.
    """

    name: str
    call: Callable[..., None]
    reads: tuple[int, ...]  # positions among the arguments
    writes: tuple[int, ...]
    prepare: Callable[[], object] = lambda: None

    def __str__(self) -> str:
        return self.name


def spelled(parameter: DType | bool | int | str) -> str:
    """A template argument, in C++."""
    if isinstance(parameter, np.dtype):
        return parameter.name
    return str(parameter).lower() if isinstance(parameter, (bool, np.bool_)) else str(parameter)
