"""Finds detected buildings that have no footprint. They are excluded from all other counts."""

from collections import Counter
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from dmgbench.core.buildings import BuildingStatistics, find_buildings
from dmgbench.core.damage_classes import Damage, Mask
from dmgbench.core.morphology import dilate_mask
from dmgbench.core.prediction import Prediction
from dmgbench.core.windows import Window
from dmgbench.geo.grid import Grid
from dmgbench.results.scene import DamageCounts

FOOTPRINT_TOLERANCE_PX = 4  # 2 m, because footprints are digitized from other imagery


def find_buildings_without_footprint(
    grid: Grid, window: Window, prediction: Prediction, footprint_mask: Mask, occlusion_mask: Mask
) -> NDArray[np.float64]:
    """Find the detected buildings of a window that are not near any footprint.

    A building belongs to the window whose write bounds contain its first pixel, so it is counted once.

    Args:
        grid: Common pixel grid of the pre and post scenes.
        window: Window bounds on the grid.
        prediction: Model output for the read bounds.
        footprint_mask: Binary footprint mask for the read bounds.
        occlusion_mask: Occlusion mask for the write bounds.

    Returns:
        An `(n, 3)` array with the easting, northing and `Damage` value of each building.
    """
    instances = find_buildings(prediction)
    dilated_footprint_mask = dilate_mask(footprint_mask, FOOTPRINT_TOLERANCE_PX).view(np.uint8)
    instances = instances.select(
        np.bincount(instances.ids, instances.get_pixel_values(dilated_footprint_mask), instances.count) == 0
    )
    pad_widths = [
        (span.start, side_px - span.stop)
        for span, side_px in zip(window.relative_write_bounds, instances.shape, strict=True)
    ]
    write_mask = np.pad(np.ones(occlusion_mask.shape, bool), pad_widths)
    instances = instances.select(write_mask.ravel()[instances.pixels[np.unique(instances.ids, return_index=True)[1]]])
    statistics = BuildingStatistics.from_prediction(
        instances, replace(prediction, hidden=np.pad(occlusion_mask, pad_widths, "edge"), features=None)
    )
    rows, columns = np.divmod(instances.pixels, instances.shape[1])
    coordinate_sums = np.column_stack(
        [np.bincount(instances.ids, coordinates + 0.5, instances.count) for coordinates in (columns, rows)]
    )
    centroids = coordinate_sums / statistics.area_px[:, None] + (
        window.read_bounds[1].start,
        window.read_bounds[0].start,
    )
    return np.column_stack([grid.to_map_coordinates(centroids), statistics.damage])[statistics.is_in_overlap]


def count_buildings_without_footprint(buildings: NDArray[np.float64]) -> DamageCounts:
    """Count buildings by damage class.

    Args:
        buildings: Array from `find_buildings_without_footprint`.

    Returns:
        The class counts.
    """
    return DamageCounts.from_building_counts(Counter((Damage(int(damage)).label, None) for damage in buildings[:, 2]))
