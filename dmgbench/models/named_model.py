"""The registry entry of a named model. Each model package lists its entries as `MODELS` in `entry.py`."""

import pkgutil
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.model_metadata import ModelSpec, TrainedOn
from dmgbench.models.damage_model import DamageModel
from dmgbench.models.published.cache import ModelCache
from dmgbench.models.published.release import Release

XBD_LICENCE = "CC-BY-NC-SA-4.0"  # weights trained on xBD inherit the dataset's license
TRAIN_AND_TIER3 = TrainedOn.from_names(["train", "tier3"])


@dataclass(frozen=True, kw_only=True)
class NamedModel:
    """A registry entry. Code is referenced as `module:attribute` and imported lazily, so listing imports no torch."""

    name: str
    summary: str
    licence: str  # SPDX identifier of the license of the weights
    loader: str  # maps a ModelSpec to a DamageModel
    weights: Path | None = None  # checkpoint bundled with the package
    release: Release | None = None  # published files that `download` fetches
    weights_source: str = ""  # where to obtain the weights if there is neither `weights` nor `release`
    trained_on: TrainedOn | None = None  # None if the checkpoint lists the training set, or if it is unknown
    architecture: str | None = None  # reference to an `Architecture`, if it can be trained, adapted and exported
    post_only: bool = False  # the default weights were measured to classify footprints with a zero-filled pre image
    ensemble: bool = False  # has multiple networks, which makes compilation slow
    script: Path | None = None  # TOML file that runs the authors' script from --checkout

    @property
    def weights_instructions(self) -> str:
        option_hint = f"pass --weights {self.name}=PATH"
        return (
            f"run `dmgbench download {self.name}`, or {option_hint}"
            if self.release
            else f"{option_hint} ({self.weights_source})"
        )

    def load(self, spec: ModelSpec) -> DamageModel:
        """Load the model and attach this entry's metadata, unless `spec` replaces the bundled checkpoint.

        Args:
            spec: Device, precision and weights selected by the caller.

        Returns:
            The loaded model.

        Raises:
            DmgbenchError: If the weights are missing or invalid, or the options do not apply to this model.
        """
        model = self._instantiate_model(spec)
        if self.weights and spec.weights:  # a user-supplied checkpoint has its own metadata
            return model
        model.post_only = self.post_only
        model.trained_on = model.trained_on or self.trained_on
        if not model.card.random_weights:
            model.card = replace(model.card, licence=self.licence)
        return model

    def get_script_path(self, spec: ModelSpec) -> Path | None:
        """Return the script configuration that `spec` selects.

        Args:
            spec: Device, precision and weights selected by the caller.

        Returns:
            The TOML file, or None if the model runs in process.

        Raises:
            DmgbenchError: If `spec.checkout` is set but the model has no script.
        """
        if spec.checkout and not self.script:
            raise DmgbenchError(f"{self.name} has no single-pair script to run from {spec.checkout}. Omit --checkout.")
        return self.script if spec.checkout else None

    def _instantiate_model(self, spec: ModelSpec) -> DamageModel:
        if script_path := self.get_script_path(spec):
            from dmgbench.models.external.script import load_script_model

            return load_script_model(script_path, spec)
        if self.release and not spec.weights and (cached_weights := ModelCache(self.name).find_weights()):
            spec = replace(spec, weights=str(cached_weights))
        if not (self.weights or spec.weights or spec.allow_random_weights):
            raise DmgbenchError(
                f"{self.name} requires its authors' weights: {self.weights_instructions}. "
                "Only `dmgbench speed` runs without them."
            )
        return pkgutil.resolve_name(self.loader)(spec)
