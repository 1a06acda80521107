"""Storage assignment: where each tensor of a block lies, chosen so that as little as can be is copied.

A tensor takes over the storage of one that ends as it begins, and a block's result is computed where it
has to end up. The rest get new storage, which arena.py packs.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from tailrace.executor.compiler.ir import PlanNode, PlanTensor
from tailrace.executor.compiler.schedule import Schedule
from tailrace.executor.compiler.step import Recorder, new_storage
from tailrace.kernels.native import Buffer, Storage
from tailrace.registry.sizes import Int, same

Buffers = dict[PlanTensor, Buffer]


def can_hold(storage: Storage, x: PlanTensor) -> bool:
    return storage.device is x.home and (storage.growable or same(storage.nbytes, x.nbytes))


def leads(x: PlanTensor) -> bool:
    """Whether it is the start of its base, in order."""
    return x.whole or (same(x.layout.offset, 0) and x.layout.contiguous)


def updated_by(branch: PlanNode, position: int) -> Iterator[PlanTensor]:
    """The tensors from outside that an arm hands on as that result, perhaps after updates in place."""
    for arm in branch.blocks:
        found = list(arm.results[position : position + 1])
        while found:
            x = found.pop()
            base, node = x.base, x.base.node
            if not leads(x):
                continue
            if node.block is not arm:
                yield base
            elif node.op == "Case":
                found += updated_by(node, base.index)
            elif node.op == "While" or (node.kernel and node.kernel.in_place and not base.index):
                found.append(node.inputs[base.index])


class Storages:
    def __init__(
        self,
        schedule: Schedule,
        buffers: Buffers,
        step: Recorder,
        targets: Sequence[Buffer | None],
        given: Sequence[Any],
    ) -> None:
        """`targets` are where the block's results have to end up. The `given` tensors start there."""
        block, end = schedule.block, len(schedule.units)
        self.now = 0  # the position of the unit that is being emitted
        self._reads, self._buffers, self._step = schedule.reads, buffers, step
        self._positions = {node: i for i, unit in enumerate(schedule.units) for node in unit.nodes}
        self._last_use = {base: i for node, i in self._positions.items() for base in schedule.reads[node]}
        self._last_use |= {x.base: end for x in block.results}
        # The storage that the block may overwrite, and what is in it.
        self._holders = {target.storage: x for x, target in zip(given, targets) if target and x is not None}
        self._wishes: dict[PlanTensor, Storage] = {}
        for result, target in zip(block.results, targets):
            if target:
                self._wish(result, target.storage)

    def _wish(self, x: PlanTensor, storage: Storage) -> None:
        """What x is an update of should be there too, if the update is the last to read it."""
        while x.whole and x.base not in self._wishes and can_hold(storage, x.base):
            self._wishes[x.base], node = storage, x.base.node
            kernel = node.kernel if node in self._reads else None
            if x.base.index or not (kernel and kernel.in_place):
                return
            x = node.inputs[0]
            if self._reads[node].count(x.base) > 1 or self._last_use[x.base] != self._positions[node]:
                return

    def owns(self, storage: Storage) -> bool:
        return storage in self._holders

    def is_wished(self, x: PlanTensor) -> bool:
        return x in self._wishes

    def ends_now(self, x: PlanTensor) -> bool:
        """Whether x's storage may be overwritten once the present unit has read it."""
        return (
            x in self._buffers
            and self._holders.get(self._buffers[x].storage) is x
            and self._last_use[x] == self.now
        )

    def yields(self, x: PlanTensor, node: PlanNode) -> bool:
        """Whether the node is the last to need x, and reads its storage through no other input."""
        return leads(x) and self.ends_now(x.base) and self._reads[node].count(x.base) == 1

    def place(self, x: PlanTensor, spare: Collection[Storage] = (), nbytes: Int = None) -> Buffer:
        """Storage for a new tensor. What is `spare` may be written by the very unit that reads it."""
        storage = self._wishes.get(x)
        if storage in self._holders and storage not in spare:
            storage = None if self._last_use.get(self._holders[storage], -1) >= self.now else storage
        return self.settle(x, storage or new_storage(x.nbytes, x.home), nbytes)

    def settle(self, x: PlanTensor, storage: Storage, nbytes: Int = None) -> Buffer:
        """`nbytes` are reserved in place of its own, if the symbols of those have no values yet."""
        nbytes, before = x.nbytes if nbytes is None else nbytes, self._holders.get(storage)
        if not (before in self._buffers and same(before.nbytes, nbytes)):  # type: ignore[union-attr]
            self._step.reserve(storage, nbytes)
        if not same(x.nbytes, storage.nbytes):
            storage.resized = True
        self._holders[storage] = x
        self._last_use.setdefault(x, self.now)  # an output that nothing reads is still written
        buffer = self._buffers[x] = Buffer.dense(storage, x.stored, x.shape)
        return buffer
