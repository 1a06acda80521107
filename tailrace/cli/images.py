"""A picture as the array that an input wants."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tailrace.cli.output import complain
from tailrace.registry import Dim, Spec
from tailrace.registry.errors import FileError

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def read_image(path: str, spec: Spec) -> np.ndarray:
    """Upright, with values from 0 to 255, and with the input's channels and size where it declares them."""
    try:
        from PIL import Image, ImageOps
    except ImportError:
        raise FileError(f'reading {path} needs Pillow; install tailrace with its "images" extra') from None
    order = _order(spec.shape or (None,) * 4)
    declared = dict(zip(reversed(order), reversed(spec.shape or ())))
    height, width, channels = declared.get("H"), declared.get("W"), declared.get("C") if "C" in order else 1
    try:
        with Image.open(path) as opened:
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I"):  # Pillow would clip 16 bits of grey to 8
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            image = image.convert("RGBA")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as problem:
        cause = getattr(problem, "strerror", None) or problem
        raise FileError(f"cannot read {path} as an image: {cause}") from None
    if channels != 4:  # as it looks on a white page
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    image = image.convert(MODES.get(channels or 3, "RGB"))
    if (size := (width or image.width, height or image.height)) != image.size:
        complain(f"note: {path} is resized from {image.width}x{image.height} to {size[0]}x{size[1]}")
        image = image.resize(size, Image.Resampling.BILINEAR)
    pixels = np.atleast_3d(np.asarray(image))
    pixels = pixels.transpose(["HWC".index(axis) for axis in order]) if "C" in order else pixels[..., 0]
    return pixels[None] if spec.shape is None else pixels


def _order(shape: Sequence[Dim]) -> str:
    """Which of the height, the width and the channels the last axes are."""
    if len(shape) < 3 or (len(shape) == 3 and shape[-1] not in (*MODES, None) and shape[0] not in (3, 4)):
        return "HW"
    return "CHW" if shape[-1] not in MODES and shape[-3] in MODES else "HWC"
