import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dmgbench.core.buildings import find_buildings, remove_small_components
from dmgbench.core.lazy_post_image import LazyPostImage
from dmgbench.data.synthetic.pair_generation import generate_pair
from dmgbench.engine.executor import open_executor
from dmgbench.models.registry import load_model
from dmgbench.models.two_stage_model import plan_covering_windows
from dmgbench.validation.occlusion import select_if_post_required


@pytest.fixture(scope="module")
def models_by_precision(fast_model):
    return {"int8": load_model("fast", precision="int8"), "fp32": fast_model}


def predict_in_single_pass(model, pre, post):
    return model.predict_raw(pre[None], post[None], with_features=True)[0]


@pytest.mark.parametrize(("precision", "tolerance"), [("int8", 0), ("fp32", 1e-4)])
def test_masked_classification_matches_full_image_inside_mask(models_by_precision, precision, tolerance):
    model, pair = models_by_precision[precision], generate_pair(3, 300)
    pre, post = (np.tile(image[:90], (1, 5, 1)) for image in (pair.pre, pair.post))
    selection_mask = np.zeros(pre.shape[:2], np.uint8)
    selection_mask[:, 320:352] = selection_mask[-1, -1] = 1

    full_prediction, staged_prediction = (
        predict_in_single_pass(model, pre, post),
        model.classify_damage(model.localize_buildings(pre), post, selection_mask, with_features=True),
    )

    selected_cells = np.s_[..., [*range(80, 88), -1]]
    np.testing.assert_array_equal(staged_prediction.buildings, full_prediction.buildings)
    np.testing.assert_allclose(
        staged_prediction.probabilities[selected_cells][:, -1],
        full_prediction.probabilities[selected_cells][:, -1],
        atol=tolerance,
    )
    np.testing.assert_allclose(
        staged_prediction.probabilities[..., 80:88], full_prediction.probabilities[..., 80:88], atol=tolerance
    )
    for actual_map, expected_map in zip(staged_prediction.features.maps, full_prediction.features.maps, strict=True):
        selected_region = slice(0, 90), slice(320, 352)
        np.testing.assert_allclose(
            actual_map.get_region(*selected_region), expected_map.get_region(*selected_region), atol=100 * tolerance
        )
    assert not staged_prediction.probabilities[..., 100:300].any()


def test_features_are_optional_and_agree_between_precisions(models_by_precision, fast_model):
    pair = generate_pair(3, 200)
    int8_prediction, fp32_prediction = (
        predict_in_single_pass(model, pair.pre, pair.post) for model in models_by_precision.values()
    )
    buildings = find_buildings(fp32_prediction)

    int8_features, fp32_features = (
        prediction.features.sum_by_instance(buildings) for prediction in (int8_prediction, fp32_prediction)
    )

    assert int8_features.shape == (buildings.count, 256)
    assert np.linalg.norm(int8_features - fp32_features) < 0.05 * np.linalg.norm(fp32_features)
    assert fast_model.predict_raw(pair.pre[None], pair.post[None])[0].features is None


@given(st.lists(st.tuples(st.integers(0, 639), st.integers(0, 959)), max_size=5), st.sampled_from([None, 32, 96]))
def test_windows_cover_selection_and_do_not_exceed_image_area(points, receptive_radius_px):
    selection_mask, covered_mask = np.zeros((2, 640, 960), np.uint8)
    for point in points:
        selection_mask[point] = 1

    windows = plan_covering_windows(selection_mask, receptive_radius_px)

    for window in windows:
        covered_mask[window.write_bounds] = 1
        for read_slice, write_slice, axis_length in zip(
            window.read_bounds, window.write_bounds, selection_mask.shape, strict=True
        ):
            assert (read_slice.start, read_slice.stop) == (
                max(write_slice.start - (receptive_radius_px or axis_length), 0),
                min(write_slice.stop + (receptive_radius_px or axis_length), axis_length),
            )
    assert (covered_mask >= selection_mask).all()
    assert sum(selection_mask[window.read_bounds].size for window in windows) <= selection_mask.size


def generate_empty_image(size_px=384):
    return np.random.default_rng(0).integers(60, 90, (size_px, size_px, 3), np.uint8)


def test_pipeline_reads_post_image_only_for_buildings_or_possible_occlusion():
    building_pair, cloudy_image = generate_pair(3, 256), generate_empty_image()
    cloudy_image[:320] = 230
    pairs = {
        "urban": (building_pair.pre, building_pair.post),
        "empty": (generate_empty_image(), generate_empty_image()),
        "cloudy": (cloudy_image, generate_empty_image()),
    }

    def run_and_record_reads(skip):
        read_names = []

        def predict_pair(name, predictor):
            pre, post = pairs[name]
            lazy_post = LazyPostImage(
                lambda: read_names.append(name) or post,
                lambda localization: select_if_post_required(pre, remove_small_components(localization)),
            )
            prediction, read_post = predictor.predict_lazily(pre, lazy_post)
            return model.finalize_prediction(prediction, pre, read_post)

        model = load_model(precision="int8", skip=skip)
        with open_executor(model) as executor:
            return list(executor.run(predict_pair, pairs)), sorted(read_names)

    (skipping_predictions, skipping_read_names), (full_predictions, full_read_names) = (
        run_and_record_reads(skip=True),
        run_and_record_reads(skip=False),
    )

    assert (skipping_read_names, full_read_names) == (["cloudy", "urban"], sorted(pairs))
    for actual, expected in zip(skipping_predictions, full_predictions, strict=True):
        np.testing.assert_equal((actual.damage, actual.hidden), (expected.damage, expected.hidden))
    assert skipping_predictions[0].damage.any() and skipping_predictions[2].hidden.any()
