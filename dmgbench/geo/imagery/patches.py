"""Samples square patches of a scene for contrast stretch fitting, offset estimation and validation."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial

import numpy as np
import shapely
from numpy.typing import NDArray

from dmgbench.core.damage_classes import Image
from dmgbench.core.errors import DmgbenchError
from dmgbench.core.morphology import dilate_mask
from dmgbench.core.occlusion_reason import OcclusionReason
from dmgbench.data.rasters import reduce_all_bands
from dmgbench.data.stretch import Stretch
from dmgbench.geo.grid import Area
from dmgbench.geo.imagery.scenes import Scene
from dmgbench.validation.coregistration import PATCH_COUNT, plan_patches
from dmgbench.validation.occlusion import detect_occlusion, detect_post_only_occlusion

CORNER_PX, MAX_PATCH_ATTEMPTS = 16, 200
MAX_STRETCH_ITERATIONS, CLOUD_MARGIN_PX, MIN_CLEAR_PX = 4, 48, 10_000


class NoImageryError(DmgbenchError):
    """The sampled area contains only nodata."""


def sample_patches(scenes: Sequence[Scene], overlap: shapely.Geometry, executor: Executor) -> list[Area]:
    """Sample patches that contain imagery in every scene, with a fixed seed.

    Args:
        scenes: Scenes on the same grid.
        overlap: Region to sample, in map coordinates.
        executor: Executor that reads the scenes concurrently.

    Returns:
        Up to `PATCH_COUNT` areas.

    Raises:
        DmgbenchError: If a file cannot be read.
    """
    grid = scenes[0].grid
    shapely.prepare(overlap)
    patches = []
    candidate_areas = (
        area
        for area in plan_patches(grid.height, grid.width)
        if all(scene.has_imagery(area) for scene in scenes) and overlap.intersects(grid.get_area_polygon(area))
    )
    for attempt_index, area in enumerate(candidate_areas):
        if all(executor.map(partial(_has_nonzero_pixels, area=area), scenes)):
            patches.append(area)
        # Fitting a stretch requires imagery, so that search continues past the attempt limit until it has a patch.
        needs_stretch = any(map(_needs_stretch, scenes))
        if len(patches) == PATCH_COUNT or (attempt_index >= MAX_PATCH_ATTEMPTS and (patches or not needs_stretch)):
            break
    return patches


def fit_scene_stretches(scenes: list[Scene], patches: list[Area]) -> list[Scene]:
    """Fit a contrast stretch to the cloud-free pixels of each scene that is not 8-bit.

    Cloud is several times brighter than the ground, so including it would map the ground to values near 0. The fit is
    iterative: cloud detection requires a stretch, and finds dimmer cloud only after the brightest is excluded.

    Args:
        scenes: The pre and post scenes, or the post scene alone.
        patches: Areas to fit on.

    Returns:
        The scenes in the same order, with `stretch` set where it is required.

    Raises:
        NoImageryError: If a scene requires a stretch and `patches` is empty.
    """
    unstretched_scenes = [scene for scene in scenes if _needs_stretch(scene)]
    if not unstretched_scenes:
        return scenes
    if not patches:
        scene_description = (
            f"both {unstretched_scenes[0].name} and the other scene contain"
            if len(scenes) > 1
            else f"{unstretched_scenes[0].name} contains"
        )
        raise NoImageryError(
            f"Found no area where {scene_description} imagery, only no-data. Specify an area that has imagery "
            "with --bbox."
        )
    raw_patches = [np.stack([scene.read_raw(patch, smooth=False)[0] for patch in patches]) for scene in scenes]
    valid_masks = [~reduce_all_bands(pixels == 0) for pixels in raw_patches]
    clear_mask, needs_fit_flags = np.ones_like(valid_masks[0]), list(map(_needs_stretch, scenes))
    for _ in range(MAX_STRETCH_ITERATIONS):
        scenes = [
            replace(scene, stretch=Stretch.fit(_subsample_pixels(pixels, valid_mask & clear_mask)))
            if needs_fit
            else scene
            for scene, pixels, valid_mask, needs_fit in zip(
                scenes, raw_patches, valid_masks, needs_fit_flags, strict=True
            )
        ]
        images = [map(scene.apply_stretch, pixels) for scene, pixels in zip(scenes, raw_patches, strict=True)]
        cloud_mask = (
            np.stack([_compute_dilated_cloud_mask(*patch_images) for patch_images in zip(*images, strict=True)])
            & clear_mask
        )
        clear_mask &= ~cloud_mask
        if (
            not cloud_mask.any()
            or min(np.count_nonzero(valid_mask & clear_mask) for valid_mask in valid_masks) < MIN_CLEAR_PX
        ):
            break
    return scenes


def _has_nonzero_pixels(scene: Scene, area: Area) -> bool:
    """Return whether `area` has a nonzero pixel. A corner is read first, because it lies within one file block."""
    rows, columns = (slice(span.start, min(span.start + CORNER_PX, span.stop)) for span in area)
    return any(scene.read_raw(probe_area, smooth=False)[0].any() for probe_area in ((rows, columns), area))


def _needs_stretch(scene: Scene) -> bool:
    return scene.files[0].dtype != "uint8" and not scene.stretch


def _subsample_pixels(pixels: NDArray, mask: NDArray[np.bool_]) -> NDArray:
    return pixels.reshape(-1, 3)[np.flatnonzero(mask)[::7]]


def _compute_dilated_cloud_mask(*images: Image) -> NDArray[np.bool_]:
    occlusion_mask = detect_occlusion(*images) if len(images) == 2 else detect_post_only_occlusion(images[0])
    return dilate_mask(occlusion_mask == OcclusionReason.CLOUD, CLOUD_MARGIN_PX)
