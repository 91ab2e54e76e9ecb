"""Registry entries for the Siamese U-Net models."""

from pathlib import Path

from dmgbench.models.named_model import XBD_LICENCE, NamedModel
from dmgbench.models.published.release import build_single_file_release

_REPOSITORY = "microsoft/building-damage-assessment-cnn-siamese"

MODELS = [
    NamedModel(
        name="siamese-unet",
        summary="Gholami et al. 2022, trained by us",
        licence=XBD_LICENCE,
        loader=f"{__package__}.model:load_siamese_model",
        weights=Path(__file__).with_name("siamese-unet.safetensors"),
        architecture=f"{__package__}.architecture:SiameseArchitecture",
    ),
    NamedModel(
        name="siamese-authors",
        summary="Gholami et al. 2022, with its authors' checkpoint and postprocessing",
        licence="MIT",
        loader=f"{__package__}.authors_model:AuthorsModel",
        release=build_single_file_release(
            f"https://github.com/{_REPOSITORY}",
            f"https://raw.githubusercontent.com/{_REPOSITORY}/2ccc80789143d7361a14735d5884830688a4e4b4/models",
            "model_best.pth.tar",
            "git:780b87cd31652d33b7afee32000d62a4c094fa4e",
        ),
    ),
]
