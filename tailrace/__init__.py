"""tailrace builds, loads and runs TensorFlow's dataflow graphs, without TensorFlow."""

# ruff: noqa: I001, RUF022  (the names below are grouped by subject)

from tailrace.graph.collector import paused_collector

with paused_collector():
    import tailrace.graph.ops  # ops are declared before their kernels register
    import tailrace.kernels.arrays
    import tailrace.executor.session  # noqa: F401

from tailrace.batch.arrays import map_blocks
from tailrace.executor.session import Session
from tailrace.graph.apply import raw_ops
from tailrace.graph.builder import random
from tailrace.graph.builder.arrays import (
    boolean_mask, broadcast_to, concat, ensure_shape, expand_dims, gather, gather_nd, identity, one_hot,
    pad, rank, reshape, reverse, scatter_nd, sequence_mask, shape, size, slice, split, squeeze, stack,
    strided_slice, tensor_scatter_nd_add, tensor_scatter_nd_update, tile, top_k, transpose, unstack, where,
)  # fmt: skip
from tailrace.graph.builder.control import Assert, cond, switch_case, while_loop
from tailrace.graph.builder.maths import (
    abs, add, add_n, argmax, argmin, ceil, clip_by_value, cos, cumprod, cumsum, cumulative_logsumexp,
    divide, einsum, equal, erf, exp, expm1, floor, floordiv, floormod, gelu, greater, greater_equal, is_inf,
    is_nan, less, less_equal, log, log1p, log_softmax, logical_and, logical_not, logical_or, matmul,
    maximum, minimum, multiply, negative, not_equal, pow, reduce_all, reduce_any, reduce_logsumexp,
    reduce_max, reduce_mean, reduce_min, reduce_prod, reduce_sum, relu, round, rsqrt, sigmoid, sign, sin,
    softmax, softplus, sqrt, square, subtract, tanh,
)  # fmt: skip
from tailrace.graph.builder.scopes import control_dependencies, name_scope
from tailrace.graph.builder.sequences import map_fn, scan
from tailrace.graph.builder.sources import (
    cast, constant, fill, ones, ones_like, placeholder, placeholder_with_default, range, zeros, zeros_like,
)  # fmt: skip
from tailrace.graph.builder.tensor_array import TensorArray
from tailrace.graph.builder.variable import Variable
from tailrace.graph.files import load
from tailrace.graph.files.keras import keras_layer
from tailrace.graph.graph import Graph
from tailrace.graph.node import Tensor
from tailrace.registry import Spec, kernel, lowering, op
from tailrace.registry.errors import (
    DeviceError, Error, FeedError, FileError, LimitError, RegistrationError, ShapeError, Timeout,
    UnsupportedOpError,
)  # fmt: skip

__version__ = "0.2.0"

newaxis = None

__all__ = [
    # Graphs and running them
    "Graph", "Session", "Tensor", "load", "map_blocks", "__version__",
    # Adding ops and kernels
    "Spec", "kernel", "lowering", "keras_layer", "op",
    # Errors
    "DeviceError", "Error", "FeedError", "FileError", "LimitError", "RegistrationError", "ShapeError",
    "Timeout", "UnsupportedOpError",
    # Inputs, constants and state
    "cast", "constant", "fill", "ones", "ones_like", "placeholder", "placeholder_with_default", "range",
    "zeros", "zeros_like", "random", "TensorArray", "Variable",
    # Loops, branches and scopes
    "Assert", "cond", "map_fn", "scan", "switch_case", "while_loop", "control_dependencies", "name_scope",
    # Shapes and elements
    "boolean_mask", "broadcast_to", "concat", "ensure_shape", "expand_dims", "gather", "gather_nd",
    "identity", "one_hot", "pad", "rank", "reshape", "reverse", "scatter_nd", "sequence_mask", "shape",
    "size", "slice", "split", "squeeze", "stack", "strided_slice", "tensor_scatter_nd_add",
    "tensor_scatter_nd_update", "tile", "top_k", "transpose", "unstack", "where", "newaxis",
    # Arithmetic
    "abs", "add", "add_n", "argmax", "argmin", "ceil", "clip_by_value", "cos", "cumprod", "cumsum",
    "cumulative_logsumexp", "divide", "einsum", "equal", "erf", "exp", "expm1", "floor", "floordiv",
    "floormod", "gelu", "greater", "greater_equal", "is_inf", "is_nan", "less", "less_equal", "log",
    "log1p", "log_softmax", "logical_and", "logical_not", "logical_or", "matmul", "maximum", "minimum",
    "multiply", "negative", "not_equal", "pow", "reduce_all", "reduce_any", "reduce_logsumexp",
    "reduce_max", "reduce_mean", "reduce_min", "reduce_prod", "reduce_sum", "relu", "round", "rsqrt",
    "sigmoid", "sign", "sin", "softmax", "softplus", "sqrt", "square", "subtract", "tanh",
    # Every op, under its own name
    "raw_ops",
]  # fmt: skip
