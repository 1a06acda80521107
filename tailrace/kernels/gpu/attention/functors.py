"""The formulas of an attention as one C++ struct, whose `at` does a `Part` of operands.cuh."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tailrace.kernels.gpu.fusion.expressions import Statements, Value
from tailrace.kernels.gpu.fusion.functors import FunctorWriter, Operand
from tailrace.kernels.gpu.grids import aligned_pack
from tailrace.kernels.gpu.source import Functor, spelled
from tailrace.kernels.native import Buffer
from tailrace.kernels.native.formula import Formula, Fusion, Term
from tailrace.registry import DType
from tailrace.registry.dtypes import float32, widened
from tailrace.registry.sizes import same

SIGNATURE = "template <Part PART, class Chunk, class Run> DEVICE Run at(const Chunk& chunk, Run run)"
INVERTIBLE = 2.0**-100, 2.0**100


class Contracting(Statements):
    """Lets a scale and a bias share one instruction, which rounds less than the product before them."""

    def apply(self, template: str, operands: Any, gives: DType | None = None) -> Value:
        if template == "multiply({}, {})" and operands[0].dtype == float32:
            template = "{} * {}"
        return super().apply(template, operands, gives)


class FormulasWriter(FunctorWriter):
    def __init__(self, formulas: Sequence[Formula], operands: Sequence[Buffer]) -> None:
        fusion = Fusion(_joined(formulas), tuple(operands), (), {})
        super().__init__(fusion, [Operand(x, _access(i, x)) for i, x in enumerate(operands)])

    def for_runs(self) -> Functor:
        fetches = [
            f"{access}::fetch({self._place(i)});"
            for i, (x, access, _) in enumerate(self.operands)
            if is_per_key(x)
        ]
        body = ["if constexpr (PART == Fetches) {", *fetches, "}"]
        for part, output in zip(("Scores", "Weights"), self.outputs):
            reads, values = self._evaluate(m := Contracting(), [output])
            loop = ["const float sum = run[lane];", *m.lines, f"run[lane] = {values[output].name};"]
            body += [f"if constexpr (PART == {part}) {{", *reads, "#pragma unroll"]
            body += ["for (int lane = 0; lane < Chunk::lanes; lane++) {", *loop, "}", "}"]
        return self._struct(SIGNATURE, [*body, "return run;"])


def is_per_key(x: Buffer) -> bool:
    return (same(x.strides[-2], 0) or same(x.shape[-2], 1)) and not same(x.strides[-1], 0)


def _access(number: int, x: Buffer) -> str:
    if is_per_key(x):
        return f"PerKey<{number}>"
    *outer, by_query, by_key = x.strides
    pack = aligned_pack(x, *outer, by_query) if same(by_key, 1) else 0
    return f"InPlace<{', '.join(map(spelled, (not same(by_query, 0), not same(by_key, 0), pack)))}>"


def _joined(formulas: Sequence[Formula]) -> Formula:
    """With an output for each. A division by a constant, which costs more than the rest, is a product."""
    terms: list[Term] = []
    outputs = []
    for formula in formulas:
        places: list[int] = []
        for term in formula.terms:
            term = term._replace(operands=tuple(places[i] for i in term.operands))
            if term.op in ("RealDiv", "Div") and _is_invertible(by := terms[term.operands[1]]):
                terms.append(Term("literal", float32, value=1 / float(by.value)))
                term = Term("Mul", term.dtype, (term.operands[0], len(terms) - 1))
            places.append(len(terms))
            terms.append(term)
        outputs += [places[i] for i in formula.outputs]
    return Formula(tuple(terms), tuple(outputs))


def _is_invertible(term: Term) -> bool:
    least, most = INVERTIBLE
    return term.op == "literal" and widened(term.dtype) == float32 and least < abs(float(term.value)) < most
