"""Validation of the file paths and pixel size of plain images, before inference starts."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from math import ceil
from pathlib import Path

import numpy as np

from dmgbench.data.dates import AcquisitionDate, find_date_in_names
from dmgbench.data.images import Size, read_image
from dmgbench.data.xbd.file_names import FileRole, normalize_tile_name, parse_file_name
from dmgbench.models.reference_model import localize_with_scale_model
from dmgbench.results.validation_findings import ValidationFinding, raise_findings
from dmgbench.validation.pair_order import check_pair_order
from dmgbench.validation.scale import build_scale_finding, estimate_coarse_pixel_size
from dmgbench.workflows.pairs.processing import PairTask

MAX_SAMPLED_SIZES, MAX_SAMPLED_PAIRS = 4, 8  # distinct image sizes in a job, and pairs of each size
MIN_COARSE_FRACTION = 1 / 4  # fraction of the sampled pairs; the test cannot flag a pair that has few buildings


def validate_path_order(
    pre_path: Path, post_path: Path, pre_date: AcquisitionDate | None = None, post_date: AcquisitionDate | None = None
) -> list[ValidationFinding]:
    """Detect swapped images from the keywords and dates in their file names and parent directory names.

    Args:
        pre_path: Path of the pre image.
        post_path: Path of the post image.
        pre_date: The date that the user specified for `pre_path`, which overrides the date in its path.
        post_date: The user-specified date for `post_path`, which overrides the date in its path.

    Returns:
        One "swapped" finding, or an empty list.
    """
    acquisition_dates = (
        pre_date or find_date_in_names(pre_path.parts[:-3:-1]),
        post_date or find_date_in_names(post_path.parts[:-3:-1]),
    )
    return check_pair_order(pre_path, post_path, acquisition_dates)


def iter_name_warnings(pre_path: Path, post_path: Path) -> Iterator[str]:
    """Compare the xBD file names of a pair.

    Args:
        pre_path: Path of the pre image.
        post_path: Path of the post image.

    Yields:
        A warning if the names belong to different tiles, or to the same phase.
    """
    pre_identifier, post_identifier = parse_file_name(pre_path), parse_file_name(post_path)
    if (
        pre_identifier
        and post_identifier
        and (
            normalize_tile_name(pre_identifier[0]) != normalize_tile_name(post_identifier[0])
            or pre_identifier[1] == post_identifier[1]
        )
    ):
        yield (
            f"The file names indicate that {pre_path.name} and {post_path.name} "
            "are not the pre and post image of one tile."
        )


def validate_task_scales(
    tasks: Sequence[PairTask], force: bool, parallel_map: Callable[..., Iterable[float | None]]
) -> list[PairTask]:
    """Validate the assumed pixel size of a job. Pairs of equal size are assumed to share their pixel size.

    Args:
        tasks: The pairs of a job that specifies no pixel size.
        force: Whether to add the findings to the tasks instead of raising them.
        parallel_map: An ordered `map` that tests the sampled images.

    Returns:
        The tasks, with a finding added to those whose images are too coarse.

    Raises:
        DmgbenchError: If an image is invalid, or there is a finding and `force` is false.
    """
    paths_by_size: dict[Size, list[Path]] = defaultdict(list)
    for task in tasks:
        paths_by_size[task.size].append(task.tile.require_path(FileRole.PRE_IMAGE))
    common_sizes = sorted(paths_by_size, key=lambda image_size: -len(paths_by_size[image_size]))[:MAX_SAMPLED_SIZES]
    findings_by_size = {
        image_size: validate_image_scale(paths_by_size[image_size], parallel_map) for image_size in common_sizes
    }
    raise_findings([finding for findings in findings_by_size.values() for finding in findings], force)
    return [
        replace(task, findings=[*task.findings, *findings]) if (findings := findings_by_size.get(task.size)) else task
        for task in tasks
    ]


def validate_image_scale(
    pre_paths: Sequence[Path], parallel_map: Callable[..., Iterable[float | None]] = map
) -> list[ValidationFinding]:
    """Test a sample of images for pixels much larger than the assumed 0.5 m.

    Args:
        pre_paths: Pre images that share their pixel size.
        parallel_map: An ordered `map` that tests the sampled images.

    Returns:
        One "too-coarse" finding with the estimated pixel size, or an empty list.

    Raises:
        DmgbenchError: If an image is invalid.
    """
    sampled_paths = pre_paths[:: ceil(len(pre_paths) / MAX_SAMPLED_PAIRS)]
    pixel_size_m_by_path = {
        image_path: pixel_size_m
        for image_path, pixel_size_m in zip(
            sampled_paths, parallel_map(_estimate_file_pixel_size, sampled_paths), strict=True
        )
        if pixel_size_m
    }
    if len(pixel_size_m_by_path) < MIN_COARSE_FRACTION * len(sampled_paths):
        return []
    imagery_name = str(next(iter(pixel_size_m_by_path))) + " and other images of its size" * (
        len(pixel_size_m_by_path) > 1
    )
    return [build_scale_finding(imagery_name, float(np.median([*pixel_size_m_by_path.values()])))]


def _estimate_file_pixel_size(image_path: Path) -> float | None:
    return estimate_coarse_pixel_size(read_image(image_path), localize_with_scale_model)
