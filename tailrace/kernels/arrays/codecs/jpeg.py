"""JPEG files, through libjpeg-turbo: simplejpeg's offers the fast DCT, and Pillow's every way of encoding."""

from __future__ import annotations

import io
import re
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from tailrace.kernels.arrays.extras import library
from tailrace.registry import Error

MARKER = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])")  # one with a length; stray bytes before it are allowed
FRAMES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
JFIF, ADOBE, SCAN, END = 0xE0, 0xEE, 0xDA, b"\xff\xd9"
UNCONVERTED = b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0\0"  # says that the components are not YCbCr
DENSITY = slice(13, 18)  # within the JFIF segment, which ends at JFIF_END
JFIF_END = 20
XMP = b"http://ns.adobe.com/xap/1.0/\0"
BLOCK = 8


class Header:
    """What the segments before the first scan say."""

    def __init__(self, data: bytes) -> None:
        self.segments: list[tuple[int, int]] = []  # each one's kind, and the place of its length
        self.frame, self.end, kind = 0, 2, 0
        while kind != SCAN:
            if not (marker := MARKER.search(data, self.end)):
                raise ValueError("it ends within its header")
            kind, at = marker[1][0], marker.end()
            self.segments.append((kind, at))
            self.end = at + int.from_bytes(data[at : at + 2])
            if kind in FRAMES and not self.frame:
                self.frame = at
        self.height, self.width, count = struct.unpack_from(">3xHHB", data, self.frame)
        self.sampling = [
            divmod(factors, 16) for factors in data[self.frame + 9 : self.frame + 9 + 3 * count : 3]
        ]
        if not (self.frame and self.height and self.width and count):
            raise ValueError("its header gives no size")
        self.adobe = any(kind == ADOBE and data[at + 2 : at + 7] == b"Adobe" for kind, at in self.segments)


def _pixels(data: bytes, header: Header, space: str, ratio: int, fast: bool, fancy: bool) -> np.ndarray:
    height, width = -(-header.height // ratio), -(-header.width // ratio)
    least: dict[str, int] = {}
    if ratio > 1:  # the library infers its scale from the size, which takes a whole block to tell
        tall, at = max(header.height, BLOCK), header.frame + 3
        data = data[:at] + tall.to_bytes(2) + data[at + 2 :]
        least = {"min_height": -(-tall // ratio), "min_width": width}
    decoder = library("simplejpeg", "images").decode_jpeg
    return decoder(data, space, fastdct=fast, fastupsample=not fancy, strict=False, **least)[:height]


def _rgb(luma: np.ndarray, chroma: np.ndarray) -> np.ndarray:
    """JFIF's conversion, in libjpeg's 16 bits of fraction."""
    weights = np.array([[0, -22554, 116130], [91881, -46802, 0]], np.int32)
    return np.clip(luma + (((chroma - 128) @ weights + (1 << 15)) >> 16), 0, 255)


def _mend_edges(
    pixels: np.ndarray, data: bytes, header: Header, ratio: int, fast: bool, left: int, right: int
) -> None:
    """TensorFlow decodes only a window's columns, so its chroma is not smoothed with what is beside them."""
    (across, down), *others = header.sampling
    halved_down = down == 2
    # A smaller image of 4:2:0 takes its chroma from a larger DCT, and a single sample is never smoothed.
    if (across, others) != (2, [(1, 1)] * 2) or ratio == BLOCK or (halved_down and ratio > 1):
        return
    start = left - left % (2 * BLOCK // ratio)
    if right - start <= 2 and pixels.shape[1] > 2:
        pixels[...] = _pixels(data, header, "RGB", ratio, fast, False)
        return
    edges = [left] * (0 < left == start) + [right - 1] * (right % 2 == 0 and right < pixels.shape[1])
    if not edges:
        return
    plain = bytearray(data)
    for kind, at in header.segments:
        if kind in (JFIF, ADOBE):
            plain[at + 2] = 0  # which spoils its name
    data = data[:2] + UNCONVERTED + plain[2:]
    columns = _pixels(data, Header(data), "RGB", ratio, fast, False)[:, edges].astype(np.int32)
    chroma = columns[..., 1:]
    if halved_down:
        rows = np.arange(len(chroma))
        farther = np.clip(rows + np.where(rows % 2, 1, -1), 0, len(chroma) - 1)
        chroma = (4 * (3 * chroma + chroma[farther]) + 8 - np.array(edges)[:, None] % 2) >> 4
    pixels[:, edges] = _rgb(columns[..., :1], chroma)


def decode(
    data: bytes,
    channels: int,
    reserve: Callable[[int], None],
    ratio: int = 1,
    fancy_upscaling: bool = True,
    try_recover_truncated: bool = False,
    acceptable_fraction: float = 1.0,  # no matter, since rows are never missing without an error
    dct_method: str = "",
    window: list[int] | None = None,
) -> np.ndarray:
    header, fast = Header(data), dct_method != "INTEGER_ACCURATE"
    components = len(header.sampling)
    space = "CMYK" if components == 4 else "GRAY" if (channels or components) == 1 else "RGB"
    # A progressive file is held whole while it is decoded, whatever the ratio.
    reserve(header.height * header.width * max(components, channels))
    if space == "CMYK" and channels == 1:
        raise Error("a CMYK JPEG image cannot be decoded to 1 channel")
    if not try_recover_truncated and data.rfind(END, header.end) < 0:
        raise ValueError("it ends too soon")
    pixels = _pixels(data, header, space, ratio, fast, fancy_upscaling)
    if window:
        top, left, height, width = window
        if not (0 <= top < top + height <= pixels.shape[0] and 0 <= left < left + width <= pixels.shape[1]):
            raise Error(f"the window {window} is not within an image of the shape {list(pixels.shape)}")
        if fancy_upscaling and space == "RGB":
            _mend_edges(pixels, data, header, ratio, fast, left, left + width)
        pixels = pixels[top : top + height, left : left + width]
    if space == "CMYK":
        light = (pixels if header.adobe else ~pixels).astype(np.uint16)  # Adobe stores the inks inverted
        return (light[..., :3] * light[..., 3:] // 255).astype(np.uint8)
    return pixels


def encode(
    image: np.ndarray,
    *,
    quality: int,
    progressive: bool,
    optimize_size: bool,
    chroma_downsampling: bool,
    density_unit: str,
    x_density: int,
    y_density: int,
    xmp_metadata: bytes,
) -> bytes:
    options: dict[str, Any] = {"quality": quality, "progressive": progressive, "optimize": optimize_size}
    if not chroma_downsampling:
        options["subsampling"] = "4:4:4"
    picture = library("PIL.Image", "images").fromarray(image[..., 0] if image.shape[2] == 1 else image)
    picture.save(file := io.BytesIO(), "JPEG", **options)
    data = bytearray(file.getvalue())
    data[DENSITY] = struct.pack(">BHH", 1 + (density_unit == "cm"), x_density % 2**16, y_density % 2**16)
    if xmp_metadata:
        data[JFIF_END:JFIF_END] = b"\xff\xe1" + (2 + len(XMP + xmp_metadata)).to_bytes(2) + XMP + xmp_metadata
    return bytes(data)
