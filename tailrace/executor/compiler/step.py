"""Recorder: the `Step` that a native kernel is handed while a plan is made."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from tailrace.executor.constants import Constant, Constants
from tailrace.graph.node import Node
from tailrace.kernels.native import Buffer, Device, Fault, Item, Launch, Loop, Message, Reserve, Storage
from tailrace.registry import DType
from tailrace.registry.sizes import Int, Size, indicator, provably, same, sym_min


def new_storage(nbytes: Int, device: Any) -> Storage:
    return Storage(nbytes, growable=type(nbytes) is Size, device=device)


class Recorder:
    """Appends the launches of one node after another to `items`."""

    def __init__(self, constants: Constants, device: Device) -> None:
        self.device = device  # of the node
        self.constants: dict[Storage, Constant] = {}  # all that the plan has to keep alive
        self.items: list[Item] = []
        self.outputs: tuple[Buffer, ...] = ()
        self.source: Any = None  # the graph's node
        self._session, self._unless_zero = constants, 1
        self._chosen: Int = 1  # or 0, in a run that gives another answer to an `either`

    def buffer_of(self, constant: Constant, device: Device | None = None) -> Buffer:
        buffer = constant.buffer(device or self.device)
        self.constants[buffer.storage] = constant
        return buffer

    def launch(self, code: Any, *arguments: Any, **options: Any) -> None:
        name = self.source.name if self.source else "results"
        if not same(self._unless_zero, 0):
            self.items.append(Launch(code, arguments, options, name, self._unless_zero, self.device))

    @contextlib.contextmanager
    def unless_zero(self, size: Int) -> Iterator[None]:
        outer = self._unless_zero
        if not provably(size > 0):
            self._unless_zero = size if same(outer, 1) else sym_min(outer, size)
        try:
            yield
        finally:
            self._unless_zero = outer

    def either(self, condition: Any) -> Iterator[bool]:
        holds, outer = indicator(condition), self._chosen
        for answer, size in ((True, holds), (False, 1 - holds)):
            if not same(size, 0):
                self._chosen = outer * size
                with self.unless_zero(size):
                    yield answer
        self._chosen = outer

    @contextlib.contextmanager
    def repeat_while(self, flag: Buffer) -> Iterator[None]:
        start = len(self.items)
        yield
        self.items[start:] = [Loop(self.items[start:], flag, [], self.source.name)]

    def reserve(self, storage: Storage, nbytes: Int) -> None:
        if not same(nbytes, storage.nbytes):
            storage.resized = True
        if storage.growable:
            self.items.append(
                Reserve(storage, nbytes, self.source.blame) if self.source else Reserve(storage, nbytes)
            )

    def scratch(self, dtype: DType, shape: Sequence[int]) -> Buffer:
        storage = new_storage(self._chosen * math.prod(shape) * dtype.itemsize, self.device)
        self.reserve(storage, storage.nbytes)
        return Buffer.dense(storage, dtype, shape)

    def fault(self, message: Message, *sizes: Int, source: Node | None = None) -> Fault:
        return Fault(message, (source or self.source).blame, sizes)

    def constant(self, array: np.ndarray) -> Buffer:
        return self.buffer_of(self._session.of(array))

    def packed(self, weights: Buffer, key: Hashable, pack: Callable[[np.ndarray], np.ndarray]) -> Buffer:
        return self.buffer_of(self.constants[weights.storage].packed(weights.layout, key, pack))

    def dense(self, x: Buffer) -> Buffer:
        if x.layout.contiguous:
            return x
        if x.constant and x.size * x.dtype.itemsize <= x.storage.nbytes:
            return self.packed(x, "dense", np.ascontiguousarray)
        self.copy(x, copied := self.scratch(x.dtype, x.shape))
        return copied

    def copy(self, source: Buffer, target: Buffer) -> None:
        if not same(target.size, 0):
            with self.unless_zero(target.size):
                self.device.copy(self, source, target)
