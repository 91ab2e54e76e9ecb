"""Measure the detection rate of imagery validation on simulated degradations, and its false positives on clean tiles.

python -m benchmarks.accuracy.validation XBD... [--clean-only] [--grey]
"""

import argparse
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import msgspec
import numpy as np

import dmgbench
from benchmarks.accuracy import degradations
from dmgbench.core.damage_classes import METRES_PER_PIXEL, Damage, Image, Mask
from dmgbench.core.instances import Instances
from dmgbench.core.prediction import Prediction
from dmgbench.core.stage_timer import StageTimer
from dmgbench.data.codecs import encode_png
from dmgbench.data.xbd.file_names import FileRole
from dmgbench.data.xbd.ground_truth import DAMAGE_SOURCES, read_ground_truth
from dmgbench.data.xbd.tiles import Tile, find_pairs, load_images
from dmgbench.inference.pair_prediction import predict_pair
from dmgbench.inference.policy import DIRECTORY_POLICY, SINGLE_PAIR_POLICY, ValidationPolicy
from dmgbench.inference.preprocessing import PreprocessedPair, preprocess_pair
from dmgbench.models.predictor import ModelInfo, Predictor
from dmgbench.models.reference_model import get_reference_model, localize_with_scale_model
from dmgbench.validation.alignment import PixelOffset, undo_offset
from dmgbench.validation.occlusion import detect_occlusion
from dmgbench.validation.scale import estimate_coarse_pixel_size

MIN_BUILDING_COUNT = 5  # for a tile to count in the rejection rows
MIN_TOWN_BUILDING_COUNT = 50
COARSE_PIXEL_SIZES_M = (2, 3)
SIMULATED_OFFSET = PixelOffset(80, -60)  # 50 m
POST_IMAGE_DEGRADATIONS = {
    "Radar band": degradations.simulate_radar,
    "Grey": degradations.convert_to_grayscale,
    "False-colour infrared": degradations.simulate_infrared,
    "3 m, interpolated": degradations.build_downsample_transform(3),
    "3 m, pixels repeated": degradations.build_downsample_transform(3, interpolation=0),
    "10 m": degradations.build_downsample_transform(10),
}
FULL_IMAGE_OCCLUSIONS = {
    "Night (x 0.06)": degradations.build_night_transform(0.06),
    "Smoke (80%)": degradations.build_overlay_transform(0.8, (150, 150, 150)),
    "Brown smoke (85%)": degradations.build_overlay_transform(0.85, (170, 140, 110)),
    "Grey fill": degradations.build_overlay_transform(1, (128, 128, 128)),
}
# Validation of a single pair is independent of the job's model, so a no-op model reduces the run time.
EMPTY_PREDICTOR = Predictor(
    ModelInfo("empty", "cpu", votes=False, skips_empty_regions=False, multiple=1, min_side_px=1, window=4096),
    lambda request: [Prediction(*np.zeros((2, *request.pre.shape[1:3]), np.uint8))],
    StageTimer(),
)
Row = tuple[str, int, int]  # (name, flagged count, total count)


@dataclass
class LabeledPair:
    tile: Tile
    pre: Image
    post: Image
    damage: Mask

    @classmethod
    def from_tile(cls, tile: Tile) -> "LabeledPair":
        pre_image, post_image = load_images(tile)
        is_labeled = any(role in tile.files for role in DAMAGE_SOURCES)
        damage_mask = (
            read_ground_truth(tile, (tile.first_path, pre_image.shape[:2])).damage
            if is_labeled
            else pre_image[..., 0] * 0
        )
        return cls(tile, pre_image, post_image, damage_mask)

    def count_masked_buildings(
        self, occlusion_mask: Mask | None, region_mask: np.ndarray | bool = True
    ) -> tuple[int, int]:
        """Return the number of masked buildings in `region_mask`, and the number of all buildings in it."""
        building_instances = Instances.from_mask((self.damage > 0).view(np.uint8))
        visible_mask = np.ones_like(self.damage) if occlusion_mask is None else (occlusion_mask == 0).view(np.uint8)
        is_in_region = (
            building_instances.compute_histograms(
                (np.zeros_like(self.damage, bool) | region_mask).view(np.uint8), 2
            ).argmax(1)
            == 1
        )
        return int((building_instances.compute_histograms(visible_mask, 2).argmax(1)[is_in_region] == 0).sum()), int(
            is_in_region.sum()
        )

    def count_buildings(self, min_damage: Damage) -> int:
        return Instances.from_mask((self.damage >= min_damage).view(np.uint8)).count


def run_validation(
    pre_image: Image, post_image: Image, policy: ValidationPolicy = SINGLE_PAIR_POLICY
) -> PreprocessedPair:
    predictor = EMPTY_PREDICTOR if policy.exhaustive_swap_check else Predictor.from_model(get_reference_model("cpu"))
    return predict_pair(predictor, pre_image, post_image, msgspec.structs.replace(policy, on_finding="record"))[0]


def count_rejections(
    pre_image: Image, post_image: Image, policy: ValidationPolicy = SINGLE_PAIR_POLICY
) -> tuple[int, int]:
    """Return `(1, 1)` if the pair is rejected, otherwise `(0, 1)`."""
    return bool(run_validation(pre_image, post_image, policy).findings), 1


def iter_clean_rows(labeled_pair: LabeledPair) -> Iterator[Row]:
    pair = run_validation(labeled_pair.pre, labeled_pair.post)
    for finding in pair.findings:
        print(f"{labeled_pair.tile.name}: {finding.cause}")
    is_coarse = estimate_coarse_pixel_size(labeled_pair.pre, localize_with_scale_model) is not None
    yield "Clean: pairs rejected", bool(pair.findings) or is_coarse, 1
    yield "Clean: pairs rejected for their pixel size", is_coarse, 1
    yield "Clean: pairs translated", bool(pair.offset.distance_m), 1
    yield "Clean: buildings masked", *labeled_pair.count_masked_buildings(pair.occlusion_mask)


def iter_scale_rows(labeled_pair: LabeledPair) -> Iterator[Row]:
    building_count = labeled_pair.count_buildings(Damage.NO_DAMAGE)
    for pixel_size_m in COARSE_PIXEL_SIZES_M if building_count >= MIN_BUILDING_COUNT else ():
        scale_factor = METRES_PER_PIXEL / pixel_size_m
        image = cv2.resize(labeled_pair.pre, None, fx=scale_factor, fy=scale_factor, interpolation=cv2.INTER_AREA)
        estimate_m = estimate_coarse_pixel_size(image, localize_with_scale_model)
        yield f"Both at {pixel_size_m} m: pairs rejected", estimate_m is not None, 1
        if building_count >= MIN_TOWN_BUILDING_COUNT:
            yield f"Both at {pixel_size_m} m: pairs of towns rejected", estimate_m is not None, 1
        if estimate_m is not None:
            yield f"Both at {pixel_size_m} m: estimates within 30%", abs(estimate_m / pixel_size_m - 1) <= 0.3, 1


def iter_corruption_rows(labeled_pair: LabeledPair) -> Iterator[Row]:
    if labeled_pair.count_buildings(Damage.NO_DAMAGE) >= MIN_BUILDING_COUNT:
        return
    with tempfile.TemporaryDirectory() as directory_name:
        for role in (FileRole.PRE_IMAGE, FileRole.POST_IMAGE):
            path = labeled_pair.tile.require_path(role)
            content = bytearray(path.read_bytes())
            content[len(content) // 2] ^= role == FileRole.POST_IMAGE
            Path(directory_name, path.name).write_bytes(content)
        try:
            dmgbench.infer_folder(get_reference_model("cpu"), directory_name, Path(directory_name, "out"))
            is_reported = False
        except dmgbench.DmgbenchError as error:
            is_reported = "damaged" in str(error)
    yield "Flipped bit in post, few buildings: reported", is_reported, 1


def iter_rejection_rows(labeled_pair: LabeledPair, unrelated_image: Image) -> Iterator[Row]:
    pre_image, post_image, building_count = (
        labeled_pair.pre,
        labeled_pair.post,
        labeled_pair.count_buildings(Damage.NO_DAMAGE),
    )
    if labeled_pair.count_buildings(Damage.MINOR_DAMAGE) >= max(MIN_BUILDING_COUNT, building_count / 5):
        yield "Swapped: pairs rejected", *count_rejections(post_image, pre_image)
        yield (
            "Swapped, in a directory: pairs masked",
            *count_rejections(post_image, pre_image, DIRECTORY_POLICY),
        )
    if building_count < MIN_BUILDING_COUNT:
        return
    yield (
        "Duplicate pre image, as JPEG: pairs rejected",
        *count_rejections(pre_image, degradations.apply_jpeg_compression(pre_image)),
    )
    yield "Different location: pairs rejected", *count_rejections(pre_image, unrelated_image)
    estimated_offset = preprocess_pair(pre_image, undo_offset(post_image, SIMULATED_OFFSET), SINGLE_PAIR_POLICY).offset
    yield "50 m offset: pairs co-registered", estimated_offset.compose(SIMULATED_OFFSET).distance_m <= 16, 1
    yield (
        "Both at 0.15 m: pairs rejected",
        *count_rejections(degradations.upsample_center(pre_image), degradations.upsample_center(post_image)),
    )
    for degradation_name, degrade_image in POST_IMAGE_DEGRADATIONS.items():
        yield f"{degradation_name}: pairs rejected", *count_rejections(pre_image, degrade_image(post_image))


def iter_occlusion_rows(labeled_pair: LabeledPair) -> Iterator[Row]:
    pre_image, post_image = labeled_pair.pre, labeled_pair.post
    cloud_opacity, shadow_mask = (
        degradations.compute_cloud_opacity(post_image),
        degradations.compute_center_distance(post_image) < 0.6,
    )
    margin_mask = degradations.add_white_margin(post_image * 0)[..., 0] > 0
    degraded_pairs = {
        **{
            occlusion_name: (pre_image, degrade_image(post_image), True)
            for occlusion_name, degrade_image in FULL_IMAGE_OCCLUSIONS.items()
        },
        "White margin": (
            degradations.add_white_margin(pre_image),
            degradations.add_white_margin(post_image),
            margin_mask,
        ),
        "Cloud's edge (60 to 85%)": (
            pre_image,
            degradations.add_cloud(post_image),
            (cloud_opacity > 0.6) & (cloud_opacity < 0.85),
        ),
        "Shadow (x 0.15)": (pre_image, degradations.build_shadow_transform(0.15)(post_image), shadow_mask),
    }
    for occlusion_name, (degraded_pre, degraded_post, region_mask) in degraded_pairs.items():
        yield (
            f"{occlusion_name}: buildings masked",
            *labeled_pair.count_masked_buildings(detect_occlusion(degraded_pre, degraded_post), region_mask),
        )


def print_detection_rates(data_directory: Path, clean_only: bool) -> None:
    tiles = find_pairs(data_directory)
    counts_by_row_name = defaultdict(lambda: np.zeros(2, int))
    for index, labeled_pair in enumerate(map(LabeledPair.from_tile, tiles)):
        rows = [*iter_clean_rows(labeled_pair)]
        if not clean_only:
            rows += [
                *iter_rejection_rows(labeled_pair, load_images(tiles[index - 1])[1]),
                *iter_occlusion_rows(labeled_pair),
                *iter_scale_rows(labeled_pair),
                *iter_corruption_rows(labeled_pair),
            ]
        for row_name, *counts in rows:
            counts_by_row_name[row_name] += counts
    print(f"{data_directory}: {len(tiles)} pairs")
    for row_name, (flagged_count, total_count) in sorted(counts_by_row_name.items()):
        print(f"  {row_name:50}{flagged_count:6,} of {total_count:6,}")


def print_grayscale_scores(data_directory: Path) -> None:
    for grayscale_roles in ((), (FileRole.PRE_IMAGE,), (FileRole.POST_IMAGE,)):
        with tempfile.TemporaryDirectory() as temporary_directory:
            for tile in find_pairs(data_directory):
                images_by_role = dict(zip((FileRole.PRE_IMAGE, FileRole.POST_IMAGE), load_images(tile), strict=True))
                for role, (path, *_) in tile.files.items():
                    content = (
                        encode_png(degradations.convert_to_grayscale(images_by_role[role]))
                        if role in grayscale_roles
                        else path.read_bytes()
                    )
                    Path(temporary_directory, path.name).write_bytes(content)
            score = dmgbench.evaluate("fast", temporary_directory).results[0].overall.score
        print(f"Score with {'a grayscale ' + grayscale_roles[0] if grayscale_roles else 'RGB inputs'}: {score:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directories", type=Path, nargs="*")
    parser.add_argument("--clean-only", action="store_true", help="Apply no degradations.")
    parser.add_argument("--grey", action="store_true", help="Also score the first directory with grayscale images.")
    arguments = parser.parse_args()
    for data_directory in arguments.data_directories:
        print_detection_rates(data_directory, arguments.clean_only)
    if arguments.grey:
        print_grayscale_scores(arguments.data_directories[0])


if __name__ == "__main__":
    main()
