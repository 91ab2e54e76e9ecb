"""Validation of imagery that would produce a confident but incorrect map, as plain pairs and as scenes."""

import json
import shutil
from collections import Counter

import cv2
import numpy as np
import pytest
from affine import Affine

from dmgbench.core.errors import DmgbenchError
from dmgbench.data.masks import read_damage_mask
from dmgbench.data.synthetic.pair_generation import RUBBLE_COLORS, generate_pair
from dmgbench.workflows.pairs.infer import infer_folder, infer_pair
from tests import fakes
from tests.geo import synthetic_scenes
from tests.geo.stac_catalogs import format_bbox

PAIR, UNRELATED_PAIR = generate_pair(3, 512), generate_pair(11, 512)
PRE_IMAGE, POST_IMAGE = PAIR.pre, PAIR.post


def reduce_resolution(image, side_px, interpolation=cv2.INTER_LINEAR):
    downsampled_image = cv2.resize(image, (side_px, side_px), interpolation=cv2.INTER_AREA)
    return cv2.resize(downsampled_image, image.shape[:2], interpolation=interpolation)


def simulate_radar(image):
    speckle_noise = np.random.default_rng(0).gamma(4, 0.2, image.shape[:2])
    return np.dstack([(image.mean(2) * speckle_noise).clip(1, 255).astype(np.uint8)] * 3)


def simulate_infrared(image):
    red, green, blue = cv2.split(image.astype(float))
    return np.dstack([green + 2 * (2 * green - red - blue).clip(0), red, green]).clip(0, 255).astype(np.uint8)


INVALID_PAIRS = {
    "swapped": (POST_IMAGE, PRE_IMAGE, "swapped", None),
    "duplicate": (PRE_IMAGE, PRE_IMAGE, "same-pixels", None),
    "re-encoded duplicate": (
        PRE_IMAGE,
        cv2.imdecode(cv2.imencode(".jpg", cv2.convertScaleAbs(PRE_IMAGE, alpha=1.1))[1], 1),
        "same-pixels",
        None,
    ),
    "different location": (PRE_IMAGE, UNRELATED_PAIR.post, "no-match", None),
    "radar": (PRE_IMAGE, simulate_radar(POST_IMAGE), "grey", "post"),
    "infrared": (PRE_IMAGE, simulate_infrared(POST_IMAGE), "false-colour", "post"),
    "infrared pre": (simulate_infrared(PRE_IMAGE), POST_IMAGE, "false-colour", "pre"),
    "3 m": (PRE_IMAGE, reduce_resolution(POST_IMAGE, 85), "too-coarse", "post"),
    "3 m nearest-neighbor pre": (reduce_resolution(PRE_IMAGE, 85, cv2.INTER_NEAREST), POST_IMAGE, "too-coarse", "pre"),
}


def infer_as_pair(directory, pre_image, post_image, model=None, file_names=("104001.png", "104002.png"), **options):
    image_paths = map(fakes.save_image, (directory / name for name in file_names), (pre_image, post_image))
    return infer_pair(model or synthetic_scenes.ColorModel(), *image_paths, directory / "out", **options)


def infer_as_scenes(
    directory, pre_image, post_image, east_m=0, north_m=0, file_names=("104001.tif", "104002.tif"), **options
):
    transforms = (
        synthetic_scenes.SCENE_TRANSFORM,
        Affine.translation(east_m, north_m) @ synthetic_scenes.SCENE_TRANSFORM,
    )
    image_paths = map(
        synthetic_scenes.write_geotiff, (directory / name for name in file_names), (pre_image, post_image), transforms
    )
    return synthetic_scenes.run_scene_assessment(directory, *image_paths, **options).result


@pytest.mark.parametrize(
    ("pre_image", "post_image", "finding_kind", "phase"), INVALID_PAIRS.values(), ids=INVALID_PAIRS
)
def test_invalid_pair_is_rejected_unless_forced(tmp_path, pre_image, post_image, finding_kind, phase):
    with pytest.raises(DmgbenchError, match=r"10400\d\.png.*--force"):
        infer_as_pair(tmp_path, pre_image, post_image)
    assert not (tmp_path / "out").exists()

    [warning] = infer_as_pair(tmp_path, pre_image, post_image, force=True).warnings

    findings_record = json.loads((tmp_path / "out" / "104001_doubts.json").read_text())
    [finding] = findings_record["doubts"]
    assert (findings_record["forced"], finding["kind"], finding["side"]) == (True, finding_kind, phase)
    assert warning.startswith(finding["cause"])


@pytest.mark.parametrize(
    ("pre_image", "post_image", "finding_kind", "phase"), INVALID_PAIRS.values(), ids=INVALID_PAIRS
)
def test_invalid_scenes_are_rejected_unless_forced(tmp_path, pre_image, post_image, finding_kind, phase):
    result = infer_as_scenes(tmp_path, pre_image, post_image, force=True)

    assert [(finding.kind, finding.side) for finding in result.forced] == [(finding_kind, phase)]
    assert json.loads((tmp_path / "out" / "scene.json").read_text())["forced"][0]["kind"] == finding_kind
    with pytest.raises(DmgbenchError, match=r"10400\d\.tif.*--force"):
        infer_as_scenes(tmp_path, pre_image, post_image)


@pytest.mark.parametrize("size_px", [128, 200, 256, 384])
@pytest.mark.parametrize("hazard", ["wind", "flood"])
def test_synthetic_pairs_pass_validation(tmp_path, size_px, hazard):
    pair = generate_pair(5, size_px, hazard)

    [summary] = infer_as_pair(tmp_path, pair.pre, pair.post).pairs

    assert (summary.doubts, summary.offset_m, summary.hidden_pixels) == ([], (0, 0), 0)


def test_two_acquisitions_of_unchanged_area_are_not_duplicates(tmp_path):
    pair = generate_pair(2, 1100)
    unchanged_region = np.s_[:, 660:]

    assert not infer_as_pair(tmp_path, pair.pre[unchanged_region], pair.post[unchanged_region]).pairs[0].doubts


def test_red_roofs_are_not_flagged_as_false_color(tmp_path):
    pre_image, post_image = PRE_IMAGE.copy(), POST_IMAGE.copy()
    for image in (pre_image, post_image):
        image[:, :256] = image[:, :256].mean(2, keepdims=True).clip(max=160) * [1.5, 0.85, 0.65]

    assert not infer_as_pair(tmp_path, pre_image, post_image).pairs[0].doubts


def test_mud_covered_area_is_classified(tmp_path):
    noise_image = cv2.resize(np.random.default_rng(0).normal(0, 7, (128, 128)), (512, 512))[..., None]

    [summary] = infer_as_pair(tmp_path, PRE_IMAGE, (noise_image + np.array([130, 108, 85])).astype(np.uint8)).pairs

    assert (summary.doubts, summary.hidden_pixels) == ([], 0)


def test_night_imagery_is_masked_instead_of_rejected(tmp_path):
    result = infer_as_scenes(tmp_path, PRE_IMAGE, POST_IMAGE // 16 + 1)

    assert (result.coverage.seen_km2, list(result.coverage.hidden_km2)) == (0, ["low-contrast"])


@pytest.mark.parametrize(
    "file_names",
    [("a/2024-03-02.tif", "b/2023-11-20.tif"), ("20240302/a.tif", "20231120/b.tif"), ("after.tif", "pre.tif")],
)
@pytest.mark.parametrize("run_inference", [infer_as_pair, infer_as_scenes])
def test_swap_is_detected_from_names_and_dates(tmp_path, run_inference, file_names):
    file_names = [name.replace(".tif", ".png") for name in file_names] if run_inference is infer_as_pair else file_names
    with pytest.raises(DmgbenchError, match=r"The (dates|file names) indicate.*swapped"):
        run_inference(tmp_path, *synthetic_scenes.generate_scene_pair(), file_names=file_names)


def test_name_keywords_override_path_dates_but_not_explicit_dates(tmp_path):
    file_names = "pre_2024-03-02.tif", "post_2023-11-20.tif"

    assert not infer_as_scenes(tmp_path, *synthetic_scenes.generate_scene_pair(), file_names=file_names).forced
    with pytest.raises(DmgbenchError, match="The dates indicate"):
        infer_as_scenes(
            tmp_path,
            *synthetic_scenes.generate_scene_pair(),
            file_names=file_names,
            pre_date="2024-03-02",
            post_date="2023-11-20",
        )


def test_post_directory_containing_pre_directory_is_rejected(tmp_path):
    synthetic_scenes.write_geotiff(tmp_path / "all" / "old" / "1.tif", PRE_IMAGE)
    synthetic_scenes.write_geotiff(tmp_path / "all" / "new" / "2.tif", POST_IMAGE)

    with pytest.raises(DmgbenchError, match=r"1\.tif is part of both"):
        synthetic_scenes.run_scene_assessment(tmp_path, tmp_path / "all" / "old", tmp_path / "all")


def test_duplicate_mosaic_file_is_rejected_unless_empty(tmp_path):
    pre_image, post_image = synthetic_scenes.generate_scene_pair()
    for phase, image in (("old", pre_image), ("new", post_image)):
        for index, strip in enumerate((image, image * 0, image)):
            synthetic_scenes.write_geotiff(
                tmp_path / phase / f"{index}.tif",
                strip,
                synthetic_scenes.SCENE_TRANSFORM @ Affine.translation(384 * index, 0),
            )
    assert not synthetic_scenes.run_scene_assessment(tmp_path, tmp_path / "old", tmp_path / "new").result.forced

    shutil.copy(tmp_path / "old" / "2.tif", tmp_path / "new")

    with pytest.raises(DmgbenchError, match=r"new/2\.tif is a copy of"):
        synthetic_scenes.run_scene_assessment(tmp_path, tmp_path / "old", tmp_path / "new", overwrite=True)


def test_translated_duplicate_is_rejected(tmp_path):
    with pytest.raises(DmgbenchError, match="same image"):
        infer_as_pair(tmp_path, PRE_IMAGE[:500, :500], PRE_IMAGE[3:503, 6:506])


def count_reasons(directory):
    [path] = (directory / "out").glob("*buildings.geojson")
    return Counter(feature["properties"]["reason"] for feature in json.loads(path.read_text())["features"])


@pytest.mark.parametrize(
    ("fill_image", "reason"),
    [
        (PRE_IMAGE, "same-pixels"),
        (simulate_radar(POST_IMAGE), "grey"),
        (POST_IMAGE * 0 + np.uint8([160, 130, 100]), "low-contrast"),
    ],
    ids=["pre imagery", "radar", "constant fill"],
)
@pytest.mark.parametrize("run_inference", [infer_as_pair, infer_as_scenes])
def test_invalid_half_of_mosaic_is_not_assessed(tmp_path, fast_model, run_inference, fill_image, reason):
    post_image = np.hstack(
        [fill_image[:, :240], np.roll(POST_IMAGE, 3 * (run_inference is infer_as_scenes), 0)[:, 240:]]
    )
    left_building_count = sum(building.polygon[:, 0].mean() < 240 for building in PAIR.buildings)

    run_inference(tmp_path, PRE_IMAGE, post_image, model=fast_model)

    reason_counts = count_reasons(tmp_path)
    assert left_building_count - 1 <= reason_counts[reason] <= left_building_count + 6
    assert reason_counts[None] >= len(PAIR.buildings) - left_building_count - 7


@pytest.mark.parametrize(
    ("degrade_image", "reason"),
    [(simulate_infrared, "false-colour"), (lambda image: reduce_resolution(image, 256), "too-coarse")],
    ids=["infrared", "3 m"],
)
def test_invalid_strip_of_scene_is_not_assessed(tmp_path, fast_model, degrade_image, reason):
    pre_image, post_image = np.tile(PRE_IMAGE, (3, 3, 1)), np.tile(POST_IMAGE, (3, 3, 1))
    post_image[:, :512] = degrade_image(post_image)[:, :512]

    infer_as_scenes(tmp_path, pre_image, post_image, model=fast_model)

    reason_counts = count_reasons(tmp_path)
    building_count = reason_counts.total()
    assert reason_counts[reason] >= 0.95 * building_count / 3
    assert reason_counts[None] >= 0.75 * building_count * 2 / 3


def test_large_offset_preserves_coverage(tmp_path):
    result = infer_as_scenes(tmp_path, PRE_IMAGE, POST_IMAGE, east_m=45, north_m=-20)

    assert result.coverage.seen_km2 == pytest.approx(0.256**2, rel=0.01)


def test_small_bbox_is_coregistered_from_surrounding_imagery(tmp_path):
    offset = infer_as_scenes(tmp_path, PRE_IMAGE, POST_IMAGE, east_m=45, bbox=format_bbox(200, 200, 340, 340)).offset

    assert (offset.east_m, offset.north_m) == (45, 0)


def test_pair_with_50_m_offset_is_coregistered(tmp_path):
    building_boxes = [
        (x + 90, y + 90, right + 90, bottom + 90, damage_class)
        for x, y, right, bottom, damage_class in synthetic_scenes.BUILDING_BOXES
    ]
    pre_image, post_image = synthetic_scenes.generate_scene_pair(building_boxes, 600)

    result = infer_as_pair(tmp_path, pre_image[60:572, :512], post_image[:512, 80:592])

    assert result.pairs[0].offset_m == (-40, -30)
    assert list(result.buildings.values()) == [0, 1, 1, 1, 1]


@pytest.mark.parametrize(("east_m", "north_m", "offset_estimate"), [(45, 0, None), (-120, 30, None), (330, 0, "320,5")])
def test_scenes_with_large_offset_are_coregistered(tmp_path, east_m, north_m, offset_estimate):
    pair = generate_pair(2, 1100)

    offset = infer_as_scenes(tmp_path, pair.pre, pair.post, east_m, north_m, offset=offset_estimate).offset

    assert (offset.east_m, offset.north_m, offset.corrected) == (east_m, north_m, True)


@pytest.mark.parametrize("fill_value", [0, 255])
def test_shared_nodata_margin_does_not_bias_offset(tmp_path, fill_value):
    pre_image, post_image = PRE_IMAGE.copy(), POST_IMAGE.copy()
    pre_image[:, 200:], post_image[:, 208:] = fill_value, fill_value

    offset = infer_as_scenes(tmp_path, pre_image, post_image).offset

    assert (offset.east_m, offset.north_m) == (0, 0)


def test_high_resolution_pair_requires_pixel_size(tmp_path, fast_model):
    pre_image, post_image = PRE_IMAGE[:256, :256], POST_IMAGE[:256, :256]
    upsampled_images = [
        cv2.resize(image, (853, 853), interpolation=cv2.INTER_CUBIC) for image in (pre_image, post_image)
    ]
    with pytest.raises(DmgbenchError, match="--pixel-size"):
        infer_as_pair(tmp_path, *upsampled_images)

    result = infer_as_pair(tmp_path, *upsampled_images, fast_model, pixel_size=0.15)

    baseline_result = infer_as_pair(tmp_path / "usual", pre_image, post_image, fast_model)
    assert sum(result.buildings.values()) == pytest.approx(sum(baseline_result.buildings.values()), abs=1)
    damage_mask = read_damage_mask(tmp_path / "out" / "104001_damage.png")
    features = json.loads((tmp_path / "out" / "104001_buildings.geojson").read_text())["features"]
    assert damage_mask.shape == (853, 853)
    assert sum(feature["properties"]["area_px"] for feature in features) == pytest.approx(
        np.count_nonzero(damage_mask), rel=0.02
    )


@pytest.mark.parametrize("options", [{"offset": "east"}, {"offset": "nan,0"}, {"offset": (1,)}, {"pixel_size": 0}])
def test_invalid_offset_or_pixel_size_is_rejected(tmp_path, options):
    with pytest.raises(DmgbenchError, match="Cannot use --"):
        infer_as_pair(tmp_path, PRE_IMAGE, POST_IMAGE, **options)


def test_directory_run_masks_invalid_pair_and_processes_others(tmp_path, sample_directory, run_cli):
    data_directory, output_directory = shutil.copytree(sample_directory, tmp_path / "data"), tmp_path / "out"
    for phase, image in (("pre", POST_IMAGE), ("post", PRE_IMAGE)):
        fakes.save_image(data_directory / "images" / f"odd_1_{phase}_disaster.png", image)

    cli_result = run_cli("infer", data_directory, "-o", output_directory, "--geojson")

    assert (
        cli_result.exit_code,
        cli_result.stderr.count("Not assessed: "),
        "Not assessed: odd_1 " in cli_result.stderr,
    ) == (0, 1, True)
    assert [path.name for path in output_directory.glob("*_damage.png") if not read_damage_mask(path).any()] == [
        "odd_1_damage.png"
    ]
    features = json.loads((output_directory / "odd_1_buildings.geojson").read_text())["features"]
    assert {feature["properties"]["reason"] for feature in features} == {"doubtful-pair"}

    forced_result = infer_folder("slim", data_directory, output_directory, geojson=True, force=True)
    assert (forced_result.resumed, read_damage_mask(output_directory / "odd_1_damage.png").any()) == (6, True)

    for phase, image in (("pre", PRE_IMAGE), ("post", POST_IMAGE)):
        fakes.save_image(data_directory / "images" / f"odd_1_{phase}_disaster.png", image)
    infer_folder("slim", data_directory, output_directory)
    assert not list(output_directory.glob("*_doubts.json"))


def test_directory_run_masks_swapped_pair_with_total_destruction(tmp_path):
    rubble_texture = np.random.default_rng(0).choice(RUBBLE_COLORS, (170, 170)).astype(np.uint8)
    fakes.save_image(
        tmp_path / "data" / "flat_1_pre_disaster.png",
        cv2.addWeighted(cv2.resize(rubble_texture, (512, 512)), 0.8, PRE_IMAGE, 0.2, 0),
    )
    fakes.save_image(tmp_path / "data" / "flat_1_post_disaster.png", PRE_IMAGE)

    [summary] = infer_folder("fast", tmp_path / "data", tmp_path / "out").pairs

    assert summary.is_rejected


def test_eval_scores_pair_that_fails_validation(tmp_path, sample_directory, run_cli):
    data_directory = shutil.copytree(sample_directory, tmp_path / "data")
    shutil.copy(next(data_directory.glob("images/joplin*_pre_*")), next(data_directory.glob("images/joplin*_post_*")))

    run_cli("eval", data_directory, "--event", "joplin-tornado", "--json", tmp_path / "eval.json")

    [result] = json.loads((tmp_path / "eval.json").read_text())["results"]
    assert result["tiles"] == 1
    assert result["overall"]["dmg_0"] > 0
