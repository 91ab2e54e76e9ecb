"""Selects the color imagery in a product directory, which may also contain panchromatic files, masks and previews."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from dmgbench.core.errors import DmgbenchError, raise_validation_errors
from dmgbench.data.bands import Bands, BandSelectionError
from dmgbench.data.dates import find_date_in_names
from dmgbench.data.error_collection import run_collecting_errors
from dmgbench.data.rasters import configure_gdal
from dmgbench.data.urls import Location, get_location_path
from dmgbench.data.world_files import has_world_file
from dmgbench.geo.sources.scene_files import SceneFile

RASTER_SUFFIXES = (".tif", ".tiff", ".vrt", ".jp2")
VISUAL_PATTERN = re.compile(r"(?<![a-z])visual(?![a-z])", re.I)
PREVIEW_PATTERN = re.compile(r"(?<![a-z])(browse|thumbnail|quicklook|preview|mask)(?![a-z])", re.I)
CLOUD_MASK_PATTERN = re.compile(r"(.*?)[-_.]?(clouds?|cloud[-_]?mask|udm2)", re.I)
MAX_LISTED_NAMES = 3


def open_imagery_directory(
    directory: Path, bands: Bands | None, messages: list[str]
) -> tuple[list[SceneFile], dict[Path, Path]]:
    """Open the color imagery in a directory tree, selecting files by name.

    Args:
        directory: Directory to search recursively. Dotfiles are ignored.
        bands: Red, green and blue band numbers, or None to detect them.
        messages: List to which a message about excluded files is appended.

    Returns:
        The imagery files, and the cloud mask path for each file that has one (`A-clouds.tif` for `A-visual.tif`).

    Raises:
        DmgbenchError: If the directory contains no color imagery, or a file cannot be opened.
    """
    root_directory = directory.absolute()
    paths = sorted(
        path for path in root_directory.rglob("*") if f"{os.sep}." not in str(path)[len(str(root_directory)) :]
    )
    # A PNG or JPEG beside other rasters is a preview, even if it has a world file.
    paths = [path for path in paths if path.suffix.lower() in RASTER_SUFFIXES] or list(filter(has_world_file, paths))
    if not paths:
        raise DmgbenchError(f"{directory} contains no imagery. Specify a GeoTIFF, a VRT, or a directory of them.")
    candidate_paths = [path for path in paths if VISUAL_PATTERN.search(path.stem)] or paths
    candidate_paths = [path for path in candidate_paths if not PREVIEW_PATTERN.search(path.stem)] or candidate_paths
    scene_files, band_errors = [], []

    def add_file(path: Path) -> None:
        try:
            scene_files.append(open_scene_file(path, bands, len(path.parts) - len(root_directory.parts) + 1))
        except BandSelectionError as error:
            band_errors.append(str(error))

    with configure_gdal():
        run_collecting_errors(*(partial(add_file, path) for path in candidate_paths))
    if not scene_files:
        raise_validation_errors(band_errors)
    vrt_sources = {Path(source) for scene_file in scene_files for source in scene_file.sources}
    scene_files = [scene_file for scene_file in scene_files if scene_file.location not in vrt_sources] or scene_files
    used_paths = {scene_file.location for scene_file in scene_files}
    other_paths = [path for path in paths if path not in used_paths and path not in vrt_sources]
    mask_paths_by_image = _match_cloud_masks([path for path in candidate_paths if path in used_paths], other_paths)
    if unused_names := [path.name for path in other_paths if path not in mask_paths_by_image.values()]:
        name_list = ", ".join(unused_names[:MAX_LISTED_NAMES]) + (
            ", ..." if len(unused_names) > MAX_LISTED_NAMES else ""
        )
        messages.append(
            f"Excluded {len(unused_names):,} file(s) of {directory} that are not color imagery: {name_list}"
        )
    return scene_files, mask_paths_by_image


def open_scene_file(location: Location, bands: Bands | None, parent_count: int = 1) -> SceneFile:
    """Open an imagery file and determine its date.

    In order of precedence, the date comes from an acquisition tag, the path, or the tag with the save time.

    Args:
        location: Path or URL of the file.
        bands: Red, green and blue band numbers, or None to detect them.
        parent_count: Number of parent directory names to search for a date, besides the file name.

    Returns:
        The file's metadata.

    Raises:
        DmgbenchError: If the file is unreadable, not georeferenced, or has no usable color bands.
    """
    scene_file = SceneFile.from_location(location, bands)
    if scene_file.date and scene_file.date.by == "tag":
        return scene_file
    return replace(
        scene_file,
        date=find_date_in_names(get_location_path(scene_file.location).parts[::-1][: 1 + parent_count])
        or scene_file.date,
    )


def _match_cloud_masks(image_paths: Sequence[Path], other_paths: Sequence[Path]) -> dict[Path, Path]:
    mask_paths_by_key = {
        (path.parent, match[1]): path for path in other_paths if (match := CLOUD_MASK_PATTERN.fullmatch(path.stem))
    }
    keys_by_image = (
        {
            image_path: (image_path.parent, VISUAL_PATTERN.sub("", image_path.stem).rstrip("-_."))
            for image_path in image_paths
        }
        if mask_paths_by_key
        else {}
    )
    return {
        image_path: mask_paths_by_key[match_key]
        for image_path, match_key in keys_by_image.items()
        if match_key in mask_paths_by_key
    }
