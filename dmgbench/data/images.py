"""Reading of whole images as 8-bit RGB, with transparent and nodata pixels set to 0."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import PIL.ExifTags
import PIL.Image
import PIL.ImageOps
from numpy.typing import NDArray
from PIL.PngImagePlugin import PngImageFile

from dmgbench.core.damage_classes import Image
from dmgbench.core.errors import DmgbenchError
from dmgbench.core.files import build_read_error, check_accessible
from dmgbench.data.png import decode_rgb
from dmgbench.data.stretch import Stretch
from dmgbench.data.world_files import has_world_file

MAX_PIXELS = 80_000_000
TIFF_SUFFIXES = (".tif", ".tiff")
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", *TIFF_SUFFIXES)
type Size = tuple[int, int]  # height, width
XBD_TRANSPARENT_COLOR = (0, 0, 0)  # already the nodata value, so it needs no masking
PNG_BIT_DEPTH_OFFSET, PNG_TRAILER = 24, b"IEND\xaeB`\x82"


def is_scene(path: Path) -> bool:
    """Test whether a path is georeferenced imagery.

    Args:
        path: File or directory.

    Returns:
        True for a directory of strips, a VRT, a JPEG 2000 file, an image with a world file, and an image that
        its tags or its `.aux.xml` file georeference.

    Raises:
        DmgbenchError: If `path` does not exist or cannot be read.
    """
    if not path.exists():
        check_accessible(path)
        raise DmgbenchError(f"There is no file {path}. Check the path.")
    if has_world_file(path):
        return True
    has_aux_xml = path.suffix.lower() in IMAGE_SUFFIXES and Path(f"{path}.aux.xml").is_file()
    if path.is_file() and (path.suffix.lower() in TIFF_SUFFIXES or has_aux_xml):
        from dmgbench.data.rasters import is_georeferenced

        return is_georeferenced(path)
    return path.is_dir() or path.suffix.lower() in (".vrt", ".jp2")


def read_pair(pre_path: Path, post_path: Path) -> tuple[Image, Image]:
    """Read a pre and a post image.

    Args:
        pre_path: Path of the pre image.
        post_path: Path of the post image.

    Returns:
        The two RGB images.

    Raises:
        DmgbenchError: If an image cannot be read, or their sizes differ.
    """
    pre_image, post_image = read_image(pre_path), read_image(post_path)
    check_same_size(pre_path, pre_image.shape[:2], post_path, post_image.shape[:2])
    return pre_image, post_image


def check_same_size(
    first_path: Path, first_size: tuple[int, ...], second_path: Path, second_size: tuple[int, ...]
) -> None:
    """Check that two images have the same size.

    Args:
        first_path: Path of the first image, for the error message.
        first_size: The (height, width) of the first image, in pixels.
        second_path: Path of the second image.
        second_size: The (height, width) of the second image, in pixels.

    Raises:
        DmgbenchError: If the sizes differ.
    """
    if first_size != second_size:
        raise DmgbenchError(
            f"{first_path} is {first_size[1]} x {first_size[0]} px, "
            f"but {second_path} is {second_size[1]} x {second_size[0]} px. "
            "Both must show the same area at the same size."
        )


def check_image(path: Path) -> Size:
    """Check that an image file is complete.

    For a PNG, only the header and trailer are read; checksums are verified when it is decoded.

    Args:
        path: Image file.

    Returns:
        The (height, width) of the image.

    Raises:
        DmgbenchError: If the file is unreadable, truncated or larger than `MAX_PIXELS`.
    """
    with (
        suppress(OSError, SyntaxError, ValueError),
        path.open("rb") as file,
    ):  # on failure, read_image reports the cause
        image = PngImageFile(file)
        file.seek(-len(PNG_TRAILER), os.SEEK_END)
        if file.read() == PNG_TRAILER and _is_unrotated_png(image):
            check_pixel_limit(path, image.height, image.width)
            return image.height, image.width
    height, width, _ = read_image(path).shape
    return height, width


def read_image(path: Path) -> Image:
    """Read a PNG, JPEG or TIFF image of any bit depth.

    Args:
        path: Image file.

    Returns:
        A (height, width, 3) uint8 RGB array, with transparent and nodata pixels set to 0.

    Raises:
        DmgbenchError: If the file is unreadable, corrupt, larger than `MAX_PIXELS`, or a TIFF without RGB bands.
    """
    if path.suffix.lower() in TIFF_SUFFIXES:
        from dmgbench.data.rasters import read_tiff

        return _convert_to_uint8(*read_tiff(path, check_pixel_limit))
    with open_image(path) as (image, content):
        bit_depth = content[PNG_BIT_DEPTH_OFFSET] if _is_unrotated_png(image) else None
        if (
            bit_depth == 8
            and image.mode == "RGB"
            and image.info.get("transparency", XBD_TRANSPARENT_COLOR) == XBD_TRANSPARENT_COLOR
        ):
            return decode_rgb(content, image.height, image.width)
        if bit_depth == 16:  # Pillow would truncate each 16-bit sample to its most significant byte
            image.verify()
            bgr_pixels = np.atleast_3d(np.asarray(cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)))
            pixels = np.dstack([bgr_pixels[..., 2::-1], bgr_pixels[..., 3:]])
        else:
            oriented_image = PIL.ImageOps.exif_transpose(image)  # apply the EXIF orientation, as image viewers do
            pixels = np.array(oriented_image.convert("RGBA" if oriented_image.has_transparency_data else "RGB"))
    if pixels.shape[2] < 3:  # grayscale
        pixels = np.dstack([pixels[..., :1]] * 2 + [pixels])
    if pixels.shape[2] == 3:
        return _convert_to_uint8(pixels, None)
    return _convert_to_uint8(cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB), pixels[..., 3] > 0)


@contextmanager
def open_image(path: Path) -> Iterator[tuple[PIL.Image.Image, bytes]]:
    """Open an image with Pillow, and convert decoding errors in the `with` block to `DmgbenchError`.

    Args:
        path: Image file.

    Yields:
        The Pillow image and the bytes of the file.

    Raises:
        DmgbenchError: If the file is unreadable, corrupt or larger than `MAX_PIXELS`.
    """
    try:
        content = path.read_bytes()
    except OSError as error:
        raise build_read_error(error) from error
    try:
        with PIL.Image.open(io.BytesIO(content)) as image:
            check_pixel_limit(path, image.height, image.width)
            yield image, content
    except PIL.Image.DecompressionBombError as error:
        raise _build_pixel_limit_error(path) from error
    except PIL.UnidentifiedImageError as error:
        cause = "is not a PNG, JPEG or TIFF image" if content else "is empty"
        raise DmgbenchError(f"{path} {cause}. Download or export it again.") from error
    except (OSError, SyntaxError, ValueError, IndexError, RuntimeError) as error:
        raise DmgbenchError(f"{path} is truncated or damaged ({error}). Download or export it again.") from error


def check_pixel_limit(path: Path, height: int, width: int) -> None:
    """Check that an image does not exceed `MAX_PIXELS`, which bounds the memory needed to decode it.

    Args:
        path: Image file, for the error message.
        height: Height in pixels.
        width: Width in pixels.

    Raises:
        DmgbenchError: If the image has more than `MAX_PIXELS` pixels.
    """
    if height * width > MAX_PIXELS:
        raise _build_pixel_limit_error(path)


def _is_unrotated_png(image: PIL.Image.Image) -> bool:
    """Return whether `image` is a PNG with the default orientation.

    `getexif` is avoided because it decodes a PNG that has no EXIF data in its header.
    """
    if image.format != "PNG":
        return False
    exif_tags = PIL.Image.Exif()
    exif_tags.load(image.info.get("exif", b""))
    return bool(exif_tags.get(PIL.ExifTags.Base.Orientation, 1) == 1)


def _build_pixel_limit_error(path: Path) -> DmgbenchError:
    return DmgbenchError(
        f"{path} exceeds the limit of {MAX_PIXELS:,} pixels for an image without georeferencing. "
        "Split it into tiles, or use georeferenced GeoTIFFs, which may be of any size."
    )


def _convert_to_uint8(pixels: NDArray[Any], valid_mask: NDArray[np.bool_] | None) -> Image:
    if pixels.dtype != np.uint8:
        has_data = pixels.any(2) & np.isfinite(pixels).all(2)
        valid_mask = has_data if valid_mask is None else valid_mask & has_data
        sample_pixels = pixels[valid_mask]
        pixels = Stretch.fit(sample_pixels[:: 1 + len(sample_pixels) // 2_000_000]).apply(pixels)
    if valid_mask is not None and not valid_mask.all():
        pixels[~valid_mask] = 0
    return np.ascontiguousarray(pixels)
