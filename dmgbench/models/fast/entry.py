"""Registry entries for the `fast` and `slim` models."""

from pathlib import Path

from dmgbench.models.named_model import XBD_LICENCE, NamedModel

MODELS = [
    NamedModel(
        name="fast",
        summary="Built in: ResNet-18 backbone, per-building voting",
        licence=XBD_LICENCE,
        loader=f"{__package__}.loader:load_int8_or_float_model",
        weights=Path(__file__).with_name("fast.safetensors"),
        architecture=f"{__package__}.architecture:FastArchitecture",
        post_only=True,
    ),
    NamedModel(
        name="slim",
        summary="Built in: half the size of fast, and more robust",
        licence=XBD_LICENCE,
        loader=f"{__package__}.loader:load_int8_or_float_model",
        weights=Path(__file__).with_name("slim.safetensors"),
        architecture=f"{__package__}.architecture:SlimArchitecture",
        post_only=True,
    ),
]
