"""The model registry entry for the fifth place solution."""

from pathlib import Path

from dmgbench.models.named_model import TRAIN_AND_TIER3, NamedModel
from dmgbench.models.published.release import build_github_release

MODELS = [
    NamedModel(
        name="xview2-5",
        summary="xView2 5th place: two fused HRNet-W32s, one pass",
        licence="MIT",
        loader=f"{__package__}.model:Solution",
        release=build_github_release(
            "DIUx-xView/xView2_fifth_place", "final", [("weight.pth",)], assets=["weight.pth"]
        ),
        trained_on=TRAIN_AND_TIER3,
        script=Path(__file__).with_name("solution.toml"),
    )
]
