"""`infer` selects the workflow from its inputs, and validates plain images in the same way with `as_scene`."""

import json

import cv2
import pytest
from rasterio.crs import CRS

from dmgbench import DmgbenchError, infer
from dmgbench.data.synthetic.pair_generation import generate_pair
from tests.fakes import save_image
from tests.geo.synthetic_scenes import (
    EXPECTED_BUILDINGS,
    ORIGIN_X,
    ORIGIN_Y,
    UTM_CRS,
    ColorModel,
    SceneOutputs,
    generate_scene_pair,
)

with_and_without_as_scene = pytest.mark.parametrize("as_scene", [False, True])


def save_pair(directory, images=None, file_names=("1.png", "2.png")):
    images = images or generate_scene_pair()
    return [save_image(directory / file_name, image) for file_name, image in zip(file_names, images, strict=True)]


def save_world_file_pair(directory, file_names, world_suffix, crs=UTM_CRS):
    """Write the synthetic scene at 0.25 m, with world files and, if `crs` is set, ESRI projection files."""
    image_paths = save_pair(directory, [image.repeat(2, 0).repeat(2, 1) for image in generate_scene_pair()], file_names)
    for path in image_paths:
        path.with_suffix(world_suffix).write_text(f"0.25\n0\n0\n-0.25\n{ORIGIN_X + 0.125}\n{ORIGIN_Y - 0.125}\n")
        if crs:
            path.with_suffix(".prj").write_text(CRS.from_string(crs).to_wkt(version="WKT1_ESRI"))
    return image_paths


@pytest.fixture(scope="module")
def town_images():
    pair = generate_pair(0, 768)
    return pair.pre, pair.post


def downsample_images(images, pixel_size_m):
    scale_factor = 0.5 / pixel_size_m
    return [cv2.resize(image, None, fx=scale_factor, fy=scale_factor, interpolation=cv2.INTER_AREA) for image in images]


@pytest.mark.parametrize("world_suffix", [".pgw", ".PGW", ".wld"])
def test_image_with_world_file_is_a_scene(tmp_path, world_suffix):
    result = infer(ColorModel(), save_world_file_pair(tmp_path, ("1.png", "2.png"), world_suffix), tmp_path / "out")

    assert SceneOutputs(tmp_path / "out", result).classes_and_areas == EXPECTED_BUILDINGS
    assert CRS.from_user_input(result.grid.crs).to_epsg() == 32615


def test_directories_of_images_with_world_files_are_scenes(tmp_path):
    save_world_file_pair(tmp_path, ("pre/1.png", "post/1.png"), ".pgw")

    result = infer(ColorModel(), [tmp_path / "pre", tmp_path / "post"], tmp_path / "out")

    assert SceneOutputs(tmp_path / "out", result).classes_and_areas == EXPECTED_BUILDINGS


def test_world_file_without_valid_crs_is_rejected(tmp_path):
    image_paths = save_world_file_pair(tmp_path, ("1.jpg", "2.jpg"), ".jgw", crs=None)
    with pytest.raises(DmgbenchError, match=r"1\.jpg has no CRS.*\.prj"):
        infer(ColorModel(), image_paths, tmp_path / "out")

    image_paths[0].with_suffix(".prj").write_text("UTM 15 north")
    with pytest.raises(DmgbenchError, match=r"1\.prj does not contain a CRS"):
        infer(ColorModel(), image_paths, tmp_path / "out")


def test_statistics_sidecar_does_not_make_a_scene(tmp_path):
    image_paths = save_pair(tmp_path)
    (tmp_path / "1.png.aux.xml").write_text('<PAMDataset><PAMRasterBand band="1"/></PAMDataset>')

    assert len(infer(ColorModel(), image_paths, tmp_path / "out").pairs) == 1


@with_and_without_as_scene
@pytest.mark.parametrize("file_names", [("after/1.png", "before/2.png"), ("2024-03-02/1.png", "2023-11-20/2.png")])
def test_swap_is_detected_from_directory_names(tmp_path, file_names, as_scene):
    with pytest.raises(DmgbenchError, match=rf"{file_names[0]}.*swapped"):
        infer(ColorModel(), save_pair(tmp_path, file_names=file_names), tmp_path / "out", as_scene=as_scene)

    assert not (tmp_path / "out").exists()


def test_as_scene_records_forced_swap_and_accepts_keywords_that_override_dates(tmp_path):
    swapped_paths = save_pair(tmp_path, file_names=("after/1.png", "before/2.png"))
    ordered_paths = save_pair(tmp_path, file_names=("before/2024-03-02.png", "after/2023-11-20.png"))

    infer(ColorModel(), swapped_paths, tmp_path / "forced", as_scene=True, force=True)

    [finding] = json.loads((tmp_path / "forced" / "scene.json").read_text())["forced"]
    assert finding["kind"] == "swapped"
    assert not infer(ColorModel(), ordered_paths, tmp_path / "out", as_scene=True).forced


def test_as_scene_rejects_upsampled_pair(tmp_path, town_images):
    images = [cv2.resize(image[:160, :160], (533, 533), interpolation=cv2.INTER_CUBIC) for image in town_images]

    with pytest.raises(DmgbenchError, match=r"\d\.png .*enlarged.*--pixel-size"):
        infer(ColorModel(), save_pair(tmp_path, images), tmp_path / "out", as_scene=True)


@with_and_without_as_scene
@pytest.mark.parametrize("pixel_size_m", [2, 3])
def test_coarse_pair_is_rejected_with_estimated_pixel_size(tmp_path, town_images, pixel_size_m, as_scene):
    image_paths = save_pair(tmp_path, downsample_images(town_images, pixel_size_m))

    with pytest.raises(DmgbenchError, match=rf"1\.png indicate about {pixel_size_m}(\.5)? m per pixel.*--pixel-size"):
        infer(ColorModel(), image_paths, tmp_path / "out", as_scene=as_scene)


def test_coarse_directory_requires_pixel_size_or_force(tmp_path, town_images):
    data_directory = tmp_path / "data"
    save_pair(data_directory, downsample_images(town_images, 2), ("a_1_pre_disaster.png", "a_1_post_disaster.png"))
    save_pair(data_directory, file_names=("b_1_pre_disaster.png", "b_1_post_disaster.png"))
    with pytest.raises(DmgbenchError, match=r"a_1_pre_disaster\.png indicate about"):
        infer(ColorModel(), data_directory, tmp_path / "out")

    forced_result = infer(ColorModel(), data_directory, tmp_path / "out", force=True)
    scaled_result = infer(ColorModel(), data_directory, tmp_path / "scaled", events=["a"], pixel_size=2)

    assert [[finding.kind for finding in pair.doubts] for pair in forced_result.pairs] == [["too-coarse"], []]
    assert (scaled_result.pairs[0].doubts, scaled_result.pairs[0].pixels) == ([], 768**2)


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [((), "Assumed 0.5 m"), (("--as-scene",), "Assumed 0.5 m"), (("--pixel-size", 0.6), "pixel size of 0.6 m")],
)
def test_cli_prints_pixel_size(tmp_path, town_images, run_cli, options, expected_text):
    image_paths = save_pair(tmp_path, [image[:128, :128] for image in town_images])

    assert expected_text in run_cli("infer", *image_paths, "-o", tmp_path / "out", *options).output


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ({"events": ["joplin-tornado"]}, "--event selects"),
        ({"district_field": "name"}, "--district-field needs two georeferenced scenes"),
        ({"cloud_mask": ["1.png", "2.png"]}, "Only one --cloud-mask"),
        ({"scheduler": "scheduler.json"}, "--scheduler needs a directory"),
        ({"as_scene": True, "competition_names": True}, "--competition-names is for"),
    ],
)
def test_option_that_does_not_apply_to_inputs_is_rejected(tmp_path, options, expected_text):
    with pytest.raises(DmgbenchError, match=expected_text):
        infer(ColorModel(), save_pair(tmp_path), tmp_path / "out", **options)
