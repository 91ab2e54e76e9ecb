"""Matches labels to buildings by ID or by position."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import shapely
from numpy.typing import NDArray

from dmgbench.core.damage_classes import DAMAGE_CLASSES
from dmgbench.core.errors import DmgbenchError
from dmgbench.core.text_formatting import format_truncated_list
from dmgbench.geo.grid import LON_LAT, Geometries, reproject_geometries
from dmgbench.geo.labels.building_labels import BuildingLabels
from dmgbench.geo.labels.reader import Labels
from dmgbench.geo.vectors.geometries import transform_geometries
from dmgbench.metrics.sampling import follows_sample_order
from dmgbench.results.correction import LABEL_VALUES

MATCH_RADIUS_M = 5  # maximum label-to-building distance; third-party imagery is rarely co-registered better
MAX_ROUNDING_ERROR_M = 20  # accepts coordinates with four decimal places and rejects those with three
MAX_LISTED_ITEMS = 20
# Precedence of conflicting labels: the most severe damage class first, and any damage class before other labels.
SEVERITY = np.array([0, *range(len(LABEL_VALUES) - len(DAMAGE_CLASSES), len(LABEL_VALUES)), 2, 1])

type Indices = NDArray[np.intp]


@dataclass
class LabelMatcher:
    """Matches labels to the buildings of one run.

    Attributes:
        buildings: Building geometries in `building_id` order.
        crs: Metric CRS of `buildings`.
        job_id: Run identifier.
        sample_order: Building indices in sampling order, or None if the order is not specific to this run.
        warnings: Warnings that `match_labels` has accumulated.
    """

    buildings: Geometries
    crs: str
    job_id: str
    sample_order: Indices | None
    warnings: list[str] = field(default_factory=list)

    def match_labels(self, labels: Labels) -> BuildingLabels:
        """Assign labels to buildings. Of conflicting labels that are matched by position, the most severe applies.

        Args:
            labels: Labels from one file.

        Returns:
            The label of each building.

        Raises:
            DmgbenchError: If the labels belong to another run or do not identify their run, conflict for one
                `building_id`, have imprecise coordinates, or match no building.
        """
        building_labels = BuildingLabels.create_empty(len(self.buildings))
        if not len(labels.codes):
            return building_labels
        if other_job_ids := sorted(labels.job_ids - {self.job_id}):
            raise _build_run_mismatch_error(
                labels, f"its run ID is {other_job_ids[0][:40]!r}, expected {self.job_id!r}"
            )
        label_geometries = transform_geometries(labels.geometries, labels.crs, self.crs)
        label_indices, building_indices = (
            self._match_by_position(labels, label_geometries)
            if labels.ids is None
            else self._match_by_id(labels, label_geometries)
        )
        severity_ranks = np.zeros(len(self.buildings), np.intp)
        np.maximum.at(severity_ranks, building_indices, SEVERITY[labels.codes[label_indices]])
        label_codes = np.argsort(SEVERITY).astype(np.uint8)[severity_ranks]
        if len(
            conflicting_indices := np.unique(
                building_indices[label_codes[building_indices] != labels.codes[label_indices]]
            )
        ):
            building_list = format_truncated_list(
                [f"building {building_index + 1}" for building_index in conflicting_indices], MAX_LISTED_ITEMS
            )
            if labels.ids is not None:
                raise DmgbenchError(
                    f"{labels.path} has conflicting labels for {building_list}. Keep one row per building."
                )
            self.warnings.append(
                f"{labels.path.name} has conflicting labels for {building_list}. The most severe applies."
            )
        building_labels.codes[:] = label_codes
        np.maximum.at(building_labels.times_ms, building_indices, labels.times_ms[label_indices])
        np.logical_or.at(
            building_labels.has_explicit_timestamp, building_indices, labels.has_explicit_timestamp[label_indices]
        )
        np.logical_or.at(building_labels.is_sample_label, building_indices, labels.is_sample_label[label_indices])
        np.maximum.at(building_labels.source_checksums, building_indices, labels.source_checksums[label_indices])
        return building_labels

    @cached_property
    def interior_points(self) -> Geometries:
        return shapely.point_on_surface(self.buildings)

    def _match_by_id(self, labels: Labels, label_geometries: Geometries) -> tuple[Indices, Indices]:
        assert labels.ids is not None
        building_indices = labels.ids - 1
        if len(unknown_ids := labels.ids[(building_indices < 0) | (building_indices >= len(self.buildings))]):
            raise _build_run_mismatch_error(
                labels,
                f"this run has no building {format_truncated_list(list(map(str, unknown_ids)), MAX_LISTED_ITEMS)}",
            )
        mismatched_indices = np.flatnonzero(
            shapely.distance(label_geometries, self.buildings[building_indices])
            > MATCH_RADIUS_M + labels.rounding_error_m
        )
        if len(mismatched_indices):
            row_list = format_truncated_list([labels.row_references[row_index] for row_index in mismatched_indices], 3)
            raise _build_run_mismatch_error(labels, f"the coordinates do not match the building_id on {row_list}")
        has_position = ~shapely.is_missing(label_geometries) & (labels.rounding_error_m <= MAX_ROUNDING_ERROR_M)
        is_in_sample_order = self.sample_order is not None and follows_sample_order(building_indices, self.sample_order)
        has_same_areas = np.allclose(labels.areas_m2, shapely.area(self.buildings[building_indices]), 0, 0.01)
        if not (labels.job_ids or has_position.any() or is_in_sample_order or has_same_areas):
            raise DmgbenchError(
                f"{labels.path} may belong to another run: each run assigns new building IDs, and the file has neither "
                "precise coordinates nor this run's sample order. Keep the lon and lat columns of sample.csv or, if "
                f"the IDs are from this run, add a column named run with the value {self.job_id}."
            )
        return np.arange(len(building_indices)), building_indices

    def _match_by_position(self, labels: Labels, label_geometries: Geometries) -> tuple[Indices, Indices]:
        """Match polygons to the buildings whose interior points they contain, and other labels to the nearest one."""
        if np.min(labels.rounding_error_m) > MAX_ROUNDING_ERROR_M:
            raise DmgbenchError(
                f"The coordinates in {labels.path} have too few decimals to identify buildings. Use at least five."
            )
        polygon_indices, contained_indices = shapely.STRtree(self.interior_points).query(label_geometries, "contains")
        remaining_indices = np.delete(np.arange(len(label_geometries)), polygon_indices)
        points = shapely.point_on_surface(label_geometries[remaining_indices])
        matched_indices, nearest_indices = shapely.STRtree(self.buildings).query_nearest(
            points, MATCH_RADIUS_M, all_matches=False
        )
        if len(unmatched_indices := np.delete(np.arange(len(remaining_indices)), matched_indices)):
            lon_lat_points = reproject_geometries(points[unmatched_indices[:MAX_LISTED_ITEMS]], self.crs, LON_LAT)
            descriptions = [labels.row_references[row_index] for row_index in remaining_indices[unmatched_indices]]
            for index, point in enumerate(lon_lat_points):
                descriptions[index] += f" ({point.x:.6f}, {point.y:.6f})" if point else " (no position)"
            if len(unmatched_indices) == len(label_geometries):
                raise DmgbenchError(
                    f"No label in {labels.path} is within {MATCH_RADIUS_M} m of a building: "
                    f"{format_truncated_list(descriptions, 3)}. "
                    "Check that the file covers this area, and that longitude comes before latitude."
                )
            self.warnings.append(
                f"{len(unmatched_indices):,} of {len(label_geometries):,} labels in {labels.path.name} match no "
                f"building within {MATCH_RADIUS_M} m, and are not used: "
                f"{format_truncated_list(descriptions, MAX_LISTED_ITEMS)}."
            )
        return np.concatenate([polygon_indices, remaining_indices[matched_indices]]), np.concatenate(
            [contained_indices, nearest_indices]
        )


def _build_run_mismatch_error(labels: Labels, cause: str) -> DmgbenchError:
    return DmgbenchError(
        f"{labels.path} belongs to another run: {cause}. Specify that run's directory, or remove the columns "
        "building_id and run to match the labels by position."
    )
