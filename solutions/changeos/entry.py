"""The model registry entry for ChangeOS."""

from dmgbench.core.model_metadata import TrainedOn
from dmgbench.models.named_model import NamedModel
from dmgbench.models.published.release import HUGGING_FACE_URL, build_single_file_release

_REPOSITORY_URL = f"{HUGGING_FACE_URL}/EVER-Z/torchange_example_changeos_swint_on_xview2_best42k"

MODELS = [
    NamedModel(
        name="changeos-swin-t",
        summary="ChangeOS (Zheng et al. 2021) on Swin-T, one pass",
        licence="Apache-2.0",
        loader=f"{__package__}.model:Solution",
        release=build_single_file_release(
            _REPOSITORY_URL,
            f"{_REPOSITORY_URL}/resolve/4007dd10c5eaee67161e2d4a45a43da3ead6c722",
            "model.safetensors",
            "sha256:81ae6386ceebe225ab6c072cb987b57312fdcfdb2a7f72ab9b30e5e8f1041cc4",
        ),
        trained_on=TrainedOn.from_names(["train", "tier3", "test"]),  # the test split selected the checkpoint
    )
]
