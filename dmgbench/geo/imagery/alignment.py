"""Co-registers the post scene to the pre scene."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace

from dmgbench.geo.grid import Area
from dmgbench.geo.imagery.scenes import Scene
from dmgbench.results.scene import SceneOffset
from dmgbench.validation.alignment import (
    PixelOffset,
    crop_to_overlap,
)
from dmgbench.validation.coregistration import find_offset_consensus
from dmgbench.validation.occlusion import PairOcclusion, analyze_pair_occlusion


@dataclass(frozen=True)
class Alignment:
    """The result of co-registering a post scene."""

    post: Scene  # the post scene with the offset applied
    offset: SceneOffset | None
    samples: list[PairOcclusion]  # co-registered patches
    matched: bool  # whether the patches agree on an offset


def coregister_scenes(
    pre_scene: Scene, post_scene: Scene, patches: Sequence[Area], initial_offset: PixelOffset, executor: Executor
) -> Alignment:
    """Estimate and correct the offset of the post scene.

    Args:
        pre_scene: Reference scene, which is not translated.
        post_scene: Post scene on the same grid.
        patches: Areas to correlate.
        initial_offset: Initial estimate of the offset.
        executor: Executor that reads and correlates the patches.

    Returns:
        The alignment. An offset whose spread is too large is recorded but not corrected.

    Raises:
        DmgbenchError: If a file cannot be read.
    """

    def read_sample(area: Area, translation: PixelOffset) -> PairOcclusion:
        return analyze_pair_occlusion(pre_scene.read(area), translate_scene(post_scene, translation).read(area))

    consensus = find_offset_consensus(
        read_sample, patches, (pre_scene.grid.height, pre_scene.grid.width), initial_offset, executor.map
    )
    is_matched, is_corrected = bool(consensus.patch_count), bool(consensus.correction.distance_m)
    offset_record = build_offset_record(consensus.offset, consensus.spread_m, consensus.patch_count, is_corrected)
    return Alignment(
        translate_scene(post_scene, consensus.correction),
        offset_record if is_matched or is_corrected else None,
        [crop_to_overlap(sample, consensus.residual) for sample in consensus.samples],
        is_matched,
    )


def translate_scene(scene: Scene, offset: PixelOffset) -> Scene:
    """Set the offset that a scene compensates for when it is read.

    Args:
        scene: Scene to copy. It is not modified.
        offset: Offset of the imagery relative to the grid. It replaces the scene's current offset.

    Returns:
        The translated copy.
    """
    east_m, north_m = offset.east_north_m
    return replace(scene, east_m=east_m, north_m=north_m)


def build_offset_record(offset: PixelOffset, spread_m: float, patch_count: int, is_corrected: bool) -> SceneOffset:
    """Build the offset record of scene.json.

    Args:
        offset: Offset of the post scene.
        spread_m: Median distance of the patch offsets from `offset`.
        patch_count: Number of patches that agree on `offset`.
        is_corrected: Whether the offset was applied.

    Returns:
        The record, in meters.
    """
    east_m, north_m = offset.east_north_m
    return SceneOffset(
        east_m=east_m, north_m=north_m, spread_m=round(spread_m, 2), patches=patch_count, corrected=is_corrected
    )
