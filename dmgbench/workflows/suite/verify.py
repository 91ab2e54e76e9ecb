"""Verification of results against their own counts and, optionally, against the data and the models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dmgbench.core.arguments import to_list
from dmgbench.core.errors import DmgbenchError
from dmgbench.core.progress import Progress, ignore_progress
from dmgbench.core.text_formatting import format_noun_count, format_truncated_list
from dmgbench.data.error_collection import map_collecting_errors
from dmgbench.data.xbd.content_hashes import compute_dataset_hashes, compute_tile_hashes
from dmgbench.data.xbd.file_names import normalize_tile_name
from dmgbench.data.xbd.tiles import Tile, find_tiles
from dmgbench.metrics.verification import VERIFIABLE_RESULT_TYPES, find_metric_mismatches
from dmgbench.results.base import Result
from dmgbench.results.evaluation import EvalResult
from dmgbench.results.speed import SpeedResult
from dmgbench.workflows.suite.rerun import RerunSettings, RerunUnavailableError, find_rerun_mismatch
from dmgbench.workflows.suite.result_files import ResultSource, read_results

MAX_LISTED_TILES = 3


@dataclass(frozen=True)
class Verification:
    """The outcome of `verify_result`. Each message starts with the name of its file.

    Attributes:
        passed: The checks that passed.
        mismatches: The differences that were found.
        warnings: The checks that could not be run, with the reason.
    """

    passed: list[str] = field(default_factory=list)
    mismatches: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def verified(self) -> bool:
        return not self.mismatches


def verify_result(
    result: ResultSource,
    data: str | Path | None = None,
    *,
    predictions: str | Path | None = None,
    weights: str | Path | Mapping[str, str | Path] | None = None,
    trusted_models: str | Sequence[str] = (),
    limit: int = 8,
    progress: Progress = ignore_progress,
) -> Verification:
    """Recompute the metrics of a result from its counts and, with `data`, check its hashes and rerun some tiles.

    Args:
        result: An `eval`, `speed` or `study` result, its file, or the output directory of `run_suite`.
        data: A directory that contains the result's tiles. None checks only the file itself.
        predictions: Saved masks to score instead of running the models, with one subdirectory per model if there are
            several.
        weights: The location of the weights on this machine: one path, or paths by the model's name in the result.
        trusted_models: Names of models in the result whose recorded code may be run, although it is neither built in
            nor a module in the working directory with the recorded checksum.
        limit: Maximum number of tiles to rerun per model.
        progress: Callback, called as `progress(task, done, total)`.

    Returns:
        The checks that passed, failed or could not be run. `verified` is true if none failed.

    Raises:
        DmgbenchError: If the result is unreadable or of another kind, `data` has no tiles, or an argument is invalid.
    """
    if data is None and (predictions or weights or trusted_models):
        raise DmgbenchError("--predictions, --weights and --trust apply only to running tiles again. Add --data.")
    if limit < 1:
        raise DmgbenchError(f"Invalid limit: {limit}. Specify at least 1 tile.")
    results_by_file_name = read_results(result)
    rerun_settings = RerunSettings(Path(predictions) if predictions else None, weights, to_list(trusted_models), limit)
    rerun_settings.validate_model_names(
        [
            model_scores
            for stored_result in results_by_file_name.values()
            if isinstance(stored_result, EvalResult)
            for model_scores in stored_result.results
        ]
    )
    tiles_by_name = None if data is None else {normalize_tile_name(tile.name): tile for tile in find_tiles(Path(data))}
    verification = Verification()
    for file_name, stored_result in results_by_file_name.items():
        if not isinstance(stored_result, VERIFIABLE_RESULT_TYPES):
            raise DmgbenchError(
                f"{file_name} is a {stored_result.kind} result. Specify a result of eval, speed, study or run."
            )
        file_verification = Verification(
            mismatches=[f"{mismatch}." for mismatch in find_metric_mismatches(stored_result)]
        )
        if file_verification.verified:
            file_verification.passed.append(
                f"the metrics match the {'samples' if stored_result.kind == 'speed' else 'counts'}."
            )
        if tiles_by_name is not None and isinstance(stored_result, EvalResult):
            _verify_evaluation(stored_result, tiles_by_name, rerun_settings, file_verification, progress)
        elif tiles_by_name is not None:
            _verify_timed_pairs(stored_result, tiles_by_name, file_verification)
        for field_name in ("passed", "mismatches", "warnings"):
            getattr(verification, field_name).extend(
                f"{file_name}: {message}" for message in getattr(file_verification, field_name)
            )
    return verification


def _verify_evaluation(
    result: EvalResult,
    tiles_by_name: Mapping[str, Tile],
    rerun_settings: RerunSettings,
    file_verification: Verification,
    progress: Progress,
) -> None:
    tile_names = list(dict.fromkeys(tile.name for model_scores in result.results for tile in model_scores.tile_counts))
    if not (
        _check_tiles_exist(tile_names, tiles_by_name, file_verification)
        and _check_tile_hashes(result, tiles_by_name, file_verification)
    ):
        return
    for model_scores in result.results:
        tile_count_text = format_noun_count(min(rerun_settings.tile_count, model_scores.tiles), "tile")
        try:
            if mismatch := find_rerun_mismatch(result, model_scores, tiles_by_name, rerun_settings, progress):
                file_verification.mismatches.append(f"{model_scores.model}: {mismatch}")
            else:
                file_verification.passed.append(f"{model_scores.model} reproduces its counts on {tile_count_text}.")
        except RerunUnavailableError as error:
            file_verification.warnings.append(f"{model_scores.model} was not run again. {error}")


def _check_tiles_exist(
    tile_names: Sequence[str], tiles_by_name: Mapping[str, Tile], file_verification: Verification
) -> bool:
    if missing_names := [name for name in tile_names if normalize_tile_name(name) not in tiles_by_name]:
        file_verification.mismatches.append(f"the data lacks {format_truncated_list(missing_names, MAX_LISTED_TILES)}.")
    return not missing_names


def _check_tile_hashes(result: EvalResult, tiles_by_name: Mapping[str, Tile], file_verification: Verification) -> bool:
    """Record in `file_verification` whether the image and label hashes match, and return False on a mismatch."""
    tile_names = [name for name in result.tile_hashes if normalize_tile_name(name) in tiles_by_name]
    actual_hashes = map_collecting_errors(
        compute_tile_hashes, [tiles_by_name[normalize_tile_name(name)] for name in tile_names]
    )
    previous_mismatch_count = len(file_verification.mismatches)
    for file_kind in ("images", "labels"):
        digest_pairs_by_tile = {
            name: (getattr(result.tile_hashes[name], file_kind), getattr(actual_hash, file_kind))
            for name, actual_hash in zip(tile_names, actual_hashes, strict=True)
        }
        if changed_names := [
            name
            for name, digest_pair in digest_pairs_by_tile.items()
            if all(digest_pair) and digest_pair[0] != digest_pair[1]
        ]:
            file_verification.mismatches.append(
                f"the {file_kind} of {format_truncated_list(changed_names, MAX_LISTED_TILES)} "
                "differ from their content hash."
            )
        elif digest_pairs_by_tile and all(map(all, digest_pairs_by_tile.values())):
            file_verification.passed.append(
                f"the {file_kind} of {format_noun_count(len(tile_names), 'tile')} match their content hash."
            )
        else:
            file_verification.warnings.append(
                f"the {file_kind} were not checked, because their content hash or files are absent."
            )
    return len(file_verification.mismatches) == previous_mismatch_count


def _verify_timed_pairs(result: Result, tiles_by_name: Mapping[str, Tile], file_verification: Verification) -> None:
    if not (isinstance(result, SpeedResult) and result.images_sha256):
        file_verification.warnings.append("the data was not checked, because the result has no content hash.")
    elif _check_tiles_exist(result.tile_names, tiles_by_name, file_verification):
        tile_hashes = {
            name: compute_tile_hashes(tiles_by_name[normalize_tile_name(name)]) for name in result.tile_names
        }
        if compute_dataset_hashes(tile_hashes)[0] == result.images_sha256:
            file_verification.passed.append("the timed images match their content hash.")
        else:
            file_verification.mismatches.append("the timed images differ from their content hash.")
