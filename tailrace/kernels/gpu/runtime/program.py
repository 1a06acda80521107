"""Loads a plan's items, and runs them: launch by launch if they are few, and otherwise as a CUDA graph."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from cupy.cuda import get_current_stream
from cupy.cuda.runtime import getDevice, setDevice

from tailrace.kernels.gpu.runtime.driver import Card, failure
from tailrace.kernels.gpu.runtime.graphs import GraphReplay
from tailrace.kernels.gpu.runtime.replay import HostReplay, Loaded, Replay
from tailrace.kernels.gpu.runtime.schedule import Schedule
from tailrace.kernels.gpu.runtime.workspace import CUDA_ERRORS, GpuWorkspace
from tailrace.kernels.native import Item
from tailrace.registry import Array


class GpuProgram:
    def __init__(self, items: Sequence[Item], card: Card, threads: int) -> None:
        self.items = items  # they keep the constants and the faults alive
        self.card = card
        self.schedule = Schedule(items, card.conditional_nodes)
        names = {entry.text: entry.name for entry in self.schedule.entries()}
        with ThreadPoolExecutor(threads) as pool:
            modules = dict(zip(names, pool.map(card.module, names.values(), names)))
        for entry in self.schedule.entries():
            modules[entry.text].allow_shared(entry.shared)
        self.loaded = Loaded(self.schedule, card, modules)

    def __call__(self, workspace: GpuWorkspace, arrays: tuple[Array, ...], deadline: float | None) -> None:
        index = self.card.index
        try:
            previous = getDevice()
            setDevice(index)  # even if it is the same: a new thread has no context until then
            try:
                replay = workspace.replays.get(self) or self._bind(workspace)
                addresses = [array.data.ptr for array in arrays]
                if workspace.stream is not (stream := get_current_stream(index)):
                    workspace.move_to(stream)
                if self.schedule.watched:
                    _watched(replay, workspace, addresses, deadline)
                else:
                    replay.run(workspace, stream.ptr, addresses, deadline)
            finally:
                if previous != index:
                    setDevice(previous)
        except CUDA_ERRORS as problem:
            raise failure(problem) from None

    def _bind(self, workspace: GpuWorkspace) -> Replay:
        workspace.reserve_slots(self.schedule.slot_count)
        kind = GraphReplay if self.schedule.graphed else HostReplay
        replay = workspace.replays[self] = kind(self.loaded, workspace)
        return replay


def _watched(replay: Replay, workspace: GpuWorkspace, addresses: list[int], deadline: float | None) -> None:
    """On a stream of its own, so that a long loop holds up no other thread."""
    callers = workspace.stream
    workspace.move_to(workspace.own_stream)
    try:
        replay.run(workspace, workspace.own_stream.ptr, addresses, deadline)
        workspace.watch(deadline, replay.endless)
    except KeyboardInterrupt:  # it may come between the two
        workspace.abandon()
        raise
    finally:
        workspace.stream = callers
