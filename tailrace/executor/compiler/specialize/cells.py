"""Cells: makes one `_RowLoop` of a counted loop in which the rows of a batch never meet.

That is any loop whose states pass only through elementwise ops, slices of their columns, and products by
weights that do not change: SimpleRNN, LSTM and GRU, masked or stacked, however they are spelled. Views are
pushed down to the states and the products, and the proof is that each arrives there as a window of columns.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from tailrace.executor.compiler.choices import Retry
from tailrace.executor.compiler.fusion import without_text
from tailrace.executor.compiler.ir import PlanNode, PlanTensor, fits_buffer, prune
from tailrace.executor.compiler.specialize.induction import Affine, Induction, Unfit, is_plain, require
from tailrace.executor.compiler.specialize.specializer import Specializer
from tailrace.graph.apply import apply, constant
from tailrace.graph.ops.primitives import reshape, view, window
from tailrace.kernels.native.cell import Cell, Product, Read, Stage
from tailrace.kernels.native.formula import Term
from tailrace.registry.dtypes import PLAIN, float32, int64
from tailrace.registry.layout import Layout
from tailrace.registry.sizes import Int, exact_quotient, hint, is_backed, provably, same, symbols_in

MOST_NODES = 160  # of a body, which bounds the recursion
MOST_OPERANDS = 64  # a GPU's kernel has room for only so many arguments
MOST_WEIGHTS = 1 << 20  # beyond which no device keeps them near, and a row is better shared among all cores


def as_row_loop(plan: Specializer, loop: PlanNode) -> list[PlanTensor] | None:
    """The loop's outputs, or None if it has to stay as it is."""
    if loop.defines or loop.blocks[0].effects or (loop.origin, "_RowLoop") in plan.choices.declined:
        return None
    for block in loop.blocks:
        prune(block, set())
    nodes = [node for block in loop.blocks for node in block.nodes]
    if len(nodes) > MOST_NODES or any(node.island or node.defines or node.blocks for node in nodes):
        return None
    try:
        require(any(node.op == "_MatMul" for node in nodes) and all(fits_buffer(x.spec) for x in loop.inputs))
        found = CellFinder(loop, Induction(loop, plan.symbols))
        cell = found.cell()
        require(
            hint(cell.weights) <= MOST_WEIGHTS and len(found.operands) <= MOST_OPERANDS and is_backed(cell)
        )
        if plan.choices.pin(symbols_in(cell)):  # a kernel has the widths compiled in
            raise Retry
        return found.outputs(cell)
    except Unfit:
        return None


class Store(NamedTuple):
    """A tensor that some stage has to compute."""

    x: PlanTensor
    kept: bool  # in a vector. If not, it goes into a sequence among the results
    number: int  # of the one or the other


class CellFinder:
    """It takes each tensor that depends on a state for [rows, width], whatever its shape."""

    def __init__(self, loop: PlanNode, induction: Induction) -> None:
        self.loop, self.induction, body = loop, induction, loop.blocks[1]
        self.states: dict[PlanTensor, PlanTensor] = {}  # for each, its next value
        self.collectors: dict[PlanTensor, PlanNode] = {}  # variables that gather a value from each iteration
        for x, result in zip(body.params, body.results):
            if (put := result.node).op == "_Put" and put.inputs[0] is x:
                layout, (_, update, shift) = put.attrs["layout"], put.inputs
                require(layout.contiguous and same(layout.size, update.size))
                if same((layout.size, layout.offset, induction.affine(shift)), (x.size, 0, (0, 0))):
                    self.states[x] = update
                else:
                    self.collectors[x] = put
            elif x not in induction.counters and x not in induction.firsts:
                self.states[x] = result
        # For what depends on a state, the number of products that have to run one after the other to get it.
        self.levels = dict.fromkeys(self.states, 0)
        products = []
        for node in body.nodes:
            if levels := [self.levels[x] for x in node.inputs if x in self.levels]:
                self.levels |= dict.fromkeys(node.outputs, max(levels) + (node.op == "_MatMul"))
                products += [node] * (node.op == "_MatMul")
        require(products and all(x.dtype == float32 for x in self.states))
        self.collected = [put.inputs[1] for put in self.collectors.values()]
        self.rows = math.prod(products[0].inputs[0].shape[:-1])
        require(provably(self.rows > 0))
        firsts = dict(zip(body.params, loop.inputs))
        self.operands = [reshape(firsts[x], self.dense(x).shape) for x in self.states]
        self.vectors = [*map(_whole, self.states.values())]  # the tensor that each gets
        lefts = dict.fromkeys(x for node in products for x in self.parts(node) if x in self.levels)
        self.vectors += [x for x in lefts if x not in self.states and x not in self.vectors]
        self.stored = {x: Read(i, previous=True) for i, x in enumerate(self.states)}  # by the stages so far

    def dense(self, x: PlanTensor) -> Layout:
        width: Int = exact_quotient(x.size, self.rows)
        require(width is not None and provably(width > 0))
        return Layout.dense((self.rows, width))

    def parts(self, product: PlanNode) -> list[PlanTensor]:
        """Of its left side. Some cells join the input and the state, and multiply them at once."""
        a = product.inputs[0]
        require(a.dtype == float32 and same(a.size, self.rows * a.shape[-1]))
        joined = _whole(a).node
        if joined.op == "_Concat" and same(joined.specs[0].dims[joined.attrs["axis"] :], a.shape[-1:]):
            return [*map(_whole, joined.inputs)]
        return [_whole(a)]

    def cell(self) -> Cell:
        stores = [Store(x, True, i) for i, x in enumerate(self.vectors)]
        stores += [Store(x, False, i) for i, x in enumerate(self.collected, len(self.states))]
        groups: dict[tuple[int, Layout], list[Store]] = {}
        for store in sorted(stores, key=lambda store: self.levels.get(store.x, 0)):
            groups.setdefault((self.levels.get(store.x, 0), self.dense(store.x)), []).append(store)
        stages = []
        for (_, layout), group in groups.items():
            stages.append(StageWriter(self, layout).stage(group))
            self.stored = {x: Read(i, previous=False) for x, kept, i in group if kept} | self.stored
        return Cell(tuple(self.dense(x).shape[1] for x in self.vectors), len(self.states), tuple(stages))

    def outputs(self, cell: Cell) -> list[PlanTensor]:
        steps, params = self.induction.steps, self.loop.blocks[1].params
        results = [(x.dtype, self.dense(x).shape) for x in self.states]
        results += [(x.dtype, (steps, *self.dense(x).shape)) for x in self.collected]
        made = apply("_RowLoop", self.operands, steps=steps, cell=cell, results=tuple(results))
        lasts = dict(zip(params, self.loop.inputs))
        for x, result in zip([*self.states, *self.collectors], made):
            lasts[x] = result if x in self.states else self._filled(lasts[x], self.collectors[x], result)
        for x in filter(self.induction.counters.__contains__, params):
            lasts[x] += constant(steps, x.dtype) * self.induction.counters[x].step
        return [reshape(lasts[x], x.shape) for x in params]

    def _filled(self, first: PlanTensor, put: PlanNode, sequence: PlanTensor) -> PlanTensor:
        """What a collector holds in the end. Most are filled whole, from the front or from the back."""
        steps, layout, shift = self.induction.steps, put.attrs["layout"], self.induction.affine(put.inputs[2])
        backwards = same(shift.step, -layout.size)
        require(backwards or same(shift.step, layout.size))
        block = window(sequence, 0, steps - 1, steps, -1) if backwards else sequence
        start = layout.offset + self.induction.ends(shift)[backwards]
        if same((start, block.size), (0, first.size)):
            return block
        return apply("_Put", first, block, constant(0, int64), layout=Layout.dense(block.shape, start))


class StageWriter:
    def __init__(self, found: CellFinder, whole: Layout) -> None:
        self.found, self.induction, self.whole, self.width = found, found.induction, whole, whole.shape[1]
        self.terms: list[Term] = []
        self.products: dict[Read, list[int]] = {}
        self.term = functools.cache(self._term)

    def stage(self, stores: list[Store]) -> Stage:
        vectors = tuple((number, self.term(x, self.whole)) for x, kept, number in stores if kept)
        sequences = tuple((number, self.term(x, self.whole)) for x, kept, number in stores if not kept)
        products = tuple(Product(left, tuple(weights)) for left, weights in self.products.items())
        return Stage(self.width, products, tuple(self.terms), vectors, sequences)

    def _add(self, *term: Any, **fields: Any) -> int:
        self.terms.append(Term(*term, **fields))
        return len(self.terms) - 1

    def _operand(self, x: PlanTensor) -> int:
        self.found.operands.append(x)
        return len(self.found.operands) - 1

    def _load(self, sequence: PlanTensor) -> int:
        return self._add("load", sequence.dtype, value=self._operand(sequence))

    def _term(self, x: PlanTensor, layout: Layout) -> int:
        """For the elements that `layout`, of [rows, width], picks from x."""
        found, node = self.found, x.node
        require(x.dtype in PLAIN and x.dtype.kind != "c")
        if read := found.stored.get(x):
            return self._add("vector", x.dtype, value=read._replace(offset=self._column(x, layout)))
        if node.literal and repr(number := x.value.item()) != "-0.0":  # which a key would take for 0.0
            return self._add("literal", x.dtype, value=number)
        if node.op == "_View" and (inner := x.layout.compose(layout)):
            return self.term(x.base, inner)
        if node in self.induction.varying and node.op == "_Copy":
            return self.term(node.inputs[0], layout)
        if node in self.induction.varying and (node.op == "Select" or is_plain(node)):
            layouts = [_spread(y, x, node.op).compose(layout) for y in node.inputs]
            if all(layouts):
                operands = tuple([self.term(y, inner) for y, inner in zip(node.inputs, layouts)])
                if node.op == "Select":
                    return self._add("SelectV2", x.dtype, operands)
                return self._add(node.op, x.dtype, operands, without_text(node.attrs))
        if x not in found.levels:
            return self._load(self.induction.sequence(x, layout))
        require(node.op == "_MatMul")
        parts = self._products(node, self._column(x, layout))
        return functools.reduce(lambda *pair: self._add("AddV2", x.dtype, pair), parts)

    def _products(self, node: PlanNode, column: Int) -> Iterator[int]:
        """A term for each part. One that needs no state is multiplied ahead of the loop."""
        found, induction, (out,), top = self.found, self.induction, node.outputs, 0
        for part in found.parts(node):
            depth = found.dense(part).shape[1]
            weights, top = window(induction.matrix(node.inputs[1]), 0, top, depth), top + depth
            if part in found.levels:
                numbers = self.products.setdefault(left := found.stored[part], [])
                numbers.append(self._operand(window(weights, 1, column, self.width)))
                yield self._add("result", float32, value=([*self.products].index(left), len(numbers) - 1))
            else:
                columns = induction.over_time(
                    found.dense(out).window(1, column, self.width), Affine(0, out.size)
                )
                yield self._load(view(induction.product(part, weights), columns))

    def _column(self, x: PlanTensor, layout: Layout) -> Int:
        """Where the window starts that the layout is, in each row of x."""
        whole, start = self.found.dense(x), layout.offset
        require(all(same(n, 1) or same(a, b) for n, a, b in zip(layout.shape, layout.strides, whole.strides)))
        require(provably(start >= 0) and provably(start + self.width <= whole.shape[1]))
        return start


def _whole(x: PlanTensor) -> PlanTensor:
    return x.base if x.whole else x


def _spread(operand: PlanTensor, result: PlanTensor, op: str) -> Layout:
    """Select's condition is for the first axis, where any other operand is for the last."""
    missing = len(result.shape) - len(operand.shape) if op == "Select" else 0
    return Layout.dense(operand.shape + (1,) * missing).broadcast(result.shape)
