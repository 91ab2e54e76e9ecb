"""Synthetic scenes with known damage classes, and a fake model that decodes the classes from pixel colors."""

import json
from dataclasses import dataclass
from unittest.mock import patch

import cv2
import numpy as np
import pyogrio
import rasterio
import shapely
from affine import Affine
from rasterio.enums import Resampling
from rasterio.vrt import WarpedVRT

from dmgbench.core.model_metadata import ModelCard
from dmgbench.core.prediction import Prediction
from dmgbench.models.damage_model import DamageModel
from dmgbench.workflows.scene.assess import assess_scene

UTM_CRS, ORIGIN_X, ORIGIN_Y = "EPSG:32615", 360_000, 4_100_000
SCENE_TRANSFORM = Affine(0.5, 0, ORIGIN_X, 0, -0.5, ORIGIN_Y)
SCENE_SIZE_PX = 384  # ColorModel's window seams are at 144 px and 240 px.
BLUE_BY_DAMAGE_CLASS = {1: 140, 2: 170, 3: 200, 4: 230}
# Each box is (left, top, right, bottom, damage class). The second box crosses one window seam, and the third two.
BUILDING_BOXES = [(20, 20, 40, 40, 1), (132, 60, 162, 80, 2), (234, 234, 264, 264, 3), (320, 150, 360, 170, 4)]
# Each entry is (damage label, area in m2).
EXPECTED_BUILDINGS = [("destroyed", 200), ("major-damage", 225), ("minor-damage", 150), ("no-damage", 100)]


class ColorModel(DamageModel):
    """Detects buildings by red in the pre image, and reads the damage class from blue in the post image.

    Like a trained network, it classifies the background as undamaged.
    """

    card = ModelCard(name="colours", weights_sha256="0" * 64)
    window = 192
    votes = True

    def __init__(self):
        self.input_shapes = []

    def prepare(self, pre, post):
        self.input_shapes += [image.shape[:2] for image in pre]
        return pre, post

    def forward(self, inputs):
        return inputs

    def decide(self, scores):
        predictions = []
        for pre, post in zip(*scores, strict=True):
            building_mask = ((pre[..., 0] > 150) & (pre[..., 1] < 130)).astype(np.uint8)
            class_indices = np.digitize(post[..., 2], [155, 185, 215]) * (post[..., 1] < 130)
            probabilities = (np.arange(4)[:, None, None] == class_indices).astype(np.float32)
            interior_mask = cv2.erode(building_mask, np.ones((5, 5), np.uint8))
            predictions.append(
                Prediction(
                    building_mask, (class_indices + 1).astype(np.uint8) * building_mask, probabilities, 1, interior_mask
                )
            )
        return predictions


def generate_scene_pair(building_boxes=BUILDING_BOXES, size_px=SCENE_SIZE_PX):
    noise_image = np.random.default_rng(0).integers(40, 110, (size_px // 3, size_px // 3, 3), np.uint8)
    pre_image = cv2.resize(noise_image, (size_px, size_px))
    post_image = pre_image.copy()
    for left, top, right, bottom, damage_class in building_boxes:
        pre_image[top:bottom, left:right] = 220, 70, 70
        post_image[top:bottom, left:right] = 70, 70, BLUE_BY_DAMAGE_CLASS[damage_class]
    return pre_image, post_image


def write_geotiff(path, image, transform=SCENE_TRANSFORM, crs=UTM_CRS, tags=None, mask=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    height, width, band_count = image.shape
    with rasterio.open(
        path, "w", "GTiff", width, height, band_count, crs, transform, image.dtype, **options
    ) as dataset:
        if tags:
            dataset.colorinterp = [rasterio.enums.ColorInterp[tag] for tag in tags.split()]
        dataset.write(image.transpose(2, 0, 1))
        if mask is not None:
            dataset.write_mask(mask)
    return path


def warp_geotiff(path, **warp_options):
    with rasterio.open(path) as dataset, WarpedVRT(dataset, resampling=Resampling.bilinear, **warp_options) as vrt:
        image, transform, crs = vrt.read().transpose(1, 2, 0), vrt.transform, vrt.crs
    return write_geotiff(path, image, transform, crs)


def to_map_geometry(geometry):
    return shapely.transform(geometry, lambda pixels: pixels * [0.5, -0.5] + [ORIGIN_X, ORIGIN_Y])


def make_map_box(*pixel_bounds):
    return to_map_geometry(shapely.box(*pixel_bounds[:4]))


def write_vector_file(path, geometries, crs=UTM_CRS, layer=None, **columns):
    masked_columns = [np.ma.asarray(column) for column in columns.values()]
    column_values = [
        column.data.astype(object) if column.dtype.kind == "U" else column.data for column in masked_columns
    ]
    null_masks = [np.ma.getmaskarray(column) for column in masked_columns]
    geometry_type = "Polygon" if path.suffix == ".shp" else "Unknown"
    wkb = shapely.to_wkb(np.array(geometries, object))
    pyogrio.raw.write(
        path, wkb, column_values, list(columns), null_masks, layer=layer, crs=crs, geometry_type=geometry_type
    )
    return path


@dataclass
class SceneOutputs:
    directory: object
    result: object

    def read_layer(self, layer_name="buildings"):
        layer_info, _, wkb, column_values = pyogrio.raw.read(self.directory / "buildings.gpkg", layer=layer_name)
        geometry_column = {} if wkb is None else {"geometry": list(shapely.from_wkb(wkb))}
        return {
            field: column.tolist() for field, column in zip(layer_info["fields"], column_values, strict=True)
        } | geometry_column

    @property
    def classes_and_areas(self):
        layer = self.read_layer()
        return sorted(zip(layer["damage"], layer["area_m2"], strict=True))

    @property
    def raster(self):
        with rasterio.open(self.directory / "damage.tif") as dataset:
            return dataset.read(1)

    @property
    def features(self):
        return json.loads((self.directory / "buildings.geojson").read_bytes())["features"]


def fix_sample_seed():
    """Return a context manager that makes the sample order independent of the temporary paths in the run identity."""
    return patch("dmgbench.workflows.scene.assess._derive_sample_seed", return_value=1)


def run_scene_assessment(directory, pre=None, post=None, model=None, **options):
    """Run `assess_scene`. `pre` and `post` are each a path, an image, or None for the default synthetic scene."""
    scene_paths = []
    for file_name, scene, default_image in zip(
        ("pre.tif", "post.tif"), (pre, post), generate_scene_pair(), strict=True
    ):
        if scene is None:
            scene = directory / file_name if (directory / file_name).exists() else default_image
        scene_paths.append(write_geotiff(directory / file_name, scene) if isinstance(scene, np.ndarray) else scene)
    output_directory = options.pop("out", directory / "out")
    return SceneOutputs(
        output_directory, assess_scene(model or ColorModel(), *scene_paths, output_directory, **options)
    )
