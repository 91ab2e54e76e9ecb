"""The model registry entry for the second place solution."""

from dmgbench.models.named_model import TRAIN_AND_TIER3, NamedModel
from dmgbench.models.published.release import build_github_release

from .checkpoints import CHECKPOINTS

MODELS = [
    NamedModel(
        name="xview2-2",
        summary="xView2 2nd place: 21 U-Nets, 4 flips",
        licence="Apache-2.0",
        loader=f"{__package__}.model:Solution",
        release=build_github_release(
            "selimsef/xview2_solution", "0.0.1", [(name,) for name in CHECKPOINTS], assets=list(CHECKPOINTS)
        ),
        trained_on=TRAIN_AND_TIER3,
        ensemble=True,
    )
]
