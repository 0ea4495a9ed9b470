"""ImageDecoder, on Pillow."""

import io

import numpy as np

from sonnx_q.errors import UnsupportedError
from sonnx_q.formats.dtypes import Array
from sonnx_q.ops.arguments import choice
from sonnx_q.ops.registry import operator

_FORMATS = ("BMP", "JPEG", "JPEG2000", "TIFF", "PNG", "WEBP", "PPM")


@operator("ImageDecoder")
def image_decoder(stream: Array, *, pixel_format: str = "RGB") -> Array:
    try:
        from PIL import Image
    except ImportError as error:
        raise UnsupportedError("decoding images needs Pillow: pip install 'sonnx_q[images]'") from error
    mode = choice("pixel_format", pixel_format, {"RGB": "RGB", "BGR": "RGB", "Grayscale": "L"})
    try:
        with Image.open(io.BytesIO(stream.tobytes()), formats=_FORMATS) as image:
            pixels = np.atleast_3d(np.asarray(image.convert(mode)))
    except (OSError, SyntaxError, Image.DecompressionBombError):  # the specification asks for an empty result
        return np.empty((0, 0, len(mode)), np.uint8)
    return pixels[..., ::-1] if pixel_format == "BGR" else pixels
