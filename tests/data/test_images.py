import struct
import zlib

import cv2
import numpy as np
import PIL.Image
import pytest
import rasterio

from dmgbench.core.errors import DmgbenchError
from dmgbench.data.images import check_image, read_image
from dmgbench.data.masks import read_building_mask, read_damage_mask
from tests.fakes import make_four_class_mask, save_image

RGB_IMAGE = np.random.default_rng(0).integers(1, 256, (40, 56, 3), np.uint8)


def save_tiff(path, pixels):
    height, width, band_count = pixels.shape
    with rasterio.open(path, "w", "GTiff", width, height, band_count, dtype=pixels.dtype) as file:
        file.write(pixels.transpose(2, 0, 1))


@pytest.mark.parametrize(
    ("file_name", "write_image"),
    [
        ("rgb.png", lambda path: save_image(path, RGB_IMAGE)),
        (
            "rgba.png",
            lambda path: save_image(path, np.dstack([RGB_IMAGE, np.full(RGB_IMAGE.shape[:2], 255, np.uint8)])),
        ),
        ("black-is-transparent.png", lambda path: save_image(path, RGB_IMAGE, transparency=(0, 0, 0))),
        ("16-bit.png", lambda path: cv2.imwrite(str(path), RGB_IMAGE[..., ::-1].astype(np.uint16) * 257)),
        ("png-content.jpg", lambda path: save_image(path, RGB_IMAGE, format="PNG")),
        ("int16.tif", lambda path: save_tiff(path, RGB_IMAGE.astype(np.int16))),
        ("11-bit.tif", lambda path: save_tiff(path, RGB_IMAGE.astype(np.uint16) * 8)),
        ("float.tif", lambda path: save_tiff(path, RGB_IMAGE / np.float32(255))),
    ],
)
@pytest.mark.filterwarnings("ignore:Dataset has no geotransform")
def test_image_encodings_decode_to_identical_pixels(tmp_path, file_name, write_image):
    write_image(tmp_path / file_name)
    assert np.array_equal(read_image(tmp_path / file_name), RGB_IMAGE)
    assert check_image(tmp_path / file_name) == (40, 56)


def test_transparent_pixels_are_zeroed(tmp_path):
    alpha = np.tile(np.repeat(np.uint8([0, 255]), 28), (40, 1))
    pixels = read_image(save_image(tmp_path / "a.png", np.dstack([RGB_IMAGE, alpha])))
    assert not pixels[:, :28].any()
    assert np.array_equal(pixels[:, 28:], RGB_IMAGE[:, 28:])


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif"])
@pytest.mark.parametrize("retained_fraction", [0, 0.01, 0.6, 0.97])
@pytest.mark.parametrize("read_file", [read_image, check_image])
def test_truncated_image_error_names_file(tmp_path, suffix, retained_fraction, read_file):
    path = save_image(tmp_path / f"truncated_file{suffix}", RGB_IMAGE)
    path.write_bytes(path.read_bytes()[: int(retained_fraction * path.stat().st_size)])
    with pytest.raises(DmgbenchError, match=f"truncated_file{suffix}.*again"):
        read_file(path)


@pytest.mark.parametrize("side_px", [9000, 2**31 - 1])
def test_png_header_above_pixel_limit_is_rejected(tmp_path, side_px):
    path = save_image(tmp_path / "oversized.png", RGB_IMAGE)
    png_bytes = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side_px, side_px) + png_bytes[24:29]
    path.write_bytes(png_bytes[:12] + header + struct.pack(">I", zlib.crc32(header)) + png_bytes[33:])
    with pytest.raises(DmgbenchError, match="limit of 80,000,000 pixels"):
        read_image(path)


def test_mask_encodings_decode_to_identical_values(tmp_path):
    damage_mask = make_four_class_mask()
    palette_image = PIL.Image.fromarray(damage_mask).convert("P")
    palette_image.putpalette(list(range(255, 0, -1)))
    palette_image.save(tmp_path / "palette.png")

    assert np.array_equal(read_damage_mask(tmp_path / "palette.png"), damage_mask)
    for pixels in (damage_mask.astype(np.uint16), np.dstack([damage_mask] * 3)):
        assert np.array_equal(read_damage_mask(save_image(tmp_path / "m.png", pixels)), damage_mask)
    for pixels in (damage_mask, damage_mask > 0, 255 * damage_mask.clip(0, 1)):
        assert np.array_equal(read_building_mask(save_image(tmp_path / "m.png", pixels)), damage_mask.clip(0, 1))


@pytest.mark.parametrize(
    ("read_file", "pixels", "expected_message"),
    [
        (read_damage_mask, np.uint8([[0, 4, 5]]), "value 5"),
        (read_damage_mask, np.uint8([[0, 255]]), "value 255"),
        (read_damage_mask, RGB_IMAGE, "colour image"),
        (read_building_mask, np.uint8([[0, 128, 255]]), "value 128"),
    ],
)
def test_invalid_mask_values_are_rejected(tmp_path, read_file, pixels, expected_message):
    with pytest.raises(DmgbenchError, match=f"m.png.*{expected_message}"):
        read_file(save_image(tmp_path / "m.png", pixels))


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
def test_exif_orientation_is_applied(tmp_path, suffix):
    upright_image = np.full((16, 32, 3), 40, np.uint8)
    upright_image[:8, :8] = 200
    exif_tags = PIL.Image.Exif()
    exif_tags[274] = 6  # Orientation: rotate 90 degrees clockwise
    path = save_image(tmp_path / f"a{suffix}", np.rot90(upright_image), exif=exif_tags, quality=100)

    assert check_image(path) == (16, 32)
    assert np.abs(read_image(path) - upright_image.astype(int)).max() <= 2


@pytest.mark.parametrize(
    ("read_file", "gray_levels", "expected_values"),
    [
        (read_damage_mask, [0, 4, 1], [0, 4, 1]),
        (read_damage_mask, [0, 60, 120], [0, 1, 2]),  # The palette is only for display, so the indices are read.
        (read_damage_mask, [0, 0, 0], [0, 1, 2]),
        (read_building_mask, [255, 0], [1, 0]),
    ],
)
def test_optimized_palette_mask_preserves_values(tmp_path, read_file, gray_levels, expected_values):
    image = PIL.Image.frombytes("P", (len(gray_levels), 1), bytes(range(len(gray_levels))))
    image.putpalette(np.repeat(gray_levels, 3).tolist())
    image.save(tmp_path / "m.png")
    assert read_file(tmp_path / "m.png").tolist() == [expected_values]


def test_truncated_mask_is_rejected(tmp_path):
    path = save_image(tmp_path / "m.png", RGB_IMAGE[..., 0] % 5)
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(DmgbenchError, match=r"m\.png is truncated"):
        read_damage_mask(path)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P"])
def test_grayscale_and_palette_pngs_are_converted_to_rgb(tmp_path, mode):
    image = PIL.Image.fromarray(RGB_IMAGE).convert(mode)
    image.save(tmp_path / "a.png")
    assert np.array_equal(read_image(tmp_path / "a.png"), image.convert("RGB"))


def test_png_with_wrong_checksum_is_rejected(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (70, 60, 3), np.uint8)
    png_bytes = bytearray(save_image(tmp_path / "intact.png", pixels).read_bytes())
    png_bytes[5000] ^= 1
    (tmp_path / "flipped.png").write_bytes(png_bytes)

    with pytest.raises(DmgbenchError, match=r"flipped\.png is truncated or damaged"):
        read_image(tmp_path / "flipped.png")
