"""Aggregates window results into scene buildings. A building that spans several windows is counted once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import shapely
from numpy.typing import NDArray

from dmgbench.core.buildings import BuildingStatistics, is_building, pad_feature_columns
from dmgbench.core.damage_classes import METRES_PER_PIXEL, Damage
from dmgbench.core.occlusion_reason import OcclusionReason
from dmgbench.core.threads import ParallelMap
from dmgbench.core.windows import Window
from dmgbench.geo.grid import Geometries
from dmgbench.geo.mapping.window_store import WindowResultStore
from dmgbench.geo.vectors.features import Features
from dmgbench.geo.vectors.layer import infer_geometry_type

BUILDING_BATCH_SIZE = 2_000  # buildings per task and per write
PIXEL_M2 = METRES_PER_PIXEL**2
NO_GEOMETRY, NOT_DETECTED = "no-geometry", "not-detected"
EXCLUDED = -1  # sentinel damage value for a component below the minimum area or outside the overlap


@dataclass(frozen=True)
class BuildingBatch:
    geometries: Geometries  # output geometries
    projected_geometries: Geometries  # repaired, in the grid's CRS
    statistics: BuildingStatistics
    view_indices: NDArray[np.intp]  # view from which each building's statistics come
    attributes: pa.Table | None = None
    fids: np.ndarray | None = None

    @property
    def reasons(self) -> NDArray[np.object_]:
        """The not-assessed reason of each building, or None if it was assessed."""
        reasons = np.array([NOT_DETECTED, *(reason.label for reason in OcclusionReason)], object)[
            self.statistics.occlusion_reasons
        ]
        reasons[shapely.is_missing(self.geometries)] = NO_GEOMETRY
        reasons[self.statistics.damage != Damage.NOT_ASSESSED] = None
        return reasons


@dataclass(frozen=True)
class BatchTask:
    """A batch of buildings that a worker can load without the state of the whole scene."""

    first_building_id: int
    load: Callable[[], BuildingBatch]


@dataclass(frozen=True)
class _WindowSummary:
    """The part of a window's result that is needed to merge buildings across seams."""

    edges: list[np.ndarray]
    damage: NDArray[np.int8]  # damage class of each fragment, before merging across seams
    edge_indices: NDArray[np.intp]  # fragments that may continue across a seam
    edge_statistics: BuildingStatistics
    edge_polygons_wkb: list[bytes]


@dataclass(frozen=True)
class _WindowSelection:
    """The buildings whose last fragment is in one window."""

    window_index: int
    building_indices: NDArray[np.intp]
    merged_indices: NDArray[np.intp]  # buildings on an edge of the window, whose other fragments are in earlier windows
    merged_statistics: BuildingStatistics
    merged_polygons_wkb: list[list[bytes]]


class DetectedBuildings:
    """The buildings that the model detected, merged across seams.

    The statistics and polygons are held in memory only for the buildings on a seam. A fragment is the part of a
    building within one window. Fragments are numbered in window order, and a building has the ID of its last fragment.
    """

    geometry_type = "MultiPolygon"

    def __init__(
        self, window_store: WindowResultStore, windows: list[Window], crs: str, parallel_map: ParallelMap
    ) -> None:
        self.window_store, self.crs = window_store, crs
        self._id_ranges: dict[int, slice] = {}  # fragment IDs by window index
        self.id_count = 0
        pending_edges: dict[tuple[str, int, int], NDArray[np.intp]] = {}
        id_pairs, edge_ids, edge_statistics, edge_polygons_wkb, damage_arrays = (
            [np.zeros((0, 2), np.intp)],
            [],
            [],
            [],
            [],
        )
        summaries = parallel_map(partial(_summarize_window, window_store), window_store.indices)
        for window_index, summary in zip(window_store.indices, summaries, strict=True):
            first_id, (rows, columns) = self.id_count, windows[window_index].write_bounds
            self.id_count += len(summary.damage)
            self._id_ranges[window_index] = slice(first_id, self.id_count)
            top_edge, bottom_edge, left_edge, right_edge = (
                np.where(edge > 0, edge + np.intp(first_id - 1), -1) for edge in summary.edges
            )
            for seam_direction, edge in (("above", top_edge), ("beside", left_edge)):
                if (neighbor_edge := pending_edges.pop((seam_direction, rows.start, columns.start), None)) is not None:
                    seam_id_pairs = np.column_stack([neighbor_edge, edge])
                    is_run_start = np.diff(neighbor_edge, prepend=-1) | np.diff(edge, prepend=-1) != 0
                    id_pairs.append(seam_id_pairs[is_run_start & (neighbor_edge >= 0) & (edge >= 0)])
            pending_edges["above", rows.stop, columns.start] = bottom_edge
            pending_edges["beside", rows.start, columns.stop] = right_edge
            edge_ids.append(first_id + summary.edge_indices)
            edge_statistics.append(summary.edge_statistics)
            edge_polygons_wkb += summary.edge_polygons_wkb
            damage_arrays.append(summary.damage)
        self._building_ids = _find_last_connected_ids(self.id_count, np.concatenate(id_pairs))
        edge_building_ids = self._building_ids[np.concatenate(edge_ids)]
        self._edge_building_ids, group_indices = np.unique(edge_building_ids, return_inverse=True)
        self._edge_statistics = BuildingStatistics.concatenate(edge_statistics).sum_by_group(group_indices)
        self._edge_polygons_wkb: list[list[bytes]] = [[] for _ in self._edge_building_ids]
        for group_index, polygon_wkb in zip(group_indices.tolist(), edge_polygons_wkb, strict=True):
            self._edge_polygons_wkb[group_index].append(polygon_wkb)
        self._damage = np.concatenate(damage_arrays)
        self._damage[self._edge_building_ids] = _classify_scene_buildings(self._edge_statistics)

    def get_building_ids(self, window_index: int) -> NDArray[np.intp]:
        """Return the scene-wide ID of each building in a window.

        Args:
            window_index: Index of a processed window.

        Returns:
            IDs below `id_count`. All fragments of a building have the same ID.
        """
        return self._building_ids[self._id_ranges[window_index]]

    def get_damage_classes(self, window_index: int) -> NDArray[np.int8]:
        """Return the damage class of each building in a window, computed over all its fragments.

        Args:
            window_index: Index of a processed window.

        Returns:
            A `Damage` value or `EXCLUDED` for each building.
        """
        return self._damage[self.get_building_ids(window_index)]

    def iter_batch_tasks(self) -> Iterator[BatchTask]:
        """Yield the merged buildings in window order, in batches of about `BUILDING_BATCH_SIZE`."""
        selections, first_building_id, building_count = [], 1, 0
        for window_index, id_range in self._id_ranges.items():
            is_last_fragment = self.get_building_ids(window_index) == np.r_[id_range]
            building_indices = np.flatnonzero(is_last_fragment & (self._damage[id_range] != EXCLUDED))
            edge_slice = slice(*np.searchsorted(self._edge_building_ids, [id_range.start, id_range.stop]))
            selections.append(
                _WindowSelection(
                    window_index,
                    building_indices,
                    self._edge_building_ids[edge_slice] - id_range.start,
                    self._edge_statistics[edge_slice],
                    self._edge_polygons_wkb[edge_slice],
                )
            )
            building_count += len(building_indices)
            if building_count >= BUILDING_BATCH_SIZE or window_index == self.window_store.indices[-1]:
                yield BatchTask(first_building_id, partial(_load_detected_batch, self.window_store, selections))
                selections, first_building_id, building_count = [], first_building_id + building_count, 0


def _summarize_window(window_store: WindowResultStore, window_index: int) -> _WindowSummary:
    window_result = window_store[window_index]
    edge_labels = np.unique(np.concatenate(window_result.edges)).astype(np.intp)
    edge_indices = edge_labels[edge_labels > 0] - 1
    return _WindowSummary(
        window_result.edges,
        _classify_scene_buildings(window_result.tally),
        edge_indices,
        window_result.tally[edge_indices],
        [window_result.outlines_wkb[building_index] for building_index in edge_indices],
    )


def _find_last_connected_ids(id_count: int, id_pairs: NDArray[np.intp]) -> NDArray[np.intp]:
    """Return, for each ID, the largest ID in its connected component. `id_pairs` has one pair of IDs per row."""
    last_ids = np.arange(id_count)
    while (mismatch_mask := np.not_equal(*last_ids[id_pairs].T)).any():
        np.maximum.at(last_ids, id_pairs[mismatch_mask], last_ids[id_pairs[mismatch_mask, ::-1]])
    return last_ids


def _load_detected_batch(window_store: WindowResultStore, selections: list[_WindowSelection]) -> BuildingBatch:
    polygon_arrays, statistics_parts, view_arrays = [], [], []
    for selection in selections:
        window_result = window_store[selection.window_index]
        polygons, statistics_indices = (
            shapely.from_wkb(np.array(window_result.outlines_wkb, object)),
            np.arange(len(window_result.views)),
        )
        statistics_indices[selection.merged_indices] = len(statistics_indices) + np.arange(
            len(selection.merged_indices)
        )
        for building_index, fragments_wkb in zip(selection.merged_indices, selection.merged_polygons_wkb, strict=True):
            if len(fragments_wkb) > 1:
                polygons[building_index] = shapely.union_all(shapely.from_wkb(fragments_wkb)).simplify(0)
        statistics = BuildingStatistics.concatenate([window_result.tally, selection.merged_statistics])
        polygon_arrays.append(polygons[selection.building_indices])
        statistics_parts.append(statistics[statistics_indices[selection.building_indices]])
        view_arrays.append(window_result.views[selection.building_indices])
    geometries = np.concatenate(polygon_arrays)
    return BuildingBatch(
        geometries, geometries, BuildingStatistics.concatenate(statistics_parts), np.concatenate(view_arrays)
    )


def _classify_scene_buildings(statistics: BuildingStatistics) -> NDArray[np.int8]:
    is_included = statistics.is_in_overlap & is_building(statistics.area_px)
    return np.where(is_included, statistics.damage, EXCLUDED).astype(np.int8)


class FootprintBuildings:
    """All footprints of a file, in file order, with their original geometries and attributes."""

    def __init__(
        self,
        window_store: WindowResultStore,
        features: Features,
        projected_geometries: Geometries,
        overlap: shapely.Geometry,
        parallel_map: ParallelMap,
    ) -> None:
        self.features, self.projected_geometries, self.crs = features, projected_geometries, features.crs
        self.geometry_type = infer_geometry_type(features.geometries)
        visibility_counts, class_votes = (
            np.zeros((len(features), len(OcclusionReason) + 1), np.intp),
            np.zeros((len(features), 4)),
        )
        feature_sums = np.zeros((len(features), 0), np.float32)
        self.id_count, self.view_indices = len(features), np.zeros(len(features), np.intp)
        self._building_ids: dict[int, NDArray[np.intp]] = {}
        summaries = parallel_map(partial(_read_footprint_statistics, window_store), window_store.indices)
        for window_index, (footprint_indices, view_indices, statistics) in zip(
            window_store.indices, summaries, strict=True
        ):
            self._building_ids[window_index], self.view_indices[footprint_indices] = footprint_indices, view_indices
            if statistics.features.shape[1]:
                feature_sums, _ = pad_feature_columns([feature_sums, statistics.features])
                feature_sums[footprint_indices] += statistics.features
            visibility_counts[footprint_indices] += statistics.visibility
            class_votes[footprint_indices] += statistics.votes
        # Pixels outside the grid belong to no window, so they are counted here.
        shapely.prepare(overlap)
        exceeds_overlap = ~shapely.covers(overlap, projected_geometries)
        uncounted_px = np.rint(np.nan_to_num(shapely.area(projected_geometries)) / PIXEL_M2) - visibility_counts.sum(1)
        visibility_counts[:, OcclusionReason.OUTSIDE] += (np.maximum(uncounted_px, 0) * exceeds_overlap).astype(np.intp)
        visibility_counts[~visibility_counts.any(1), OcclusionReason.OUTSIDE] = 1
        self.statistics = BuildingStatistics(visibility_counts, class_votes, feature_sums)

    def get_building_ids(self, window_index: int) -> NDArray[np.intp]:
        """Return the scene-wide ID of each building in a window.

        Args:
            window_index: Index of a processed window.

        Returns:
            The index of each building in the footprints file.
        """
        return self._building_ids[window_index]

    def get_damage_classes(self, window_index: int) -> NDArray[np.int8]:
        """Return the damage class of each footprint in a window, computed over all windows.

        Args:
            window_index: Index of a processed window.

        Returns:
            A `Damage` value for each footprint.
        """
        return self.statistics.damage[self._building_ids[window_index]].astype(np.int8)

    def iter_batch_tasks(self) -> Iterator[BatchTask]:
        """Yield the footprints in batches of `BUILDING_BATCH_SIZE`. An empty file yields one empty batch."""
        features = self.features
        for start_index in range(0, max(len(features), 1), BUILDING_BATCH_SIZE):
            batch_slice = slice(start_index, start_index + BUILDING_BATCH_SIZE)
            # WKB is pickled several times faster than geometries, and a sliced table is pickled with all its rows.
            geometries_wkb = shapely.to_wkb([features.geometries[batch_slice], self.projected_geometries[batch_slice]])
            attributes = features.attributes[batch_slice].take(np.arange(geometries_wkb.shape[1]))
            batch_fields = (
                self.statistics[batch_slice],
                self.view_indices[batch_slice],
                attributes,
                features.fids[batch_slice],
            )
            yield BatchTask(start_index + 1, partial(_load_footprint_batch, geometries_wkb, *batch_fields))


def _read_footprint_statistics(
    window_store: WindowResultStore, window_index: int
) -> tuple[NDArray[np.intp], NDArray[np.intp], BuildingStatistics]:
    window_result = window_store[window_index]
    return window_result.footprints, window_result.views, window_result.tally


def _load_footprint_batch(geometries_wkb: NDArray[np.object_], *batch_fields: Any) -> BuildingBatch:
    geometries, projected_geometries = shapely.from_wkb(geometries_wkb)
    return BuildingBatch(geometries, projected_geometries, *batch_fields)


type Buildings = DetectedBuildings | FootprintBuildings
