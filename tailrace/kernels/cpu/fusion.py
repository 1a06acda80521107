"""Fused loops: launches formulas. Sizes and strides are arguments, so a new shape seldom needs new code."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tailrace.kernels.cpu import llvm
from tailrace.kernels.cpu.formula_code import formula_code, scalar_code
from tailrace.kernels.cpu.llvm import Callback, Code, Value, jit, share, smaller, task, tasks_for, workers_for
from tailrace.kernels.cpu.moves import streaming
from tailrace.kernels.cpu.sweeps import (
    COSTLY,
    DENSE,
    REPEATED,
    STREAMED,
    STRIDED,
    Sweeps,
)
from tailrace.kernels.native import Buffer, Step
from tailrace.kernels.native.formula import REDUCTIONS, Formula, Fusion
from tailrace.registry import Ints
from tailrace.registry.dtypes import int64, widened
from tailrace.registry.layout import Layout, merge_axes
from tailrace.registry.ops import OPS
from tailrace.registry.sizes import ceil_div, exact_quotient, hint, provably, same, scaled

REMEMBERED = 4096  # formulas, and arrangements of operands

LONG_CHAIN = 48  # terms. The processor cannot see past them, so we put several vectors in flight ourselves
CHAIN_REGISTERS = 8
MOST_LANES = 64  # a mask's bits fit in an integer
WIDE_ROW = 8  # registers. On a narrower row, an end that is mostly masked would be much of the work
FEWEST_LANES = 4  # a shorter row is computed element by element

SHORT_ROW = 16  # elements. Fewer are better laid end to end, if there are MANY_ROWS
MANY_ROWS = 256
ROWS_JOINED = range(32, 257)
FAR_BYTES = 64  # apart, elements come a cache line each, and LARGE_BYTES of them are better copied in tiles
LARGE_BYTES = 32 << 10
STREAMED_ROW = 256  # elements, at least, so that few cache lines are only partly streamed

# Fewer than FEW_ROWS rows are reduced in pieces. The shape alone decides, since it changes a sum's order.
FEW_ROWS = 8
PIECE = 8192
MOST_PIECES = 64
COLUMN_MULTIPLE = 128  # of a cut, so that it falls between vectors and between cache lines

CYCLES_PER_BYTE = 0.06
CYCLES_PER_TERM, CYCLES_PER_COSTLY_TERM = 0.08, 1.2
CYCLES_PER_ROW = 10


class Compiler:
    """What is known of one formula, whatever its operands. `exactly` only tells cache entries apart."""

    def __init__(self, formula: Formula, failing: tuple[int, ...], *exactly: str) -> None:
        self.formula, self.failing = formula, failing
        ops = [term.op for term in formula.terms]
        self.reduces = any(op in REDUCTIONS for op in ops)
        self.costly = not COSTLY.isdisjoint(ops)
        self.cycles = sum(CYCLES_PER_COSTLY_TERM if op in COSTLY else CYCLES_PER_TERM for op in ops)
        self.lanes = min(llvm.lanes(widened(term.dtype)) for term in formula.terms)
        self._ours = all(OPS[op].formula.__module__.startswith("tailrace.") for op in _elementwise(ops))
        self.scalar = Code(scalar_code, {"formula": formula, "failing": failing}, self._ours, tidy=True)
        self.variant = functools.cache(self._variant)

    def _variant(
        self, access_kinds: str, lanes: int, split: bool, apart: bool = False
    ) -> tuple[Code, Sweeps]:
        options = {
            "formula": self.formula,
            "access_kinds": access_kinds,
            "failing": self.failing,
            "lanes": lanes,
        }
        code = Code(formula_code, options | {"split": split, "apart": apart}, self._ours, tidy=True)
        return code, Sweeps(self.formula, access_kinds, self.failing)

    def lanes_for(self, width: int) -> int:
        """Any number is right for any width."""
        lanes = min(self.lanes, llvm.VECTOR_BYTES // 2)  # more bytes at once would only compile slower
        if width <= FEWEST_LANES <= lanes or width == 1:
            return width if width == FEWEST_LANES else 1
        most = CHAIN_REGISTERS if len(self.formula.terms) > LONG_CHAIN else 2
        for many in (most * lanes, 2 * lanes):
            if many <= MOST_LANES and (width % many == 0 or width >= max(WIDE_ROW * lanes, many)):
                return many
        return lanes


def _elementwise(ops: Sequence[str]) -> set[str]:
    return set(ops) - {"load", "literal", "result", *REDUCTIONS}


_compilers = functools.lru_cache(REMEMBERED)(Compiler)


def _compiler(fusion: Fusion) -> Compiler:
    terms = fusion.formula.terms
    numbers = [term.value for term in terms if term.op == "literal"]
    numbers += [x for term in terms for _, x in term.attrs if isinstance(x, float)]
    return _compilers(fusion.formula, tuple(sorted(fusion.faults)), *map(str, numbers))  # as 0.0 == -0.0


class Grid(NamedTuple):
    """Operands as rows, with as few axes as serve them all."""

    layouts: list[Layout]
    rows: int
    width: int
    access_kinds: str
    axes: list[int]  # as `formula_code` takes them


def _grid(operands: Sequence[Buffer], keep_last: bool) -> Grid:
    return _arranged(operands[-1].layout.shape, keep_last, *[x.layout.strides for x in operands])


@functools.lru_cache(REMEMBERED)
def _arranged(shape: Ints, keep_last: bool, *strides: Ints) -> Grid:
    layouts = merge_axes([Layout(shape, each) for each in strides], keep_last)
    if len(layouts[0].shape) == 1:
        layouts = [x.broadcast((1, *x.shape)) for x in layouts]
    *outer, width = shape = layouts[0].shape
    steps = [x.strides[-1] if not provably(width <= 1) else 0 for x in layouts]
    access_kinds = "".join(
        REPEATED if same(step, 0) else DENSE if same(step, 1) else STRIDED for step in steps
    )
    axes = [len(shape)]
    for axis in reversed(range(len(shape))):
        axes += shape[axis], *[x.strides[axis] for x in layouts]
    return Grid(layouts, math.prod(outer), width, access_kinds, axes)


def finishing(step: Step, epilogue: Fusion | None, apart: bool = False) -> tuple[Any, ...]:
    """A launch's last arguments, which reach its kernel as a Callback, or as None.

    `then(row, rows, column, columns)` applies the epilogue, in place, to a tile of the output, seen as a
    matrix whose rows run along the last axis. If the results lie `apart` from the output, as float32, it
    also takes the address of the tile's first, and their pitch.
    """
    if epilogue is None:
        return (None,)
    compiler, operands = _compiler(epilogue), epilogue.inputs + epilogue.outputs
    grid = _grid(operands, keep_last=True)
    code, _ = compiler.variant(grid.access_kinds, compiler.lanes_for(hint(grid.width)), False, apart)
    return code, grid.axes, *operands, *[epilogue.faults[i] for i in compiler.failing]


def fuse(step: Step, fusion: Fusion) -> None:
    compiler, operands = _compiler(fusion), fusion.inputs + fusion.outputs
    faults = [fusion.faults[i] for i in compiler.failing]
    grid = _grid(operands, compiler.reduces)
    size = grid.rows * grid.width
    if provably(size <= 1):
        return None if same(size, 0) else step.launch(compiler.scalar, *operands, *faults)
    inputs = len(fusion.inputs)
    if not compiler.reduces and (joined := _joined(step, operands, inputs, grid, compiler.costly)):
        operands, grid = joined, _grid(joined, False)
    elif STRIDED in grid.access_kinds[:inputs]:
        operands = (
            *[_nearby(step, x) for x in _views(operands, grid)[:inputs]],
            *_views(operands, grid)[inputs:],
        )
        grid = _grid(operands, compiler.reduces)
    streamed = _streamed(operands, inputs, grid)
    widest = max([x.dtype.itemsize for x, kind in zip(operands, streamed) if kind == STREAMED], default=0)
    for large in streaming(step, size * widest):
        _launch(step, compiler, operands, faults, grid, streamed if large else grid.access_kinds)


def _launch(
    step: Step,
    compiler: Compiler,
    operands: Sequence[Buffer],
    faults: Sequence[Any],
    grid: Grid,
    access_kinds: str,
) -> None:
    size, rows, width = grid.rows * grid.width, hint(grid.rows), hint(grid.width)
    pieces = min(width // PIECE, MOST_PIECES) if compiler.reduces and provably(grid.rows < FEW_ROWS) else 1
    split = pieces > 1
    code, sweeps = compiler.variant(access_kinds, compiler.lanes_for(hint(grid.width)), split)
    moved = sum(x.dtype.itemsize for x, kind in zip(operands, grid.access_kinds) if kind != REPEATED)
    cycles = scaled(size, compiler.cycles + moved * CYCLES_PER_BYTE) + grid.rows * CYCLES_PER_ROW
    by_rows = compiler.reduces or rows * COLUMN_MULTIPLE >= width or rows >= MANY_ROWS
    tasks = tasks_for(step, cycles, grid.rows if by_rows else grid.width // COLUMN_MULTIPLE)
    kept_rows = grid.rows if split else workers_for(step, tasks)
    kept = [step.scratch(sweeps.terms[i].dtype, (kept_rows, grid.width)) for i in sweeps.kept]
    call: tuple[Any, ...] = code, grid.axes, *operands, *faults, *kept
    if split:
        _in_pieces(step, call, sweeps, grid, pieces)
    else:
        step.launch(_tiles(by_rows=by_rows), grid.rows, grid.width, *call, tasks=tasks)


@jit
def _tiles(rows: Value, width: Value, then: Callback, *, by_rows: bool) -> None:
    if by_rows:
        start, stop = share(rows)
        then(start, stop - start, 0, width)
    else:
        start, stop = share(width, COLUMN_MULTIPLE)
        with llvm.when(start < stop):
            then(0, rows, start, stop - start)


def _in_pieces(step: Step, call: tuple[Any, ...], sweeps: Sweeps, grid: Grid, pieces: int) -> None:
    terms, last = len(sweeps.terms), len(sweeps.reductions)
    partials = step.scratch(int64, (grid.rows, terms, pieces))
    length = ceil_div(grid.width, pieces * COLUMN_MULTIPLE) * COLUMN_MULTIPLE
    stages = [pieces] * last
    stages.append(pieces if sweeps.stores or sweeps.needed[last] else 0)
    stages.append(int(len(sweeps.stores) < len(sweeps.outputs)))  # what takes one value for each row
    for stage, count in enumerate(stages):
        if count:
            arguments = grid.width, length, count, *call, partials, pieces, terms, stage
            step.launch(_piece(), *arguments, tasks=grid.rows * count)


@jit
def _piece(width: Value, length: Value, count: Value, then: Callback) -> None:
    number = task() % count
    start = smaller(number * length, width)
    then(task() // count, 1, start, smaller(length, width - start), number)


def _views(operands: Sequence[Buffer], grid: Grid) -> list[Buffer]:
    return [x.at(layout._replace(offset=x.layout.offset)) for x, layout in zip(operands, grid.layouts)]


def _joined(
    step: Step, operands: Sequence[Buffer], inputs: int, grid: Grid, costly: bool
) -> tuple[Buffer, ...]:
    """The operands with short rows laid end to end, if that is worth the copies that it takes."""
    if not provably(grid.width < SHORT_ROW) or hint(grid.rows) < MANY_ROWS:
        return ()
    views = _views(operands, grid)
    *outer, rows, width = views[0].shape
    apart = {i: x.strides[-2] for i, x in enumerate(views) if not same(x.strides[-2], x.strides[-1] * width)}
    # One row that repeats, such as a colour's mean, is copied only a few times over.
    if max(apart, default=0) >= inputs or not (costly or all(same(stride, 0) for stride in apart.values())):
        return ()
    count = next((n for n in ROWS_JOINED if exact_quotient(rows, n) is not None), rows)
    views = [x.at(x.layout.reshape((*outer, rows // count, count, width))) for x in views]  # type: ignore[arg-type]
    return tuple(_copied(step, x, 2) if i in apart else x for i, x in enumerate(views))


def _nearby(step: Step, x: Buffer) -> Buffer:
    far = (
        abs(hint(x.strides[-1])) * x.dtype.itemsize >= FAR_BYTES
        and hint(x.size) * x.dtype.itemsize >= LARGE_BYTES
    )
    return _copied(step, x, 1) if far else x


def _streamed(operands: Sequence[Buffer], inputs: int, grid: Grid) -> str:
    """How the operands lie, with the outputs marked that are better stored past the caches if large."""
    access_kinds = list(grid.access_kinds)
    for i, x in enumerate(operands[inputs:], inputs) if hint(grid.width) >= STREAMED_ROW else ():
        in_place = any(x.storage is other.storage for other in operands[:inputs])
        if access_kinds[i] == DENSE and x.dtype.itemsize >= 4 and not in_place:
            access_kinds[i] = STREAMED
    return "".join(access_kinds)


def _copied(step: Step, x: Buffer, whole: int) -> Buffer:
    """A dense copy, which still repeats where x does, except along its last `whole` axes."""
    shape = (
        *[1 if same(stride, 0) else n for n, stride in zip(x.shape, x.strides[:-whole])],
        *x.shape[-whole:],
    )
    copy = step.scratch(x.dtype, shape)
    step.copy(x.at(x.layout._replace(shape=shape)), copy)
    return copy.at(copy.layout.broadcast(x.shape))
