"""Loading and postprocessing of one scene window. Both steps run on threads or on cluster workers."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import shapely
from numpy.typing import NDArray

from dmgbench.core.buildings import BuildingStatistics, label_buildings, remove_small_components
from dmgbench.core.damage_classes import Image, Mask
from dmgbench.core.instances import Instances
from dmgbench.core.lazy_post_image import LazyPostImage
from dmgbench.core.polygonization import PixelRuns, polygonize_instances
from dmgbench.core.prediction import Prediction
from dmgbench.core.windows import GRID_PX, Window
from dmgbench.geo.grid import Area, Geometries, Grid, get_area_shape
from dmgbench.geo.imagery.pairs import ScenePair
from dmgbench.geo.mapping.image_tiles import build_window_previews, compute_preview_factor, encode_window_tiles
from dmgbench.geo.mapping.unmatched_buildings import find_buildings_without_footprint
from dmgbench.geo.mapping.window_occlusion import compute_window_occlusion, is_black_image
from dmgbench.geo.mapping.window_store import WindowResult, encode_occlusion_mask
from dmgbench.geo.vectors.scanlines import compute_footprint_pixels, convert_to_pixel_coordinates
from dmgbench.validation.occlusion import select_if_post_required

SEAM_MARGIN_PX = 16  # a small component this close to a seam may be part of a building in the next window


@dataclass(frozen=True)
class WindowRequest:
    """The parameters for processing one window on one view.

    Attributes:
        index: Window index in the plan.
        view_index: Index into `SceneViews.candidates`.
        window: Window bounds on the grid.
        overlap_wkb: Overlap of the scenes within the write bounds.
        footprint_indices: Indices of the footprints that intersect the read bounds.
        footprint_geometries: Those footprints in the grid's CRS. None if the model localizes the buildings.
        known_buildings: Pixel runs and count of the buildings that another view has defined, or None.
    """

    index: int
    view_index: int
    window: Window
    overlap_wkb: bytes
    footprint_indices: NDArray[np.intp]
    footprint_geometries: Geometries | None = None
    known_buildings: tuple[PixelRuns, int] | None = None

    @property
    def has_input_buildings(self) -> bool:
        """Whether footprints or another view define the buildings, rather than the model's prediction."""
        return self.known_buildings is not None or self.footprint_geometries is not None


def load_window(pair: ScenePair, request: WindowRequest) -> tuple[Image, Image | LazyPostImage]:
    """Read the pre image of a window, and defer reading the post image.

    Args:
        pair: Scenes to read. Without a pre scene, the pre image is zero-filled.
        request: Window bounds and input buildings.

    Returns:
        The pre image and the lazy post image. If the pre scene is nodata within the window, there are no buildings to
        detect, and both are small placeholder images.

    Raises:
        DmgbenchError: If a file cannot be read.
    """
    read_bounds = request.window.read_bounds
    pre_image = pair.pre.read(read_bounds) if pair.pre else np.zeros((*get_area_shape(read_bounds), 3), np.uint8)
    if pair.pre and is_black_image(pre_image):
        return (np.zeros((GRID_PX, GRID_PX, 3), np.uint8),) * 2
    return pre_image, LazyPostImage(
        partial(pair.post.read, read_bounds), partial(_build_classification_mask, pair.grid, request, pre_image)
    )


def build_window_result(
    pair: ScenePair,
    request: WindowRequest,
    pre_image: Image,
    post_image: Image | None,
    prediction: Prediction,
    detected_masks: tuple[Mask, Mask] | None,
) -> WindowResult:
    """Reduce a window's prediction to the data that the scene outputs need.

    Args:
        pair: Scenes from which the images were read.
        request: The processed window.
        pre_image: Pre image from `load_window`.
        post_image: Post image, or None if it was not read.
        prediction: Model output for the read bounds.
        detected_masks: The occlusion masks that validation found in `pre_image` and `post_image`, or None if
            it did not run.

    Returns:
        The building pixels and statistics, occlusion masks, previews and tiles within the write bounds.
    """
    grid, window = pair.grid, request.window
    occlusion_mask, pre_occlusion_mask = compute_window_occlusion(
        pair, window, shapely.from_wkb(request.overlap_wkb), pre_image, post_image, detected_masks
    )
    images = [pre_image] if post_image is None else [pre_image, post_image]
    if pair.pre and is_black_image(pre_image):
        images, prediction = [], Prediction(*np.zeros((2, *get_area_shape(window.read_bounds)), np.uint8))
    polygons_wkb: list[bytes] = []
    edge_labels: list[np.ndarray] = []
    unmatched_buildings = None
    if request.known_buildings:
        instances, building_mask = (
            request.known_buildings[0].to_instances(occlusion_mask.shape, request.known_buildings[1]),
            rasterize_request_buildings(grid, request),
        )
    elif request.footprint_geometries is None:
        instances, polygons_wkb, edge_labels = _extract_detected_buildings(grid, window, prediction)
        building_mask = prediction.buildings
    else:
        instances = compute_footprint_pixels(
            convert_to_pixel_coordinates(request.footprint_geometries, grid, window.write_bounds), occlusion_mask.shape
        )
        building_mask = rasterize_request_buildings(grid, request)
        unmatched_buildings = (
            find_buildings_without_footprint(grid, window, prediction, building_mask, occlusion_mask)
            if pair.pre
            else None
        )
    downscale_factor = compute_preview_factor(grid)
    return WindowResult(
        index=request.index,
        view=request.view_index,
        runs=PixelRuns.from_instances(instances),
        tally=BuildingStatistics.from_prediction(
            instances, replace(window.crop_prediction(prediction), hidden=occlusion_mask)
        ),
        hidden_png=encode_occlusion_mask(occlusion_mask),
        pre_hidden_png=encode_occlusion_mask(pre_occlusion_mask),
        views=np.full(instances.count, request.view_index),
        footprints=request.footprint_indices,
        outlines_wkb=polygons_wkb,
        edges=edge_labels,
        without_footprint=unmatched_buildings,
        previews=build_window_previews(window, images, downscale_factor),
        tiles=encode_window_tiles(window, pre_image, images[1], building_mask | prediction.buildings)
        if images[1:] and downscale_factor > 1
        else [],
        post_unread=post_image is None,
    )


def _build_classification_mask(
    grid: Grid, request: WindowRequest, pre_image: Image, localization: Prediction
) -> Mask | None:
    if request.known_buildings:
        return rasterize_request_buildings(grid, request)
    if request.footprint_geometries is not None:  # buildings without footprints are classified whole, margin included
        return select_if_post_required(
            pre_image, remove_small_components(localization) | rasterize_request_buildings(grid, request)
        )
    required_mask = np.zeros_like(localization.buildings)
    write_area = request.window.relative_write_bounds
    interior_area = tuple(slice(span.start + SEAM_MARGIN_PX, max(span.stop - SEAM_MARGIN_PX, 0)) for span in write_area)
    required_mask[write_area] = localization.buildings[write_area]
    required_mask[interior_area] = remove_small_components(localization)[interior_area]
    return select_if_post_required(pre_image, required_mask)


def rasterize_request_buildings(grid: Grid, request: WindowRequest) -> Mask:
    """Rasterize the known buildings of a request or, if it has none, its footprints.

    Args:
        grid: Common pixel grid of the pre and post scenes.
        request: A request for which `has_input_buildings` is true.

    Returns:
        A binary mask of the read bounds.
    """
    window = request.window
    if request.known_buildings:
        runs, building_count = request.known_buildings
        building_mask = np.zeros(get_area_shape(window.read_bounds), np.uint8)
        building_mask[window.relative_write_bounds] = runs.to_instances(
            get_area_shape(window.write_bounds), building_count
        ).to_mask()
        return building_mask
    assert request.footprint_geometries is not None
    return compute_footprint_pixels(
        convert_to_pixel_coordinates(request.footprint_geometries, grid, window.read_bounds),
        get_area_shape(window.read_bounds),
    ).to_mask()


def _extract_detected_buildings(
    grid: Grid, window: Window, prediction: Prediction
) -> tuple[Instances, list[bytes], list[np.ndarray]]:
    """Return the detected instances within the write bounds, their WKB polygons, and the four edge arrays."""
    component_labels, write_area = label_buildings(prediction), window.relative_write_bounds
    instances = Instances.from_labels(component_labels[write_area])
    origin = (window.write_bounds[1].start, window.write_bounds[0].start)
    polygons = shapely.transform(polygonize_instances(instances), lambda xy: grid.to_map_coordinates(xy + origin))
    return instances, shapely.to_wkb(polygons).tolist(), _compute_edge_labels(component_labels, write_area, instances)


def _compute_edge_labels(
    component_labels: NDArray[np.int32], write_area: Area, instances: Instances
) -> list[np.ndarray]:
    """Label the edge pixels whose building may continue across the seam: no other building is adjacent outside."""
    edge_labels = []
    for label_lines, span, axis in (
        (component_labels[:, write_area[1]], write_area[0], 0),
        (component_labels[write_area[0]].T, write_area[1], 1),
    ):
        for edge_index, outer_index in (
            (span.start, max(span.start - 1, 0)),
            (span.stop - 1, min(span.stop, len(label_lines) - 1)),
        ):
            edge_positions = np.flatnonzero(
                (label_lines[edge_index] > 0)
                & ((label_lines[outer_index] == label_lines[edge_index]) | (label_lines[outer_index] == 0))
            )
            row, column = (
                (edge_positions, edge_index - span.start) if axis else (edge_index - span.start, edge_positions)
            )
            edge_labels.append(np.zeros(label_lines.shape[1], np.int32))
            edge_labels[-1][edge_positions] = (
                1 + instances.ids[np.searchsorted(instances.pixels, row * instances.shape[1] + column)]
            )
    return edge_labels
