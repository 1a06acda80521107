"""The `__global__` function around a launch. Its one parameter is a row of 64-bit words."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

from tailrace.kernels.gpu.constants import SLOT_SHIFT
from tailrace.kernels.gpu.grids import THREADS
from tailrace.kernels.gpu.source import Code
from tailrace.kernels.native import Buffer, Fault, Launch, Storage
from tailrace.registry.dtypes import uint8
from tailrace.registry.layout import Layout
from tailrace.registry.sizes import Int, Size

MOST_PREFETCHED_BYTES = 8 << 20  # more could push out of the cache what is still to be read
FRAME = object()  # among a launch's arguments, the `Frame*` of the workspace


class Handle:
    """Among a launch's arguments, the handle by which a kernel tells a loop or a branch what to do."""


class Address(NamedTuple):
    """A buffer's, in a form that needs no arithmetic on sizes, since that ends with the compilation."""

    storage: Storage
    offset: Int  # bytes


Word = int | Size | Address | Handle


def word_of(value: Any) -> Word:
    if isinstance(value, Buffer):
        return Address(value.storage, word_of(value.byte_offset))
    return value if isinstance(value, Size | Handle) else int(value)


def first_byte(storage: Storage) -> Buffer:
    return Buffer(storage, uint8, Layout((), ()))


class Entry(NamedTuple):
    """A kernel, ready to compile. The frame's address goes in front of `words`."""

    name: str
    text: str
    words: tuple[Word, ...]
    blocks: tuple[Int, ...]  # only the first may be symbolic
    threads: tuple[int, ...]
    shared: int
    early: bool = True  # it may be launched while the kernel before it still runs
    unless_zero: Int = 1


class Writer:
    """Collects the words and the declarations that calls need.

    Args:
        indirect: Slots are looked up in the frame, so that the words can stay the same from run to run.
    """

    def __init__(self, indirect: bool) -> None:
        self.indirect = indirect
        self.words: list[Word] = []
        self.files = dict.fromkeys(["runtime/frame.cuh"])
        self.definitions: dict[str, None] = {}

    def word(self, value: Any) -> str:
        self.words.append(word_of(value))
        return f"words[{len(self.words)}]"

    def integer(self, value: Int) -> str:
        return self.word(value)

    def pointer(self, buffer: Buffer) -> str:
        if self.indirect and (slot := buffer.storage.slot) is not None:
            word = self.word((slot << SLOT_SHIFT) + buffer.byte_offset)
            return f"slot_pointer<{buffer.dtype.name}>(frame, {word})"
        return f"global_pointer<{buffer.dtype.name}>({self.word(buffer)})"

    def argument(self, value: Any) -> str:
        if value is None:
            return "nullptr"
        if value is FRAME:
            return "frame"
        if isinstance(value, Handle):
            return self.word(value)
        if isinstance(value, Buffer):
            return self.pointer(value)
        if isinstance(value, Fault):
            return f"Fault{{frame, {self.word(value.code)}}}"
        if isinstance(value, tuple):
            return f"Ints<{len(value)}>{{{{{', '.join(map(self.integer, value))}}}}}"
        if isinstance(value, float):
            return f"__longlong_as_double({self.integer(*struct.unpack('q', struct.pack('d', value)))})"
        return self.integer(value)

    def call(self, launch: Launch) -> str:
        code: Code = launch.code
        arguments = [self.argument(value) for value in launch.arguments]
        self.files[code.file] = None
        if functor := code.functor:
            self.files["fusion/formula.cuh"] = self.definitions[functor.definition] = None
            first = len(arguments) - functor.fields
            arguments[first:] = [f"{functor.name}{{{', '.join(arguments[first:])}}}"]
        return f"{code}({', '.join(arguments)});"

    def prefetch(self, weights: Buffer | None) -> list[str]:
        """Code that starts to bring a whole constant into the cache."""
        if weights is None or not weights.constant:
            return []
        storage = weights.storage
        if not storage.nbytes == weights.size * weights.dtype.itemsize <= MOST_PREFETCHED_BYTES:
            return []
        return [f"prefetch({self.pointer(first_byte(storage))}, {self.integer(storage.nbytes)});"]

    def text(
        self, name: str, bounds: str, body: Iterable[str], cluster: int = 1, ahead: Iterable[str] = ()
    ) -> str:
        """What is `ahead` runs while the kernel before may still be writing."""
        lines = [
            *(f'#include "{file}"' for file in self.files),
            *self.definitions,
            f'extern "C" __global__ void __launch_bounds__({bounds})',
            *[f"__cluster_dims__({cluster}, 1, 1)"] * (cluster > 1),
            f"{name}(const Ints<{len(self.words) + 1}> words) {{",
            "    Frame* frame = global_pointer<Frame>(words[0]);",
            *(f"    {line}" for line in (*ahead, "follow_previous_kernel();", *body)),
            "}\n",
        ]
        return "\n".join(lines)


def entry_of(launch: Launch, indirect: bool = False) -> Entry:
    writer, options = Writer(indirect), launch.options
    blocks, threads = _three(options.get("blocks", 1)), _three(options.get("threads", THREADS))
    bounds = str(math.prod(threads)) + (f", {options['resident']}" if "resident" in options else "")
    name = f"tailrace_{launch.code.function}"
    ahead = writer.prefetch(options.get("weights"))
    text = writer.text(name, bounds, [writer.call(launch)], options.get("cluster", 1), ahead)
    shared, early = options.get("shared", 0), options.get("early", True)
    return Entry(name, text, tuple(writer.words), blocks, threads, shared, early, launch.unless_zero)


def _three(sizes: Int | tuple[Int, ...]) -> tuple[Int, ...]:
    return (*sizes, 1, 1)[:3] if isinstance(sizes, tuple) else (sizes, 1, 1)
