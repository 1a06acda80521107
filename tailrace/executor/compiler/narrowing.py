"""Narrowing: which float32 tensors of a schedule are stored as halves, in a session of half precision.

They are those whose last bits a product would drop anyway. What leaves the block, and what reaches a softmax,
a scan, a TopK or any other kernel that is not `mixed`, keeps all of its own.
"""

from __future__ import annotations

from tailrace.executor.compiler.ir import PlanNode, PlanTensor
from tailrace.executor.compiler.schedule import Schedule, Unit
from tailrace.kernels.native import Device
from tailrace.kernels.native.precision import HALF_TYPES
from tailrace.registry.dtypes import float32

JOINS = ("Add", "AddV2", "Sub", "Mul")  # by which a skip connection or a gate meets the work of a product


def narrow(schedule: Schedule, device: Device) -> None:
    """Sets `stored` on each such tensor."""
    half = HALF_TYPES.get(device.precision)
    if half is None or not device.narrow_activations:
        return
    units = {node: unit for unit in schedule.units for node in unit.nodes}
    inexact: set[PlanNode] = set()  # the products, and what depends on one
    for node in schedule.block.nodes:
        if _is_product(node) or any(x.base.node in inexact for x in node.inputs):
            inexact.add(node)

    def is_operand(x: PlanTensor, readers: list[PlanNode]) -> bool:
        others = [node for node in readers if not _rounds(node, x)]
        return len(others) < len(readers) and all(
            node.op in JOINS and any(y.base is not x and y.base.node in inexact for y in node.inputs)
            for node in others
        )

    def feeds_only_halves(reader: PlanNode) -> bool:
        unit = units[reader]
        fused = unit.group is not None and reader in unit.group.members
        return (
            (fused or (reader.op == "_Pool" and _is_mixed(reader)))
            and not _has_softmax(unit)
            and all(x.stored == half for x in _written(unit))
        )

    for unit in reversed(schedule.units):
        for x in _written(unit):
            found = schedule.readers.get(x, [None])
            readers = [node for node in found if node and node.home is device and not node.island]
            if x.dtype != float32 or x.home is not device or len(readers) < len(found):
                continue
            if is_operand(x, readers) or (
                unit.node and unit.node in inexact and all(map(feeds_only_halves, readers))
            ):
                x.stored = half


def _is_mixed(node: PlanNode) -> bool:
    return node.kernel is not None and node.kernel.mixed and not node.island


def _is_product(node: PlanNode) -> bool:
    return _is_mixed(node) and node.op != "_Pool"


def _rounds(node: PlanNode, x: PlanTensor) -> bool:
    """Whether x is a factor of this product, and not among the list of its masks and biases."""
    if not (node.kernel and _is_product(node)):
        return False
    declared = node.kernel.op.input_of(len(node.inputs))
    return not any(y.base is x and input.many for y, input in zip(node.inputs, declared))


def _written(unit: Unit) -> list[PlanTensor]:
    """What a unit stores, if it could store halves."""
    if unit.island or (unit.node and not (_is_mixed(unit.node) and len(unit.node.outputs) == 1)):
        return []
    return unit.group.outputs if unit.group else [*unit.node.outputs]  # type: ignore[union-attr]


def _has_softmax(unit: Unit) -> bool:
    return bool(unit.group and unit.group.width is not None and any(x.op == "Exp" for x in unit.nodes))
