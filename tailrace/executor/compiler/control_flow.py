"""Control flow: emits loops and branches, and the moves by which their blocks hand their results on."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from tailrace.executor.compiler.emit import Emitter
from tailrace.executor.compiler.ir import PlanBlock, PlanNode, PlanTensor
from tailrace.executor.compiler.storage import can_hold, updated_by
from tailrace.executor.runtime import actions
from tailrace.kernels.native import Assign, Branch, Buffer, Call, Item, Launch, Loop, leaves
from tailrace.registry.dtypes import string
from tailrace.registry.layout import Layout
from tailrace.registry.sizes import Int, same


def emit_loop(emitter: Emitter, node: PlanNode) -> None:
    (condition, body), items = node.blocks, emitter.step.items
    names = list(zip(node.outputs, condition.params, body.params))
    targets: list[Buffer | None] = []
    for first, (x, *params) in zip(node.inputs, names):  # the loop's own symbols have no values yet
        targets.append(target := emitter.starting_as(x, first, node, first.spec.nbytes) if x.home else None)
        emitter.buffers |= dict.fromkeys(params, target) if target else {}
    _bind(emitter, node.inputs, targets, names)
    _assign(emitter, node, node.attrs["sizes"])
    flags: list[Buffer] = []
    test = emitter.block(condition, lambda: flags.append(_steering(emitter, node, condition.results[0])))
    iteration = emitter.block(
        body, lambda: _deliver(emitter, node, body, targets, names), targets, body.params
    )
    if any(isinstance(x, Launch) and x.options.get("allocates") for x in leaves(test + iteration)):
        carried = [emitter.buffers[x] for x in condition.params if x.dtype == string and x.home]
        test[:0] = _collecting(emitter, carried)
    items.append(Loop(test, flags[0], iteration, node.name, node.defines))


def _collecting(emitter: Emitter, carried: Sequence[Buffer]) -> list[Item]:
    """What frees a loop's dead strings before each iteration. It is prepared ahead of the loop."""
    from tailrace.kernels.cpu.strings import collection  # which needs LLVM

    step, outer, inner = emitter.step, emitter.step.items, list[Item]()
    step.device = emitter.env.host
    state, step.items = collection.prepare(step), inner
    collection.collect(step, state, carried)
    step.items = outer
    return inner


def emit_branch(emitter: Emitter, node: PlanNode) -> None:
    index, storages = _steering(emitter, node, node.inputs[0]), emitter.scope.storages
    targets: list[Buffer | None] = []
    given: list[PlanTensor | None] = []  # what each output takes over, for an arm to update in place
    for x in node.outputs:
        nbytes = None if x.spec.symbols.isdisjoint(node.defines) else 0
        spent = (y for y in updated_by(node, x.index) if storages.ends_now(y))
        given.append(y := next((y for y in spent if can_hold(emitter.buffers[y].storage, x)), None))
        if y is not None:
            targets.append(storages.settle(x, emitter.buffers[y].storage, nbytes))
        else:
            targets.append(storages.place(x, nbytes=nbytes) if x.home else None)
    names = [(x,) for x in node.outputs]
    arms = [
        emitter.block(arm, partial(_deliver, emitter, node, arm, targets, names), targets, given)
        for arm in node.blocks
    ]
    emitter.step.items.append(Branch(index, arms, node.name, node.defines))


def _steering(emitter: Emitter, node: PlanNode, choice: PlanTensor) -> Buffer:
    emitter.step.device = node.home  # type: ignore[assignment]
    return emitter.buffer(choice)


def _assign(emitter: Emitter, node: PlanNode, sizes: Sequence[Int]) -> None:
    if node.defines and sizes:
        emitter.step.items.append(Assign(node.defines, sizes))


def _bind(
    emitter: Emitter, values: Sequence[PlanTensor], targets: Sequence[Buffer | None], names: Sequence[Any]
) -> None:
    value = emitter.islands.value
    pairs = [
        (value(name), value(x)) for x, to, some in zip(values, targets, names) if not to for name in some
    ]
    if pairs:
        emitter.step.items.append(Call(partial(actions.bind, pairs)))


def _deliver(
    emitter: Emitter, node: PlanNode, block: PlanBlock, targets: Sequence[Buffer | None], names: Sequence[Any]
) -> None:
    """Moves a block's results to their targets, as if all at once."""
    step, moves = emitter.step, []
    _bind(emitter, block.results, targets, names)
    for x, target in zip(block.results, targets):
        if target:
            step.device = target.storage.device
            source = emitter.buffer(x)
            if source.storage is not target.storage or not same(source.layout, Layout.dense(x.shape)):
                moves.append((source, target.at(Layout.dense(x.shape))))
    overwritten = {target.storage for _, target in moves}
    for position, (source, target) in enumerate(moves):
        if source.storage in overwritten:
            step.device = target.storage.device
            moves[position] = step.scratch(source.dtype, source.shape), target
            step.copy(source, moves[position][0])
    for source, target in moves:
        step.device = target.storage.device
        step.reserve(target.storage, target.size * target.dtype.itemsize)
        step.copy(source, target)
    _assign(emitter, node, block.sizes)
