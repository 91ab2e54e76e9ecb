"""Builds the columns of the buildings layer."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import shapely
from numpy.typing import NDArray

from dmgbench.core.damage_classes import DAMAGE_CLASSES, Damage
from dmgbench.geo.imagery.views import SceneViews
from dmgbench.geo.mapping.buildings import BuildingBatch, Buildings
from dmgbench.geo.vectors.districts import Districts
from dmgbench.geo.vectors.layer import Layer, rename_conflicting_columns
from dmgbench.results.correction import BY_MODEL

PROBABILITY_COLUMNS = tuple(f"p_{damage_class.name.lower()}" for damage_class in DAMAGE_CLASSES)
VIEW_COLUMNS = ("post_scene", "post_date", "post_only")
RESERVED_COLUMNS = (
    *("building_id", "damage", "reason", "confidence", *PROBABILITY_COLUMNS, "model_damage", "graded_by"),
    *("area_m2", "source_fid", *VIEW_COLUMNS),
)


@dataclass(frozen=True)
class BuildingClassifications:
    """The final damage class of each building and its source."""

    damage: NDArray[np.integer]
    reasons: NDArray[np.object_]  # not-assessed reason, or None
    probabilities: NDArray[np.float64]
    model_damage: NDArray[np.integer]  # class that the model predicted, before any correction
    graded_by: NDArray[np.object_]  # source of the final class, such as the model or a label

    def to_columns(self) -> dict[str, pa.Array]:
        """Return the classification columns of the buildings layer, keyed by name."""
        class_labels, probabilities = pa.array([damage.label for damage in Damage]), self.probabilities.round(4)
        is_unassessed = self.damage == Damage.NOT_ASSESSED
        return {
            "damage": class_labels.take(self.damage),
            "reason": pa.array(self.reasons, pa.string()),
            "confidence": pa.array(probabilities.max(1), mask=is_unassessed),
            **{
                name: pa.array(class_probabilities, mask=is_unassessed)
                for name, class_probabilities in zip(PROBABILITY_COLUMNS, probabilities.T, strict=True)
            },
            "model_damage": class_labels.take(self.model_damage),
            "graded_by": pa.array(self.graded_by, pa.string()),
        }


class BuildingLayerBuilder:
    """Builds the buildings layer, one batch at a time. It holds no data of individual buildings."""

    def __init__(self, buildings: Buildings, views: SceneViews, districts: Districts | None) -> None:
        self._crs, self._geometry_type = buildings.crs, buildings.geometry_type
        self._grid_crs, self._districts = views.grid.crs, districts
        post_dates = [post.acquisition.date for post in views.posts]
        self._view_values = (
            pa.array([views.names[view.post_index] for view in views.candidates], pa.string()),
            pa.array(
                [post_dates[view.post_index] and str(post_dates[view.post_index]) for view in views.candidates],
                pa.string(),
            ),
            pa.array([view.post_only for view in views.candidates]),
        )

    def build_layer(self, batch: BuildingBatch, first_building_id: int) -> Layer:
        """Build the rows of a batch.

        Args:
            batch: Geometries and statistics of consecutive buildings.
            first_building_id: The `building_id` of the first row of `batch`.

        Returns:
            The rows. `VIEW_COLUMNS` are null for the buildings that were not assessed.
        """
        view_indices = pa.array(batch.view_indices, mask=batch.statistics.damage == Damage.NOT_ASSESSED)
        columns = _build_base_columns(batch, first_building_id) | {
            name: values.take(view_indices) for name, values in zip(VIEW_COLUMNS, self._view_values, strict=True)
        }
        if self._districts:
            district_ids = self._districts.assign_ids(batch.projected_geometries, self._grid_crs)
            columns |= {
                "district": pa.array(self._districts.names).take(district_ids),
                "district_id": pa.array(district_ids, mask=district_ids == 0),
            }
        if batch.attributes is not None:
            columns |= rename_attributes(batch.attributes, with_districts=bool(self._districts))
        return Layer(pa.table(columns), batch.geometries, self._crs, self._geometry_type)


def rename_attributes(attributes: pa.Table, with_districts: bool) -> dict[str, pa.ChunkedArray]:
    """Rename the footprint attributes that conflict with columns of the buildings layer.

    Args:
        attributes: The attribute table of the footprints.
        with_districts: Whether the layer has district columns.

    Returns:
        The columns of `attributes` in the same order, by their name in the layer.
    """
    return rename_conflicting_columns(attributes, RESERVED_COLUMNS + ("district", "district_id") * with_districts)


def _build_base_columns(batch: BuildingBatch, first_building_id: int) -> dict[str, pa.Array]:
    damage_classes = batch.statistics.damage
    classifications = BuildingClassifications(
        damage_classes,
        batch.reasons,
        batch.statistics.probabilities,
        damage_classes,
        np.full(len(damage_classes), BY_MODEL, object),
    )
    areas_m2 = shapely.area(batch.projected_geometries).round(2)
    return {
        "building_id": pa.array(np.arange(len(damage_classes)) + first_building_id),
        **classifications.to_columns(),
        "area_m2": pa.array(areas_m2, mask=~np.isfinite(areas_m2)),
        **({} if batch.fids is None else {"source_fid": pa.array(batch.fids)}),
    }
