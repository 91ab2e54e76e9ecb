"""The checkpoint released with Gholami et al. 2022, with its authors' preprocessing and postprocessing."""

from pathlib import Path

import torch
from torch import Tensor

from dmgbench.core.files import compute_sha256
from dmgbench.core.model_metadata import ModelCard, ModelSpec, TrainedOn
from dmgbench.core.prediction import Prediction
from dmgbench.models.checkpoint_model import Logits
from dmgbench.models.runtime.blocks import join_patches, split_into_patches
from dmgbench.models.runtime.torch_model import TorchModel, build_pixel_predictions, count_parameters
from dmgbench.models.runtime.weight_files import load_weights
from dmgbench.models.siamese.network import SiameseUNet

PATCH_PX = 256
# The authors pooled all four official splits and trained on 90% of every event.
TRAINED_ON = TrainedOn.from_names(["train", "tier3", "test", "hold"])


class PatchNetwork(SiameseUNet):
    """Accepts patches of images that were standardized before splitting."""

    @staticmethod
    def standardize_images(images: Tensor) -> Tensor:
        return images


class AuthorsModel(TorchModel):
    multiple = PATCH_PX
    trained_on = TRAINED_ON

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        network, weights_path = PatchNetwork(), Path(spec.weights) if spec.weights else None
        if weights_path:
            load_weights(network, weights_path, spec.model)
        self.card = ModelCard(
            name=spec.model,
            device=str(self.runtime.device),
            precision=self.runtime.precision,
            parameters=count_parameters(network),
            passes=(self.window // PATCH_PX) ** 2,
            weights_sha256=compute_sha256(weights_path) if weights_path else None,
            random_weights=not weights_path,
            licence="MIT" if weights_path else None,
        )
        self.network = self.optimize_for_inference(network, [torch.zeros(1, 3, 32, 32)] * 2)

    def compute_scores(self, pre: Tensor, post: Tensor) -> Logits:
        building_logits, damage_logits = self.network(
            *(split_into_patches(SiameseUNet.standardize_images(images), PATCH_PX) for images in (pre, post))
        )
        return join_patches(building_logits, pre.shape), join_patches(damage_logits, pre.shape)

    def decide(self, scores: Logits) -> list[Prediction]:
        building_logits, damage_logits = scores
        building_masks = building_logits[:, 1] > building_logits[:, 0]
        # The argmax includes the background, so a building pixel can have no damage class.
        damage_classes = damage_logits.max(1).indices * building_masks
        probabilities = damage_logits[:, 1:].float().softmax(1)
        return build_pixel_predictions(building_masks, damage_classes, probabilities)
