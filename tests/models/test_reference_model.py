from unittest import mock

import numpy as np
import pytest

from dmgbench.core.prediction import Prediction
from dmgbench.models import reference_model


@pytest.mark.parametrize(("damage_probability", "expected_call_count"), [(0.1, 0), (0.8, 0), (0.9, 1)])
def test_secondary_model_runs_only_for_confident_damage(damage_probability, expected_call_count):
    image, building_mask = np.zeros((32, 32, 3), np.uint8), np.ones((32, 32), np.uint8)
    probabilities = np.zeros((4, 8, 8), np.float32)
    probabilities[0], probabilities[1] = 1 - damage_probability, damage_probability
    prediction = Prediction(building_mask, building_mask * np.uint8(1 + (damage_probability > 0.5)), probabilities, 4)

    with mock.patch.object(reference_model, "_load_secondary_model") as load_secondary_model:
        load_secondary_model.return_value.predict_raw.return_value = [mock.sentinel.prediction]
        result = reference_model.confirm_predicted_damage(image, image, prediction)

    assert load_secondary_model.call_count == expected_call_count
    assert result is (mock.sentinel.prediction if expected_call_count else prediction)
