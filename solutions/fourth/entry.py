"""The model registry entry for the fourth place solution."""

from dmgbench.models.named_model import TRAIN_AND_TIER3, NamedModel

MODELS = [
    NamedModel(
        name="xview2-4",
        summary="xView2 4th place: a ResNeXt-101 FPN, 10 views",
        licence="Apache-2.0",
        loader=f"{__package__}.model:Solution",
        weights_source="no link is published in https://github.com/DIUx-xView/xView2_fourth_place",
        trained_on=TRAIN_AND_TIER3,
    )
]
