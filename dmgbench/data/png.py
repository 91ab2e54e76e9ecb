"""Decoding of 8-bit RGB PNGs, the bottleneck of a GPU run."""

import kornia_rs
import numpy as np
from numpy.typing import NDArray


def decode_rgb(content: bytes, height: int, width: int) -> NDArray[np.uint8]:
    """Decode an 8-bit RGB PNG with kornia-rs, which is twice as fast as OpenCV but holds the GIL.

    Args:
        content: Content of a PNG file, including its signature.
        height: Image height in pixels.
        width: Image width in pixels.

    Returns:
        A (height, width, 3) array.

    Raises:
        ValueError: If the data is truncated or fails a checksum.
    """
    try:
        return kornia_rs.io.decode_image_png_u8(content, (height, width), "rgb")
    except Exception as error:  # kornia-rs defines no exception class
        raise ValueError(error) from error
