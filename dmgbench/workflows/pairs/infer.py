"""Inference on plain image pairs, with resumable output directories."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from dmgbench.core.damage_classes import Damage
from dmgbench.core.errors import DmgbenchError
from dmgbench.core.files import check_path_encoding
from dmgbench.core.progress import Progress, ignore_progress, track_progress
from dmgbench.core.text_formatting import format_truncated_list
from dmgbench.data.images import Size
from dmgbench.data.xbd.file_names import get_pair_name
from dmgbench.data.xbd.tiles import Tile, build_pair_tile, check_images, find_pairs
from dmgbench.engine.executor import ExecutionOptions, Executor, open_executor
from dmgbench.engine.resume import resolve_model_for_directory
from dmgbench.engine.run_directory import RunDirectory
from dmgbench.engine.tile_checks import check_tiles
from dmgbench.inference.policy import DIRECTORY_POLICY, SINGLE_PAIR_POLICY, ValidationPolicy
from dmgbench.models.damage_model import DamageModel
from dmgbench.results.validation_findings import ValidationFinding, raise_findings
from dmgbench.validation.alignment import parse_offset
from dmgbench.validation.scale import validate_pixel_size
from dmgbench.workflows.pairs.outputs import PairOutputs, PairSummary
from dmgbench.workflows.pairs.processing import PairJob, PairTask, describe_pair_run, run_pair_tasks
from dmgbench.workflows.pairs.validation import iter_name_warnings, validate_path_order, validate_task_scales


@dataclass(frozen=True)
class InferenceResult:
    """The result of `infer_pair` or `infer_folder`.

    Attributes:
        outputs: Location and selection of the output files.
        pairs: Summary of each pair, including resumed pairs.
        resumed: Number of pairs that an earlier run had completed.
        warnings: Messages about validation findings, fully occluded pairs, file names and recomputed results.
        pixel_size: The meters per pixel that the caller specified, or None if 0.5 was assumed.
    """

    outputs: PairOutputs
    pairs: list[PairSummary]
    resumed: int
    warnings: tuple[str, ...] = ()
    pixel_size: float | None = None

    @property
    def buildings(self) -> dict[Damage, int]:
        """The number of buildings in each damage class, summed over all pairs."""
        return {damage: sum(pair.buildings[damage] for pair in self.pairs) for damage in Damage}


def infer_pair(
    model: DamageModel | str,
    pre: str | Path,
    post: str | Path,
    out: str | Path,
    *,
    competition_names: bool = False,
    cloud_mask: str | Path | None = None,
    pixel_size: float | None = None,
    offset: str | Sequence[float] | None = None,
    force: bool = False,
    overwrite: bool = False,
) -> InferenceResult:
    """Detect and classify the buildings in one pair of plain (not georeferenced) images.

    Writes a localization mask, a damage mask, an overview image and a GeoJSON file of building polygons.

    Args:
        model: A loaded model, or a model name, which is loaded with the default options.
        pre: Path of the pre-disaster image: PNG, JPEG or TIFF.
        post: Path of the post-disaster image, which must have the same size.
        out: Output directory. It is created if necessary.
        competition_names: Whether the masks use the file names that the xView2 scorer expects.
        cloud_mask: Raster of the same size as `post` that marks clouds. Buildings under them are not assessed.
        pixel_size: Meters per pixel, from 0.01 to 100. None means 0.5. The masks always have the input's size.
        offset: Estimated offset of `post` relative to `pre` in meters, as `(east, north)` or "EAST,NORTH". It is
            needed only if the offset is too large to be detected automatically.
        force: Whether to classify a pair that fails validation. The findings are recorded in the output.
        overwrite: Whether to discard saved progress and replace existing results in `out`.

    Returns:
        The building counts, warnings and output locations.

    Raises:
        DmgbenchError: If an argument or image is invalid, the pair fails validation and `force` is False, an output
            would replace an input, or `out` is locked or contains a different job.
    """
    pre, post = Path(pre), Path(post)
    findings = validate_path_order(pre, post)
    raise_findings(findings, force)
    tile = build_pair_tile(get_pair_name(pre), pre, post)
    outputs = PairOutputs(Path(out), competition_names, geojson=True, with_overview=True)
    job = _build_job(outputs, SINGLE_PAIR_POLICY, pixel_size, offset, force, cloud_mask)
    for image_path in (pre, post):
        check_path_encoding(image_path.resolve())
        if image_path.resolve() in map(Path.resolve, outputs.get_paths(tile.name).values()):
            raise DmgbenchError(f"An output would replace {image_path}. Choose another output directory.")
    with open_executor(resolve_model_for_directory(model, Path(out), overwrite)) as executor:
        result = _run_inference(executor, job, [tile], overwrite, findings=findings)
    return replace(result, warnings=(*iter_name_warnings(pre, post), *result.warnings))


def infer_folder(
    model: DamageModel | str,
    data: str | Path,
    out: str | Path,
    *,
    events: Sequence[str] = (),
    competition_names: bool = False,
    geojson: bool = False,
    pixel_size: float | None = None,
    offset: str | Sequence[float] | None = None,
    force: bool = False,
    overwrite: bool = False,
    workers: int | None = None,
    batch_size: int | None = None,
    scheduler: str | None = None,
    progress: Progress = ignore_progress,
) -> InferenceResult:
    """Detect and classify the buildings in every image pair of an xBD directory.

    Writes a localization mask and a damage mask for each pair. Pairs that an earlier run completed are skipped. A pair
    that fails validation produces a warning, and its buildings are marked as not assessed.

    Args:
        model: A loaded model, or a model name, which is loaded with the default options.
        data: Directory that is searched recursively for images with xBD names, such as `<tile>_pre_disaster.png`.
        out: Output directory. It is created if necessary.
        events: Names of the events to process. Empty selects all events.
        competition_names: Whether the masks use the file names that the xView2 scorer expects.
        geojson: Whether to also write the building polygons of each pair.
        pixel_size: Meters per pixel, from 0.01 to 100. None means 0.5. The masks always have the input's size.
        offset: Estimated offset of every post image relative to its pre image in meters, as `(east, north)` or
            "EAST,NORTH". It is needed only if the offset is too large to be detected automatically.
        force: Whether to classify pairs that fail validation. The findings are recorded in the output.
        overwrite: Whether to discard saved progress and replace existing results in `out`.
        workers: Number of worker processes, or 0 for threads only. None chooses by job size, cores and memory.
        batch_size: Number of 1024 px pairs per forward pass. None uses the model's default.
        scheduler: Address of a Dask scheduler whose workers run the model. None runs it locally.
        progress: Callback, called as `progress(task, done, total)`.

    Returns:
        The building counts of each pair, warnings and output locations.

    Raises:
        DmgbenchError: If an argument is invalid, an image is missing or invalid, an event is unknown, the images are
            much coarser than the assumed pixel size, or `out` is locked or contains a different job.
    """
    job = _build_job(PairOutputs(Path(out), competition_names, geojson), DIRECTORY_POLICY, pixel_size, offset, force)
    tiles = find_pairs(Path(data), events)
    with open_executor(
        resolve_model_for_directory(model, Path(out), overwrite), ExecutionOptions(workers, batch_size, scheduler)
    ) as executor:
        return _run_inference(executor, job, tiles, overwrite, progress)


def _build_job(
    pair_outputs: PairOutputs,
    validation_policy: ValidationPolicy,
    pixel_size: float | None,
    offset: str | Sequence[float] | None,
    force: bool,
    cloud_mask_path: str | Path | None = None,
) -> PairJob:
    validate_pixel_size(pixel_size)
    if force:
        validation_policy = msgspec.structs.replace(validation_policy, on_finding="record")
    return PairJob(
        pair_outputs,
        validation_policy,
        pixel_size,
        parse_offset(offset),
        None if cloud_mask_path is None else Path(cloud_mask_path),
    )


def _run_inference(
    executor: Executor,
    job: PairJob,
    tiles: list[Tile],
    overwrite: bool,
    progress: Progress = ignore_progress,
    findings: Sequence[ValidationFinding] = (),
) -> InferenceResult:
    model, pair_outputs = executor.model, job.outputs

    def get_summary(tile: Tile) -> PairSummary:
        return run_directory.get_summary(pair_outputs.get_paths(tile.name)["damage"].name, PairSummary)

    def is_tile_finished(tile: Tile) -> bool:
        """Check whether a tile can be skipped. A pair with findings is rerun unless both runs are forced."""
        if not has_earlier_results or not run_directory.is_finished(*describe_pair_run(job, model.card, tile)):
            return False
        previous_summary = get_summary(tile)
        return not previous_summary.doubts or (previous_summary.forced and job.is_forced)

    def create_task(tile: Tile, image_size: Size) -> PairTask:
        output_paths = [*pair_outputs.get_paths(tile.name).values(), pair_outputs.get_findings_path(tile.name)]
        return PairTask(tile, image_size, run_directory.create_writer(output_paths), findings)

    # The executor exits first, so that after an error no worker writes once the directory is unlocked.
    with RunDirectory(pair_outputs.output_directory, overwrite) as run_directory, executor:
        has_earlier_results = bool(run_directory.list_identities())
        pending_tiles = [tile for tile in tiles if not is_tile_finished(tile)]
        tasks = list(map(create_task, pending_tiles, check_tiles(executor, check_images, pending_tiles)))
        if tasks and job.pixel_size_m is None:
            tasks = validate_task_scales(tasks, job.is_forced, executor.map)
        pair_results = track_progress(
            run_pair_tasks(executor, job, tasks), f"Running {model.card.name}", len(tasks), progress
        )
        for tile, (summary, writer, run_record) in zip(pending_tiles, pair_results, strict=True):
            run_record = run_record or describe_pair_run(job, model.card, tile, bool(summary.doubts))
            run_directory.finish_job(*run_record, summary, writer)
        pair_summaries = list(map(get_summary, tiles))
    warnings = (*run_directory.get_warnings(), *dict.fromkeys(_iter_warnings(pair_summaries)))
    return InferenceResult(pair_outputs, pair_summaries, len(tiles) - len(tasks), warnings, job.pixel_size_m)


def _iter_warnings(pair_summaries: list[PairSummary]) -> Iterator[str]:
    for pair_summary in pair_summaries:
        for finding in pair_summary.doubts:
            yield (
                finding.override_warning
                if pair_summary.forced
                else f"Not assessed: {pair_summary.name} failed validation. {finding.cause} {finding.fix}"
            )
    if occluded_names := [
        pair_summary.name
        for pair_summary in pair_summaries
        if pair_summary.hidden_pixels == pair_summary.pixels and not pair_summary.is_rejected
    ]:
        yield (
            f"Nothing could be assessed in {format_truncated_list(occluded_names, 1)}: "
            "an image is fully occluded by nodata, cloud, darkness or smoke."
        )
