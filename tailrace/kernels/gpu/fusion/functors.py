"""A fusion as a C++ struct. Its fields are the operands, and a call computes a chunk or a row."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tailrace.kernels import cache
from tailrace.kernels.gpu.fusion.expressions import Statements, Value, literal
from tailrace.kernels.gpu.grids import aligned_pack, pack_length
from tailrace.kernels.gpu.source import Functor, spelled
from tailrace.kernels.native import Buffer
from tailrace.kernels.native.formula import REDUCTIONS, Fusion, compute
from tailrace.registry import Ints
from tailrace.registry.dtypes import widened
from tailrace.registry.layout import Layout
from tailrace.registry.sizes import hint, known_divisor, provably, same

RAGGED_CHUNKS = 64  # in a row, for most warps to meet no row's end


class Operand(NamedTuple):
    buffer: Buffer
    access: str  # an Access of formula.cuh
    shift: Buffer | None = None  # one int64: elements to add to its offset during the run

    @property
    def strides(self) -> Ints:
        return () if self.access in ("Dense", "Scalar", "Packed", "Column") else self.buffer.strides


def access(layout: Layout, lanes: int) -> str:
    if layout.contiguous:
        return "Dense"
    if all(same(stride, 0) for stride in layout.strides):
        return "Scalar"
    width, stride = layout.shape[-1], layout.strides[-1]
    if known_divisor(width) % lanes:  # a chunk may run over into the next row
        long = hint(width) >= RAGGED_CHUNKS * lanes and provably(width >= lanes)
        return "Ragged" if same(stride, 1) and long else "Apart"
    return "Same" if same(stride, 0) else "Run" if same(stride, 1) else "Apart"


def row_access(x: Buffer, lanes: int) -> str:
    """For a `RowChunk`. Loads that need no test of their address can be issued together, or be shared."""
    pack = min(lanes, pack_length(x.dtype))
    if aligned_pack(x, pack) == pack:
        if x.layout.contiguous:
            return "Packed"
        if same(x.strides[-1], 1) and all(same(stride, 0) for stride in x.strides[:-1]):
            return "Column"
    return access(x.layout, lanes)


class FunctorWriter:
    """`operands` are the fusion's inputs and then its outputs, with their axes merged."""

    held = False  # a row's inputs are loaded once, into registers

    def __init__(self, fusion: Fusion, operands: Sequence[Operand]) -> None:
        self.terms, self.outputs = fusion.formula
        self.operands, self.inputs, self.faults = operands, len(fusion.inputs), fusion.faults
        self.fields: list[tuple[str, Any]] = []
        for i, operand in enumerate(operands):
            self.fields.append((f"{operand.buffer.dtype.name}* base{i}", operand.buffer))
            self.fields.append((f"Ints<{len(operand.strides)}> strides{i}", operand.strides))
            if operand.shift is not None:
                self.fields.append((f"const int64* shift{i}", operand.shift))
        self.fields += [(f"Fault fault{term}", fault) for term, fault in self.faults.items()]

    @property
    def arguments(self) -> list[Any]:
        return [value for _, value in self.fields]

    def for_chunks(self) -> Functor:
        body = self._visit(stores=range(len(self.outputs)), checks=self.faults)
        return self._struct("template <class Chunk> DEVICE void operator()(const Chunk& chunk)", body)

    def for_epilogue(self, index: str, rank: int, divisors: Ints) -> Functor:
        self.fields.append((f"Ints<{len(divisors)}> divisors", divisors))
        (output,) = self.outputs
        dtype, m = self.terms[output].dtype.name, Statements()
        reads, values = self._evaluate(m, [output, *self.faults])
        start = [
            f"const Chunk<{index}, {rank}, 1> chunk{{{{divisors}}, {index}(i), 1}};",
            "constexpr int lane = 0;",
        ]
        body = [*start, *reads, *m.lines, f"return {values[output].name};"]
        return self._struct(f"template <class Sum> DEVICE {dtype} operator()(Sum sum, int64 i)", body)

    def for_row_epilogue(self, index: str, rank: int, lanes: int, divisors: Ints, rough: bool) -> Functor:
        self.fields.append((f"Ints<{len(divisors)}> divisors", divisors))
        (output,) = self.outputs
        pack, m = f"Pack<{self.terms[output].dtype.name}, {lanes}>", Statements(rough)
        reads, values = self._evaluate(m, [output, *self.faults])
        body = [
            f"using Chunk = RowChunk<{index}, {rank}, {lanes}>;",
            "const Chunk chunk{{divisors}, row, column, row * width + column, inside ? Chunk::lanes : 0};",
            *reads,
            f"{pack} out;",
            *_for_lanes(["const auto sum = sums[lane];", *m.lines, f"out[lane] = {values[output].name};"]),
            "return out;",
        ]
        parameters = f"const Sums& sums, {index} row, {index} column, {index} width, bool inside"
        signature = f"template <class Sums> DEVICE {pack} operator()({parameters})"
        return self._struct(f"static constexpr bool LONG = {spelled(m.long)}; {signature}", body)

    def for_rows(self, held: bool) -> tuple[Functor, list[bool]]:
        """Also says, for each pass, whether it visits the whole row."""
        depths: list[int] = []
        for term in self.terms:
            depths.append(max((depths[i] for i in term.operands), default=0) + (term.op in REDUCTIONS))
        reductions = [i for i, term in enumerate(self.terms) if term.op in REDUCTIONS]
        body, passes, self.held = [], [], held
        for i in range(self.inputs if held else 0):
            body.append(f"const auto held{i} = row.hold([&](auto chunk) {{ return {self._read(i)}; }});")
        for depth in range(max(depths)):
            stage = [i for i in reductions if depths[i] == depth + 1]
            for i in stage:
                body.append(
                    f"auto own{i} = neutral<{self.terms[i].op}, {widened(self.terms[i].dtype).name}>();"
                )
            body += _lambda(f"row.each({depth}", self._visit(merges=stage))
            for i in stage:
                total = f"row.template total<{self.terms[i].op}>({depth}, {reductions.index(i)}, own{i})"
                body.append(f"const auto total{i} = {self.terms[i].dtype.name}({total});")
            passes.append(True)
        by_row = [i for i, out in enumerate(self.operands[self.inputs :]) if same(out.buffer.strides[-1], 0)]
        by_element = [i for i in range(len(self.outputs)) if i not in by_row]
        if by_element or self.faults:
            body += _lambda(f"row.each({len(passes)}", self._visit(stores=by_element, checks=self.faults))
            passes.append(True)
        if by_row:
            body += _lambda(f"row.once({len(passes)}", self._visit(stores=by_row))
            passes.append(False)
        return self._struct("template <class Row> DEVICE void operator()(const Row& row)", body), passes

    def _visit(
        self, stores: Sequence[int] = (), merges: Sequence[int] = (), checks: Iterable[int] = ()
    ) -> list[str]:
        """Code that loads a chunk, and then stores those outputs and adds to those reductions."""
        m = Statements()
        roots = [*(self.outputs[i] for i in stores), *(self.terms[i].operands[0] for i in merges), *checks]
        before, values = self._evaluate(m, roots)
        after = []
        for i in merges:
            kind, dtype, (operand,) = self.terms[i][:3]
            m.lines.append(f"own{i} = merge<{kind}>(own{i}, {values[operand].astype(widened(dtype)).name});")
        for i in stores:
            position = self.inputs + i
            before.append(f"Pack<{self.terms[self.outputs[i]].dtype.name}, Chunk::lanes> out{i};")
            m.lines.append(f"out{i}[lane] = {values[self.outputs[i]].name};")
            after.append(f"write<{self.operands[position].access}>({self._place(position)}, out{i});")
        return [*before, *_for_lanes(m.lines), *after]

    def _evaluate(self, m: Statements, roots: Iterable[int]) -> tuple[list[str], Mapping[int, Value]]:
        """Adds the terms that `roots` need to `m`. Returns the loads to put before them, and their values."""
        needed = set(roots)
        for i in reversed(range(len(self.terms))):
            if i in needed and self.terms[i].op not in REDUCTIONS:
                needed.update(self.terms[i].operands)
        reads, values = [], {}
        for i in sorted(needed):
            op, dtype, operands, attrs, value = self.terms[i]
            if op == "load":
                pack = f"held{value}[chunk.slot]" if self.held else self._read(value)
                reads.append(f"const auto in{i} = {pack};")
                values[i] = Value(m, f"in{i}[lane]", dtype)
            elif op == "literal":
                values[i] = Value(m, literal(value, dtype), dtype)
            elif op == "result":
                values[i] = m.let(f"{dtype.name}(sum)", dtype)
            elif op in REDUCTIONS:
                values[i] = Value(m, f"total{i}", dtype)
            else:
                m.fault = f"fault{i}" if i in self.faults else None
                values[i] = compute(m, op, dict(attrs), [values[j] for j in operands], dtype)
        return reads, values

    def _read(self, position: int) -> str:
        return f"read<{self.operands[position].access}>({self._place(position)})"

    def _place(self, position: int) -> str:
        shift = "" if self.operands[position].shift is None else f" + *shift{position}"
        return f"chunk, base{position}{shift}, strides{position}"

    def _struct(self, signature: str, body: list[str]) -> Functor:
        members = [*(f"{field};" for field, _ in self.fields), f"{signature} const {{", *_indented(body), "}"]
        text = "\n".join(_indented(members))
        name = f"Fused_{cache.digest(text)[:16]}"
        return Functor(
            f"formula::{name}", f"namespace formula {{\nstruct {name} {{\n{text}\n}};\n}}", len(self.fields)
        )


def _for_lanes(body: list[str]) -> list[str]:
    return ["#pragma unroll", "for (int lane = 0; lane < Chunk::lanes; lane++) {", *_indented(body), "}"]


def _lambda(call: str, body: list[str]) -> list[str]:
    return [f"{call}, [&](auto chunk) {{", *_indented(["using Chunk = decltype(chunk);", *body]), "});"]


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]
