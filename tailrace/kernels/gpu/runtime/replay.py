"""A schedule at the addresses of one workspace, launched by the host."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import cupy
from cuda.bindings import driver as cuda

from tailrace.kernels.gpu.runtime.driver import Card, Module, failure
from tailrace.kernels.gpu.runtime.entry import Condition, Entry, Word
from tailrace.kernels.gpu.runtime.schedule import Conditional, Schedule, Task
from tailrace.kernels.gpu.runtime.workspace import GpuWorkspace
from tailrace.kernels.native import Buffer, Launch, Storage


class Loaded(NamedTuple):
    schedule: Schedule
    card: Card
    modules: Mapping[str, Module]  # by the text of an entry


class Replay:
    """Knows the address of each buffer. Its two kinds differ in how they run."""

    def __init__(self, loaded: Loaded, workspace: GpuWorkspace) -> None:
        schedule, self.card, self.modules = loaded
        self.frame, self.arena = workspace.frame.data.ptr, workspace.memory.data.ptr
        self.stand_ins = {s: cupy.empty(s.nbytes, "uint8") for s in schedule.stand_ins.values()}
        self.endless = schedule.endless
        self.handles: dict[Condition, int] = {}

    def run(self, workspace: GpuWorkspace, stream: int, addresses: list[int], deadline: float | None) -> None:
        raise NotImplementedError

    def value(self, word: Word) -> int:
        """Of a slot, only the offset is known yet."""
        if isinstance(word, Buffer):
            return self._base(word.storage) + word.byte_offset
        return self.handles.get(word, 0) if isinstance(word, Condition) else word

    def _base(self, storage: Storage) -> int:
        if storage.slot is not None:
            return 0
        array = self.stand_ins.get(storage, storage.array)
        return self.arena + storage.start if array is None else array.data.ptr

    def arguments(self, entry: Entry) -> tuple[Any, Any]:
        """The words, and the list of one pointer to them that the driver takes."""
        words = (ctypes.c_uint64 * (1 + len(entry.words)))(self.frame, *map(self.value, entry.words))
        return words, ctypes.c_void_p(ctypes.addressof(words))


def set_sizes(parameters: Any, entry: Entry) -> None:
    """Of a launch or of a graph's node, which name them alike."""
    parameters.gridDimX, parameters.gridDimY, parameters.gridDimZ = entry.blocks
    parameters.blockDimX, parameters.blockDimY, parameters.blockDimZ = entry.threads
    parameters.sharedMemBytes = entry.shared


def _in_slots(values: Sequence[Any]) -> list[tuple[int, int, int]]:
    """Each one's position, slot and offset."""
    buffers = [(i, x) for i, x in enumerate(values) if isinstance(x, Buffer)]
    return [(i, x.storage.slot, x.byte_offset) for i, x in buffers if x.storage.slot is not None]


class KernelCall:
    """Everything but the slots' addresses and the stream is laid out beforehand."""

    def __init__(self, replay: Replay, entry: Entry) -> None:
        self.module: Module = replay.modules[entry.text]
        self.words, self._pointer = replay.arguments(entry)
        self.parameters = ctypes.addressof(self._pointer)
        self.slots = _in_slots((None, *entry.words))
        self.stream = 0
        self.config = config = cuda.CUlaunchConfig()
        set_sizes(config, entry)
        if replay.card.overlaps_launches and entry.early:
            overlap = cuda.CUlaunchAttribute()
            overlap.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [overlap], 1

    def __call__(self, stream: int, addresses: list[int]) -> None:
        words = self.words
        for position, slot, offset in self.slots:
            words[position] = addresses[slot] + offset
        if stream != self.stream:
            self.config.hStream = self.stream = stream
        (status,) = cuda.cuLaunchKernelEx(self.config, self.module.function, self.parameters, 0)
        if status:
            raise failure(status)


class LibraryCall:
    def __init__(self, replay: Replay, launch: Launch) -> None:
        self.library = launch.code
        self.values = [replay.value(x) if isinstance(x, Buffer) else x for x in launch.arguments]
        self.slots = _in_slots(launch.arguments)

    def __call__(self, stream: int, addresses: list[int]) -> None:
        for position, slot, offset in self.slots:
            self.values[position] = addresses[slot] + offset
        self.library.prepare()
        self.library.call(stream, *self.values)


class HostReplay(Replay):
    """The host makes each launch. If there are conditionals, it waits to learn what each has chosen."""

    def __init__(self, loaded: Loaded, workspace: GpuWorkspace) -> None:
        super().__init__(loaded, workspace)
        self.calls = [self._call(task) for task in loaded.schedule.tasks]

    def _call(self, task: Task) -> Any:
        if isinstance(task, Conditional):
            return task._replace(bodies=[[*map(self._call, body)] for body in task.bodies])
        return KernelCall(self, task) if isinstance(task, Entry) else LibraryCall(self, task)

    def run(self, workspace: GpuWorkspace, stream: int, addresses: list[int], deadline: float | None) -> None:
        _perform(self.calls, workspace, stream, addresses, deadline)


def _perform(
    calls: list[Any], workspace: GpuWorkspace, stream: int, addresses: list[int], deadline: float | None
) -> None:
    for call in calls:
        if type(call) is not Conditional:
            call(stream, addresses)
        elif call.repeats:
            while workspace.choice(deadline):
                _perform(call.bodies[0], workspace, stream, addresses, deadline)
        else:
            _perform(call.bodies[workspace.choice(deadline)], workspace, stream, addresses, deadline)
