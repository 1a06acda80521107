"""The contract between the compiler and the native kernels of a device.

A native kernel runs at plan time. It is given buffers, which are places and not data, and describes
launches through a `Step`. It never allocates or synchronises, and its code reports a bad index
through a `Fault`. That is what lets it enter an arena, a call table or a CUDA graph.

Any size, stride or offset may be symbolic (see registry/sizes), and so may any integer among a launch's
arguments and options. A kernel chooses its code by `hint`, and that code must be right for every value.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from tailrace.kernels.native.buffers import ALIGNMENT, Buffer, Storage
from tailrace.kernels.native.items import (
    Assign,
    Branch,
    Call,
    Fault,
    Item,
    Launch,
    Loop,
    Message,
    Read,
    Reserve,
    buffers_of,
    leaves,
    walk,
)  # fmt: skip
from tailrace.registry import Array, DType, Ints
from tailrace.registry.sizes import Int

if TYPE_CHECKING:
    from tailrace.kernels.native.formula import Fusion

__all__ = [
    "ALIGNMENT", "Assign", "Branch", "Buffer", "Call", "Device", "Fault", "Item", "Launch", "Loop",
    "Message", "Program",
    "Read", "Reserve", "Step", "Storage", "Workspace", "buffers_of", "leaves", "walk",
]  # fmt: skip


class Step(Protocol):
    """What a native kernel is given first. Its launches never run when its outputs are empty."""

    outputs: tuple[Buffer, ...]  # dense, and apart from the inputs unless it is `in_place` or `overwrites`
    device: Device

    def launch(self, code: Any, *arguments: Any, **options: Any) -> None:
        """Appends a launch. Each starts after the one before has finished."""

    def scratch(self, dtype: DType, shape: Sequence[int]) -> Buffer:
        """Dense arena memory, with whatever was left in it, that lasts for this kernel's launches."""

    def fault(self, message: Message, *sizes: Int) -> Fault:
        """An error of this node. `{}` stands for the integer that is reported, then for each size."""

    def constant(self, array: np.ndarray) -> Buffer:
        """A small table that belongs to the plan."""

    def packed(self, weights: Buffer, key: Hashable, pack: Callable[[np.ndarray], np.ndarray]) -> Buffer:
        """`pack` of a constant buffer's value. It is computed once a session for each `key`."""

    def unless_zero(self, size: Int) -> AbstractContextManager[None]:
        """The launches inside are skipped in a run in which this size is 0."""

    def either(self, condition: Any) -> Iterator[bool]:
        """Each answer that a comparison of sizes may have. A run makes only the launches for its own."""

    def repeat_while(self, flag: Buffer) -> AbstractContextManager[None]:
        """The launches inside run until they leave this bool false. A timeout can end them in between."""

    def dense(self, x: Buffer) -> Buffer:
        """x if it is contiguous, or else a scratch copy."""

    def copy(self, source: Buffer, target: Buffer) -> None:
        """The device's `copy`, skipped if there is nothing to move."""


class Workspace(Protocol):
    """The memory and the status words of one run at a time. A session keeps a pool of them."""

    memory: Array  # the arena: uint8, aligned to ALIGNMENT
    blocks: dict[int, Array]  # likewise, for what has a symbolic size

    def grow(self, block: int, nbytes: int) -> None:
        """Makes a block this large, with what it holds at its start."""

    def reserve(self, nbytes: int) -> None:
        """Makes `memory` at least this large. Its contents need not survive."""

    def wait(self, deadline: float | None) -> None:
        """Returns when the device has finished. A program that cannot fail or loop need not have waited."""


class Program(Protocol):
    sizes: Sequence[Int]  # of a GPU's program: the symbolic sizes that its items use

    def __call__(
        self, workspace: Workspace, arrays: tuple[Array, ...], deadline: float | None, context: Any = None
    ) -> None:
        """Runs the items with `arrays` (contiguous, on the device) in the slots.

        The host hands `context` to each `Call`. For a GPU it is the list of the values of `sizes`.

        Several threads may call it at once, each with its own workspace. It raises `Fault.error`,
        and `Timeout` once `time.monotonic()` passes `deadline`.
        """


class Device(Protocol):
    """A place to compute, as one session uses it."""

    kind: str  # "cpu" or "gpu"
    xp: Any  # NumPy or CuPy
    threads: int
    precision: str  # see precision.py

    @property
    def narrow_activations(self) -> bool:
        """Whether it gains by keeping halves between products that round to them."""

    def bucket(self, size: int) -> tuple[int, int, int]:
        """The sizes that share a plan with this one, which is above 1: least, most and step."""

    def enable_native(self) -> None:
        """Registers the device's native kernels, whose import is slow."""

    def holds(self, value: Any) -> bool:
        """Whether this is an array in the device's memory."""

    def upload(self, value: Any) -> Array:
        """An array on the device, from NumPy or DLPack. It copies only what lies elsewhere."""

    def download(self, array: Array) -> np.ndarray: ...

    def empty(self, shape: Ints, dtype: DType) -> Array:
        """Memory for a result, which becomes the caller's."""

    def active(self) -> Any:
        """A context manager, inside which `xp` computes on this device and running out is a LimitError."""

    def workspace(self) -> Workspace: ...

    def load(self, items: Sequence[Item], budget: int = ...) -> Program:
        """`budget` is the most bytes that a run may reserve."""

    def copy(
        self,
        step: Step,
        source: Buffer,
        target: Buffer,
        take: Buffer | None = None,
        put: Buffer | None = None,
    ) -> None:
        """Launches a copy between views of one shape and any strides.

        `take` and `put` each hold one int64: elements to add to the source's or the target's offset.
        """

    def fuse(self, step: Step, fusion: Fusion) -> None:
        """Launches a formula."""
