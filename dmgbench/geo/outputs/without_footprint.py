"""Writes the positions of the detected buildings that have no footprint."""

from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray

from dmgbench.core.damage_classes import Damage
from dmgbench.core.geojson import encode_features, open_geojson_writer
from dmgbench.geo.grid import LON_LAT, transform_points
from dmgbench.geo.outputs.layers import DEGREE_DECIMALS
from dmgbench.results.scene import WITHOUT_FOOTPRINT_GEOJSON


def write_buildings_without_footprint(output_directory: Path, buildings: NDArray[np.float64], crs: str) -> None:
    """Write one point for each building, with its predicted damage class.

    Args:
        output_directory: Directory that contains the run's output files.
        buildings: `(n, 3)` easting, northing and `Damage` value of each building.
        crs: CRS of the coordinates.

    Raises:
        DmgbenchError: If the file cannot be written.
    """
    points = np.asarray(shapely.points(transform_points(buildings[:, :2], crs, LON_LAT).round(DEGREE_DECIMALS)))
    with open_geojson_writer(output_directory / WITHOUT_FOOTPRINT_GEOJSON) as add_features:
        add_features(encode_features(points, [{"damage": Damage(int(damage)).label} for damage in buildings[:, 2]]))
