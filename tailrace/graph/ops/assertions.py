"""Ops that watch a run: they fail it, or report on it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tailrace.graph.apply import apply
from tailrace.graph.apply import raw_ops as ops
from tailrace.graph.node import Tensor
from tailrace.graph.ops.rules import expect_rank
from tailrace.registry import ShapeError, Spec, Specs, lowering, op
from tailrace.registry.dtypes import FLOATS
from tailrace.registry.summary import summary


def _required(m: Any, ok: Any, *, message: str) -> Any:
    m.require(ok, message.replace("{}", "{ }"))  # which would stand for a number
    return ok


@op("_Require", types="bool", stateful=True, formula=_required)
def require(ok: Spec, *, message: str) -> Spec:
    """Fails the run where `ok` is false."""
    return Spec(ok.dtype, ok.shape)


@op("Assert", types="bool *T", outputs=(), stateful=True)
def assert_(condition: Spec, data: Specs, *, summarize: int = 3) -> None:
    """Fails the run unless the condition holds. The message quotes the first elements of `data`."""
    expect_rank(condition, "condition", 0)


@lowering("Assert")
def _assert(condition: Tensor, data: Sequence[Tensor], *, summarize: int) -> tuple[()]:
    if condition.value is None or not condition.value:
        quoted = [f"[{x.spec}]" if x.value is None else summary(x.value, summarize) for x in data]
        apply("_Require", condition, message=" ".join(["assertion failed:", *quoted]))
    return ()


@op("CheckNumerics", types="T", dtypes=FLOATS, stateful=True)
@op("CheckNumericsV2", types="T", dtypes=FLOATS, stateful=True)
def check_numerics(tensor: Spec, *, message: str) -> Spec:
    """`tensor` itself. Fails the run if it holds a NaN or an infinity."""
    return Spec(tensor.dtype, tensor.shape)


@lowering("CheckNumerics", "CheckNumericsV2")
def _check_numerics(tensor: Tensor, *, message: str) -> Tensor:
    apply("_Require", ops.IsFinite(tensor), message=f"{message}: the tensor holds a NaN or an infinity")
    return tensor


@op("PreventGradient", types="T")
def prevent_gradient(input: Spec, *, message: str = "") -> Spec:
    """`input` itself."""
    return Spec(input.dtype, input.shape)


@lowering("PreventGradient")
def _prevent_gradient(input: Tensor) -> Tensor:
    return input


@op("Print", types="T *U", stateful=True)
def print_(input: Spec, data: Specs, *, message: str = "", first_n: int = -1, summarize: int = 3) -> Spec:
    """`input` itself. Writes `data` to the standard error stream, the first `first_n` times."""
    return Spec(input.dtype, input.shape)


@op("PrintV2", types="string", outputs=(), stateful=True)
def print_v2(input: Spec, *, output_stream: str = "stderr", end: str = "\n") -> None:
    """Writes a string to the standard output or error stream. A file as the stream is refused."""
    expect_rank(input, "input", 0)
    if output_stream not in ("stdout", "stderr", "log(info)", "log(warning)", "log(error)"):
        raise ShapeError(f"output_stream={output_stream!r} is refused: a graph may not write files")
