"""Facts: all that follows for a node from its op, its attributes and the specs of its inputs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tailrace.executor.compiler.ir import STORABLE, fits_buffer
from tailrace.executor.compiler.specialize.inference import erased, infer
from tailrace.executor.environment import Environment
from tailrace.graph.ops.primitives import MOVES
from tailrace.kernels.arrays.elementwise import ArrayMath
from tailrace.kernels.native.formula import compute
from tailrace.registry import DType, ShapeError, Spec, Specs
from tailrace.registry.dtypes import COMPLEX, INTEGERS, dtype_name, stored_dtype, string
from tailrace.registry.inference import infer_values
from tailrace.registry.kernels import KERNELS, Kernel, find_kernel, find_override
from tailrace.registry.ops import Op
from tailrace.registry.sizes import Condition, Size, Symbols, Undecided, same, symbols_in


@dataclass(eq=False, slots=True)
class Facts:
    specs: tuple[Spec, ...]
    symbols: frozenset[Size]  # of its inputs, its attributes and its outputs
    unbacked: frozenset[Size] = frozenset()  # among those
    required: Sequence[Condition] = ()  # of unbacked sizes, for the specs to hold
    # Why the specs were inferred without the symbols: the rule is a user's, or it could not do with them.
    problem: Exception | None = None
    overridden: bool = False
    empty: bool = False  # its outputs have no elements, and it has nothing to check
    nbytes: int = 0  # of its outputs, if its sizes are concrete
    rules: Sequence[Any] = ()
    lowering: Kernel | None = None  # if it can be used
    island: str | None = None  # why the node cannot be native, should it be kept
    # Of a native node:
    fusible: bool = False
    kernel: Kernel | None = None  # unless it is fusible, or a view
    host_only: bool = False
    requirement: str | None = None  # the message with which an elementwise node can fail
    may_fail: bool = False

    @property
    def takes_epilogue(self) -> bool:
        return self.kernel is not None and "epilogue" in self.kernel.keywords


def work_out(op: Op, inputs: Specs, attrs: dict[str, Any], env: Environment, symbols: Symbols) -> Facts:
    dtype, device = op.main_dtype(inputs), env.device.kind
    used = symbols_in([*attrs.values()]).union(*[x.symbols for x in inputs])
    if find_override(op.name, device, dtype):
        return Facts(op.infer([*map(erased, inputs)], attrs), used, overridden=True)
    facts = (
        _inferred(op, inputs, attrs, symbols, used) if used else Facts(infer_values(op, inputs, attrs), used)
    )
    specs = facts.specs
    facts.unbacked = frozenset([symbol for symbol in used if symbol.example is None])
    if specs and not op.stateful and all(fits_buffer(out) and same(out.size, 0) for out in specs):
        facts.empty = not _has_unknown_indices(op, inputs)
        facts.island = "its result is empty, but its indices have to be checked"
        return facts
    facts.nbytes = 0 if used else sum([out.nbytes for out in specs])
    lowering = find_kernel(op.name, "lowering", device, dtype)
    if lowering and op.name.startswith("_") and native_kernel(op, device, dtype, attrs):
        lowering = None  # a primitive's is for the devices that have no kernel for it
    if lowering and _can_lower(lowering, inputs, specs):
        facts.lowering = lowering
    facts.island = _unfit((*inputs, *specs))
    if not facts.island and op.name != "_View":
        _choose_code(facts, op, inputs, attrs, env)
    return facts


def _inferred(op: Op, inputs: Specs, attrs: dict[str, Any], symbols: Symbols, used: frozenset[Size]) -> Facts:
    if not op.builtin:
        problem: Exception = Undecided(next(iter(used))) if len(used) == 1 else TypeError("a user's rule")
    else:
        try:
            specs, required = infer(op, inputs, attrs, symbols)
            return Facts(specs, used, required=required)
        except Exception as raised:
            problem = raised.with_traceback(None)
            if symbols_in([*attrs.values()]):
                raise
    try:
        return Facts(op.infer([*map(erased, inputs)], attrs), used, problem=problem)
    except ShapeError:
        return Facts((), used, problem=ShapeError("its rule fails"))


def _choose_code(facts: Facts, op: Op, inputs: Specs, attrs: dict[str, Any], env: Environment) -> None:
    dtypes, main = {x.dtype for x in (*inputs, *facts.specs)}, op.main_dtype(inputs)
    facts.host_only = string in dtypes
    if op.formula or op.name == "_ReduceRows":
        facts.fusible = True
        if not dtypes.isdisjoint(COMPLEX) or (string in dtypes and op.name not in MOVES):
            facts.island = f"it works on {'strings' if string in dtypes else 'complex numbers'}"
    else:
        kernel = None if facts.host_only else native_kernel(op, env.device.kind, main, attrs)
        if kernel is None and (op.name.startswith("_") or facts.host_only or not facts.lowering):
            env.host.enable_native()
            facts.host_only, kernel = True, native_kernel(op, "cpu", main, attrs)
        facts.kernel = kernel if kernel and _knows_consts(kernel, inputs) else None
        if facts.kernel is None:
            unknown = unknown_consts(op.name, inputs)
            facts.island = "a const input depends on the data" if unknown else "it has no native kernel"
    # With shapes known, only an integer can be wrong: an index, or a divisor.
    if op.formula and not facts.island:
        facts.requirement = requirement(
            op.name, tuple(attrs.items()), *[stored_dtype(x.dtype) for x in inputs]
        )
        facts.may_fail = facts.requirement is not None
    else:
        doubtful = any(x.dtype.kind in "iuO" and x.known is None for x in inputs)
        facts.may_fail = doubtful and not op.rearranges


def native_kernel(op: Op, device: str, dtype: DType | None, attrs: dict[str, Any]) -> Kernel | None:
    moves = op.name in MOVES or (op.name == "_Scatter" and attrs["kind"] == "Update")
    return find_kernel(
        op.name, "native", device, stored_dtype(dtype) if moves and dtype is not None else dtype
    )


def _has_unknown_indices(op: Op, inputs: Specs) -> bool:
    others = [x for x, input in zip(inputs, op.input_of(len(inputs))) if input.type_attr != op.main_type]
    return any(x.dtype in INTEGERS and not same(x.size, 0) and x.known is None for x in others)


def _unfit(specs: Specs) -> str | None:
    for spec in specs:
        if spec.dtype not in STORABLE:
            return f"it works on a {dtype_name(spec.dtype)}"
        if spec.contents or not spec.static:
            return "it works on a TensorArray" if spec.contents else "a shape depends on the data"
    return None


def _can_lower(lowering: Kernel, inputs: Specs, outputs: Specs) -> bool:
    known = all(x.static for x in inputs) and _knows_consts(lowering, inputs)
    return known and all(out.dtype in STORABLE for out in outputs)


def _knows_consts(kernel: Kernel, inputs: Specs) -> bool:
    return all(inputs[i].known is not None for i in kernel.const_positions(len(inputs)))


def unknown_consts(op: str, inputs: Specs, ignored: str = "") -> set[int]:
    """The positions of the const inputs that have no value, for kernels of any kind but the ignored one."""
    kernels = [kernel for kernel in KERNELS.get(op, ()) if kernel.kind != ignored]
    return {i for kernel in kernels for i in kernel.const_positions(len(inputs)) if inputs[i].known is None}


def has_native_route(op: Op) -> bool:
    return bool(op.formula) or any(kernel.kind != "array" for kernel in KERNELS.get(op.name, ()))


@functools.lru_cache(4096)
def requirement(op: str, attrs: tuple[tuple[str, Any], ...], *dtypes: DType) -> str | None:
    """The message with which a formula can fail."""
    messages = []

    class Listener(ArrayMath):
        def require(self, ok: Any, message: str, value: Any = 0) -> None:
            messages.append(message)

    with np.errstate(all="ignore"):
        compute(Listener(np), op, dict(attrs), [np.ones(1, dtype) for dtype in dtypes], np.dtype(bool))
    return messages[0] if messages else None
