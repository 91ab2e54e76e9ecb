"""The TOML description of a network's inputs and outputs."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.identity import IdentityText, serialize_record
from dmgbench.models.external.settings import SizeMultiple, TrainingData, WindowSize, read_settings
from dmgbench.models.output_roles import OutputRole

ONNX_METADATA_KEY = "dmgbench"
DESCRIPTION_TEMPLATE = """\
inputs = "two-images"              # (pre, post); or "six-channels", pre first
colours = "rgb"                    # or "bgr"
divide_by = 255                    # then, if needed, mean = [r, g, b] and std = [r, g, b]
outputs = ["buildings", "damage"]  # in order; or ["damage"], with the background first
scores = "logits"                  # or "probabilities" or "classes\""""

type Positive = Annotated[float, Meta(gt=0, lt=1e9)]
type Finite = Annotated[float, Meta(gt=-1e9, lt=1e9)]


class Description(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The input and output format of a network, with the TOML keys documented in docs/your-model.md.

    A key is required if an incorrect default would silently corrupt the masks.
    """

    inputs: Literal["two-images", "six-channels"]
    colours: Literal["rgb", "bgr"]
    divide_by: Positive
    mean: tuple[Finite, Finite, Finite] = (0.0, 0.0, 0.0)
    std: tuple[Positive, Positive, Positive] = (1.0, 1.0, 1.0)
    outputs: tuple[OutputRole, ...]
    scores: Literal["logits", "probabilities", "classes"]
    upsample: Literal["bilinear", "nearest"] | None = None
    crop: Annotated[int, Meta(ge=0, le=1024)] | None = (
        None  # pixels that the network crops from each side; None detects it
    )
    vote: bool = False
    multiple: SizeMultiple = 32
    window: WindowSize = 1024
    size: SizeMultiple | None = None  # side length, if the network accepts only one input size
    name: str | None = None
    licence: str | None = None  # license of the weights
    trained_on: TrainingData | None = None

    def __post_init__(self) -> None:
        active_roles = [role for role in self.outputs if role != "ignore"]
        if "damage" not in active_roles or len(active_roles) != len(set(active_roles)):
            raise ValueError(f'`outputs` is {list(self.outputs)}, but must list "damage" and may repeat only "ignore"')
        if self.scores == "classes" and self.upsample == "bilinear":
            raise ValueError('class indices cannot be interpolated: set upsample = "nearest"')
        if self.size and self.size <= 2 * (self.crop or 0):
            raise ValueError(
                f"`crop` must be less than half of `size`, but `crop` is {self.crop} and `size` is {self.size}"
            )

    @property
    def identity(self) -> IdentityText:
        return serialize_record(
            "Description",
            {
                "inputs": self.inputs,
                "colours": self.colours,
                "divide_by": self.divide_by,
                "mean": self.mean,
                "std": self.std,
                "outputs": self.outputs,
                "scores": self.scores,
                "upsample": self.upsample,
                "vote": self.vote,
                "multiple": self.multiple,
                "window": self.window,
                "size": self.size,
                "name": self.name,
                "licence": self.licence,
                "trained_on": self.trained_on,
                **({} if self.crop is None else {"crop": self.crop}),  # omitted if None, so stored identities match
            },
        )

    def apply_fixed_size(self, height: int | None, width: int | None, model_path: Path) -> "Description":
        """Apply the input size that a model file fixes.

        Args:
            height: Fixed input height, or None if it is dynamic.
            width: Fixed input width, or None if it is dynamic.
            model_path: Model file, for error messages.

        Returns:
            A copy of the description, with `size` set if the file fixes it.

        Raises:
            DmgbenchError: If the fixed size is not square or conflicts with `size`.
        """
        if height != width or (height and self.size and height != self.size):
            raise DmgbenchError(
                f"{model_path} accepts only images of {width or 'any'} x {height or 'any'} px. "
                "Export it with a square or dynamic size, and omit `size` from its TOML file."
            )
        return replace(self, size=height or self.size)


def read_description(model_path: Path) -> Description:
    """Read the description of a model, such as `net.toml` for `net.onnx` or `net.py`.

    Args:
        model_path: Model file or Python module.

    Returns:
        The validated contents of the TOML file that has the same base name.

    Raises:
        DmgbenchError: If the TOML file is missing or invalid.
    """
    toml_path = model_path.with_suffix(".toml")
    if not toml_path.is_file():
        raise DmgbenchError(
            f"{model_path} has no description of its inputs and outputs. "
            f"Write {toml_path} like this, and correct each line:\n\n{DESCRIPTION_TEMPLATE}"
        )
    return read_settings(toml_path, Description)
