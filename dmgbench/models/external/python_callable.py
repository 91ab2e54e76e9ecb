"""Loading of `package.module:callable` models: prediction functions and model factories."""

from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import replace

from dmgbench.core.damage_classes import Image
from dmgbench.core.errors import DmgbenchError
from dmgbench.core.identity import compute_fingerprint
from dmgbench.core.model_metadata import ModelCard, ModelSpec
from dmgbench.core.prediction import Prediction
from dmgbench.models.damage_model import DamageModel
from dmgbench.models.external.described_model import translate_errors
from dmgbench.models.external.outputs import build_prediction_from_masks
from dmgbench.models.external.references import (
    accepts_argument_count,
    compute_code_digest,
    instantiate_reference,
    is_torch_module,
)

ACCEPTED_CALLABLES_HINT = (
    "Specify a function (pre, post) that returns masks, or one without arguments that returns "
    "such a function, a torch module or a DamageModel"
)


class FunctionModel(DamageModel):
    """Calls `function(pre, post)` on each pair of (height, width, 3) RGB uint8 images."""

    def __init__(self, function: Callable[[Image, Image], Any], spec: ModelSpec) -> None:
        self.function = function
        # The function selects its device and precision, so a GPU is recorded only if the user specifies one.
        self.card = ModelCard(name=spec.model, device="cpu" if spec.device == "auto" else spec.device, precision="own")

    def prepare(self, pre: Image, post: Image) -> list[tuple[Image, Image]]:
        # Copy because the function may mutate its arguments.
        return list(zip(pre.copy(), post.copy(), strict=True))

    def forward(self, inputs: list[tuple[Image, Image]]) -> list[tuple[Any, tuple[int, ...]]]:
        with translate_errors(f"{self.card.name} failed", "It receives two (height, width, 3) RGB uint8 NumPy arrays"):
            return [(self.function(pre, post), pre.shape[:2]) for pre, post in inputs]

    def decide(self, scores: list[tuple[Any, tuple[int, ...]]]) -> list[Prediction]:
        with translate_errors(
            f"The masks of {self.card.name} cannot be read",
            "Return NumPy arrays, as a tuple or under the keys `buildings` and `damage`",
        ):
            return [self._decode_masks(*masks_and_shape) for masks_and_shape in scores]

    def _decode_masks(self, masks: Any, image_shape: tuple[int, ...]) -> Prediction:
        if isinstance(masks, Mapping):
            return build_prediction_from_masks(masks.get("buildings"), masks["damage"], image_shape, self.card.name)
        building_mask, damage_mask = masks if isinstance(masks, tuple | list) and len(masks) == 2 else (None, masks)
        return build_prediction_from_masks(building_mask, damage_mask, image_shape, self.card.name)


def load_callable_model(reference: str, spec: ModelSpec) -> DamageModel:
    """Load a model from a callable reference.

    Args:
        reference: `package.module:callable` that is, or builds, a prediction function, torch module or `DamageModel`.
        spec: Device, precision and weights selected by the caller.

    Returns:
        The model, with the hash of its source code included in its card.

    Raises:
        DmgbenchError: If the reference cannot be loaded or is not a model, or the weights are missing, invalid or not
            applicable.
    """
    referenced_object = instantiate_reference(reference)
    if is_torch_module(referenced_object):
        from dmgbench.models.external.architecture import DescribedArchitecture

        return DescribedArchitecture(reference, referenced_object).load_model(spec)
    if spec.weights:
        raise DmgbenchError(f"{reference} is not a torch module, so it loads its own weights. Omit --weights.")
    if not (isinstance(referenced_object, DamageModel) or accepts_argument_count(referenced_object, 2)):
        raise DmgbenchError(f"{reference} is not a model. {ACCEPTED_CALLABLES_HINT}.")
    model = referenced_object if isinstance(referenced_object, DamageModel) else FunctionModel(referenced_object, spec)
    model.card = replace(
        model.card, settings_sha256=compute_fingerprint(model.card.settings_sha256, compute_code_digest(reference))
    )
    return model
