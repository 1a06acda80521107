"""Resizing and cropping of images. Coordinates are worked out in float32, rounding as TensorFlow does."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tailrace.graph.apply import apply
from tailrace.graph.apply import raw_ops as ops
from tailrace.graph.node import Tensor
from tailrace.graph.ops.arithmetic import cast
from tailrace.graph.ops.primitives import reshape, view, window, zeros
from tailrace.graph.ops.rules import around, checked, expect_choice, expect_rank, expect_shape, replaced
from tailrace.registry import ShapeError, Spec, lowering, op
from tailrace.registry.dtypes import REALS, float32, int32, int64
from tailrace.registry.layout import Layout

MAX_SIDE = 1 << 24  # beyond it, float32 cannot tell neighbouring pixels apart
FEW_CHANNELS = 16  # too few to fill vectors, so weights are written out along the whole row
BICUBIC_STEPS = 1024  # TensorFlow rounds the distance to a pixel to so many steps

Taps = tuple[np.ndarray, np.ndarray]  # the indices and weights along one axis, each [taps, size]


def _resized(images: Spec, size: Spec, name: str = "size") -> tuple[Any, ...]:
    batch, height, width, channels = expect_rank(images, "the image", 4)
    expect_shape(size, name, (2,))
    sides = size.entries() or [None, None]
    if any(n is not None and not 0 < n <= MAX_SIDE for n in (height, width, *sides)):
        raise ShapeError(f"cannot resize {height}x{width} to {sides}: sides must be from 1 to {MAX_SIDE}")
    return checked((batch, *sides, channels)) or ()


@op("ResizeBilinear", types="T int32", outputs=("resized_images",), dtypes=REALS)
@op("ResizeBicubic", types="T int32", outputs=("resized_images",), dtypes=REALS)
def resize(
    images: Spec, size: Spec, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Spec:
    """Interpolates images to a new height and width, in float32."""
    if align_corners and half_pixel_centers:
        raise ShapeError("align_corners and half_pixel_centers cannot both be set")
    return Spec(float32, _resized(images, size))


@op("ResizeNearestNeighbor", types="T int32", outputs=("resized_images",), dtypes=REALS)
def resize_nearest(
    images: Spec, size: Spec, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Spec:
    """Repeats or drops pixels to reach a new height and width."""
    resized = resize(images, size, align_corners=align_corners, half_pixel_centers=half_pixel_centers)
    return Spec(images.dtype, resized.shape)


@op("ResizeArea", types="T int32", outputs=("resized_images",), dtypes=REALS)
def resize_area(images: Spec, size: Spec, *, align_corners: bool = False) -> Spec:
    """Each new pixel is the mean of the area that it covers."""
    return Spec(float32, _resized(images, size))


@op("ScaleAndTranslate", types="T int32 float32 float32", outputs=("resized_images",), dtypes=REALS)
def scale_and_translate(
    images: Spec,
    size: Spec,
    scale: Spec,
    translation: Spec,
    *,
    kernel_type: str = "lanczos3",
    antialias: bool = True,
) -> Spec:
    """Resamples with a named filter, which `antialias` widens when the image shrinks."""
    expect_choice(kernel_type.lower(), "kernel_type", *_FILTERS)
    expect_shape(scale, "scale", (2,))
    expect_shape(translation, "translation", (2,))
    if scale.value is not None and not (scale.value > 0).all():
        raise ShapeError(f"scale is {scale.value.tolist()}, but must be positive")
    return Spec(float32, _resized(images, size))


def _ratio(extent: int, size: int, align_corners: bool) -> np.float32:
    spare = align_corners and size > 1
    return np.float32(extent - spare) / np.float32(size - spare)


def _places(extent: int, size: int, align_corners: bool, half_pixel_centers: bool) -> np.ndarray:
    """Where each new pixel lies among the old ones."""
    half = 0.5 * half_pixel_centers
    return (np.arange(size, dtype=float32) + half) * _ratio(extent, size, align_corners) - half


def _take(x: Tensor, axis: int, indices: np.ndarray) -> Tensor:
    """The pixels at these places along one axis. Those beyond an edge repeat it."""
    outer, extent, inner = around(x.shape, axis)
    picks = indices.clip(0, extent - 1).astype(int32).ravel()
    times = len(picks) // extent
    if np.array_equal(picks, np.arange(extent).repeat(times)):
        taken = view(x, Layout((outer, extent, times, inner), (extent * inner, inner, 0, 1)))
    else:
        taken = apply("_Gather", reshape(x, (1, outer, extent, inner)), picks[None])
    return reshape(taken, replaced(x.shape, axis, len(picks)))


def _spread(weights: np.ndarray, axis: int, channels: int) -> np.ndarray:
    """One weight for each row or column, shaped to multiply an image."""
    if axis == 1:
        return weights[:, None, None]
    return weights[:, None].repeat(channels if channels < FEW_CHANNELS else 1, axis=1)


@lowering("ResizeNearestNeighbor", const_inputs=("size",))
def _nearest(x: Tensor, size: list[int], *, align_corners: bool, half_pixel_centers: bool) -> Tensor:
    for axis in (2, 1):
        ratio = _ratio(x.shape[axis], size[axis - 1], align_corners)
        places = (np.arange(size[axis - 1], dtype=float32) + 0.5 * half_pixel_centers) * ratio
        x = _take(x, axis, np.floor(places.astype(float) + 0.5 * align_corners))
    return x


@lowering("ResizeBilinear", const_inputs=("size",))
def _bilinear(x: Tensor, size: list[int], **grid: bool) -> Tensor:
    """Along the rows, then between them. Rows that no new pixel touches are dropped first."""
    if x.shape[1:3] == tuple(size):
        return cast(x, float32)
    rows, columns = (_places(extent, n, **grid) for extent, n in zip(x.shape[1:], size))
    around_rows, around_columns = (np.stack([np.floor(at), np.ceil(at)]) for at in (rows, columns))
    if 2 * size[0] < x.shape[1]:
        x, around_rows = _take(x, 1, around_rows), np.arange(2 * size[0]).reshape(2, -1)
    for axis, places, sides in ((2, columns, around_columns), (1, rows, around_rows)):
        low, high = (cast(_take(x, axis, side), float32) for side in sides)
        x = _blend(low, high, _spread(places - np.floor(places), axis, x.shape[3]))
    return x


def _blend(low: Tensor, high: Tensor, share: Any) -> Tensor:
    return low + (high - low) * share


def _resample(x: Tensor, rows: Taps, columns: Taps) -> Tensor:
    for axis, (indices, weights) in enumerate((rows, columns), 1):
        taken, size = _take(x, axis, indices), indices.shape[1]
        terms = (
            cast(window(taken, axis, tap * size, size), float32) * _spread(weight, axis, x.shape[3])
            for tap, weight in enumerate(weights.astype(float32))
        )
        x = functools.reduce(ops.AddV2, terms)
    return x


def _cubic(x: np.ndarray, a: float = -0.5) -> np.ndarray:
    """Keys' filter, for distances up to 2."""
    return np.where(x <= 1, ((a + 2) * x - (a + 3)) * x * x + 1, ((a * x - 5 * a) * x + 8 * a) * x - 4 * a)


def _mitchell(x: np.ndarray) -> np.ndarray:
    return np.where(x < 1, (7 / 6 * x - 2) * x * x + 8 / 9, ((2 - 7 / 18 * x) * x - 10 / 3) * x + 16 / 9)


# Each one's radius, and its weight at a distance below that.
_FILTERS: dict[str, tuple[float, Callable[[np.ndarray], np.ndarray]]] = {
    "lanczos1": (1, lambda x: np.sinc(x) ** 2),
    "lanczos3": (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
    "lanczos5": (5, lambda x: np.sinc(x) * np.sinc(x / 5)),
    "gaussian": (1.5, lambda x: np.exp(-2 * x * x)),
    "box": (1, lambda x: np.heaviside(0.5 - x, 0.5)),
    "triangle": (1, lambda x: 1 - x),
    "keyscubic": (2, _cubic),
    "mitchellcubic": (2, _mitchell),
}


def _normalized(weights: np.ndarray) -> np.ndarray:
    total = weights.sum(axis=0)
    return weights / np.where(total == 0, 1, total)


@lowering("ResizeBicubic", const_inputs=("size",))
def _bicubic(x: Tensor, size: list[int], *, align_corners: bool, half_pixel_centers: bool) -> Tensor:
    def taps(extent: int, n: int) -> Taps:
        places, offsets = _places(extent, n, align_corners, half_pixel_centers), np.arange(-1, 3)[:, None]
        indices = np.floor(places) + offsets
        distances = abs(np.rint((places - np.floor(places)) * BICUBIC_STEPS) / BICUBIC_STEPS - offsets)
        if not half_pixel_centers:
            return indices, _cubic(distances, a=-0.75)
        return indices, _normalized(_cubic(distances) * ((indices >= 0) & (indices < extent)))

    return _resample(x, *map(taps, x.shape[1:], size))


@lowering("ResizeArea", const_inputs=("size",))
def _area(x: Tensor, size: list[int], *, align_corners: bool) -> Tensor:
    def taps(extent: int, n: int) -> Taps:
        ratio = _ratio(extent, n, align_corners and extent > 1)
        edges = np.arange(n + 1, dtype=float32) * ratio
        indices = np.floor(edges[:-1]) + np.arange(math.ceil(ratio) + 1)[:, None]
        covered = np.minimum(indices + 1, edges[1:]) - np.maximum(indices, edges[:-1])
        return indices, covered.clip(0) / ratio

    return _resample(x, *map(taps, x.shape[1:], size))


@lowering("ScaleAndTranslate", const_inputs=("size", "scale", "translation"))
def _scale_and_translate(
    x: Tensor,
    size: list[int],
    scale: list[float],
    translation: list[float],
    *,
    kernel_type: str,
    antialias: bool,
) -> Tensor:
    radius, weight = _FILTERS[kernel_type.lower()]

    def taps(extent: int, n: int, scale: float, shift: float) -> Taps:
        ratio = 1 / np.float32(scale)
        width = max(ratio, np.float32(1)) if antialias else np.float32(1)
        places = (np.arange(n, dtype=float32) + 0.5) * ratio - ratio * shift
        count = min(2 * math.ceil(min(float(radius * width), extent)) + 1, extent)
        indices = np.ceil(places - radius * width - 0.5).clip(0) + np.arange(count, dtype=float32)[:, None]
        distances = abs((indices + 0.5 - places) * (1 / width))
        used = (distances < radius) & (indices < extent) & (places >= 0) & (places <= extent)
        return indices, _normalized(np.where(used, weight(distances.astype(float)), 0))

    return _resample(x, *map(taps, x.shape[1:], size, scale, translation))


@op("CropAndResize", types="T float32 int32 int32", outputs=("crops",), dtypes=REALS)
def crop_and_resize(
    image: Spec,
    boxes: Spec,
    box_ind: Spec,
    crop_size: Spec,
    *,
    method: str = "bilinear",
    extrapolation_value: float = 0.0,
) -> Spec:
    """Samples a grid in each box (top, left, bottom, right, from 0 to 1) of the image that it names."""
    expect_choice(method, "method", "bilinear", "nearest")
    _, *crop = _resized(image, crop_size, "crop_size")
    if boxes.size == 0 and box_ind.size == 0:
        return Spec(float32, (0, *crop))
    count, _ = expect_shape(boxes, "boxes", (*expect_rank(box_ind, "box_ind", 1), 4))
    return Spec(float32, checked((count, *crop)))


@lowering("CropAndResize", const_inputs=("crop_size",))
def _crop_and_resize(
    image: Tensor,
    boxes: Tensor,
    box_ind: Tensor,
    crop_size: list[int],
    *,
    method: str,
    extrapolation_value: float,
) -> Tensor:
    (batch, height, width, channels), count = image.shape, box_ind.size
    if not count * channels:
        return zeros(float32, (count, *crop_size, channels))
    boxes = ops.CheckNumerics(boxes, message="boxes must be finite")
    # Looking up where each image starts checks box_ind.
    starts = np.arange(batch, dtype=int32 if image.size < 2**31 else int64) * (height * width)
    start = apply("_Gather", starts.reshape(1, 1, batch, 1), reshape(box_ind, (1, count)))
    start = reshape(start, (count, 1, 1))
    (y, y_inside), (x, x_inside) = (_grid(boxes, i, image.shape[1 + i], crop_size[i]) for i in (0, 1))

    def pixels(row: Tensor, column: Tensor) -> Tensor:
        at = start + cast(row, start.dtype) * width + cast(column, start.dtype)
        flat = reshape(image, (1, 1, batch * height * width, channels))
        picked = apply("_Gather", flat, reshape(at, (1, at.size)))
        return cast(reshape(picked, (*at.shape, channels)), float32)

    def each_channel(t: Tensor) -> Tensor:
        return reshape(t, (*t.shape, 1))

    top, left = ops.Floor(y), ops.Floor(x)
    if method == "nearest":
        crops = pixels(top + cast(y - top >= 0.5, float32), left + cast(x - left >= 0.5, float32))
    else:
        right, across = ops.Ceil(x), each_channel(x - left)
        upper, lower = (_blend(pixels(row, left), pixels(row, right), across) for row in (top, ops.Ceil(y)))
        crops = _blend(upper, lower, each_channel(y - top))
    return ops.SelectV2(each_channel(y_inside & x_inside), crops, extrapolation_value)


def _grid(boxes: Tensor, axis: int, extent: int, size: int) -> tuple[Tensor, Tensor]:
    """Where the samples lie along one axis (0 if outside the image), and whether they lie inside."""
    count, last = boxes.shape[0], float(extent - 1)
    low, high = (reshape(window(boxes, 1, side, 1), (count, 1, 1)) for side in (axis, axis + 2))
    if size == 1:
        places = (low + high) * (0.5 * last)
    else:
        steps = np.arange(size, dtype=float32).reshape((size, 1) if axis == 0 else size)
        places = low * last + steps * ((high - low) * last / float(size - 1))
    inside = (places >= 0.0) & (places <= last)
    return ops.SelectV2(inside, places, 0.0), inside
