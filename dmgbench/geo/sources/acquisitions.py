"""Groups imagery files into acquisitions: one pre acquisition, and one post acquisition for each sensor pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from itertools import combinations

import numpy as np
import shapely

from dmgbench.core.errors import DmgbenchError
from dmgbench.data.dates import AcquisitionDate
from dmgbench.data.urls import Location, Url, get_location_path
from dmgbench.geo.grid import LON_LAT, Geometries
from dmgbench.geo.sources.cloud_masks import CloudMask, CloudRaster
from dmgbench.geo.sources.georeference import compute_raster_boundaries
from dmgbench.geo.sources.scene_files import SceneFile

MIN_ORDERED_OVERLAP_FRACTION = 0.001  # fraction of the smaller acquisition; rounding errors cause smaller overlaps


@dataclass(frozen=True)
class ImageryOptions:
    """The imagery options of a scene run.

    Attributes:
        bbox: West, south, east and north in degrees.
        bands: Value of `--bands`.
        event_date: Date that separates pre from post imagery.
        cloud_masks: Cloud masks of the post scenes.
        pre_date: Overrides the date of the pre scene.
        post_date: Overrides the date of the post scene.
        credit: Overrides the attribution of all imagery.
    """

    bbox: str | Sequence[float] | None = None
    bands: str | None = None
    event_date: str | date | None = None
    cloud_masks: Sequence[str | Location] = ()
    pre_date: str | date | None = None
    post_date: str | date | None = None
    credit: str | None = None


@dataclass(frozen=True)
class Acquisition:
    """Files that are read as one mosaic. Where they overlap, the first file that has data takes precedence."""

    name: str  # the input argument without secrets, plus a suffix if it has several acquisitions
    files: tuple[SceneFile, ...]
    cloud_masks: tuple[CloudMask, ...] = ()
    resolution_tier: int = 0  # from STAC metadata; a lower tier takes precedence over a later date

    def __post_init__(self) -> None:
        name_by_dtype = {file.dtype: get_location_path(file.location).name for file in self.files}
        if len(name_by_dtype) > 1:
            dtype_list = ", ".join(f"{name} is {dtype}" for dtype, name in name_by_dtype.items())
            raise DmgbenchError(f"The files of {self.name} differ in data type ({dtype_list}). Use a single product.")

    @property
    def dates(self) -> list[AcquisitionDate]:
        return sorted(
            {file.date for file in self.files if file.date},
            key=lambda acquisition_date: (acquisition_date.time, acquisition_date.by),
        )

    @property
    def date(self) -> AcquisitionDate | None:
        """The date of the latest file."""
        return dates[-1] if (dates := self.dates) else None

    @property
    def date_reliability(self) -> int:
        """0 without a date, 1 if the date may be that of an export, and 2 for an acquisition date."""
        return 0 if self.date is None else 1 if self.date.by == "saved" else 2

    @property
    def credit(self) -> str | None:
        return "; ".join(dict.fromkeys(file.credit for file in self.files if file.credit)) or None

    @property
    def remote_versions(self) -> dict[Url, str]:
        """The version of each remote imagery file and cloud mask."""
        sources: list[SceneFile | CloudMask] = [*self.files, *self.cloud_masks]
        return {source.location: source.version for source in sources if isinstance(source.location, Url)}

    def compute_boundaries(self, crs: str, reference_lon: float | None = None) -> Geometries:
        """Compute the boundary polygon of each file.

        Args:
            crs: CRS of the result.
            reference_lon: For a CRS in degrees, the longitude to wrap around.

        Returns:
            One polygon per file, which is empty if the file is outside the domain of `crs`.
        """
        return compute_raster_boundaries([file.georeference for file in self.files], crs, reference_lon)


@dataclass(frozen=True)
class Imagery:
    """The resolved imagery inputs of a scene run."""

    pre: Acquisition | None
    posts: tuple[Acquisition, ...]  # in order of precedence
    bbox: shapely.Polygon | None = None  # in degrees
    messages: tuple[str, ...] = field(default=(), repr=False)  # reasons for selecting or excluding imagery


def group_by_acquisition(files: Sequence[SceneFile]) -> list[list[SceneFile]]:
    """Group files into acquisitions with `group_boundaries`.

    Args:
        files: Files of one directory.

    Returns:
        The files of each acquisition.
    """
    boundaries = compute_raster_boundaries([file.georeference for file in files], LON_LAT, files[0].georeference.lon)
    date_labels = [str(file.date) if file.date and file.date.by != "saved" else "" for file in files]
    return [[files[index] for index in group] for group in group_boundaries(boundaries, date_labels)]


def group_boundaries(boundaries: Geometries, dates: Sequence[str]) -> list[list[int]]:
    """Group tiles into acquisitions.

    Two tiles conflict if they overlap by over half of the smaller one, or by over 1% if their dates differ.

    Args:
        boundaries: Boundary of each tile.
        dates: Acquisition day of each tile, or an empty string if it is unknown.

    Returns:
        The tile indices of each group. There is one group if no tiles conflict. Otherwise, tiles are grouped by date,
        and split further to separate conflicting tiles.
    """
    date_labels, index_pairs = np.array(dates), shapely.STRtree(boundaries).query(boundaries)
    later_indices, earlier_indices = index_pairs[:, index_pairs[0] > index_pairs[1]]
    areas, bounds = shapely.area(boundaries), shapely.bounds(boundaries)
    overlap_sizes = np.minimum(bounds[later_indices, 2:], bounds[earlier_indices, 2:]) - np.maximum(
        bounds[later_indices, :2], bounds[earlier_indices, :2]
    )
    smaller_areas = np.minimum(areas[later_indices], areas[earlier_indices])
    min_overlap_areas = smaller_areas * np.where(date_labels[later_indices] == date_labels[earlier_indices], 0.5, 0.01)
    candidate_pair_indices = np.flatnonzero(overlap_sizes.prod(1) > min_overlap_areas)  # most neighbors only touch
    conflict_pair_indices = candidate_pair_indices[
        shapely.area(
            shapely.intersection(
                boundaries[later_indices[candidate_pair_indices]], boundaries[earlier_indices[candidate_pair_indices]]
            )
        )
        > min_overlap_areas[candidate_pair_indices]
    ]
    if not len(conflict_pair_indices):
        return [list(range(len(date_labels)))]
    layer_indices = np.zeros(len(date_labels), int)
    for index in np.unique(later_indices[conflict_pair_indices]):
        conflicting_indices = earlier_indices[conflict_pair_indices][later_indices[conflict_pair_indices] == index]
        layer_indices[index] = min(
            set(range(len(conflicting_indices) + 1))
            - set(layer_indices[conflicting_indices[date_labels[conflicting_indices] == date_labels[index]]])
        )
    indices_by_group: dict[tuple[str, int], list[int]] = {}
    for index, key in enumerate(zip(date_labels, layer_indices, strict=True)):
        indices_by_group.setdefault(key, []).append(index)
    return list(indices_by_group.values())


def sort_acquisitions(acquisitions: Sequence[Acquisition]) -> list[Acquisition]:
    """Sort acquisitions by resolution tier, then by descending date.

    Args:
        acquisitions: Acquisitions in their default order of precedence.

    Returns:
        The sorted list, in which undated acquisitions keep their indices.
    """
    dated_acquisitions = iter(
        sorted(
            (acquisition for acquisition in acquisitions if acquisition.date),
            key=lambda acquisition: (acquisition.resolution_tier, -acquisition.dates[-1].time.timestamp()),
        )
    )
    return [next(dated_acquisitions) if acquisition.date else acquisition for acquisition in acquisitions]


def validate_precedence(acquisitions: Sequence[Acquisition], error_hint: str) -> None:
    """Validate that no acquisition takes precedence over an overlapping one whose date is more reliable.

    Args:
        acquisitions: Acquisitions in order of precedence.
        error_hint: End of the error message, which describes other ways to resolve it.

    Raises:
        DmgbenchError: If the order violates this rule. The preferred acquisition may predate the event.
    """
    reference_lon = acquisitions[0].files[0].georeference.lon
    for preferred_scene, fallback_scene in combinations(acquisitions, 2):
        if preferred_scene.date_reliability >= fallback_scene.date_reliability:
            continue
        extents = [
            shapely.union_all(acquisition.compute_boundaries(LON_LAT, reference_lon))
            for acquisition in (preferred_scene, fallback_scene)
        ]
        if shapely.intersection(*extents).area > MIN_ORDERED_OVERLAP_FRACTION * shapely.area(extents).min():
            raise DmgbenchError(
                f"{preferred_scene.name} has no acquisition date, so it cannot take precedence over "
                f"{fallback_scene.name} ({fallback_scene.date}), which covers the same area. "
                f"Add its date to its file name, as in 2023-02-08{error_hint}."
            )


def merge_acquisitions(name: str, acquisitions: Sequence[Acquisition]) -> Acquisition:
    """Merge acquisitions into one mosaic, in which each fills the gaps of those before it.

    Args:
        name: Name of the result.
        acquisitions: Acquisitions in order of precedence.

    Returns:
        The mosaic. Each cloud mask applies only outside the acquisitions that precede its own.
    """
    cloud_masks = list(acquisitions[0].cloud_masks)
    for index, acquisition in enumerate(acquisitions[1:], 1):
        if acquisition.cloud_masks:
            reference_lon = acquisition.files[0].georeference.lon
            covered_region = shapely.union_all(
                [
                    boundary
                    for preceding_acquisition in acquisitions[:index]
                    for boundary in preceding_acquisition.compute_boundaries(LON_LAT, reference_lon)
                ]
            )
            cloud_masks += [
                replace(mask, excluded_region_wkb=covered_region.wkb)
                for mask in acquisition.cloud_masks
                if isinstance(mask, CloudRaster)
            ]
    return Acquisition(
        name, tuple(file for acquisition in acquisitions for file in acquisition.files), tuple(cloud_masks)
    )
