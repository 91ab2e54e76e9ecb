"""Reproduction of a sample of a result's tile counts. The result may be untrusted."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.files import compute_sha256
from dmgbench.core.model_metadata import ModelSpec
from dmgbench.core.progress import Progress
from dmgbench.core.text_formatting import convert_to_file_name, format_noun_count
from dmgbench.data.xbd.file_names import normalize_tile_name
from dmgbench.data.xbd.tiles import IMAGE_ROLES, Tile
from dmgbench.engine.executor import open_executor
from dmgbench.engine.monitor import describe_hardware
from dmgbench.models.catalog import MODELS, is_callable_reference
from dmgbench.results.evaluation import EvalResult, ModelScores, TileCounts
from dmgbench.results.provenance import get_package_versions
from dmgbench.workflows.evaluation.evaluate import load_trained_model
from dmgbench.workflows.evaluation.scoring import score_model, score_saved_predictions

# Tolerances are fractions of the building pixel count. Rounding varies with processor, library version and precision.
SAME_ENVIRONMENT_TOLERANCE, OTHER_ENVIRONMENT_TOLERANCE = 0.001, 0.02
OBJECT_TOLERANCE_FACTOR = 5  # one pixel can split or merge buildings
CODE_FREE_SUFFIXES = (".safetensors", ".onnx")


class RerunUnavailableError(DmgbenchError):
    """Raised if a model's code, weights or masks are not available on this machine."""


@dataclass(frozen=True)
class RerunSettings:
    """The arguments of `verify_result` that apply to rerunning inference."""

    predictions_directory: Path | None
    weights: str | Path | Mapping[str, str | Path] | None
    trusted_models: Sequence[str]
    tile_count: int

    def validate_model_names(self, model_scores_list: Sequence[ModelScores]) -> None:
        """Check the settings against the models of the results.

        Args:
            model_scores_list: The scores of every model to verify.

        Raises:
            DmgbenchError: If a setting names no model of the results, or is ambiguous.
        """
        model_names = list(dict.fromkeys(model_scores.model for model_scores in model_scores_list))
        referenced_names = [*self.trusted_models, *(self.weights if isinstance(self.weights, Mapping) else ())]
        if unknown_names := [name for name in referenced_names if name not in model_names]:
            raise DmgbenchError(f"The result has no model {unknown_names[0]}. Choose from: {', '.join(model_names)}.")
        if isinstance(self.weights, str | Path) and len(model_names) > 1:
            raise DmgbenchError(f"Write --weights NAME=PATH, with one of these as NAME: {', '.join(model_names)}.")


def find_rerun_mismatch(
    eval_result: EvalResult,
    model_scores: ModelScores,
    tiles_by_name: Mapping[str, Tile],
    rerun_settings: RerunSettings,
    progress: Progress,
) -> str | None:
    """Score a sample of tiles again, and compare their counts with the stored ones.

    Args:
        eval_result: The result that contains `model_scores`.
        model_scores: Stored per-tile counts of the model to rerun.
        tiles_by_name: The dataset's tiles by normalized name, including all that `model_scores` was scored on.
        rerun_settings: The sample size, and the location of weights and masks.
        progress: Callback, called as `progress(task, done, total)`.

    Returns:
        A mismatch message, or None if the counts agree.

    Raises:
        RerunUnavailableError: If the model cannot be run locally, and there are no saved masks.
        DmgbenchError: If a tile, or a file that `rerun_settings` names, is invalid.
    """
    # The sample is seeded with all stored tile counts, so editing the counts of any tile changes the sample.
    stored_tile_counts = random.Random(repr(model_scores.tile_counts)).sample(
        model_scores.tile_counts, min(rerun_settings.tile_count, model_scores.tiles)
    )
    sampled_tiles = [tiles_by_name[normalize_tile_name(tile.name)] for tile in stored_tile_counts]
    if masks_directory := _find_masks_directory(eval_result, model_scores, rerun_settings):
        recomputed_scores, tolerance = score_saved_predictions(model_scores.model, masks_directory, sampled_tiles), 0.0
    else:
        if not all(tile.files.keys() >= IMAGE_ROLES for tile in sampled_tiles):
            raise RerunUnavailableError("The data has no images. Specify its saved masks with --predictions.")
        model_spec = _build_spec(model_scores, rerun_settings)
        try:
            loaded_model = load_trained_model(model_spec)
        except DmgbenchError as error:
            raise (error if _get_weights(model_scores, rerun_settings) else RerunUnavailableError(error)) from None
        assert model_scores.card is not None
        if loaded_model.card.weights_sha256 != model_scores.card.weights_sha256:
            return "the weights on this machine differ from their checksum in the result."
        with open_executor(loaded_model) as executor:
            recomputed_scores = score_model(executor, sampled_tiles, progress=progress)
        is_same_environment = (
            eval_result.hardware,
            eval_result.versions,
            model_scores.card.device,
            model_scores.card.precision,
        ) == (
            describe_hardware(),
            get_package_versions(),
            loaded_model.card.device,
            loaded_model.card.precision,
        )
        tolerance = SAME_ENVIRONMENT_TOLERANCE if is_same_environment else OTHER_ENVIRONMENT_TOLERANCE
    for count_unit, max_difference in (("pixel", tolerance), ("building", tolerance * OBJECT_TOLERANCE_FACTOR)):
        stored_counts, new_counts = (
            _stack_counts(counts, count_unit) for counts in (stored_tile_counts, recomputed_scores.tile_counts)
        )
        if (
            relative_difference := np.abs(new_counts - stored_counts).sum() / max(new_counts.sum(), 1)
        ) > max_difference:
            return (
                f"the {count_unit} counts of {format_noun_count(len(stored_tile_counts), 'tile')} differ by "
                f"{relative_difference:.2%} when they are scored again. The tolerance is {max_difference:.1%}."
            )
    return None


def _stack_counts(tile_counts_list: Sequence[TileCounts], count_unit: str) -> np.ndarray:
    if count_unit == "pixel":
        return np.array(
            [[*tile_counts.building_pixels, *np.ravel(tile_counts.confusion)] for tile_counts in tile_counts_list]
        )
    return np.array([tile_counts.buildings for tile_counts in tile_counts_list])


def _find_masks_directory(result: EvalResult, model_scores: ModelScores, rerun_settings: RerunSettings) -> Path | None:
    if predictions_directory := rerun_settings.predictions_directory:
        if (model_directory := predictions_directory / convert_to_file_name(model_scores.model)).is_dir():
            return model_directory
        if len(result.results) == 1 or not predictions_directory.is_dir():
            return predictions_directory
    return (
        Path(model_scores.predictions) if model_scores.predictions and Path(model_scores.predictions).is_dir() else None
    )


def _get_weights(model_scores: ModelScores, rerun_settings: RerunSettings) -> str | Path | None:
    return (
        rerun_settings.weights.get(model_scores.model)
        if isinstance(rerun_settings.weights, Mapping)
        else rerun_settings.weights
    )


def _build_spec(model_scores: ModelScores, rerun_settings: RerunSettings) -> ModelSpec:
    """Return the `ModelSpec` for a local rerun, with the supported precision closest to the recorded one."""
    model_spec, model_card = model_scores.spec, model_scores.card
    if model_spec is None or model_card is None:
        raise RerunUnavailableError(
            f"Specify a directory with its masks in {convert_to_file_name(model_scores.model)}/ with --predictions."
        )
    if weights_path := _get_weights(model_scores, rerun_settings):
        is_model_file = model_spec.model not in MODELS and model_spec.model.lower().endswith(CODE_FREE_SUFFIXES)
        model_spec = (
            replace(model_spec, model=str(weights_path))
            if is_model_file
            else replace(model_spec, weights=str(weights_path))
        )
    if model_scores.model not in rerun_settings.trusted_models and _runs_unverified_code(model_spec, model_scores):
        raise RerunUnavailableError(
            f"It would run the code {model_spec.python + ' ' if model_spec.python else ''}"
            f"{model_spec.checkout or model_spec.model}. "
            f"Run verify from the directory that contains the same module, or add --trust {model_scores.model}."
        )
    if model_card.device != "cpu":
        return replace(
            model_spec, device="auto", precision="float" if model_card.precision != "own" else "auto", compile=False
        )
    precision = (
        model_card.precision
        if model_card.precision in ("int8", "fp32") and model_spec.model in MODELS
        else model_spec.precision
    )
    return replace(model_spec, device="cpu", precision=precision, compile=False)


def _runs_unverified_code(model_spec: ModelSpec, model_scores: ModelScores) -> bool:
    """Test whether `model_spec` names code that is neither built in nor a local module with the recorded checksum."""
    if model_spec.checkout or model_spec.python:
        return True
    if model_spec.model in MODELS:
        return False
    if not is_callable_reference(model_spec.model):
        return Path(model_spec.model).suffix.lower() not in CODE_FREE_SUFFIXES
    module_path = Path(*model_spec.model.partition(":")[0].split("."))
    local_paths = filter(Path.is_file, (Path(f"{module_path}.py"), module_path / "__init__.py"))
    return not (
        model_scores.provenance and model_scores.provenance.module_sha256 in [*map(compute_sha256, local_paths)]
    )
