"""The models that input validation runs, regardless of the user's model."""

import threading
from contextlib import suppress
from functools import cache

from dmgbench.core.damage_classes import Image
from dmgbench.core.errors import DmgbenchError
from dmgbench.core.prediction import Prediction
from dmgbench.models.damage_model import DamageModel
from dmgbench.models.registry import DEFAULT_MODEL, load_model
from dmgbench.models.two_stage_model import TwoStageModel
from dmgbench.validation.swap_detection import DamageCounts

REFERENCE_MODEL = DEFAULT_MODEL
# `slim` is trained on blurred images and synthetic roof damage. It therefore finds spurious buildings in upsampled
# imagery, and in reversed order it can misclassify sunlit roof facets as damage. `fast` has neither failure mode.
SECONDARY_MODEL = "fast"

_load_lock = threading.Lock()


def get_reference_model(device: str) -> DamageModel:
    """Return the reference model, which each process loads once for each device.

    Args:
        device: The device of the job's model. If torch cannot use it, the reference model runs on the CPU.

    Returns:
        The model. On the CPU it is the int8 model, which does not import torch.
    """
    with _load_lock:
        return _load_reference_model(device)


@cache
def _load_reference_model(device: str) -> DamageModel:
    if device != "cpu":
        with suppress(DmgbenchError):  # ONNX Runtime or a user's function may use a GPU that torch cannot access
            return load_model(REFERENCE_MODEL, device=device, compile=False)
    return load_model(REFERENCE_MODEL, device="cpu", precision="int8")


def confirm_predicted_damage(pre: Image, post: Image, prediction: Prediction) -> Prediction:
    """Repeat a prediction of the reference model with `SECONDARY_MODEL`, on the CPU, if it has a damaged building.

    Args:
        pre: The pre image of one crop.
        post: The post image of that crop.
        prediction: The reference model's raw prediction for the crop.

    Returns:
        `prediction` if it has no confidently damaged building, otherwise the raw prediction of `SECONDARY_MODEL`.
    """
    if not DamageCounts.from_prediction(prediction).damaged_count:
        return prediction
    return _load_secondary_model().predict_raw(pre[None], post[None])[0]


def localize_with_scale_model(image: Image) -> Prediction:
    """Run the first stage of the model for which the pixel size check is calibrated, on the CPU.

    Args:
        image: One RGB image.

    Returns:
        The building mask, with every building not assessed.
    """
    return _load_secondary_model().localize_buildings(image).prediction


@cache
def _load_secondary_model() -> TwoStageModel:
    model = load_model(SECONDARY_MODEL, device="cpu", precision="int8")
    assert isinstance(model, TwoStageModel)
    return model
