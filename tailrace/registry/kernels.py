"""Kernel records: the ways in which an op can be computed, looked up by op, device and dtype."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tailrace.registry.dtypes import DType, as_dtype
from tailrace.registry.errors import RegistrationError
from tailrace.registry.ops import OPS, F, Op, is_builtin, listed, suggestion
from tailrace.system import cached_property

Kind = Literal["array", "native", "lowering"]
DEVICES = {"cpu": ("cpu",), "gpu": ("gpu",), "any": ("cpu", "gpu")}
# What a kernel may ask for by keyword, besides the op's attributes. `kernel` describes them.
EXTRAS = ("xp", "specs", "context", "epilogue")


@dataclass(frozen=True, eq=False)
class Kernel:
    op: Op
    function: Callable[..., Any]
    kind: Kind
    devices: tuple[str, ...]
    dtypes: frozenset[DType] | None
    const_inputs: frozenset[str]
    builtin: bool
    strided: bool = False
    in_place: bool = False
    overwrites: bool = False
    mixed: bool = False

    @cached_property
    def keywords(self) -> tuple[str, ...]:
        """The attributes and extras that the function takes. Like an op's, they are read on first use."""
        return _keywords(self.op, inspect.signature(self.function).parameters.values())

    def const_positions(self, count: int) -> list[int]:
        """Which of a node's `count` inputs are const inputs."""
        if not self.const_inputs:
            return []
        return [i for i, input in enumerate(self.op.input_of(count)) if input.name in self.const_inputs]

    def options(self, attrs: dict[str, Any], **extras: Any) -> dict[str, Any]:
        """The keyword arguments for a call."""
        return {name: attrs[name] if name in attrs else extras[name] for name in self.keywords}


KERNELS: dict[str, list[Kernel]] = {}  # for each op, the one that takes precedence comes first


def kernel(
    *ops: str,
    device: str = "any",
    dtypes: Iterable[Any] | None = None,
    const_inputs: Sequence[str] = (),
    override: bool = False,
    native: bool = False,
    strided: bool = False,
    in_place: bool = False,
    overwrites: bool = False,
    mixed: bool = False,
) -> Callable[[F], F]:
    """Registers a function that computes one or more ops.

    An array kernel takes an array for each input, and returns an array or a tuple of them. It may
    return views of its inputs, and must not write to them. By keyword, it gets those attributes that
    it names, and on request `xp` (NumPy or CuPy), `specs` (of its outputs, from the shape rule) and
    `context` (the node's name and the session's state).

    Args:
        device: "cpu", "gpu", or "any" for a kernel written against `xp`.
        dtypes: The values of `T` that it serves. By default, all.
        const_inputs: Inputs whose value decides a shape or a launch. They arrive on the host, as
            Python numbers and lists.
        override: Replace, on purpose, the kernel that is registered for these devices and dtypes.
        native: It runs at plan time: it takes a `Step` and buffers, and describes launches. It may
            return `NotImplemented` to leave the node to the array kernel. If it names the keyword
            `epilogue`, the elementwise work that follows it is handed to it.
        strided: A native kernel that takes inputs with any strides. Others get dense copies.
        in_place: A native kernel whose first output starts out holding its first input.
        overwrites: A native kernel whose output may be given the very storage of its first input.
        mixed: A native kernel whose float32 inputs, and whose output if it has just one, may each be stored
            as halves. A product rounds its factors as the session's precision says.
    """
    if device not in DEVICES:
        raise RegistrationError(f'device must be "cpu", "gpu" or "any", not {device!r}')
    kind: Kind = "native" if native else "array"
    traits = {"strided": strided, "in_place": in_place, "overwrites": overwrites, "mixed": mixed}
    return _registrar(ops, kind, device, dtypes, const_inputs, override, **traits)


def lowering(*ops: str, const_inputs: Sequence[str] = ()) -> Callable[[F], F]:
    """Registers a function that expresses an op through other ops, for every device.

    It is called like an array kernel, with tensors in place of arrays, once every input's shape and
    every const input is known. Plans prefer it to the array kernel, to which it may leave a node by
    returning None. An op whose lowering never does so needs no array kernel.
    """
    return _registrar(ops, "lowering", "any", None, const_inputs, False)


def _registrar(
    names: Sequence[str],
    kind: Kind,
    device: str,
    dtypes: Iterable[Any] | None,
    const_inputs: Sequence[str],
    override: bool,
    **traits: bool,
) -> Callable[[F], F]:
    served = None if dtypes is None else frozenset(map(as_dtype, listed(dtypes)))
    consts = frozenset(listed(const_inputs))
    if not names or not all(isinstance(name, str) for name in names):
        raise RegistrationError('the decorator takes the names of the ops, as in @kernel("MyOp")')
    ops = [_declared(name, consts) for name in names]

    def register(function: F) -> F:
        for op in ops:
            new = Kernel(op, function, kind, DEVICES[device], served, consts, is_builtin(function), **traits)
            if not new.builtin:
                _ = new.keywords  # so that a user's mistake is raised where it was made
            _add(new, override)
        return function

    return register


def _declared(name: str, const_inputs: frozenset[str]) -> Op:
    if name not in OPS:
        raise RegistrationError(f"op {name} is not declared{suggestion(name, OPS) or '; use @op first'}")
    inputs = [input.name for input in OPS[name].inputs] if const_inputs else []
    for missing in sorted(const_inputs.difference(inputs)):
        raise RegistrationError(f"{name} has no input {missing!r}; its inputs are {', '.join(inputs)}")
    return OPS[name]


def _keywords(op: Op, parameters: Iterable[inspect.Parameter]) -> tuple[str, ...]:
    names: list[str] = []
    for parameter in parameters:
        if parameter.kind is parameter.VAR_KEYWORD:
            names += op.defaults
        elif parameter.kind is parameter.KEYWORD_ONLY:
            if parameter.name in op.defaults or parameter.name in EXTRAS:
                names.append(parameter.name)
            elif parameter.default is parameter.empty:
                raise RegistrationError(f"{op.name} has no attribute {parameter.name!r}")
    return tuple(dict.fromkeys(names))


def _add(new: Kernel, override: bool) -> None:
    registered = KERNELS.setdefault(new.op.name, [])
    for old in registered:
        same_dtypes = old.dtypes is None or new.dtypes is None or old.dtypes & new.dtypes
        # Native kernels are imported on first use, which may be after a user has replaced them.
        late = new.builtin and not old.builtin
        if (
            old.kind == new.kind
            and set(old.devices) & set(new.devices)
            and same_dtypes
            and not (override or late)
        ):
            raise RegistrationError(
                f"{new.op.name} already has a kernel for this device and dtype;"
                " pass override=True to replace it"
            )
    registered.insert(len(registered) if new.builtin else 0, new)


def find_kernel(op: str, kind: Kind, device: str, dtype: DType | None) -> Kernel | None:
    for found in KERNELS.get(op, ()):
        if found.kind == kind and device in found.devices and (found.dtypes is None or dtype in found.dtypes):
            return found
    return None


def find_override(op: str, device: str, dtype: DType | None) -> Kernel | None:
    """The array kernel that a user has registered. Its nodes are never rewritten or fused."""
    found = find_kernel(op, "array", device, dtype)
    return found if found and not found.builtin else None
