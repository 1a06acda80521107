"""Array kernels for encoded images, with a module for each format. The pixels are TensorFlow's, exactly."""

from __future__ import annotations

import re
import struct
from functools import partial
from typing import Any

import numpy as np

from tailrace.kernels.arrays.codecs import bmp, gif, jpeg, png, webp
from tailrace.kernels.context import Context
from tailrace.registry import DType, Error, kernel
from tailrace.registry.dtypes import float32, string, uint8

SIGNATURES = re.compile(
    rb"(?P<JPEG>\xff\xd8\xff)|(?P<PNG>\x89PNG\r\n\x1a\n)|(?P<GIF>GIF8)|(?P<BMP>BM)|(?P<WebP>RIFF....WEBP)",
    re.DOTALL,
)
INTERCHANGEABLE = ("JPEG", "PNG", "GIF")
CHANNELS = {"JPEG": (1, 3), "PNG": (1, 3, 4), "GIF": (3,), "BMP": (3, 4), "WebP": (3, 4)}
ANIMATED = ("GIF", "WebP")


def _format(data: bytes, accepted: tuple[str, ...]) -> str:
    found = match.lastgroup if (match := SIGNATURES.match(data)) else None
    if found is None or found not in accepted:
        actual = f"is {found}" if found else f"starts with {data[:12]!r}" if data else "is empty"
        raise Error(f"the image must be {' or '.join(accepted)}, but {actual}")
    return found


def _converted(pixels: np.ndarray, dtype: DType) -> np.ndarray:
    if dtype == pixels.dtype:
        return pixels
    if dtype == float32:
        return pixels.astype(dtype) * np.float32(1 / np.iinfo(pixels.dtype).max)
    return pixels.astype(dtype) << 8


def _decoded(
    data: bytes,
    kind: str,
    context: Context,
    channels: int = 0,
    dtype: DType = uint8,
    expand_animations: bool = True,
    **options: Any,
) -> np.ndarray:
    """The formats that can be animated give an axis of frames."""
    if channels and channels not in CHANNELS[kind]:
        raise Error(f"a {kind} image cannot be decoded to {channels} channel(s)")

    def reserve(samples: int) -> None:
        context.state.check_memory(samples * dtype.itemsize, f"the {kind} image")

    try:
        if kind == "JPEG":
            pixels = jpeg.decode(data, channels, reserve, **options)
        elif kind == "PNG":
            pixels = png.decode(data, channels, reserve, wide=dtype != uint8)
        elif kind == "BMP":
            pixels = bmp.decode(data, channels, reserve)
        elif kind == "GIF":
            pixels = gif.decode(data, reserve, expand_animations)
        else:
            pixels = webp.decode(data, channels, reserve, expand_animations)
    except (IndexError, struct.error):
        raise Error(f"the {kind} image is damaged: it ends too soon") from None
    except (ValueError, OSError, SyntaxError, EOFError) as problem:
        raise Error(f"the {kind} image is damaged: {problem}") from None
    return _converted(pixels, dtype)


def _still(accepted: tuple[str, ...], contents: np.ndarray, *, context: Context, **attrs: Any) -> np.ndarray:
    kind = _format(data := contents.item(), accepted)
    pixels = _decoded(data, kind, context, **attrs)
    if kind in ANIMATED and len(pixels) > 1:
        raise Error(f"the image has {len(pixels)} frames, which only DecodeGif and DecodeImage can give")
    return pixels[0] if kind in ANIMATED else pixels


kernel("DecodeJpeg", "DecodePng", device="cpu")(partial(_still, INTERCHANGEABLE))
kernel("DecodeBmp", device="cpu")(partial(_still, ("BMP",)))


@kernel("DecodeAndCropJpeg", device="cpu", const_inputs=("crop_window",))
def decode_and_crop(contents: np.ndarray, window: list[int], *, context: Context, **attrs: Any) -> np.ndarray:
    return _still(("JPEG",), contents, context=context, window=window, **attrs)


@kernel("DecodeGif", device="cpu")
def decode_gif(contents: np.ndarray, *, context: Context) -> np.ndarray:
    kind = _format(data := contents.item(), INTERCHANGEABLE)
    pixels = _decoded(data, kind, context, channels=3)
    return pixels if kind in ANIMATED else pixels[None]


@kernel("DecodeWebP", device="cpu")
def decode_webp(contents: np.ndarray, *, channels: int, context: Context) -> np.ndarray:
    return _decoded(data := contents.item(), _format(data, ("WebP",)), context, channels)


@kernel("DecodeImage", device="cpu")
def decode_image(contents: np.ndarray, *, context: Context, **attrs: Any) -> np.ndarray:
    kind = _format(data := contents.item(), tuple(CHANNELS))
    pixels = _decoded(data, kind, context, **attrs)
    return pixels[0] if kind in ANIMATED and not attrs["expand_animations"] else pixels


@kernel("ExtractJpegShape", device="cpu")
def jpeg_shape(contents: np.ndarray, *, output_type: DType) -> np.ndarray:
    _format(data := contents.item(), ("JPEG",))
    try:
        header = jpeg.Header(data)
    except (ValueError, struct.error):
        raise Error("the JPEG image is damaged: its header cannot be read") from None
    return np.array([header.height, header.width, len(header.sampling)], output_type)


kernel("EncodeJpeg", device="cpu")(jpeg.encode)


@kernel("EncodePng", device="cpu")
def encode_png(images: np.ndarray, *, compression: int) -> np.ndarray:
    files = [png.encode(image, compression) for image in images.reshape(-1, *images.shape[-3:])]
    return np.array(files, string).reshape(images.shape[:-3])
