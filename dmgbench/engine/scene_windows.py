"""Scene inference, one window and view at a time. Each window is saved, so that an interrupted run can resume."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from pathlib import Path

import msgspec
import numpy as np
import shapely
from numpy.typing import NDArray

from dmgbench.core.progress import Progress
from dmgbench.core.windows import Window
from dmgbench.engine.executor import Executor
from dmgbench.geo.grid import Area, count_pixels
from dmgbench.geo.imagery.pairs import ScenePair
from dmgbench.geo.imagery.views import SceneViews
from dmgbench.geo.mapping.buildings import Buildings, DetectedBuildings, FootprintBuildings
from dmgbench.geo.mapping.view_merge import merge_views
from dmgbench.geo.mapping.view_selection import ViewSelector
from dmgbench.geo.mapping.window_plan import SAMPLE_WEIGHT, WindowPlan, plan_scene_windows, restrict_plan_to_footprints
from dmgbench.geo.mapping.window_processing import WindowRequest
from dmgbench.geo.mapping.window_store import WindowResult, WindowResultStore
from dmgbench.geo.vectors.features import ProjectedFeatures
from dmgbench.inference.policy import SCENE_WINDOW_POLICY, ValidationPolicy
from dmgbench.inference.scene_window import predict_window
from dmgbench.models.predictor import Predictor
from dmgbench.models.two_stage_model import TwoStageModel

MAX_WINDOW_PX = 1664  # larger windows have less overlap, but the default model then uses nearly 2 GB on a CPU


@dataclass(frozen=True)
class MappedScene:
    """The result of `map_scene`.

    Attributes:
        plan: The scene's window layout, and the windows selected for inference.
        saved_windows: The results of the windows that the plan selects.
        resumed_window_count: The number of those windows that an earlier invocation had completed.
        buildings: The buildings of the whole scene.
        unmatched_detections: The detected buildings that have no footprint, as in `WindowResult.without_footprint`.
            Rows from sampled windows are repeated by their sampling weight. None without footprints or a pre scene.
    """

    plan: WindowPlan
    saved_windows: WindowResultStore
    resumed_window_count: int
    buildings: Buildings
    unmatched_detections: NDArray[np.float64] | None


def map_scene(
    executor: Executor,
    views: SceneViews,
    footprints: ProjectedFeatures | None,
    work_directory: Path,
    progress: Progress,
) -> MappedScene:
    """Run a model over a scene and assemble its buildings.

    Args:
        executor: The executor of the model to run.
        views: The scene's views, in order of preference.
        footprints: The footprints to classify, or None to use the buildings that the model detects.
        work_directory: The directory for window results. Existing results are reused.
        progress: Receives the completed and total window counts of each pass.

    Returns:
        The window results and the buildings.

    Raises:
        DmgbenchError: If the imagery cannot be read, or a window result cannot be written.
    """
    mapper = _SceneMapper(executor, views, footprints, work_directory, progress)
    plan = mapper.plan
    first_pass_store = WindowResultStore(work_directory / "first", plan.selected_indices)
    resumed_window_count = sum(window_index in first_pass_store for window_index in plan.selected_indices)
    mapper.run_on_first_views(
        {window_index: plan.windows[window_index] for window_index in plan.selected_indices},
        first_pass_store,
        "windows",
    )
    window_store, buildings = mapper.select_views(first_pass_store)
    return MappedScene(
        plan, window_store, resumed_window_count, buildings, mapper.collect_unmatched_detections(first_pass_store)
    )


class _SceneMapper:
    def __init__(
        self,
        executor: Executor,
        views: SceneViews,
        footprints: ProjectedFeatures | None,
        work_directory: Path,
        progress: Progress,
    ) -> None:
        model = executor.model
        self.executor, self.views, self.footprints, self.work_directory, self.progress = (
            executor,
            views,
            footprints,
            work_directory,
            progress,
        )
        grid, geometries = views.grid, footprints.geometries if footprints else None
        self._policy = msgspec.structs.replace(SCENE_WINDOW_POLICY, validate_regions=not views.options.force)
        self._tree = None if geometries is None else shapely.STRtree(geometries)
        self.plan = plan_scene_windows(
            grid, views.overlap, min(model.window, MAX_WINDOW_PX), views.has_imagery, geometries
        )
        if geometries is not None and (model.spec is None or model.spec.skip):
            receptive_radius_px = (
                model.receptive_radius_px if isinstance(model, TwoStageModel) and model.skips_empty_regions else None
            )
            self.plan = restrict_plan_to_footprints(self.plan, grid, views.overlap, geometries, receptive_radius_px)

    def run_on_first_views(
        self, windows: Mapping[int, Window], window_store: WindowResultStore, progress_title: str
    ) -> None:
        """Run each window on the first valid view that intersects it. That view defines the window's buildings.

        Args:
            windows: The windows to run, by index.
            window_store: The store for the results. Windows that it already contains are skipped.
            progress_title: Task title for the progress callback.
        """
        requests_by_view: dict[int, list[WindowRequest]] = {}
        for window_index, window in windows.items():
            view_index = self.views.find_first_covering_view(window.read_bounds)
            requests_by_view.setdefault(view_index, []).append(self._build_request(window_index, view_index, window))
        self._run_requests(
            [request for view_index in sorted(requests_by_view) for request in requests_by_view[view_index]],
            window_store,
            progress_title,
        )

    def select_views(self, first_pass_store: WindowResultStore) -> tuple[WindowResultStore, Buildings]:
        """Run additional views where buildings are still occluded, and select one view for each building.

        Args:
            first_pass_store: The results of `run_on_first_views`.

        Returns:
            The merged window results and their buildings.
        """
        views, buildings = self.views.candidates, self._assemble_buildings(first_pass_store)
        if len(views) == 1:
            return first_pass_store, buildings
        view_selector, additional_stores = ViewSelector(buildings), []
        for window_result in first_pass_store:
            view_selector.add_result(window_result, views[window_result.view].post_only)
        for view_index, view in enumerate(views):
            is_required = view_selector.find_buildings_needing_view(view.post_only)
            if window_indices := self._select_windows_for_view(view_index, view_selector, is_required):
                additional_stores.append(self._run_additional_view(view_index, window_indices, first_pass_store))
                for window_result in additional_stores[-1]:
                    view_selector.add_result(window_result, view.post_only)
            view_selector.evaluate_view(view_index, view.post_only, is_required)
        if not additional_stores and len(set(view_selector.first_view.values())) == 1:
            return first_pass_store, buildings
        merged_store = WindowResultStore(self.work_directory / "merged", first_pass_store.indices)
        post_only_flags = [view.post_only for view in views]
        merge_tasks = (
            (
                window_index,
                self.plan.windows[window_index].write_bounds,
                view_selector.selected_views[view_selector.building_ids[window_index]],
            )
            for window_index in first_pass_store.indices
        )
        list(
            self.executor.map(
                partial(_merge_window, [first_pass_store, *additional_stores], merged_store, post_only_flags),
                merge_tasks,
            )
        )
        return merged_store, self._assemble_buildings(merged_store)

    def collect_unmatched_detections(self, first_pass_store: WindowResultStore) -> NDArray[np.float64] | None:
        """Collect the detected buildings that have no footprint, sampling the regions that the plan skips.

        Args:
            first_pass_store: The results of `run_on_first_views`.

        Returns:
            The value of `MappedScene.unmatched_detections`.
        """
        if self.footprints is None or self.views.pre is None:
            return None
        plan, pre_scene = self.plan, self.views.pre
        windows = {
            window_index: window
            for window_index, window in plan.sample_windows.items()
            if pre_scene.has_imagery(window.write_bounds)
        }
        sample_store = WindowResultStore(self.work_directory / "sample", list(windows))
        self.run_on_first_views(windows, sample_store, "sample")
        detections = [
            np.zeros((0, 3)),
            *(
                window_result.without_footprint
                for window_result in first_pass_store
                if window_result.without_footprint is not None
            ),
        ]
        for window_result in sample_store:
            if (detection_rows := window_result.without_footprint) is not None:
                counted_region = (
                    self.views.grid.get_area_polygon(plan.windows[window_result.index].write_bounds)
                    if window_result.index in first_pass_store
                    else None
                )
                detections.append(
                    detection_rows[~shapely.intersects_xy(counted_region, *detection_rows[:, :2].T)].repeat(
                        SAMPLE_WEIGHT, 0
                    )
                )
        return np.concatenate(detections)

    def _select_windows_for_view(
        self, view_index: int, view_selector: ViewSelector, is_required: NDArray[np.bool_]
    ) -> list[int]:
        """Select the windows that need this view: for a building, or to fill nodata so that acquisitions mosaic."""
        view = self.views.candidates[view_index]
        fills_nodata = not view.reverse_file_order and not (view.post_only and self.views.pre)
        window_indices = [
            window_index
            for window_index, building_ids in view_selector.written_building_ids.items()
            if view_selector.first_view[window_index] < view_index
            and (
                is_required[building_ids].any() or (fills_nodata and window_index in view_selector.windows_with_nodata)
            )
            and self.views.may_cover_area(view, self.plan.windows[window_index].read_bounds)
        ]
        return window_indices if window_indices and self.views.open_view(view) else []

    def _run_additional_view(
        self, view_index: int, window_indices: list[int], first_pass_store: WindowResultStore
    ) -> WindowResultStore:
        window_store = WindowResultStore(self.work_directory / f"view-{view_index}", window_indices)
        requests = [
            replace(
                self._build_request(window_index, view_index, self.plan.windows[window_index]),
                known_buildings=first_pass_store[window_index].known_buildings,
            )
            for window_index in window_indices
        ]
        view = self.views.candidates[view_index]
        self._run_requests(requests, window_store, self.views.names[view.post_index] + " (post-only)" * view.post_only)
        return window_store

    def _run_requests(
        self, requests: list[WindowRequest], window_store: WindowResultStore, progress_title: str
    ) -> None:
        pending_requests = [request for request in requests if request.index not in window_store]
        completed_count = len(requests) - len(pending_requests)
        if requests:
            self.progress(progress_title, completed_count, len(requests))
        for view_index, request_group in groupby(pending_requests, lambda request: request.view_index):
            pair = self.views.open_view(self.views.candidates[view_index])
            assert pair
            view_requests = list(request_group)
            pixel_count = sum(count_pixels(request.window.read_bounds) for request in view_requests)
            process_window = partial(
                _process_window,
                pair,
                self._policy,
                self._select_worker_store(window_store, pixel_count, len(view_requests)),
            )
            for window_result in self.executor.run(
                process_window, view_requests, pixel_count=pixel_count, with_features=True
            ):
                if window_result:
                    window_store.save(window_result)
                completed_count += 1
                self.progress(progress_title, completed_count, len(requests))

    def _select_worker_store(
        self, window_store: WindowResultStore, pixel_count: int, window_count: int
    ) -> WindowResultStore | None:
        """Return the store if local worker processes run the windows, so that no result needs to be pickled."""
        if self.executor.is_remote:
            return None
        self.executor.start_workers(pixel_count, window_count)
        return window_store if self.executor.worker_count else None

    def _build_request(self, window_index: int, view_index: int, window: Window) -> WindowRequest:
        grid = self.views.grid
        overlap_wkb = (self.views.overlap & grid.get_area_polygon(window.write_bounds)).wkb
        if self._tree is None:
            return WindowRequest(window_index, view_index, window, overlap_wkb, np.zeros(0, np.intp))
        footprint_indices = np.sort(self._tree.query(grid.get_area_polygon(window.read_bounds)))
        return WindowRequest(
            window_index, view_index, window, overlap_wkb, footprint_indices, self._tree.geometries[footprint_indices]
        )

    def _assemble_buildings(self, window_store: WindowResultStore) -> Buildings:
        if self.footprints is None:
            return DetectedBuildings(window_store, self.plan.windows, self.views.grid.crs, self.executor.map)
        return FootprintBuildings(
            window_store, self.footprints.features, self.footprints.geometries, self.views.overlap, self.executor.map
        )


def _merge_window(
    window_stores: list[WindowResultStore],
    merged_store: WindowResultStore,
    post_only_flags: list[bool],
    merge_task: tuple[int, Area, NDArray[np.intp]],
) -> None:
    window_index, write_bounds, selected_views = merge_task
    window_results = [window_store[window_index] for window_store in window_stores if window_index in window_store]
    merged_store.save(
        merge_views(
            window_results,
            [post_only_flags[window_result.view] for window_result in window_results],
            selected_views,
            write_bounds,
        )
    )


def _process_window(
    pair: ScenePair,
    policy: ValidationPolicy,
    window_store: WindowResultStore | None,
    request: WindowRequest,
    predictor: Predictor,
) -> WindowResult | None:
    """Process one window, and save its result in `window_store` or, if that is None, return it."""
    window_result = predict_window(predictor, pair, request, policy)
    if window_store is None:
        return window_result
    window_store.save(window_result)
    return None
