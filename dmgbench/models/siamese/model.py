"""The Siamese U-Net as a damage model."""

from pathlib import Path

from dmgbench.core.model_metadata import ModelSpec
from dmgbench.core.prediction import Prediction
from dmgbench.models.checkpoint_model import CheckpointModel, Logits, load_checkpoint_model
from dmgbench.models.damage_model import DamageModel
from dmgbench.models.runtime.torch_model import build_pixel_predictions
from dmgbench.models.siamese.authors_model import AuthorsModel


class SiameseModel(CheckpointModel):
    multiple = 16

    def decide(self, scores: Logits) -> list[Prediction]:
        building_logits, damage_logits = scores
        building_masks = building_logits[:, 1] > building_logits[:, 0]
        probabilities = damage_logits[:, 1:].float().softmax(1)
        damage_classes = (1 + probabilities.max(1).indices) * building_masks
        return build_pixel_predictions(building_masks, damage_classes, probabilities)


def load_siamese_model(spec: ModelSpec) -> DamageModel:
    """Load the Siamese U-Net from a dmgbench checkpoint or from weights in the authors' format.

    Args:
        spec: Load options. A `weights` file without the `.safetensors` suffix selects `AuthorsModel`.

    Returns:
        The inference model.

    Raises:
        DmgbenchError: If the weights are invalid, or the device or precision is unavailable.
    """
    if spec.weights and Path(spec.weights).suffix.lower() != ".safetensors":
        return AuthorsModel(spec)
    return load_checkpoint_model(spec)
