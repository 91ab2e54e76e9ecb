"""Stores user labels so that neither `correct` nor a later `infer` loses any."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import platformdirs
import shapely

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.files import write_bytes
from dmgbench.geo.grid import LON_LAT, reproject_geometries
from dmgbench.geo.labels.building_labels import BuildingLabels
from dmgbench.geo.labels.matching import LabelMatcher
from dmgbench.geo.labels.reader import CHECKSUM_COLUMN, SAMPLE_COLUMN, TIME_COLUMN, LabelReader
from dmgbench.results.correction import LABEL_VALUES, get_saved_labels_path
from dmgbench.results.reader import read_typed_result
from dmgbench.results.scene import SCENE_JSON, SceneResult

SAVED_COLUMNS = ("building_id", "lon", "lat", "damage", "run", TIME_COLUMN, SAMPLE_COLUMN, CHECKSUM_COLUMN)
PAGE_FILE_PATTERN = re.compile(r"labels-\d{8}-\d{6}\.csv")  # as templates/scene/labels.js names its files


class SavedLabel(NamedTuple):
    name: str
    time_ms: int
    is_sample_label: bool


def read_saved_labels(output_directory: Path, job_id: str) -> dict[int, SavedLabel]:
    """Read all labels that `correct` has saved for a run.

    Args:
        output_directory: Directory that contains the run's output files.
        job_id: The run's `SceneResult.job`, which is part of the label file name.

    Returns:
        The label for each `building_id`. Empty if no labels are saved.

    Raises:
        DmgbenchError: If the saved label file is invalid.
    """
    if not (path := get_saved_labels_path(output_directory, job_id)).exists():
        return {}
    labels = LabelReader({}).read(path)
    label_names = (LABEL_VALUES[code] for code in labels.codes.tolist())
    saved_labels = map(SavedLabel, label_names, labels.times_ms.tolist(), labels.is_sample_label.tolist())
    return {} if labels.ids is None else dict(zip(labels.ids.tolist(), saved_labels, strict=True))


def save_labels(output_directory: Path, labels: BuildingLabels, matcher: LabelMatcher) -> None:
    """Save a run's labels with their coordinates, so that another run can match them by position.

    Args:
        output_directory: Directory to write to.
        labels: The label of each building.
        matcher: The run's identifier and buildings.

    Raises:
        DmgbenchError: If the file cannot be written.
    """
    labeled_indices = np.flatnonzero(labels.codes)
    rows = zip(
        labeled_indices.tolist(),
        shapely.bounds(reproject_geometries(matcher.interior_points[labeled_indices], matcher.crs, LON_LAT))[
            :, :2
        ].tolist(),
        labels.codes[labeled_indices].tolist(),
        np.datetime_as_string(labels.times_ms[labeled_indices].astype("datetime64[ms]"), timezone="UTC").tolist(),
        np.where(labels.is_sample_label[labeled_indices], "yes", "no").tolist(),
        labels.source_checksums[labeled_indices].tolist(),
        strict=True,
    )
    lines = (
        f"{building_index + 1},{lon:.7f},{lat:.7f},{LABEL_VALUES[code]},{matcher.job_id},"
        f"{timestamp},{in_sample},{checksum}\n"
        for building_index, (lon, lat), code, timestamp, in_sample, checksum in rows
    )
    csv_text = ",".join(SAVED_COLUMNS) + "\n" + "".join(lines).replace("nan,nan", ",")
    write_bytes(get_saved_labels_path(output_directory, matcher.job_id), csv_text.encode())


def has_only_saved_columns(path: Path) -> bool:
    """Test whether `save_labels` would retain every column of a saved label file, which the user may have edited.

    Args:
        path: An existing saved label file.

    Returns:
        True if every column of the header is in `SAVED_COLUMNS`.
    """
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return {*file.readline().strip().split(",")} <= {*SAVED_COLUMNS}


def find_label_file(path: Path, output_directory: Path) -> Path:
    """Locate a label file. The report's command has only the file name, because the browser selects the directory.

    Args:
        path: The value of `--labels`.
        output_directory: Directory that contains the run's output files.

    Returns:
        `path`, unless it is the bare name of a file that the page saved, and exists only in the user's download
        directory or in `output_directory`.
    """
    if not PAGE_FILE_PATTERN.fullmatch(str(path)):
        return path
    candidate_paths = (path, platformdirs.user_downloads_path() / path, output_directory / path)
    return next((candidate_path for candidate_path in candidate_paths if candidate_path.exists()), path)


def check_no_correction(output_directory: Path) -> None:
    """Check that a new run would not overwrite a corrected map.

    Args:
        output_directory: Output directory of the new run.

    Raises:
        DmgbenchError: If the directory contains saved labels and a corrected result.
    """
    result_path = output_directory / SCENE_JSON
    if (
        _list_label_files(output_directory)
        and result_path.exists()
        and read_typed_result(result_path, SceneResult).correction
    ):
        raise DmgbenchError(
            f"{output_directory} contains a corrected map, which this run would replace. "
            "Specify another directory, or add --overwrite, which keeps the labels."
        )


def describe_unused_labels(output_directory: Path) -> list[str]:
    """Describe the saved labels that a new run does not use.

    Args:
        output_directory: Output directory of the new run.

    Returns:
        One warning if the directory contains saved labels, otherwise an empty list.
    """
    file_names = ", ".join(_list_label_files(output_directory))
    return [f"This run does not use the earlier labels, which are saved in {file_names}."] if file_names else []


def _list_label_files(output_directory: Path) -> list[str]:
    return sorted(path.name for path in output_directory.glob(get_saved_labels_path(output_directory, "?" * 16).name))
