"""Cell: the body of a recurrent loop, as what one row of the batch computes in one step.

`_RowLoop` runs it. A row keeps a few *vectors* of float32, of which the first are the loop's states. A step
is a list of stages, each of which computes some vectors of one width, column by column. No row reads
another's, so rows run side by side from the first step to the last.

The operands are the states' first values, [rows, width], and then, in any order and with any strides,
weights, [depth, width], and sequences, [steps, rows, width]. The results are the states' last values, and
then the sequences that the stages store.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tailrace.kernels.native import Buffer, Step
from tailrace.kernels.native.formula import Term
from tailrace.registry import Ints
from tailrace.registry.dtypes import bool_, int64
from tailrace.registry.sizes import Int, provably


class Read(NamedTuple):
    vector: int
    previous: bool  # as the step before has left it. If not, an earlier stage of this step has stored it
    offset: int = 0


class Product(NamedTuple):
    """A whole vector, times each of several matrices, such as those of an LSTM's four gates."""

    left: Read
    weights: Ints  # operands


class Stage(NamedTuple):
    """Its terms are a formula's, without reductions or faults. The `value` of a leaf says what it reads:

    - "load": that operand, a sequence;
    - "result": the product of that number, by its weights of that number;
    - "vector": a `Read`, from whose offset on the columns are counted.
    """

    width: int
    products: tuple[Product, ...]
    terms: tuple[Term, ...]
    vectors: tuple[tuple[int, int], ...]  # a vector, and the term that it gets
    sequences: tuple[tuple[int, int], ...]  # likewise, for results

    @property
    def loads(self) -> list[int]:
        return [term.value for term in self.terms if term.op == "load"]


class Cell(NamedTuple):
    widths: Ints  # of the vectors
    states: int
    stages: tuple[Stage, ...]

    @property
    def crossing(self) -> set[int]:
        """The vectors of which some column is read for another column."""
        found = {product.left.vector for stage in self.stages for product in stage.products}
        reads = [
            (stage.width, term.value) for stage in self.stages for term in stage.terms if term.op == "vector"
        ]
        return found | {read.vector for width, read in reads if width != self.widths[read.vector]}

    def depth(self, product: Product) -> int:
        return self.widths[product.left.vector]

    def weights_in(self, stage: Stage) -> int:
        return sum(self.depth(x) * len(x.weights) for x in stage.products) * stage.width

    @property
    def weights(self) -> int:
        """Also the multiply-adds of one row in one step."""
        return sum(map(self.weights_in, self.stages))


class Stretch(NamedTuple):
    """What a launch runs: up to `most` steps from step `*start` on. Without the buffers, that is all of them.

    It writes the step at which it has stopped to `stop`, and whether any are left to `more`.
    """

    steps: Any
    most: Any
    start: Any = None
    stop: Any = None
    more: Any = None


def stretches(
    step: Step, cell: Cell, operands: Sequence[Buffer], steps: Int, most: int
) -> Iterator[tuple[Stretch, list[Buffer]]]:
    """Yields once, to make the launch. That is repeated if the loop is long, so that a timeout can end it."""
    firsts, others = operands[: cell.states], operands[cell.states :]
    if provably(steps <= most):
        yield Stretch(steps, most), [*operands]
        return
    start, stop, more = (step.scratch(dtype, ()) for dtype in (int64, int64, bool_))
    lasts = step.outputs[: cell.states]
    for source, target in zip([step.constant(np.zeros((), int64)), *firsts], [start, *lasts]):
        step.copy(source, target)
    with step.repeat_while(more):
        yield Stretch(steps, most, start, stop, more), [*lasts, *others]
        step.copy(stop, start)
