"""CellWriter: a cell as a C++ struct, made of the parts in row_loop.cu."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tailrace.kernels import cache
from tailrace.kernels.gpu.fusion.expressions import Statements, Value, literal
from tailrace.kernels.gpu.row_loop.tiling import Tiling
from tailrace.kernels.gpu.source import Functor
from tailrace.kernels.native import Buffer
from tailrace.kernels.native.cell import Read, Stage
from tailrace.kernels.native.formula import compute


class CellWriter:
    """Its fields are the buffers, each with its strides: so many `operands`, and then the results."""

    def __init__(self, tiling: Tiling, buffers: Sequence[Buffer], operands: int) -> None:
        self.tiling, self.cell, self.buffers, self.operands = tiling, tiling.cell, buffers, operands

    def functor(self) -> Functor:
        fields = [
            f"{x.dtype.name}* base{n}; Ints<{len(x.shape)}> strides{n};" for n, x in enumerate(self.buffers)
        ]
        call = "template <class Row> DEVICE void operator()(Row row, float* shared, int64 rows) const {"
        blocks = self.tiling.blocks
        rows = f"for (int64 r = blockIdx.x / {blocks}; r < rows; r += gridDim.x / {blocks}) {{"
        text = "\n    ".join([*fields, call, *self._weights(), rows, *self._row(), "}", "}"])
        name = f"Cell_{cache.digest(text)[:16]}"
        struct = f"namespace formula {{\nstruct {name} {{\n    {text}\n}};\n}}"
        return Functor(f"formula::{name}", struct, 2 * len(fields))

    def _weights(self) -> Iterator[str]:
        tiling = self.tiling
        yield f"Cluster<{tiling.blocks}> cluster;"
        for i, stage in enumerate(self.cell.stages):
            yield f"Team<{stage.width}, {tiling.slices[i]}, {tiling.blocks}> team{i};"
            for j, product in enumerate(stage.products):
                sizes = self.cell.depth(product), len(product.weights), tiling.kept[i, j], tiling.threads
                kind = "Weights<decltype(team{}), {}, {}, {}, {}>".format(i, *sizes)
                yield f"{kind} weights{i}_{j}(team{i}, shared + {tiling.spilled[i, j]});"
                for gate, n in enumerate(product.weights):
                    yield f"weights{i}_{j}.load({gate}, base{n}, strides{n});"

    def _row(self) -> Iterator[str]:
        cell, stages = self.cell, [*enumerate(self.cell.stages)]
        yield "__syncthreads();"
        for n, place in enumerate(self.tiling.vectors[: cell.states]):
            yield f"row.open({place}, {cell.widths[n]}, base{n} + r * strides{n}[0], strides{n}[1]);"
        for i, stage in stages:
            for n in [*stage.loads, *[self.operands + n for n, _ in stage.sequences]]:
                yield f"{self._cursor(n)} at{n}(base{n}, strides{n}, row.start, r, team{i}.column);"
        yield f"row.template run<{self.tiling.ahead}>([&](int slot) {{"
        for i, stage in stages:
            yield from ("{", *self._stage(i, stage), "}")
        yield f"}}{''.join(f', at{n}' for stage in cell.stages for n in stage.loads)});"
        for i, n in [(i, n) for i, stage in stages for n, _ in stage.vectors if n < cell.states]:
            last = f"({self._vector(Read(n, previous=True))})[team{i}.column]"
            yield f"team{i}.keep(base{self.operands + n} + r * {cell.widths[n]}, {last});"

    def _cursor(self, n: int) -> str:
        dtype = self.buffers[n].dtype.name
        if n in self.tiling.moving:
            return f"Sequence<{dtype}, {self.tiling.ahead}>"
        return f"Invariant<{dtype}>" if n < self.operands else f"Cursor<{dtype}>"

    def _vector(self, read: Read) -> str:
        place = self.tiling.vectors[read.vector] + read.offset
        return f"row.{'previous' if read.previous else 'now'}() + {place}"

    def _stage(self, i: int, stage: Stage) -> Iterator[str]:
        for j, product in enumerate(stage.products):
            yield f"float sums{j}[{len(product.weights)}];"
            yield f"weights{i}_{j}.multiply({self._vector(product.left)}, sums{j});"
        values = self._terms(m := Statements(), i, stage)
        yield from m.lines
        sends = []
        for n, term in stage.vectors:
            arguments = f"{self._vector(Read(n, previous=False))}, {values[term].name}"
            if self.tiling.blocks > 1 and n in self.cell.crossing:
                sends.append(f"team{i}.send(cluster, {arguments});")
            else:
                yield f"team{i}.keep({arguments});"
        yield from ["__syncthreads();", *sends] if sends else ["cluster.sync();"]
        for n, term in stage.sequences:
            yield f"at{self.operands + n}.store(team{i}.leads, {values[term].name});"
        if sends:
            yield f"cluster.receive({len(sends) * stage.width});"

    def _terms(self, m: Statements, i: int, stage: Stage) -> list[Value]:
        values = []
        for op, dtype, operands, attrs, value in stage.terms:
            if op == "load":
                values.append(m.let(f"at{value}[slot]", dtype))
            elif op == "vector":
                values.append(m.let(f"({self._vector(value)})[team{i}.column]", dtype))
            elif op == "result":
                values.append(Value(m, "sums{}[{}]".format(*value), dtype))
            elif op == "literal":
                values.append(Value(m, literal(value, dtype), dtype))
            else:
                values.append(compute(m, op, dict(attrs), [values[j] for j in operands], dtype))
        return values
