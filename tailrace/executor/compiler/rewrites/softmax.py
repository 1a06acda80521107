"""Softmax along an index's last axis, recognised in the elementwise nodes and reductions that spell it."""

from __future__ import annotations

from typing import NamedTuple

from tailrace.executor.compiler.rewrites.accesses import Access, composed
from tailrace.registry.layout import Layout
from tailrace.registry.neutral import neutral
from tailrace.registry.sizes import same

DIVISIONS = ("RealDiv", "Div")


class Link(NamedTuple):
    """An elementwise node that is linear in the operand at `position`."""

    access: Access
    position: int


def softmax_behind(x: Access, steps: int, weighted: bool = False) -> tuple[Access, list[Link]] | None:
    """The logits of the softmax in which x is linear, and the nodes that lead from that softmax to x."""
    if not (x.elementwise and steps):
        return None
    if logits := _logits(x) or (None if weighted else _logits_of_log_sum(x)):
        return logits, []
    operands = x.operands()
    for position in _linear_positions(x.op, operands) if operands else ():
        if found := softmax_behind(operands[position], steps - 1, weighted or x.op != "Cast"):
            return found[0], [*found[1], Link(x, position)]
    return None


def _linear_positions(op: str | None, operands: list[Access]) -> list[int]:
    if op == "SelectV2":
        return [position for position in (1, 2) if operands[3 - position].number == 0]
    return [0, 1] if op == "Mul" else [0] if op in ("Cast", *DIVISIONS) else []


def _operands(x: Access, *ops: str) -> list[Access]:
    return x.operands() if x.op in ops else []


def _logits(x: Access) -> Access | None:
    """Only with the largest subtracted, since without that it overflows where a fused one would not."""
    powers = _normalised(x)
    for shifted in _operands(powers, "Exp") if powers else ():
        match _operands(shifted, "Sub"):
            case [logits, peak] if _reduces(peak, "Max", logits):
                return logits
    return None


def _logits_of_log_sum(x: Access) -> Access | None:
    """The y of exp(y - logsumexp(y)), which is Keras' softmax over several axes.

    y must be no more than a scaled product: in a row that a mask has made -1e9, this form is 1 throughout.
    """
    match [y for difference in _operands(x, "Exp") for y in _operands(difference, "Sub")]:
        case [y, total] if _is_scaled_product(y):
            match _operands(total, "Add", "AddV2"):
                case [logarithm, peak] if _is_finite_peak(peak, y):
                    powers = [z for summed in _operands(logarithm, "Log") for z in _reduced(summed, "Sum")]
                    match [
                        z for power in powers for d in _operands(power, "Exp") for z in _operands(d, "Sub")
                    ]:
                        case [again, shift] if again.equals(y) and shift.equals(peak):
                            return y
    return None


def _is_scaled_product(x: Access) -> bool:
    while len(rest := [y for y in _operands(x, "Mul", "Cast", *DIVISIONS) if y.number is None]) == 1:
        (x,) = rest
    return x.op == "_MatMul"


def _is_finite_peak(x: Access, logits: Access) -> bool:
    match _operands(x, "SelectV2"):
        case [test, peak, other] if other.number == 0 and any(map(peak.equals, _operands(test, "IsFinite"))):
            return _reduces(peak, "Max", logits)
    return False


def _normalised(x: Access) -> Access | None:
    """The y of which x is y / sum(y)."""
    quotients = [_operands(x, *DIVISIONS)]
    factors = _operands(x, "Mul")
    quotients += [[y, *_inverted(scale)] for y, scale in zip(factors, factors[::-1])]
    for difference in _operands(x, "Exp"):  # of a log-softmax
        match _operands(difference, "Sub"):
            case [shifted, logarithm] if logarithm.op == "Log":
                for y in [y for total in logarithm.operands() for y in _reduced(total, "Sum")]:
                    if any(map(shifted.equals, _operands(y, "Exp"))):
                        return y
    return next((pair[0] for pair in quotients if len(pair) == 2 and _reduces(pair[1], "Sum", pair[0])), None)


def _inverted(x: Access) -> list[Access]:
    match _operands(x, *DIVISIONS):
        case [one, y] if one.number == 1:
            return [y]
    return _operands(x, "Reciprocal", "Inv")


def _reduces(total: Access, kind: str, x: Access) -> bool:
    return any(map(x.equals, _reduced(total, kind)))


def _reduced(total: Access, kind: str) -> list[Access]:
    """What it is a reduction of, if it is one of this kind that is the same all along the last axis."""
    node, index = total.base.node, total.layout
    if total.op not in ("_Reduce", "_ReduceRows") or node.attrs["kind"] != kind or total.spans(-1):
        return []
    (x,) = node.inputs
    n, inner = x.shape[1:] if total.op == "_Reduce" else (x.shape[-1], 1)
    lines = x.shape[0] if total.op == "_Reduce" else total.base.size
    starts = composed(Layout((lines, inner), (n * inner, 1)), index, total.outer)
    along = Layout((*index.shape[:-1], n), (*starts.strides[:-1], inner), starts.offset)
    whole = Access.of(x, along, total.outer)
    return [whole if same(n, index.shape[-1]) else unpadded(whole, neutral(kind, x.dtype).item()) or whole]


def unpadded(x: Access, value: float) -> Access | None:
    """Without the last entry along the axis after the outer ones, if that is just what `never_empty` adds."""
    match x.parts(x.outer):
        case [bare, padding] if padding.number == value and same(padding.layout.shape[x.outer], 1):
            return bare
    return None
