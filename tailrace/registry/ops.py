"""Op records. An op is declared once, by the signature and the body of its shape rule."""

from __future__ import annotations

import difflib
import inspect
import re
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tailrace.registry import dtypes
from tailrace.registry.dtypes import DType, as_dtype, dtype_name
from tailrace.registry.errors import RegistrationError, ShapeError
from tailrace.registry.spec import Spec
from tailrace.system import cached_property

F = TypeVar("F", bound=Callable[..., Any])
REQUIRED: Any = inspect.Parameter.empty

_FIXED_TYPES = {dtype_name(dtype): dtype for dtype in (*dtypes.PLAIN, *dtypes.HANDLES, dtypes.string)}
_LIKE_A_DTYPE = re.compile(r"(u?int|b?float|complex)\d*|half|double|str|bytes")  # so not a type attribute


class Input(NamedTuple):
    name: str
    fixed: DType | None = None
    type_attr: str | None = None  # inputs that name the same attribute have the same dtype
    many: bool = False
    count_attr: str | None = None  # a list without one may mix dtypes


@dataclass(frozen=True, eq=False)
class Op:
    """See `op` for what the fields mean."""

    name: str
    rule: Callable[..., Any]
    types: str | Sequence[str] | None
    outputs: tuple[str, ...]
    dtypes: frozenset[DType] | None
    stateful: bool
    assigns: bool
    shape_only: bool
    rearranges: bool
    formula: Callable[..., Any] | None

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        """Read on first use, since reading those of every op would slow the import."""
        parameters = list(inspect.signature(self.rule).parameters.values())
        if starred := [p for p in parameters if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]:
            raise RegistrationError(
                f"op {self.name} must name each input and attribute, but has {starred[0]};"
                ' a list is types="N*T"'
            )
        return parameters

    @cached_property
    def inputs(self) -> tuple[Input, ...]:
        names = [p.name for p in self._parameters if p.kind is not p.KEYWORD_ONLY]
        return _inputs(self.name, names, self.types)

    @cached_property
    def defaults(self) -> dict[str, Any]:
        """Every attribute, with REQUIRED where it has no default."""
        return {p.name: p.default for p in self._parameters if p.kind is p.KEYWORD_ONLY}

    @cached_property
    def attr_types(self) -> dict[str, Any]:
        hints = typing.get_type_hints(self.rule)
        return {name: hints.get(name, type(default)) for name, default in self.defaults.items()}

    @cached_property
    def lists(self) -> int:
        return sum(input.many for input in self.inputs)

    @cached_property
    def single(self) -> bool:
        """Whether it always has exactly one output."""
        return len(self.outputs) == 1 and not self.outputs[0].startswith("*")

    @cached_property
    def main_type(self) -> str | None:
        """The type attribute of the data: `T`, or else that of the first input."""
        names = [input.type_attr for input in self.inputs]
        return "T" if "T" in names else next(iter(names), None)

    def input_of(self, count: int) -> Sequence[Input]:
        """For each of a node's `count` inputs, the declared input that it belongs to."""
        if not self.lists and count == len(self.inputs):
            return self.inputs
        each, spare = divmod(count - len(self.inputs) + self.lists, self.lists or 1)
        if not self.lists or spare or each < 0:
            names = ", ".join(input.name for input in self.inputs)
            raise ShapeError(f"{self.name} takes the inputs ({names}), but has {count}")
        return [input for input in self.inputs for _ in range(each if input.many else 1)]

    def group(self, flat: Sequence[Any]) -> Sequence[Any]:
        """A node's inputs as the rule and the kernels take them: one list for each list input."""
        if not self.lists:
            return flat
        each = (len(flat) - len(self.inputs) + self.lists) // self.lists
        items = iter(flat)
        return [[next(items) for _ in range(each)] if input.many else next(items) for input in self.inputs]

    def main_dtype(self, specs: Sequence[Any]) -> DType | None:
        """The dtype that selects a kernel: that of `T`, or else of the first input."""
        position = self._main_position(len(specs))
        return None if position is None else specs[position].dtype

    @lru_cache(4096)  # noqa: B019  (an op lasts as long as the process)
    def _main_position(self, count: int) -> int | None:
        return next((i for i, x in enumerate(self.input_of(count)) if x.type_attr == self.main_type), None)

    def infer(self, specs: Sequence[Spec], attrs: dict[str, Any]) -> tuple[Spec, ...]:
        """Checks the inputs and returns the specs of the outputs."""
        self._check_dtypes(*[spec.dtype for spec in specs])
        result = self.rule(*self.group(specs), **attrs)
        if not self.builtin:
            result = self._checked(result)
        return (result,) if isinstance(result, Spec) else tuple(result or ())

    @cached_property
    def builtin(self) -> bool:
        return is_builtin(self.rule)

    def _checked(self, result: Any) -> Sequence[Spec]:
        """What a user's rule has returned. One that runs only for its effect may return nothing."""
        if result is None and (self.stateful or not self.outputs):
            return ()
        results = tuple(result) if isinstance(result, tuple | list | Iterator) else (result,)
        if not all(isinstance(x, Spec) for x in results):
            raise RegistrationError(
                f"the rule of {self.name} returned {result!r}, and not a Spec(dtype, shape) for each output"
            )
        if any(isinstance(n, int | np.integer) and n < 0 for x in results for n in x.shape or ()):
            raise ShapeError(f"the rule of {self.name} gives a negative size; an unknown one is None")
        return results

    @lru_cache(4096)  # noqa: B019
    def _check_dtypes(self, *given: DType) -> None:
        bound: dict[str, DType] = {}
        for input, dtype in zip(self.input_of(len(given)), given):
            wanted = input.fixed
            if input.type_attr and (input.count_attr or not input.many):
                wanted = bound.setdefault(input.type_attr, dtype)
            if wanted is not None and dtype != wanted:
                raise ShapeError(f"{input.name} is {dtype_name(dtype)}, but must be {dtype_name(wanted)}")
        main = self._main_position(len(given))
        if main is not None and self.dtypes is not None and given[main] not in self.dtypes:
            raise ShapeError(f"{self.name} does not take {dtype_name(given[main])}")


OPS: dict[str, Op] = {}


def op(
    name: str,
    *,
    types: str | Sequence[str] | None = None,
    outputs: str | Sequence[str] = ("output",),
    dtypes: Any = None,
    stateful: bool = False,
    assigns: bool = False,
    shape_only: bool = False,
    rearranges: bool = False,
    formula: Callable[..., Any] | None = None,
) -> Callable[[F], F]:
    """Declares an op by its shape rule, which takes a `Spec` for each input and returns the outputs'.

    Inputs are positional and attributes are keyword-only. A rule must cope with unknown sizes and
    ranks, and raises `ShapeError` for what it can prove wrong. Names that start with `_` are the
    compiler's primitives, which no file may use.

    Args:
        types: One word for each input, as in TensorFlow's op: a dtype (`int32`), a type attribute
            (`T`), a list of one type with its count attribute (`N*T`) or a list of any types (`*T`).
            Without it, the inputs are single tensors of any dtypes.
        outputs: Their names. `*name` is a list, as long as the rule makes it.
        dtypes: What `T`, or else the first input, may be.
        stateful: It reads or changes state, or runs for its effect. It is never folded, merged
            with an equal node or moved past another such node.
        assigns: It changes the variable that is its first input.
        shape_only: It reads the shapes of its inputs and never their data.
        rearranges: It only moves elements, so a value known element by element passes through it.
        formula: For an elementwise op, its arithmetic as `formula(m, *operands, **attrs)`, where `m`
            has NumPy's function names. Every back end evaluates the same formula.
    """
    if not isinstance(name, str):
        raise RegistrationError('an op needs a name, as in @tailrace.op("Name")')
    results = listed(outputs)
    if not all(isinstance(x, str) for x in results) or len(set(results)) < len(results):
        raise RegistrationError(f"op {name} needs a different name for each output, but has {outputs!r}")

    def declare(rule: F) -> F:
        if name in OPS:
            raise RegistrationError(f"op {name} is already declared, in {OPS[name].rule.__module__}")
        allowed = None if dtypes is None else frozenset(map(as_dtype, listed(dtypes)))
        new = Op(
            name, rule, types, results, allowed, stateful or assigns, assigns, shape_only, rearranges, formula
        )
        if not new.builtin:
            _ = new.inputs  # so that a user's mistake is raised where it was made
        OPS[name] = new
        return rule

    return declare


def is_builtin(function: Callable[..., Any]) -> bool:
    return str(getattr(function, "func", function).__module__).startswith("tailrace.")


def listed(items: Any) -> tuple[Any, ...]:
    """An argument that takes several things may be given just one, or names as the words of one string."""
    if isinstance(items, str):
        return tuple(items.replace(",", " ").split())
    return tuple(items) if isinstance(items, Iterable) else (items,)


def _inputs(op_name: str, names: list[str], types: str | Sequence[str] | None) -> tuple[Input, ...]:
    if types is None:
        return tuple(Input(name) for name in names)
    words = [x if isinstance(x, str) else dtype_name(as_dtype(x)) for x in listed(types)]
    if len(words) != len(names):
        raise RegistrationError(f"op {op_name} has {len(names)} inputs, but types={types!r} has {len(words)}")
    inputs = []
    for name, word in zip(names, words):
        count, star, kind = word.rpartition("*")
        fixed = _FIXED_TYPES.get(kind)
        if fixed is None and _LIKE_A_DTYPE.fullmatch(kind):
            hint = suggestion(kind, _FIXED_TYPES)
            raise RegistrationError(f"op {op_name} gives {name} the type {kind}, which is not a dtype{hint}")
        inputs.append(Input(name, fixed, kind if fixed is None else None, bool(star), count or None))
    return tuple(inputs)


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of a message about a mistyped name, or nothing if no known name is close."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f'; did you mean "{close[0]}"?' if close else ""
