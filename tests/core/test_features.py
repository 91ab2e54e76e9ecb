import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dmgbench.core.features import FeatureMap, FeatureMaps
from dmgbench.core.instances import Instances
from dmgbench.core.prediction import Prediction
from dmgbench.core.windows import plan_windows, stitch_predictions


def make_random_feature_maps(height, width, rng):
    def generate_values(stride):
        return rng.integers(256, size=(-(-height // stride), -(-width // stride), 5), dtype=np.uint8)

    return FeatureMaps(
        [FeatureMap(generate_values(16), 16, rng.random((5, 2), np.float32)), FeatureMap(generate_values(4), 4)]
    )


@given(st.integers(1, 70), st.integers(1, 70), st.integers(0, 9))
def test_instance_sums_match_upsampled_feature_maps(height, width, label_count):
    rng = np.random.default_rng(height)
    feature_maps, labels = (
        make_random_feature_maps(height, width, rng),
        rng.integers(label_count + 1, size=(height, width)),
    )
    instances = Instances.from_labels(labels)
    is_visible = rng.random(len(instances.pixels)) < 0.7

    coarse_features, fine_features = (
        feature_map.values.repeat(feature_map.stride, 0).repeat(feature_map.stride, 1)[:height, :width]
        for feature_map in feature_maps.maps
    )
    pixel_features = np.dstack([coarse_features @ feature_maps.maps[0].projection, fine_features]).reshape(-1, 7)[
        instances.pixels
    ]
    expected_sums = [
        pixel_features[is_visible & (instances.ids == building_id)].sum(0) for building_id in range(instances.count)
    ]

    np.testing.assert_allclose(
        feature_maps.sum_by_instance(instances, is_visible), np.reshape(expected_sums, (-1, 7)), rtol=1e-4
    )


@given(st.integers(1, 500), st.integers(1, 500))
def test_cropped_features_stitch_to_original(height, width):
    empty_mask = np.zeros((height, width), np.uint8)
    prediction = Prediction(
        empty_mask, empty_mask, features=make_random_feature_maps(height, width, np.random.default_rng(0))
    )

    window_predictions = [(window, prediction.crop(*window.read_bounds)) for window in plan_windows(height, width, 192)]

    for stitched_map, original_map in zip(
        stitch_predictions(window_predictions, height, width).features.maps, prediction.features.maps, strict=True
    ):
        np.testing.assert_array_equal(stitched_map.values, original_map.values)
