"""The model registry entry for the third place solution."""

from dmgbench.models.named_model import TRAIN_AND_TIER3, NamedModel
from dmgbench.models.published.release import build_github_release

from .checkpoints import CHECKPOINTS

MODELS = [
    NamedModel(
        name="xview2-3",
        summary="xView2 3rd place: 13 U-Nets and FPNs, 2 flips at 3 scales",
        licence="MIT",
        loader=f"{__package__}.model:Solution",
        release=build_github_release("BloodAxe/xView2-Solution", "v1.0", [(name,) for name in CHECKPOINTS]),
        trained_on=TRAIN_AND_TIER3,
        ensemble=True,
    )
]
