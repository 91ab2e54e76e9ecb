import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from dmgbench.core.buildings import classify_buildings
from dmgbench.core.errors import DmgbenchError
from dmgbench.core.instances import Instances
from dmgbench.core.polygonization import polygonize_instances
from dmgbench.core.prediction import Prediction
from tests.fakes import ChannelModel, make_encoded_pair


def test_voting_uses_summed_probability_instead_of_pixel_count():
    building_mask = np.uint8([[1, 1, 1, 0, 1]] * 16)
    no_damage_probability = np.float32([[0.6, 0.6, 0.0, 1, 1]] * 16)
    probabilities = np.stack(
        [no_damage_probability, 0 * no_damage_probability, 0 * no_damage_probability, 1 - no_damage_probability]
    )

    prediction = classify_buildings(
        Prediction(building_mask, building_mask, probabilities), np.zeros_like(building_mask), vote=True
    )

    assert prediction.damage.tolist() == [[4, 4, 4, 0, 1]] * 16  # summed probability: destroyed 1.8, no damage 1.2


@pytest.mark.parametrize("uses_voting", [False, True])
def test_building_on_nodata_is_not_assessed(uses_voting):
    damage_mask = np.zeros((40, 80), np.uint8)
    damage_mask[2:8, 2:10] = damage_mask[12:18, 30:44] = damage_mask[22:28, 36:60] = (
        1  # fully, mostly and slightly occluded
    )
    pre, post = make_encoded_pair(damage_mask)
    post[:, :40] = 0
    model = ChannelModel()
    model.votes = uses_voting

    [prediction] = model.predict(pre[None], post[None])

    assert np.array_equal(prediction.buildings, damage_mask)
    assert (prediction.damage[22:28, 40:60] == 1).all()
    assert np.count_nonzero(prediction.damage) == 6 * 20


@given(st.integers(1, 600), st.integers(1, 600))
def test_padding_and_windowing_preserve_pixel_positions(height, width):
    damage_mask = np.random.default_rng(0).integers(0, 5, (height, width), np.uint8)
    model = ChannelModel()
    model.window, model.multiple = 256, 32

    # Skip finalize_prediction, which would mask this low-contrast post image as a constant fill.
    [prediction] = model.predict_raw(*(image[None] for image in make_encoded_pair(damage_mask)))

    assert np.array_equal(prediction.damage, damage_mask)


@pytest.mark.parametrize("invalid_batch", [np.zeros((8, 8, 3), np.uint8), np.zeros((1, 8, 8, 3), np.float32)])
def test_predict_rejects_invalid_shape_or_dtype(invalid_batch):
    with pytest.raises(DmgbenchError, match="two uint8 arrays"):
        ChannelModel().predict(invalid_batch, invalid_batch)


@given(arrays(np.uint8, (7, 6), elements=st.integers(0, 1)))
def test_polygons_are_valid_and_cover_instance_pixels(building_mask):
    instances = Instances.from_mask(building_mask)
    rows, columns = np.divmod(instances.pixels, 6)

    polygons = np.array(polygonize_instances(instances), object)

    assert shapely.is_valid(polygons).all()
    assert shapely.area(polygons).tolist() == np.bincount(instances.ids).tolist()
    assert shapely.contains_xy(polygons[instances.ids], columns + 0.5, rows + 0.5).all()
