"""Tests that pair, directory and scene inference and `eval` use the same preprocessing and prediction code."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dmgbench import evaluate, infer_folder, infer_pair, load_model
from dmgbench.core.occlusion_reason import OcclusionReason
from dmgbench.data.masks import read_damage_mask
from dmgbench.data.synthetic.pair_generation import generate_pair
from dmgbench.inference.pair_prediction import predict_pair
from dmgbench.inference.policy import DIRECTORY_POLICY, EVALUATION_POLICY
from dmgbench.inference.preprocessing import preprocess_pair
from dmgbench.models.predictor import Predictor
from dmgbench.validation.alignment import PixelOffset, undo_offset
from tests.fakes import save_image
from tests.geo.synthetic_scenes import ColorModel, generate_scene_pair, run_scene_assessment

SIDE_PX = 544  # larger than one co-registration patch
SOURCE_PAIR = generate_pair(3, SIDE_PX + 64)


def crop_pair(offset_m, side_px=SIDE_PX):
    """Return a pair of `side_px` square images whose post image is shifted west by `offset_m` meters."""
    return SOURCE_PAIR.pre[:side_px, :side_px], SOURCE_PAIR.post[:side_px, 2 * offset_m :][:, :side_px]


def list_assessed_buildings(output_directory, area_field, pixels_per_unit=1):
    [geojson_path] = output_directory.glob("*buildings.geojson")
    properties = [feature["properties"] for feature in json.loads(geojson_path.read_text())["features"]]
    return sorted((row["damage"], round(row[area_field] * pixels_per_unit)) for row in properties if not row["reason"])


@pytest.fixture(scope="module")
def slim_model():
    return load_model("slim", device="cpu")


@pytest.mark.parametrize("offset_m", [0, 6, 12, 30])
def test_pair_directory_and_scene_give_same_buildings(tmp_path, slim_model, offset_m):
    pre_image, post_image = crop_pair(offset_m)
    pre_path = save_image(tmp_path / "data" / "town_1_pre_disaster.png", pre_image)
    post_path = save_image(tmp_path / "data" / "town_1_post_disaster.png", post_image)

    pair_result = infer_pair(slim_model, pre_path, post_path, tmp_path / "pair")
    directory_result = infer_folder(slim_model, tmp_path / "data", tmp_path / "directory", geojson=True)
    scene_outputs = run_scene_assessment(tmp_path, pre_image, post_image, slim_model)

    assert pair_result.pairs == directory_result.pairs
    assert (
        pair_result.pairs[0].offset_m
        == (scene_outputs.result.offset.east_m, scene_outputs.result.offset.north_m)
        == (-offset_m, 0)
    )
    expected_buildings = list_assessed_buildings(tmp_path / "pair", "area_px")
    assert len(expected_buildings) > 20
    assert list_assessed_buildings(tmp_path / "directory", "area_px") == expected_buildings
    assert list_assessed_buildings(scene_outputs.directory, "area_m2", 4) == expected_buildings
    pair_mask, directory_mask = (
        read_damage_mask(tmp_path / name / "town_1_damage.png") for name in ("pair", "directory")
    )
    assert np.array_equal(pair_mask, directory_mask)


def test_offset_pair_runs_through_network_once():
    model = ColorModel()
    model.window = 512

    preprocessed_pair, _ = predict_pair(Predictor.from_model(model), *crop_pair(30, 512), DIRECTORY_POLICY)

    assert (preprocessed_pair.offset.east_north_m, model.input_shapes) == ((-30, 0), [(512, 512)])


@given(st.integers(-40, 40), st.integers(-40, 40))
def test_preprocessing_undoes_offset_and_masks_vacated_border(x_px, y_px):
    pre_image, aligned_post = generate_scene_pair(size_px=258)
    post_image = np.roll(aligned_post, (y_px, x_px), (0, 1))
    pre_image.flags.writeable = post_image.flags.writeable = False

    preprocessed_pair = preprocess_pair(pre_image, post_image, DIRECTORY_POLICY)

    is_in_overlap = undo_offset(np.ones(pre_image.shape[:2], np.uint8), PixelOffset(x_px, y_px)) > 0
    assert preprocessed_pair.offset[:2] == (x_px, y_px)
    assert np.array_equal(preprocessed_pair.post[is_in_overlap], aligned_post[is_in_overlap])
    assert (preprocessed_pair.occlusion_mask[~is_in_overlap] == OcclusionReason.NO_DATA).all()


def test_evaluation_policy_leaves_pixels_unchanged():
    pre_image, post_image = crop_pair(30)

    preprocessed_pair = preprocess_pair(pre_image, post_image, EVALUATION_POLICY)

    assert (preprocessed_pair.post is post_image, preprocessed_pair.offset.distance_m, preprocessed_pair.findings) == (
        True,
        0,
        [],
    )


def test_eval_matches_model_predict_and_records_policy(tmp_path, sample_directory, slim_model):
    data_directory = shutil.copytree(sample_directory, tmp_path / "data")
    pre_image, post_image = crop_pair(6, 256)
    pre_path = next(data_directory.glob("images/joplin*_pre_*"))
    save_image(pre_path, pre_image)
    save_image(pre_path.with_name(pre_path.name.replace("_pre_", "_post_")), post_image)

    result = evaluate(slim_model, data_directory, events="joplin-tornado", save_predictions=tmp_path / "masks")

    [mask_path] = (tmp_path / "masks").rglob("*damage*.png")
    assert np.array_equal(read_damage_mask(mask_path), slim_model.predict(pre_image[None], post_image[None])[0].damage)
    assert result.results[0].validation_policy["coregister"] is False
