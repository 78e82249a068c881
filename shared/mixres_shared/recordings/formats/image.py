"""Still images, through Pillow."""

from collections.abc import Iterator
from pathlib import Path
from warnings import catch_warnings

import numpy as np
from PIL import Image, ImageOps

from mixres_shared.errors import MixresError
from mixres_shared.recordings.recording import Block, ReadOptions, Recording

MAX_PIXELS = 4096 * 4096
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_TOO_LARGE = f"the image has more than the limit of {MAX_PIXELS:,} pixels; scale it down"


def open_image(path: Path, _options: ReadOptions) -> Recording:
    """Open an image as one block of grey or RGB values from 0 to 1, turned upright."""
    warnings = []
    try:
        with catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise MixresError(_TOO_LARGE)
            if image.has_transparency_data:
                warnings.append("ignored the image's transparency")
            if getattr(image, "is_animated", False):
                warnings.append("read only the first of the image's frames")
            mode = image.mode
    except Image.DecompressionBombError as error:
        raise MixresError(_TOO_LARGE) from error
    full_scale = 65535.0 if mode.startswith("I") else 1.0 if mode == "F" else 255.0
    grey = full_scale != 255 or mode in ("1", "L", "LA")

    def blocks() -> Iterator[Block]:
        with catch_warnings(action="ignore"), Image.open(path, formats=_FORMATS) as image:
            upright = ImageOps.exif_transpose(image)
            pixels = np.asarray(upright.convert("L" if grey else "RGB") if full_scale == 255 else upright)
        samples = np.atleast_3d(pixels).transpose(2, 0, 1).astype(np.float64, order="C")
        samples /= full_scale
        if samples.min() < 0 or samples.max() > 1:
            raise MixresError(f"pixels lie outside 0 to {full_scale:g}; save the image with 8 or 16 bits")
        yield Block(samples)

    channels = ("grey",) if grey else ("red", "green", "blue")
    return Recording(path, "image", channels, ("",) * len(channels), None, blocks, warnings=warnings)
