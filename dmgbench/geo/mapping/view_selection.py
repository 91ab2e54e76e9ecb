"""Selects each building's view: the first in which it is clear, or else the first in which most of it is visible."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from dmgbench.core.occlusion_reason import OcclusionReason
from dmgbench.geo.mapping.buildings import Buildings
from dmgbench.geo.mapping.window_store import WindowResult

MIN_CLEAR_FRACTION = 0.9
MAX_NODATA_FRACTION = 0.02  # fraction of a window; co-registration leaves less nodata than this along a scene's edge

type BuildingFlags = NDArray[np.bool_]


class ViewSelector:
    """Tracks the best view of each building.

    Call `add_result` with each window's first result. Then, for each view in order, add its remaining results and call
    `evaluate_view`.

    Attributes:
        selected_views: Selected view index of each building.
        building_ids: IDs of the buildings in each window.
        written_building_ids: IDs of the buildings with a pixel in each window's write bounds.
        first_view: Index of the view on which each window was first processed.
        windows_with_nodata: Indices of the windows that no post scene has covered yet.
    """

    def __init__(self, buildings: Buildings) -> None:
        self._buildings, building_count = buildings, buildings.id_count
        self.selected_views = np.zeros(building_count, np.intp)
        self.building_ids: dict[int, NDArray[np.intp]] = {}
        self.written_building_ids: dict[int, NDArray[np.intp]] = {}
        self.first_view: dict[int, int] = {}
        self.windows_with_nodata: set[int] = set()
        # Pixel counts per building. A window contributes nothing to a view on which it was not processed.
        self._area_px, self._overlap_px, self._clear_px, self._imaged_px = np.zeros((4, building_count), np.intp)
        self._pixel_counts_by_view: dict[int, NDArray[np.intp]] = defaultdict(
            lambda: np.zeros((3, building_count), np.intp)
        )
        self._pre_occluded_px = np.zeros(building_count, np.intp)
        self._has_paired_view = np.zeros(building_count, bool)  # classifiable with the pre scene

    def add_result(self, window_result: WindowResult, post_only: bool) -> None:
        """Accumulate the per-building pixel counts of a window result.

        Args:
            window_result: Result of one window on one view.
            post_only: Whether that view has no pre scene.
        """
        building_ids, visibility_counts, area_px = (
            self._buildings.get_building_ids(window_result.index),
            window_result.tally.visibility,
            window_result.tally.area_px,
        )
        overlap_px = area_px - visibility_counts[:, OcclusionReason.OUTSIDE]
        pre_occluded_px = np.zeros_like(area_px)
        if window_result.index not in self.building_ids:
            (
                self.building_ids[window_result.index],
                self.first_view[window_result.index],
                self.selected_views[building_ids],
            ) = (
                building_ids,
                window_result.view,
                window_result.view,
            )
            self.written_building_ids[window_result.index] = building_ids[area_px > 0]
            self.windows_with_nodata.add(window_result.index)
            np.add.at(self._area_px, building_ids, area_px)
            np.add.at(self._overlap_px, building_ids, overlap_px)
            np.add.at(self._pre_occluded_px, building_ids, overlap_px * post_only)
        if not _has_post_nodata(window_result):
            self.windows_with_nodata.discard(window_result.index)
        if (pre_occlusion_mask := window_result.pre_occlusion_mask) is not None:
            instances = window_result.runs.to_instances(pre_occlusion_mask.shape, len(building_ids))
            pre_occluded_px = instances.sum_values(instances.get_pixel_values(pre_occlusion_mask) > 0).astype(np.intp)
        window_counts = (
            visibility_counts[:, 0],
            overlap_px - visibility_counts[:, OcclusionReason.NO_DATA],
            pre_occluded_px,
        )
        for total_counts, pixel_counts in zip(
            self._pixel_counts_by_view[window_result.view], window_counts, strict=True
        ):
            np.add.at(total_counts, building_ids, pixel_counts)

    def find_buildings_needing_view(self, post_only: bool) -> BuildingFlags:
        """Find the buildings whose visibility another view could increase.

        Args:
            post_only: Whether the candidate view has no pre scene.

        Returns:
            A flag for each building ID.
        """
        pre_occluded_px = np.max(
            [self._pre_occluded_px, *(pixel_counts[2] for pixel_counts in self._pixel_counts_by_view.values())], 0
        )
        pre_visible_px = self._overlap_px - pre_occluded_px
        if post_only:
            lacks_pre = ~self._has_paired_view & ~self._is_majority(pre_visible_px)
            return (
                lacks_pre
                & self._is_majority(self._overlap_px)
                & (self._clear_px < MIN_CLEAR_FRACTION * self._overlap_px)
            )
        return self._is_majority(pre_visible_px) & (self._clear_px < MIN_CLEAR_FRACTION * pre_visible_px)

    def evaluate_view(self, view_index: int, post_only: bool, needs_view: BuildingFlags) -> None:
        """Select a view for the buildings for which it ranks higher than their current view.

        If no view can classify a building, the view with the most imagery provides the not-assessed reason, because
        cloud is more informative than nodata.

        Args:
            view_index: View whose results have all been added.
            post_only: Whether that view has no pre scene.
            needs_view: Flags from `find_buildings_needing_view`. Only these buildings can change their view.
        """
        if view_index not in self._pixel_counts_by_view:
            return
        clear_px, imaged_px, pre_occluded_px = self._pixel_counts_by_view[view_index]
        is_classifiable = self._is_majority(clear_px)
        is_clear = is_classifiable & (clear_px >= MIN_CLEAR_FRACTION * (self._overlap_px - pre_occluded_px))
        is_selected = needs_view & (
            is_clear | ~self._is_majority(self._clear_px) & (is_classifiable | (imaged_px > self._imaged_px))
        )
        self.selected_views[is_selected], self._clear_px[is_selected], self._imaged_px[is_selected] = (
            view_index,
            clear_px[is_selected],
            imaged_px[is_selected],
        )
        self._has_paired_view |= is_selected & is_classifiable & (not post_only)

    def _is_majority(self, pixel_counts: NDArray[np.intp]) -> BuildingFlags:
        return 2 * pixel_counts > self._area_px


def _has_post_nodata(window_result: WindowResult) -> bool:
    if (occlusion_mask := window_result.occlusion_mask) is None:
        return False
    is_nodata, pre_occlusion_mask = occlusion_mask == OcclusionReason.NO_DATA, window_result.pre_occlusion_mask
    return bool(
        np.mean(is_nodata if pre_occlusion_mask is None else is_nodata & (pre_occlusion_mask == 0))
        > MAX_NODATA_FRACTION
    )
