"""The configuration of a training run."""

from collections.abc import Iterator

from msgspec import Struct

from dmgbench.core.errors import raise_validation_errors
from dmgbench.core.events import XBD_EVENT_HAZARDS

DEFAULT_NETWORK, DEFAULT_STEP_COUNT = "fast", 1400
HAZARD_NAMES = sorted({*XBD_EVENT_HAZARDS.values()})
CROP_MULTIPLE, MIN_CROP_SIZE, MAX_CROP_SIZE = 32, 64, 2048
AUGMENTATIONS, OPTIMIZERS = ("robust", "basic"), ("adamw", "muon")
# Run identities omit these values, because runs that predate the two options used them.
IMPLICIT_OPTIONS = {"augmentation": "basic", "optimizer": "adamw"}


class TrainingConfig(Struct, frozen=True, kw_only=True):
    """Training options, stored in checkpoint metadata. None selects a default for the model, hardware and data.

    Attributes:
        model: Network to train. Defaults to that of `start`, or else to `DEFAULT_NETWORK`.
        steps: Number of steps in each stage.
        batch_size: Crops per step in each process.
        crop: Side of a crop in pixels.
        rate: Peak learning rate.
        seed: Seed for weight initialization, sampling and augmentation.
        damage_hazard: The only hazard whose damage labels are used. None uses all hazards.
        start: Checkpoint or built-in model to fine-tune.
        teacher: Checkpoint or built-in model to distill.
        backbone: timm model name of the encoder.
        pretrained: Initialize the backbone with ImageNet weights.
        all_tiles: Train on the validation tiles too.
        augmentation: "robust" for degradations and synthetic damage, or "basic" for mild color jitter.
        optimizer: "adamw" for the architecture's own variant of Adam, or "muon" for `RelativeMuon`.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        precision: "auto", "fp32", "fp16" or "bf16".

    Raises:
        DmgbenchError: If a value is out of range or two options conflict.
    """

    model: str | None = None
    steps: int = DEFAULT_STEP_COUNT
    batch_size: int | None = None
    crop: int | None = None
    rate: float | None = None
    seed: int = 0
    damage_hazard: str | None = None
    start: str | None = None
    teacher: str | None = None
    backbone: str | None = None
    pretrained: bool | None = None
    all_tiles: bool = False
    augmentation: str | None = None
    optimizer: str | None = None
    device: str = "auto"
    precision: str = "auto"

    def __post_init__(self) -> None:
        raise_validation_errors(list(self._iter_validation_errors()))

    @property
    def identity(self) -> dict[str, object]:
        return {
            "model": self.model,
            "steps": self.steps,
            "batch_size": self.batch_size,
            "crop": self.crop,
            "rate": self.rate,
            "seed": self.seed,
            "damage_hazard": self.damage_hazard,
            "start": self.start,
            "teacher": self.teacher,
            "backbone": self.backbone,
            "pretrained": self.pretrained,
            "all_tiles": self.all_tiles,
            "device": self.device,
            "precision": self.precision,
        } | {
            name: value
            for name, implicit_value in IMPLICIT_OPTIONS.items()
            if (value := getattr(self, name)) != implicit_value
        }

    def _iter_validation_errors(self) -> Iterator[str]:
        if self.steps < 1 or (self.batch_size is not None and self.batch_size < 1):
            yield (
                f"The steps and the batch size must be 1 or more, got steps={self.steps}, batch_size={self.batch_size}."
            )
        if not 0 <= self.seed < 2**32:
            yield f"The seed must be from 0 to {2**32 - 1}, got {self.seed}."
        if self.rate is not None and not 0 < self.rate <= 1:
            yield f"The learning rate must be above 0 and at most 1, not {self.rate}."
        if self.crop is not None and (self.crop % CROP_MULTIPLE or not MIN_CROP_SIZE <= self.crop <= MAX_CROP_SIZE):
            yield (
                f"The crop size must be a multiple of {CROP_MULTIPLE} from {MIN_CROP_SIZE} to {MAX_CROP_SIZE}, "
                f"got {self.crop}."
            )
        if self.damage_hazard not in (None, *HAZARD_NAMES):
            yield f"Unknown hazard {self.damage_hazard!r}. Choose from {', '.join(HAZARD_NAMES)}."
        if self.augmentation not in (None, *AUGMENTATIONS):
            yield f"Unknown augmentation {self.augmentation!r}. Choose from {', '.join(AUGMENTATIONS)}."
        if self.optimizer not in (None, *OPTIMIZERS):
            yield f"Unknown optimizer {self.optimizer!r}. Choose from {', '.join(OPTIMIZERS)}."
        if self.start and (self.backbone or self.pretrained):
            yield "The checkpoint determines the backbone. With --from, omit --backbone and --pretrained."
        if self.teacher and self.damage_hazard:
            yield "A teacher would leak the damage labels of other hazards. Omit --teacher or --damage-hazard."
