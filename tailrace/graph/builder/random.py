"""Random numbers. Stateless functions take a seed of two integers, and give TensorFlow's numbers for it."""

from __future__ import annotations

from typing import Any

from tailrace.graph.apply import apply, as_tensor
from tailrace.graph.builder.sources import Name
from tailrace.graph.node import Tensor
from tailrace.registry import ShapeError
from tailrace.registry.dtypes import INTEGERS, as_dtype

__all__ = [
    "categorical",
    "normal",
    "stateless_categorical",
    "stateless_normal",
    "stateless_uniform",
    "uniform",
]

GRAPH_SEED = 87654321  # what TensorFlow pairs an op's seed with when the graph has none


def _seeds(seed: int | None) -> dict[str, Any]:
    return {} if seed is None else {"seed": GRAPH_SEED, "seed2": seed % (2**31 - 1)}


def _uniform(op: str, inputs: list[Any], low: Any, high: Any, dtype: Any, name: Name, **seeds: Any) -> Tensor:
    dtype = as_dtype(dtype)
    if high is None and dtype in INTEGERS:
        raise ShapeError("random integers need a maxval")
    low, high = as_tensor(low, dtype), as_tensor(1 if high is None else high, dtype)
    if dtype in INTEGERS:
        return apply(f"{op}Int", *inputs, low, high, name=name, **seeds)
    return apply("AddV2", apply(op, *inputs, dtype=dtype, **seeds) * (high - low), low, name=name)


def uniform(
    shape: Any,
    minval: Any = 0,
    maxval: Any = None,
    dtype: Any = "float32",
    seed: int | None = None,
    name: Name = None,
) -> Tensor:
    """Numbers in [minval, maxval), new in each run."""
    return _uniform("RandomUniform", [shape], minval, maxval, dtype, name, **_seeds(seed))


def stateless_uniform(
    shape: Any, seed: Any, minval: Any = 0, maxval: Any = None, dtype: Any = "float32", name: Name = None
) -> Tensor:
    """Numbers in [minval, maxval)."""
    return _uniform("StatelessRandomUniform", [shape, seed], minval, maxval, dtype, name)


def normal(
    shape: Any,
    mean: Any = 0.0,
    stddev: Any = 1.0,
    dtype: Any = "float32",
    seed: int | None = None,
    name: Name = None,
) -> Tensor:
    """Normally distributed numbers, new in each run."""
    standard = apply("RandomStandardNormal", shape, dtype=dtype, **_seeds(seed))
    return apply("AddV2", standard * stddev, mean, name=name)


def stateless_normal(
    shape: Any, seed: Any, mean: Any = 0.0, stddev: Any = 1.0, dtype: Any = "float32", name: Name = None
) -> Tensor:
    """Normally distributed numbers."""
    standard = apply("StatelessRandomNormal", shape, seed, dtype=dtype)
    return apply("AddV2", standard * stddev, mean, name=name)


def categorical(
    logits: Any, num_samples: Any, dtype: Any = "int64", seed: int | None = None, name: Name = None
) -> Tensor:
    """For each row of logits, `num_samples` classes drawn from its softmax, new in each run."""
    return apply("Multinomial", logits, num_samples, output_dtype=dtype, name=name, **_seeds(seed))


def stateless_categorical(
    logits: Any, num_samples: Any, seed: Any, dtype: Any = "int64", name: Name = None
) -> Tensor:
    """For each row of logits, `num_samples` classes drawn from its softmax."""
    return apply("StatelessMultinomial", logits, num_samples, seed, output_dtype=dtype, name=name)
