"""In-memory image codecs. User files are read by `images` and `masks`, which report detailed errors."""

import cv2
import numpy as np
from numpy.typing import NDArray

from dmgbench.core.damage_classes import Image, Mask


def encode_png(pixels: NDArray[np.uint8]) -> bytes:
    """Encode a mask or an RGB image as PNG.

    Args:
        pixels: Array of shape (height, width) or (height, width, 3).

    Returns:
        The PNG bytes.
    """
    if pixels.ndim == 2:  # without row filters, a mask is half the size and decodes in half the time
        return cv2.imencode(".png", pixels, (cv2.IMWRITE_PNG_FILTER, cv2.IMWRITE_PNG_FILTER_NONE))[1].tobytes()
    return cv2.imencode(".png", cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))[1].tobytes()


def encode_xbd_png(image: Image) -> bytes:
    """Encode a PNG with libpng's adaptive row filters, which xBD uses and which determine the decoding time.

    Setting a compression level enables those filters.

    Args:
        image: RGB uint8 array of shape (height, width, 3).

    Returns:
        The PNG bytes.
    """
    return cv2.imencode(".png", cv2.cvtColor(image, cv2.COLOR_RGB2BGR), (cv2.IMWRITE_PNG_COMPRESSION, 3))[1].tobytes()


def decode_mask(png_bytes: bytes | None) -> Mask | None:
    """Decode a single-band PNG.

    Args:
        png_bytes: Encoded single-band image, or None.

    Returns:
        The mask, or None if `png_bytes` is missing, empty or corrupt.
    """
    mask = cv2.imdecode(np.frombuffer(png_bytes, np.uint8), cv2.IMREAD_GRAYSCALE) if png_bytes else None
    return None if mask is None else np.asarray(mask, np.uint8)


def encode_jpeg(image: Image, quality: int, full_chroma: bool = False) -> bytes:
    """Encode an image as JPEG.

    Args:
        image: RGB uint8 array of shape (height, width, 3).
        quality: JPEG quality, from 0 to 100.
        full_chroma: Whether to use 4:4:4 chroma sampling instead of 4:2:0.

    Returns:
        The JPEG bytes.
    """
    sampling_factor = cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444 if full_chroma else cv2.IMWRITE_JPEG_SAMPLING_FACTOR_420
    encoder_options = (cv2.IMWRITE_JPEG_QUALITY, quality, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, sampling_factor)
    return cv2.imencode(".jpg", cv2.cvtColor(image, cv2.COLOR_RGB2BGR), encoder_options)[1].tobytes()


def decode_jpeg(jpeg_bytes: bytes) -> Image:
    """Decode a JPEG.

    Args:
        jpeg_bytes: Content of a JPEG file.

    Returns:
        The RGB image.

    Raises:
        ValueError: If `jpeg_bytes` is empty or corrupt.
    """
    image = cv2.imdecode(np.frombuffer(jpeg_bytes, np.uint8), cv2.IMREAD_COLOR_RGB) if jpeg_bytes else None
    if image is None:
        raise ValueError("the JPEG data is empty or corrupt")
    return np.asarray(image, np.uint8)
