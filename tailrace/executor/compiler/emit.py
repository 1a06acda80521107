"""Emitter: turns a placed block into items. Those are launches, loops, branches, and calls on Python."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from tailrace.executor.compiler.choices import Choices, Retry
from tailrace.executor.compiler.fusion import Group
from tailrace.executor.compiler.ir import PlanBlock, PlanNode, PlanTensor
from tailrace.executor.compiler.islands import Islands, failed_check
from tailrace.executor.compiler.narrowing import narrow
from tailrace.executor.compiler.schedule import Schedule, Unit
from tailrace.executor.compiler.step import Recorder, new_storage
from tailrace.executor.compiler.storage import Storages, can_hold
from tailrace.executor.environment import Environment, check_deadline
from tailrace.executor.runtime import actions
from tailrace.kernels.native import Buffer, Call, Item, Read, Storage
from tailrace.kernels.native.formula import Fusion
from tailrace.registry import Ints
from tailrace.registry.dtypes import string
from tailrace.registry.layout import Layout
from tailrace.registry.sizes import Int, Undecided, hint, sym_max

REUSED_BYTES = 32 << 10  # from here on, a group that writes over its input spares the cache

Structure = dict[str, Callable[["Emitter", PlanNode], None]]  # how to emit the ops that have no kernel


class Scope(NamedTuple):
    """A block while it is being emitted."""

    schedule: Schedule
    storages: Storages


class Emitter:
    def __init__(
        self,
        root: PlanBlock,
        env: Environment,
        choices: Choices,
        islands: Islands,
        control: Structure,
        deadline: float | None,
    ) -> None:
        self.root, self.env, self.choices, self.islands, self.deadline = root, env, choices, islands, deadline
        self.step = Recorder(env.constants, env.device)
        self.buffers: dict[PlanTensor, Buffer] = {}
        self.scope: Any = None
        self.units: dict[Item, Unit] = {}  # for each item, the work that it is part of
        self._structure, self._declined = _STRUCTURE | control, False
        try:
            self.items = self.block(root, self._hand_out)
        except Undecided as undecided:  # a copy has asked for a size's value
            if not choices.pin(undecided.size.symbols):
                raise
            raise Retry from None
        if self._declined:
            raise Retry

    def block(
        self,
        block: PlanBlock,
        finish: Callable[[], Any],
        targets: Sequence[Buffer | None] = (),
        given: Sequence[Any] = (),
    ) -> list[Item]:
        """`targets` are where its results have to end up, which is for `finish` to see to."""
        step, schedule = self.step, Schedule(block, self.env.device)
        narrow(schedule, self.env.device)
        outer, items = (self.scope, step.items, step.source), list[Item]()
        self.scope, step.items = (
            Scope(schedule, storages := Storages(schedule, self.buffers, step, targets, given)),
            items,
        )
        for storages.now, unit in enumerate(schedule.units):
            check_deadline(self.deadline)
            start = len(items)
            self._unit(unit)
            self.units |= dict.fromkeys(items[start:], unit)
        step.source = outer[2]
        finish()
        self.scope, step.items, _ = outer
        return items

    def _unit(self, unit: Unit) -> None:
        island, node, group = unit
        lead = unit.nodes[0 if node else -1]
        self.step.source, self.step.device = lead.origin, lead.home or self.env.host
        if island:
            self.step.items.append(self.islands.call(island, self.scope.schedule.readers))
        elif node and node.op in self._structure:
            self._structure[node.op](self, node)
        elif node:
            self._native(node, group)
        elif group:
            self._group(group)

    def buffer(self, x: PlanTensor) -> Buffer:
        """On the present device, if it is a constant."""
        if (base := x.base) is not x:
            return self.buffer(base).at(x.layout)
        return self.step.buffer_of(x.node.constant) if x.node.constant else self.buffers[x]

    def starting_as(self, x: PlanTensor, first: PlanTensor, node: PlanNode, nbytes: Int = None) -> Buffer:
        """Storage for x that holds `first` at its start: its own, if the node is the last to need it."""
        self.step.device = x.home  # type: ignore[assignment]
        source, storages = self.buffer(first), self.scope.storages
        if storages.yields(first, node) and can_hold(source.storage, x):
            return storages.settle(x, source.storage, nbytes)
        out = storages.place(x, nbytes=nbytes)
        self.step.copy(source, out.at(Layout.dense(first.shape)))
        return out

    def _native(self, node: PlanNode, epilogue: Group | None) -> None:
        kernel, step, storages = node.kernel, self.step, self.scope.storages
        assert kernel is not None
        consts = kernel.const_positions(len(node.inputs))
        arguments: list[Any] = []
        for position, x in enumerate(node.inputs):
            as_it_is = kernel.strided or (kernel.in_place and not position)
            given = x.spec.known.tolist() if position in consts else self.buffer(x)
            arguments.append(given if as_it_is or position in consts else step.dense(given))
        fusion = None
        if epilogue:
            out = storages.place(epilogue.outputs[0]).at(Layout.dense(node.specs[0].dims))
            step.outputs, fusion = (out,), self._fusion(epilogue, [out], out.shape, node.outputs[0])
        elif kernel.in_place:
            out = self.starting_as(node.outputs[0], node.inputs[0], node)
            arguments[0] = out.at(Layout.dense(node.inputs[0].shape))
            step.outputs = (out, *map(storages.place, node.outputs[1:]))
        else:
            spare = (
                [arguments[0].storage]
                if kernel.overwrites and node.inputs[0].whole and storages.yields(node.inputs[0], node)
                else []
            )
            step.outputs = tuple([storages.place(x, spare) for x in node.outputs])
        options = kernel.options(node.attrs, specs=node.specs, epilogue=fusion)
        try:
            with step.unless_zero(sym_max(0, *[out.size for out in step.outputs]) if step.outputs else 1):
                if kernel.function(step, *kernel.op.group(arguments), **options) is not NotImplemented:
                    return
        except Undecided as undecided:
            if self.choices.pin(undecided.size.symbols):
                raise Retry from None
        self.choices.declined.add((node.origin, node.op))
        self._declined = True

    def _group(self, group: Group) -> None:
        storages, shape, outputs = self.scope.storages, group.shape, []
        inputs = {self.buffer(base).storage: base for base, _ in group.loads}
        spare = {
            storage: base
            for storage, base in inputs.items()
            if group.width is None and storages.ends_now(base) and group.reads_in_order(base)
        }
        for x in group.outputs:
            alike = [storage for storage, base in spare.items() if base.stored == x.stored]
            if alike and not storages.is_wished(x) and hint(x.nbytes) >= REUSED_BYTES:
                out = storages.settle(x, alike[0])
            else:
                out = storages.place(x, alike)
            spare.pop(out.storage, None)
            outputs.append(out.at(group.output_layout(x, shape)))
        self.step.outputs = tuple(outputs)
        with self.step.unless_zero(group.size):
            self.step.device.fuse(self.step, self._fusion(group, outputs, shape))

    def _fusion(
        self, group: Group, outputs: list[Buffer], shape: Ints, result: PlanTensor | None = None
    ) -> Fusion:
        formula, accesses, terms = group.formula(result)
        inputs = [self.buffer(base).at(layout.reshape(shape)) for base, layout in accesses]  # type: ignore[arg-type]
        failing = [node for node in terms if node.facts.requirement]
        faults = {
            terms[node]: self.step.fault(node.facts.requirement, source=node.origin) for node in failing
        }
        return Fusion(formula, tuple(inputs), tuple(outputs), faults)

    def _transfer(self, node: PlanNode) -> None:
        (x,), (out,), step = node.inputs, node.outputs, self.step
        if x in self.root.params and out.home:
            storage = Storage(x.spec.nbytes, slot=self.root.params.index(x), device=out.home)
            self.buffers[out] = Buffer.dense(storage, x.dtype, x.shape)
        elif x.base.home is None and x.base is x:
            target = self.scope.storages.place(out)
            action = partial(
                actions.from_python, self.islands.value(x), actions.Place(target.storage, x.dtype)
            )
            step.items.append(Call(action, (0, *x.shape), [target]))
            if x.dtype == string and node.block.depth:  # Python keeps them only until the next iteration
                from tailrace.kernels.cpu.strings import collection  # which needs LLVM

                collection.adopt(step, target)
        else:
            step.device = x.base.home or self.env.host
            used = [source := step.dense(self.buffer(x))]
            place = actions.Place(source.storage, x.dtype)
            if out.home:
                used.append(self.scope.storages.place(out))
                action = partial(actions.between_devices, place, actions.Place(used[1].storage, x.dtype))
            else:
                action = partial(actions.to_python, place, self.islands.value(out))
            step.items.append(Call(action, (source.layout.offset, *x.shape), used))

    def _read(self, node: PlanNode) -> None:
        self.step.items.append(Read(self.step.dense(self.buffer(node.inputs[0])), node.defines))

    def _check(self, node: PlanNode) -> None:
        self.step.items.append(failed_check(node))

    def _hand_out(self) -> None:
        """A result is computed straight into the caller's array, where it has storage of its own."""
        step, slot = self.step, len(self.root.params)
        step.device = self.env.device
        for x in self.root.results:
            if is_in_slot(x):
                out = source = self.buffer(x)
                own = x.whole and self.scope.storages.owns(source.storage) and not source.storage.resized
                if not own or source.storage.slot is not None:
                    out = Buffer.dense(new_storage(x.spec.nbytes, step.device), x.dtype, x.shape)
                    step.copy(source, out)
                out.storage.slot, slot = slot, slot + 1


def is_in_slot(result: PlanTensor) -> bool:
    constant = result.base.node.constant is not None and result.dtype != string
    return constant or result.base.home is not None


_STRUCTURE: Structure = {"_Transfer": Emitter._transfer, "_Read": Emitter._read, "_Check": Emitter._check}
