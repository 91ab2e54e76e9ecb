"""Per-pair task that an executor runs for plain images: read, predict and write."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec

from dmgbench.core.damage_classes import Image, Mask
from dmgbench.core.files import get_file_signatures
from dmgbench.core.model_metadata import ModelCard
from dmgbench.core.output_files import OutputWriter
from dmgbench.core.stage_timer import StageTimer
from dmgbench.data.cloud_codes import decode_cloud_mask, infer_cloud_codes
from dmgbench.data.images import Size, check_pixel_limit, check_same_size, read_image
from dmgbench.data.masks import read_class_indices
from dmgbench.data.xbd.file_names import FileRole
from dmgbench.data.xbd.tiles import Tile
from dmgbench.engine.executor import Executor
from dmgbench.engine.run_directory import RunIdentity
from dmgbench.inference.pair_prediction import predict_pair
from dmgbench.inference.policy import DIRECTORY_POLICY, ValidationPolicy
from dmgbench.inference.preprocessing import PairMetadata, compute_resampled_size
from dmgbench.models.predictor import Predictor
from dmgbench.results.validation_findings import ValidationFinding
from dmgbench.validation.alignment import ZERO_OFFSET, PixelOffset
from dmgbench.workflows.pairs.outputs import PairOutputs, PairSummary, write_pair_outputs

type PairRunRecord = tuple[str, RunIdentity, list[Path]]
type PairResult = tuple[PairSummary, OutputWriter, PairRunRecord | None]


@dataclass(frozen=True)
class PairJob:
    """The settings that all pairs of a job share.

    Attributes:
        outputs: Location and selection of the output files.
        policy: Determines how validation findings are handled.
        pixel_size_m: Pixel size of the input files. None means 0.5 m.
        offset: User-supplied estimate of the post image's offset.
        cloud_mask: Cloud mask file for the post image.
    """

    outputs: PairOutputs
    policy: ValidationPolicy = DIRECTORY_POLICY
    pixel_size_m: float | None = None
    offset: PixelOffset = ZERO_OFFSET
    cloud_mask: Path | None = None

    @property
    def is_forced(self) -> bool:
        return self.policy.on_finding == "record"


@dataclass(frozen=True)
class PairTask:
    """An image pair queued for inference.

    Attributes:
        tile: The pair's files.
        size: Height and width of the files, before resampling.
        writer: Writes the pair's output files.
        findings: Validation findings that are known before the pair is read.
    """

    tile: Tile
    size: Size
    writer: OutputWriter
    findings: Sequence[ValidationFinding] = ()


def run_pair_tasks(
    executor: Executor, job: PairJob, tasks: Sequence[PairTask], stage_timer: StageTimer | None = None
) -> Iterator[PairResult]:
    """Read, validate, predict and write image pairs.

    Args:
        executor: Executor of the model to run.
        job: Output, validation and resampling settings shared by all pairs.
        tasks: Pairs to process.
        stage_timer: Accumulator for the time spent in each stage.

    Returns:
        For each pair, in input order: its summary, the writer that holds its checksums, and the result of
        `describe_pair_run`. That is None on a cluster, whose workers may resolve paths differently.

    Raises:
        DmgbenchError: If an image is invalid, the policy raises a finding, or a file cannot be written.
    """
    model_card = None if executor.is_remote else executor.model.card
    return executor.run(
        partial(_process_pair, job, model_card), tasks, pixel_count=count_task_pixels(tasks), timer=stage_timer
    )


def describe_pair_run(job: PairJob, model_card: ModelCard, tile: Tile, has_findings: bool = False) -> PairRunRecord:
    """Describe a pair for the run directory.

    Masks are cheap to recompute, so modified input files make the pair outdated instead of a different job.

    Args:
        job: Output, validation and resampling settings shared by all pairs.
        model_card: Model metadata to include in the run identity.
        tile: Paths of the pre and post image.
        has_findings: Whether the outputs include a file of validation findings.

    Returns:
        The job name, the identity and the output paths.
    """
    image_paths = [
        path.resolve() for role in (FileRole.PRE_IMAGE, FileRole.POST_IMAGE) for path in tile.files.get(role, [])
    ]
    paths_by_kind = job.outputs.get_paths(tile.name)
    job_settings = {
        "files": get_file_signatures(*image_paths, paths_by_kind["buildings"], paths_by_kind["damage"]),
        "cloud mask": job.cloud_mask and (job.cloud_mask.resolve(), get_file_signatures(job.cloud_mask)),
        "pixel size": job.pixel_size_m,
        "offset": job.offset if job.offset.distance_m else None,
    }
    output_paths = [*paths_by_kind.values(), *[job.outputs.get_findings_path(tile.name)] * has_findings]
    return (
        paths_by_kind["damage"].name,
        RunIdentity.from_settings({"the images": image_paths}, model_card, job_settings),
        output_paths,
    )


def count_task_pixels(tasks: Sequence[PairTask]) -> int:
    """Count the pixels of a job.

    Args:
        tasks: Queued pairs, each with its image size.

    Returns:
        The sum of height times width over all pairs.
    """
    return sum(task.size[0] * task.size[1] for task in tasks)


def _process_pair(job: PairJob, model_card: ModelCard | None, task: PairTask, predictor: Predictor) -> PairResult:
    pre_path, post_path = (task.tile.require_path(role) for role in (FileRole.PRE_IMAGE, FileRole.POST_IMAGE))
    if job.pixel_size_m:
        check_pixel_limit(pre_path, *compute_resampled_size(task.size, job.pixel_size_m))
    with predictor.timer("decode"):
        pre, post = _read_task_image(task, pre_path), _read_task_image(task, post_path)
        cloud_mask = _read_cloud_mask(job.cloud_mask, post_path, task.size) if job.cloud_mask else None
    pair_metadata = PairMetadata((str(pre_path), str(post_path)), job.pixel_size_m, job.offset, findings=task.findings)
    preprocessed_pair, prediction = predict_pair(predictor, pre, post, job.policy, pair_metadata, cloud_mask)
    is_forced = job.is_forced and bool(preprocessed_pair.findings)
    writer = task.writer
    with predictor.timer("write"):
        if preprocessed_pair.findings:
            findings_json = msgspec.json.encode({"forced": is_forced, "doubts": preprocessed_pair.findings})
            writer.write_bytes(
                job.outputs.get_findings_path(task.tile.name), msgspec.json.format(findings_json) + b"\n"
            )
        pair_summary = write_pair_outputs(
            job.outputs,
            writer,
            predictor.model_info.name,
            task.tile,
            preprocessed_pair.pre,
            preprocessed_pair.post,
            prediction,
            task.size,
        )
    pair_summary = msgspec.structs.replace(
        pair_summary,
        offset_m=preprocessed_pair.offset.east_north_m,
        doubts=preprocessed_pair.findings,
        forced=is_forced,
    )
    return (
        pair_summary,
        writer,
        describe_pair_run(job, model_card, task.tile, bool(preprocessed_pair.findings)) if model_card else None,
    )


def _read_task_image(task: PairTask, image_path: Path) -> Image:
    image = read_image(image_path)
    check_same_size(task.tile.first_path, task.size, image_path, image.shape[:2])
    return image


def _read_cloud_mask(mask_path: Path, post_path: Path, expected_size: Size) -> Mask:
    mask_values = read_class_indices(mask_path)
    check_same_size(post_path, expected_size, mask_path, mask_values.shape)
    return decode_cloud_mask(mask_values, infer_cloud_codes(mask_values))
