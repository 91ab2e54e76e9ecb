"""Prepares a scene pair for inference: contrast stretch, co-registration and validation."""

import filecmp
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely

from dmgbench.data.urls import Location
from dmgbench.geo.grid import Area, Geometries, Grid
from dmgbench.geo.imagery.alignment import coregister_scenes, translate_scene
from dmgbench.geo.imagery.footprint_alignment import align_to_footprints
from dmgbench.geo.imagery.patches import fit_scene_stretches, sample_patches
from dmgbench.geo.imagery.scenes import Scene
from dmgbench.results.scene import SceneOffset
from dmgbench.results.validation_findings import ValidationFinding
from dmgbench.validation.alignment import ZERO_OFFSET, PixelOffset
from dmgbench.validation.coregistration import PATCH_PX
from dmgbench.validation.findings import ValidationInput, validate_image_quality, validate_samples
from dmgbench.validation.mosaics import are_distinct_acquisitions
from dmgbench.validation.occlusion import analyze_pair_occlusion
from dmgbench.validation.swap_detection import PredictFunction

SWAP_PROBE_COUNT = 12


@dataclass(frozen=True)
class ScenePair:
    """A post scene that is ready for inference, and its pre scene."""

    pre: Scene | None  # if None, the model receives a zero-filled pre image
    post: Scene
    offset: SceneOffset | None  # None if the offset could not be measured
    findings: list[ValidationFinding]  # validation findings that would make the map wrong
    has_distinct_acquisitions: bool = False  # if true, a region that is identical on both dates is stale imagery

    @property
    def grid(self) -> Grid:
        return self.post.grid


def prepare_pair(
    pre_scene: Scene,
    post_scene: Scene,
    sample_region: shapely.Geometry,
    predict: PredictFunction,
    initial_offset: PixelOffset = ZERO_OFFSET,
) -> ScenePair:
    """Fit each scene's stretch, co-register the post scene to the pre scene, and validate the pair.

    Args:
        pre_scene: Pre-disaster scene, which is the co-registration reference.
        post_scene: Post scene on the same grid.
        sample_region: Region to sample, in map coordinates.
        predict: Prediction function for the swap check.
        initial_offset: Initial estimate of the post scene's offset.

    Returns:
        The prepared pair with its validation findings.

    Raises:
        NoImageryError: If a scene requires a stretch and the sampled area contains only nodata.
        DmgbenchError: If a file cannot be read.
    """
    with ThreadPoolExecutor(2) as executor:
        patches = sample_patches([pre_scene, translate_scene(post_scene, initial_offset)], sample_region, executor)
        pre_scene, post_scene = fit_scene_stretches([pre_scene, post_scene], patches)
        alignment = coregister_scenes(pre_scene, post_scene, patches, initial_offset, executor)
        if not alignment.matched and min(pre_scene.grid.height, pre_scene.grid.width) < PATCH_PX:
            centered_alignment = coregister_scenes(
                pre_scene, post_scene, [_get_centered_patch(pre_scene.grid)], initial_offset, executor
            )
            alignment = centered_alignment if centered_alignment.matched else alignment
    resolutions_m = pre_scene.metres_per_pixel, post_scene.metres_per_pixel
    validation_input = ValidationInput(
        (pre_scene.name, post_scene.name), alignment.samples, alignment.matched, resolutions_m
    )
    findings = validate_distinct_files(pre_scene, post_scene) or validate_samples(
        validation_input, predict, SWAP_PROBE_COUNT
    )
    has_distinct_acquisitions = are_distinct_acquisitions(
        [(pre_sample.image, post_sample.image) for pre_sample, post_sample in alignment.samples]
    )
    return ScenePair(pre_scene, alignment.post, alignment.offset, findings, has_distinct_acquisitions)


def _get_centered_patch(grid: Grid) -> Area:
    """Return a full-size patch, which may exceed the grid. A smaller area is insufficient for co-registration."""
    rows, columns = (
        slice((side_px - PATCH_PX) // 2, (side_px + PATCH_PX) // 2) for side_px in (grid.height, grid.width)
    )
    return rows, columns


def prepare_post_only_pair(
    post_scene: Scene,
    footprints: Geometries,
    sample_region: shapely.Geometry,
    predict: PredictFunction,
    initial_offset: PixelOffset = ZERO_OFFSET,
) -> ScenePair:
    """Fit the stretch of a post scene without a pre scene, validate it, and co-register it to the footprints.

    Args:
        post_scene: Post-disaster scene, before stretching and translation.
        footprints: Footprints in the grid's CRS.
        sample_region: Region to sample, in map coordinates.
        predict: Prediction function that localizes buildings in the post scene.
        initial_offset: Initial estimate of the post scene's offset.

    Returns:
        A pair whose `pre` is None, with its validation findings.

    Raises:
        NoImageryError: If the scene requires a stretch and the sampled area contains only nodata.
        DmgbenchError: If a file cannot be read.
    """
    post_scene = translate_scene(post_scene, initial_offset)
    with ThreadPoolExecutor(2) as executor:
        patches = sample_patches([post_scene], sample_region, executor)
        [post_scene] = fit_scene_stretches([post_scene], patches)
        samples = [
            analyze_pair_occlusion(np.zeros_like(image), image) for image in executor.map(post_scene.read, patches)
        ]
    validation_input = ValidationInput(
        ("", post_scene.name), samples, is_registered=True, metres_per_pixel=(0, post_scene.metres_per_pixel)
    )
    if findings := [finding for finding in validate_image_quality(validation_input) if finding.side == "post"]:
        return ScenePair(None, post_scene, None, findings)
    return ScenePair(None, *align_to_footprints(post_scene, footprints, predict, initial_offset))


def validate_distinct_files(pre_scene: Scene, post_scene: Scene) -> list[ValidationFinding]:
    """Check that no post file is also a pre file, or a copy of one. Patch sampling can miss a single file.

    Args:
        pre_scene: Scene whose files are the reference for the comparison.
        post_scene: Scene whose files are tested for duplicates.

    Returns:
        A finding for the first duplicate file, or an empty list.
    """
    pre_file_by_bounds = {
        boundary.bounds: file
        for file, boundary in zip(pre_scene.files, pre_scene.file_boundaries.geometries, strict=True)
    }
    pre_locations = {file.location for file in pre_scene.files}
    for file, boundary in zip(post_scene.files, post_scene.file_boundaries.geometries, strict=True):
        pre_file = pre_file_by_bounds.get(boundary.bounds)
        if file.location in pre_locations:
            cause = f"{file.location} is part of both {pre_scene.name} and {post_scene.name}"
        elif (
            pre_file and _has_same_content(pre_file.location, file.location) and not _is_blank_tile(pre_scene, boundary)
        ):
            cause = f"{file.location} is a copy of {pre_file.location}"
        else:
            continue
        hint = "Keep the imagery of each date in a separate directory."
        return [ValidationFinding("same-pixels", f"{cause}, so nothing there can have changed.", hint)]
    return []


def _has_same_content(first_location: Location, second_location: Location) -> bool:
    return (
        isinstance(first_location, Path)
        and isinstance(second_location, Path)
        and filecmp.cmp(first_location, second_location, shallow=False)
    )


def _is_blank_tile(scene: Scene, boundary: shapely.Geometry) -> bool:
    """Return whether the center of a file is uniform. Tiled products have empty tiles that are equal on all dates."""
    centroid = (boundary & scene.grid.bounding_box).centroid
    column, row = scene.grid.to_pixel_coordinates(shapely.get_coordinates(centroid))[0].astype(int).tolist()
    return not scene.read(np.s_[row - 16 : row + 16, column - 16 : column + 16]).std((0, 1)).any()
