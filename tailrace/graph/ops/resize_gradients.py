"""The gradients of resizing and cropping: each new pixel's goes back to the pixels that it was made of."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tailrace.graph.apply import apply
from tailrace.graph.apply import raw_ops as ops
from tailrace.graph.node import Tensor
from tailrace.graph.ops.arithmetic import cast, widen
from tailrace.graph.ops.crops import crop_and_resize, crop_grid
from tailrace.graph.ops.parameters import parameters_of
from tailrace.graph.ops.primitives import positions, reshape, transpose, zeros
from tailrace.graph.ops.resampling import FILTERS, scale_and_translate
from tailrace.graph.ops.resize import centres, resize
from tailrace.graph.ops.rules import checked, expect_choice, expect_dtype, expect_rank, expect_shape, integers
from tailrace.registry import DType, Spec, Specs, lowering, op
from tailrace.registry.dtypes import FLOATS, REALS, float32, float64, int32, int64

Tap = tuple[Tensor, Any]  # for each new pixel along an axis, an old one and its weight
Taps = Callable[[int, int, int], Sequence[Tap]]  # of the axis, its old size and its new one
ANY_SIZE = Spec(int32, (2,))


def _gathered_back(grads: Tensor, out: Spec, taps: Taps) -> Tensor:
    x = widen(grads)
    for axis, order in ((1, (1, 0, 2, 3)), (2, (2, 1, 0, 3))):
        extent, rows = out.dims[axis], transpose(x, order)
        x = zeros(x.dtype, (extent, *rows.shape[1:]))
        for places, weights in taps(axis, extent, rows.shape[0]):
            share = (
                rows if weights is None else rows * reshape(cast(weights, x.dtype), (rows.shape[0], 1, 1, 1))
            )
            x = ops.TensorScatterAdd(x, ops.ClipByValue(cast(places, int64), 0, extent - 1), share)
        x = transpose(x, order)
    return cast(x, out.dtype)


def _like_image(grads: Spec, image: Spec) -> Spec:
    batch, *sides, channels = expect_rank(image, "original_image", 4)
    batch, _, _, channels = expect_shape(grads, "grads", (batch, None, None, channels))
    return Spec(image.dtype, (batch, *sides, channels))


@op("ResizeNearestNeighborGrad", types="T int32", dtypes=REALS)
@parameters_of(resize)
def nearest_gradient(grads: Spec, size: Spec, **attrs: Any) -> Spec:
    """The gradient of ResizeNearestNeighbor on images of the given height and width."""
    return Spec(grads.dtype, resize(grads, size, **attrs).shape)


@lowering("ResizeNearestNeighborGrad", const_inputs=("size",))
def _nearest_gradient(grads: Tensor, size: Any, *, specs: Specs, **grid: bool) -> Tensor:
    def taps(axis: int, extent: int, size: int) -> list[Tap]:
        return [(ops.Floor(cast(centres(extent, size, **grid), float64) + 0.5 * grid["align_corners"]), None)]

    return _gathered_back(grads, specs[0], taps)


@op("ResizeBilinearGrad", types="float32 T", dtypes=FLOATS)
@op("ResizeBicubicGrad", types="float32 T", dtypes=FLOATS)
@parameters_of(resize)
def resize_gradient(grads: Spec, original_image: Spec, **attrs: Any) -> Spec:
    """The gradient of the resize. Only the shape and the dtype of `original_image` matter."""
    for images in (grads, original_image):
        resize(images, ANY_SIZE, **attrs)
    return _like_image(grads, original_image)


@lowering("ResizeBilinearGrad")
def _bilinear_gradient(grads: Tensor, image: Tensor, *, specs: Specs, **grid: bool) -> Tensor:
    def taps(axis: int, extent: int, size: int) -> list[Tap]:
        places = centres(extent, size, **grid) - 0.5 * grid["half_pixel_centers"]
        share = places - ops.Floor(places)
        return [(ops.Floor(places), 1 - share), (ops.Ceil(places), share)]

    return _gathered_back(grads, specs[0], taps)


def _measured_taps(resized: Callable[[Tensor], Tensor], extent: int, count: int) -> list[Tap]:
    """The `count` heaviest weights of each new pixel, found by resizing a lone 1 in each place."""
    ones = cast(ops.Equal(positions(extent, 1), positions(extent)), float32)
    weights = ops.Reshape(resized(reshape(ones, (1, extent, 1, extent))), [-1, extent])
    _, places = ops.TopKV2(abs(weights), count := min(count, extent))
    columns = [
        ops.Unpack(x, num=count, axis=1) for x in (places, ops.GatherV2(weights, places, 1, batch_dims=1))
    ]
    return list(zip(*columns))


@lowering("ResizeBicubicGrad")
def _bicubic_gradient(grads: Tensor, image: Tensor, *, specs: Specs, **grid: bool) -> Tensor:
    def taps(axis: int, extent: int, size: int) -> list[Tap]:
        return _measured_taps(lambda ones: ops.ResizeBicubic(ones, [size, 1], **grid), extent, 4)

    return _gathered_back(grads, specs[0], taps)


@op("ScaleAndTranslateGrad", types="T T float32 float32", dtypes=[float32])
@parameters_of(scale_and_translate)
def scale_and_translate_gradient(
    grads: Spec, original_image: Spec, scale: Spec, translation: Spec, **attrs: Any
) -> Spec:
    """The gradient of ScaleAndTranslate."""
    for images in (grads, original_image):
        scale_and_translate(images, ANY_SIZE, scale, translation, **attrs)
    return _like_image(grads, original_image)


@lowering("ScaleAndTranslateGrad", const_inputs=("scale", "translation"))
def _scale_and_translate_gradient(
    grads: Tensor, image: Tensor, scale: list[float], translation: list[float], *, specs: Specs, **attrs: Any
) -> Tensor:
    radius, _ = FILTERS[attrs["kernel_type"].lower()]

    def taps(axis: int, extent: int, size: int) -> list[Tap]:
        width = max(1 / scale[axis - 1], 1) if attrs["antialias"] else 1
        moves = [size, 1], [scale[axis - 1], 1.0], [translation[axis - 1], 0.0]
        count = 2 * math.ceil(radius * width) + 1
        return _measured_taps(lambda ones: ops.ScaleAndTranslate(ones, *moves, **attrs), extent, count)

    return _gathered_back(grads, specs[0], taps)


def _expect_crops(grads: Spec, image: Spec, boxes: Spec, box_ind: Spec, method: str) -> None:
    expect_shape(grads, "grads", crop_and_resize(image, boxes, box_ind, ANY_SIZE, method=method).shape)


@op("CropAndResizeGradImage", types="float32 float32 int32 int32")
def crop_image_gradient(
    grads: Spec, boxes: Spec, box_ind: Spec, image_size: Spec, *, T: DType, method: str = "bilinear"
) -> Spec:
    """The gradient of CropAndResize with respect to an image of the shape `image_size`."""
    image = Spec(expect_dtype(T, "T", FLOATS), checked(integers(image_size, "image_size")))
    _expect_crops(grads, image, boxes, box_ind, method)
    return Spec(T, expect_rank(image, "the image", 4))


def _corners(
    grads: Tensor, boxes: Tensor, box_ind: Tensor, shape: Sequence[int], method: str
) -> Iterator[Any]:
    """For each pixel around the samples: where it is, the gradient, and its weight and side per axis."""
    (y, y_inside), (x, x_inside) = (crop_grid(boxes, i, shape[1 + i], grads.shape[1 + i]) for i in (0, 1))
    grads = ops.SelectV2(ops.ExpandDims(y_inside & x_inside, 3), grads, 0.0)
    image = reshape(apply("_InRange", box_ind, 0, shape[0] - 1), (box_ind.size, 1, 1))

    def sides(at: Tensor) -> list[tuple[Tensor, Tensor, float]]:
        low = ops.Floor(at)
        if method == "nearest":
            return [(low + cast(at - low >= 0.5, float32), ops.OnesLike(at), 0.0)]
        return [(low, 1 - (at - low), -1.0), (ops.Ceil(at), at - low, 1.0)]

    for row, *down in sides(y):
        for column, *across in sides(x):
            coordinates = [ops.BroadcastTo(cast(z, int32), grads.shape[:3]) for z in (image, row, column)]
            yield ops.Pack(coordinates, axis=3), grads, down, across


@lowering("CropAndResizeGradImage", const_inputs=("image_size",))
def _crop_image_gradient(
    grads: Tensor, boxes: Tensor, box_ind: Tensor, size: Any, *, method: str, specs: Specs
) -> Tensor:
    image = zeros(float32, specs[0].dims)
    for at, share, (down, _), (across, _) in (
        _corners(grads, boxes, box_ind, image.shape, method) if grads.size else ()
    ):
        image = ops.TensorScatterAdd(image, at, share * ops.ExpandDims(down * across, 3))
    return cast(image, specs[0].dtype)


@op("CropAndResizeGradBoxes", types="float32 T float32 int32", dtypes=REALS)
def crop_boxes_gradient(
    grads: Spec, image: Spec, boxes: Spec, box_ind: Spec, *, method: str = "bilinear"
) -> Spec:
    """The gradient of CropAndResize with respect to the boxes."""
    expect_choice(method, "method", "bilinear")
    _expect_crops(grads, image, boxes, box_ind, method)
    return Spec(float32, (expect_rank(grads, "grads", 4)[0], 4))


@lowering("CropAndResizeGradBoxes")
def _crop_boxes_gradient(
    grads: Tensor, image: Tensor, boxes: Tensor, box_ind: Tensor, *, method: str
) -> Tensor:
    if not grads.size:
        return zeros(float32, (grads.shape[0], 4))
    slopes: list[Any] = [0.0, 0.0]  # with respect to each sample's row and column
    for at, share, (down, below), (across, right) in _corners(grads, boxes, box_ind, image.shape, method):
        effect = ops.Sum(share * cast(ops.GatherNd(image, at), float32), 3)
        slopes = [slopes[0] + effect * across * below, slopes[1] + effect * down * right]
    # A sample's place is linear in the box's sides, so a box that is 1 on one side gives the slope.
    sides = []
    for side in range(4):
        axis, unit = side % 2, cast(ops.Equal(reshape(positions(4), (1, 4)), side), float32)
        places, _ = crop_grid(unit, axis, 2, grads.shape[1 + axis])
        sides.append(
            ops.Sum(slopes[axis] * places, [1, 2]) * ops.Cast(image.shape[1 + axis] - 1, DstT=float32)
        )
    return ops.Pack(sides, axis=1)
