"""Pixel selection where the source files of a mosaic overlap."""

import numpy as np
from affine import Affine

from dmgbench.geo.imagery.layout import build_layout
from dmgbench.geo.sources.acquisitions import ImageryOptions
from dmgbench.geo.sources.inputs import find_imagery
from tests.geo.synthetic_scenes import SCENE_SIZE_PX, SCENE_TRANSFORM, generate_scene_pair, write_geotiff

JPEG_OPTIONS = {"compress": "jpeg", "photometric": "ycbcr", "tiled": True, "nodata": 0}


def read_mosaic(location):
    [scene] = build_layout(find_imagery(None, [location], ImageryOptions())).posts
    return scene.read(np.s_[0:SCENE_SIZE_PX, 0:SCENE_SIZE_PX]).astype(int)


def test_jpeg_collar_does_not_cover_pixels_of_other_file(tmp_path):
    image, (rows, columns) = generate_scene_pair()[1], np.indices((SCENE_SIZE_PX, SCENE_SIZE_PX, 1))[:2]
    seam_distances = columns - (170 + 0.1 * rows)
    write_geotiff(tmp_path / "tiles" / "a.tif", (image * (seam_distances < 24))[:, :240], **JPEG_OPTIONS)
    east_transform = SCENE_TRANSFORM @ Affine.translation(144, 0)
    write_geotiff(
        tmp_path / "tiles" / "b.tif", (image * (seam_distances > -24))[:, 144:], east_transform, **JPEG_OPTIONS
    )

    expected_pixels = read_mosaic(write_geotiff(tmp_path / "reference.tif", image, **JPEG_OPTIONS))
    assert np.abs(read_mosaic(tmp_path / "tiles") - expected_pixels).max() < 30  # the image has no value below 40
