"""Runs native CPU kernels on NumPy arrays, with no graph and no planner.

    step = Harness(threads=2, guard="after")
    x, out = step.input(array), step.output(float32, shape)
    my_kernel(step, x, k=3)            # or step.launch(code, x, out, n, tasks=4)
    (result,) = step.run()             # step.program() gives a function to time

`input` keeps an array's strides. With `guard`, every buffer lies against a page that cannot be touched.
"""

from types import SimpleNamespace

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

from tailrace.executor.compiler.step import Recorder
from tailrace.kernels.cpu.device import CpuDevice
from tailrace.kernels.native import ALIGNMENT, Buffer, Storage
from tailrace.registry.layout import Layout
from tests.support.guard_pages import GUARDS as GUARDS
from tests.support.guard_pages import guarded

JUNK = 0xCD  # fills what a kernel must write before it reads


quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)


@st.composite
def views(draw, shape, dtype=np.float32):
    """Random numbers in [-4, 4), perhaps transposed, reversed, spaced out or repeated."""
    order = draw(st.permutations(range(len(shape)))) if draw(st.booleans()) else range(len(shape))
    steps = [draw(st.sampled_from([1, 1, 1, 0, 2, -1])) for _ in shape]
    whole = [shape[i] * abs(steps[i]) or 1 for i in order]
    x = (np.random.default_rng(len(shape)).random(whole) * 8 - 4).astype(dtype).transpose(np.argsort(order))
    return np.broadcast_to(x[tuple(slice(None, None, step or 1) for step in steps)], shape)


class Harness(Recorder):
    def __init__(self, threads=1, guard=None, precision="float32"):
        super().__init__(None, CpuDevice(threads, precision))
        self.guard = guard
        self.source = SimpleNamespace(name="node", blame=lambda error: error)

    def _allocate(self, nbytes, alignment):
        if self.guard:
            padding = -nbytes % alignment
            memory = guarded(nbytes + padding, self.guard)[:nbytes]
        else:
            memory = np.empty(nbytes + ALIGNMENT, np.uint8)
            memory = memory[-memory.ctypes.data % ALIGNMENT :][:nbytes]
        memory[:] = JUNK
        return Storage(nbytes, array=memory)

    def input(self, array, constant=False):
        array = np.asarray(array)
        strides = tuple(stride // array.itemsize for stride in array.strides)
        reach = [stride * (n - 1) for n, stride in zip(array.shape, strides)] if array.size else []
        low, high = sum(r for r in reach if r < 0), sum(r for r in reach if r > 0)
        storage = self._allocate((high - low + 1) * array.itemsize, 1)
        buffer = Buffer(storage, array.dtype, Layout(array.shape, strides, -low))
        self.array(buffer)[...] = array
        if constant:
            storage.host = storage.array.view(array.dtype)
        return buffer

    def output(self, dtype, shape, initial=None):
        layout = Layout.dense(shape)
        buffer = Buffer(self._allocate(layout.size * np.dtype(dtype).itemsize, 1), np.dtype(dtype), layout)
        if initial is not None:
            self.array(buffer)[...] = initial
        self.outputs += (buffer,)
        return buffer

    def array(self, buffer):
        strides = [stride * buffer.dtype.itemsize for stride in buffer.strides]
        return np.ndarray(buffer.shape, buffer.dtype, buffer.storage.array, buffer.byte_offset, strides)

    def program(self):
        program, workspace = self.device.load(self.items), self.device.workspace()
        return lambda deadline=None: program(workspace, (), deadline)

    def run(self):
        self.program()()
        return tuple(map(self.array, self.outputs))

    # What follows puts the memory of a Step under guard.

    def scratch(self, dtype, shape):
        layout = Layout.dense(shape)
        return Buffer(self._allocate(layout.size * dtype.itemsize, ALIGNMENT), dtype, layout)

    def constant(self, array):
        buffer = self.scratch(array.dtype, array.shape)
        self.array(buffer)[...] = array
        buffer.storage.host = buffer.storage.array.view(array.dtype)
        return buffer

    def packed(self, weights, key, pack):
        return self.constant(pack(self.array(weights)))

    def dense(self, x):
        if x.layout.contiguous:
            return x
        self.copy(x, copied := self.scratch(x.dtype, x.shape))
        return copied
