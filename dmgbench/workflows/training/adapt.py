"""Unsupervised adaptation of a damage model to one event."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import NoneType

import msgspec

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.events import is_synthetic_tile
from dmgbench.core.files import compute_sha256
from dmgbench.core.model_metadata import TrainedOn
from dmgbench.core.progress import Progress, ignore_progress
from dmgbench.data.error_collection import map_collecting_errors
from dmgbench.data.xbd.file_names import FileRole
from dmgbench.data.xbd.tiles import Tile, check_images, find_pairs
from dmgbench.engine.run_directory import RunIdentity
from dmgbench.models.architecture import Architecture
from dmgbench.models.catalog import TRAINABLE_ARCHITECTURES, get_checkpoint_path, is_callable_reference
from dmgbench.models.checkpoint import Checkpoint, write_checkpoint
from dmgbench.models.registry import DEFAULT_MODEL
from dmgbench.results.base import write_result
from dmgbench.results.fairness import AdaptResult
from dmgbench.results.provenance import get_package_versions
from dmgbench.training.adaptation import AdaptSettings, adapt_network
from dmgbench.training.config import CROP_MULTIPLE, MIN_CROP_SIZE
from dmgbench.training.lineage import resolve_network
from dmgbench.training.self_training import initialize_single_process
from dmgbench.training.training_directory import open_training_directory

CHECKPOINT_FILE, RESULT_FILE = "adapted.safetensors", "adapt.json"
MAX_SIDE_PX = 2048  # pseudo-labels are predicted for a whole pair at once
SETTINGS_BY_METHOD = {
    "bn": ("event_weight",),
    "cbst": ("rounds", "cbst_rate", "kept_share"),
    "iast": ("rounds", "iast_rate"),
}
DEFAULT_SETTINGS = AdaptSettings()


def adapt(
    data: str | Path,
    event: str,
    out: str | Path,
    *,
    method: str = "cbst",
    model: str | Path = DEFAULT_MODEL,
    weights: str | Path | None = None,
    settings: AdaptSettings = DEFAULT_SETTINGS,
    device: str = "auto",
    overwrite: bool = False,
    command: Sequence[str] = (),
    progress: Progress = ignore_progress,
) -> AdaptResult:
    """Adapt a damage model to one event, using only its images. Repeat the call to resume an interrupted run.

    No label file is opened. Adaptation can reduce accuracy, so score the result on labelled tiles before using it.

    Args:
        data: xBD directory that contains the event's image pairs, each 64 to 2,048 px on a side.
        event: Name of the event, such as "joplin-tornado".
        out: Output directory for `adapted.safetensors` and `adapt.json`.
        method: "cbst" (class-balanced self-training), "iast" (instance-adaptive self-training) or "bn"
            (re-estimation of the batch normalization statistics).
        model: Built-in model name, checkpoint file, or "package.module:Net" reference to a torch module.
        weights: Weights file for a built-in model or a torch module. Not allowed if `model` is a checkpoint.
        settings: Step count, batch size, crop size and method-specific hyperparameters. The crop size is limited to
            the smallest tile.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        overwrite: Whether to discard saved progress and replace existing results in `out`.
        command: The command line to record in the result.
        progress: Callback, called as `progress(task, done, total)`.

    Returns:
        The checkpoint path, tiles and settings of the run, as written to `adapt.json`.

    Raises:
        DmgbenchError: If an argument or image is invalid, the model has random weights, the output would replace the
            source checkpoint, or `out` is locked or contains a different job.
    """
    if method not in SETTINGS_BY_METHOD or settings.steps < 1:
        raise DmgbenchError(
            f"Cannot adapt with method {method!r} for {settings.steps} steps. "
            f"Choose from {', '.join(SETTINGS_BY_METHOD)}, with 1 step or more."
        )
    tiles, output_path = find_pairs(Path(data), [event]), Path(out, CHECKPOINT_FILE)
    architecture, checkpoint, source_sha256 = _load_initial_checkpoint(str(model), weights, output_path)
    max_crop_px = min(map_collecting_errors(_validate_tile_size, tiles)) // CROP_MULTIPLE * CROP_MULTIPLE
    settings = msgspec.structs.replace(settings, crop=min(settings.crop, max_crop_px))
    used_settings = {name: getattr(settings, name) for name in ("steps", "batch", "crop", *SETTINGS_BY_METHOD[method])}
    event, tile_names = tiles[0].event, [tile.name.lower() for tile in tiles]
    adaptation_record = {
        "event": event,
        "method": method,
        "from": source_sha256,
        "images_seen": tile_names,
        "labels_seen": [],
        **used_settings,
    }
    result = AdaptResult(
        command=list(command),
        versions=get_package_versions(),
        data=str(Path(data).resolve()),
        synthetic=any(map(is_synthetic_tile, tile_names)),
        model=str(model),
        event=event,
        method=method,
        tiles=tile_names,
        trained_on_event=event in TrainedOn(checkpoint.training_tiles).events,
        settings=used_settings,
        checkpoint=str(output_path),
    )
    processes = initialize_single_process(device)

    def run_adaptation(work_directory: Path) -> None:
        adapt_network(checkpoint.network, architecture, tiles, method, settings, processes, work_directory, progress)
        adaptation_history = [*checkpoint.recipe.get("adaptations", []), adaptation_record]
        write_checkpoint(
            replace(checkpoint, recipe=checkpoint.recipe | {"adaptations": adaptation_history}), output_path
        )
        write_result(result, output_path.with_name(RESULT_FILE))

    file_sizes = [
        tile.require_path(role).stat().st_size for tile in tiles for role in (FileRole.PRE_IMAGE, FileRole.POST_IMAGE)
    ]
    run_identity = RunIdentity.from_settings(
        adaptation_record | {"code": architecture.settings_sha256, "images": file_sizes}
    )
    with open_training_directory(Path(out), overwrite, processes) as training_directory:
        training_directory.reserve_job(CHECKPOINT_FILE, run_identity, [output_path, output_path.with_name(RESULT_FILE)])
        training_directory.run_job_once(CHECKPOINT_FILE, NoneType, run_adaptation)
    return result


def _load_initial_checkpoint(
    model_reference: str, weights_path: str | Path | None, output_path: Path
) -> tuple[Architecture, Checkpoint, str | None]:
    """Return the architecture, the checkpoint to adapt, and the SHA-256 of its file if it has one."""
    architecture_name = (
        model_reference
        if model_reference in TRAINABLE_ARCHITECTURES or is_callable_reference(model_reference)
        else None
    )
    if weights_path and not architecture_name:
        raise DmgbenchError(f"{model_reference} is a checkpoint that already contains weights. Omit --weights.")
    source_path = (
        Path(weights_path)
        if weights_path
        else None
        if is_callable_reference(model_reference)
        else get_checkpoint_path(model_reference)
    )
    if source_path and source_path.resolve() == output_path.resolve():
        raise DmgbenchError(f"Adapting {source_path} would overwrite it. Choose another output directory.")
    _, architecture, checkpoint = resolve_network(architecture_name, source_path)
    if not checkpoint:
        raise DmgbenchError(f"{model_reference} has random weights. Specify trained weights with --weights FILE.")
    return architecture, checkpoint, compute_sha256(source_path) if source_path else None


def _validate_tile_size(tile: Tile) -> int:
    """Validate a tile's images and their size, and return the shorter side in pixels."""
    image_size = check_images(tile)
    if min(image_size) < MIN_CROP_SIZE or max(image_size) > MAX_SIDE_PX:
        raise DmgbenchError(
            f"The pair {tile.name} is {image_size[1]} x {image_size[0]} px, but adaptation requires sides of "
            f"{MIN_CROP_SIZE} to {MAX_SIDE_PX} px. Split the imagery into tiles of that size."
        )
    return min(image_size)
