"""The model registry entry for the first place solution."""

from pathlib import Path

from dmgbench.models.named_model import TRAIN_AND_TIER3, NamedModel
from dmgbench.models.published.release import build_github_release

from .checkpoints import CHECKPOINTS

MODELS = [
    NamedModel(
        name="xview2-1",
        summary="xView2 1st place: 24 U-Nets, 4 flips",
        licence="MIT",
        loader=f"{__package__}.model:Solution",
        release=build_github_release(
            "DIUx-xView/xView2_first_place",
            "final",
            [names for _, names in CHECKPOINTS],
            assets=[f"split-weights-a{part}" for part in "abcde"],  # parts of one tar.gz
        ),
        trained_on=TRAIN_AND_TIER3,
        ensemble=True,
        script=Path(__file__).with_name("solution.toml"),
    )
]
