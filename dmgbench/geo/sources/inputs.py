"""Resolves the input arguments (files, directories, URLs, STAC items and catalogs) to pre and post acquisitions."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import date, datetime
from pathlib import Path

import shapely

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.files import check_accessible, check_path_encoding
from dmgbench.data.bands import Bands, parse_bands
from dmgbench.data.dates import AcquisitionDate, parse_date
from dmgbench.data.http_client import PROBE_BYTES, call_with_retries, fetch_url
from dmgbench.data.urls import Location, Url, get_location_path, parse_location
from dmgbench.geo.grid import parse_bbox, select_metric_crs
from dmgbench.geo.sources.acquisitions import (
    Acquisition,
    Imagery,
    ImageryOptions,
    group_by_acquisition,
    merge_acquisitions,
    sort_acquisitions,
    validate_precedence,
)
from dmgbench.geo.sources.catalogs import StacCatalog
from dmgbench.geo.sources.cloud_masks import CloudMask, open_cloud_mask
from dmgbench.geo.sources.directories import RASTER_SUFFIXES, open_imagery_directory, open_scene_file

STAC_SUFFIXES = (".json", ".geojson", ".ndjson", ".jsonl", ".geojsonl")

type InputArgument = str | Location


def find_imagery(pre: InputArgument | None, posts: Sequence[InputArgument], options: ImageryOptions) -> Imagery:
    """Resolve the imagery arguments of a scene run.

    Args:
        pre: Pre imagery, or None for a post-only run. If `posts` is empty, a STAC catalog with both phases.
        posts: Post imagery. Without dates, the last argument counts as the latest.
        options: Bounding box, bands, dates, cloud masks and credit.

    Returns:
        The pre acquisition and the post acquisitions, in order of precedence.

    Raises:
        DmgbenchError: If an input is missing, unreadable or ambiguous, or an option is invalid.
    """
    bbox = None if options.bbox is None else parse_bbox(options.bbox)
    event_time = None if options.event_date is None else parse_date(options.event_date, "--event-date")
    resolver, (pre_bands, post_bands) = _ImageryResolver(bbox, event_time), parse_bands(options.bands)
    pre_acquisition: Acquisition | None
    if posts:
        pre_acquisition = None if pre is None else resolver.resolve_pre(_resolve_existing_location(pre), pre_bands)
        posts_by_argument = [
            resolver.resolve_posts(_resolve_existing_location(post), post_bands, post_only=pre is None)
            for post in posts
        ]
    elif pre is not None and is_stac(_resolve_existing_location(pre)):
        pre_acquisition, acquisitions = resolver.resolve_both_phases(parse_location(pre), pre_bands, post_bands)
        posts_by_argument = [acquisitions]
    else:
        raise DmgbenchError("Specify a pre and a post scene, or one STAC catalog that contains both.")
    # Without dates, the last argument counts as the latest.
    post_acquisitions = [
        acquisition
        for acquisitions in _assign_cloud_masks(posts_by_argument, options.cloud_masks)[::-1]
        for acquisition in sort_acquisitions(acquisitions)
    ]
    if pre_acquisition:
        pre_acquisition, post_acquisitions = _remove_shared_dates(pre_acquisition, post_acquisitions)
        pre_acquisition = _override_metadata(pre_acquisition, options.pre_date, "--pre-date", options.credit)
    post_acquisitions = sort_acquisitions(_override_post_metadata(post_acquisitions, options))
    validate_precedence(post_acquisitions, ", or specify it with --post-date")
    return Imagery(pre_acquisition, tuple(post_acquisitions), bbox, tuple(resolver.messages))


def is_stac(location: Location) -> bool:
    """Check whether a location is a STAC document.

    Args:
        location: Path or URL. If a URL has no known suffix, its first bytes are fetched.

    Returns:
        True if it has a STAC suffix, or the fetched content starts like a JSON object.

    Raises:
        DmgbenchError: If the request fails.
    """
    suffix = get_location_path(location).suffix.lower()
    if isinstance(location, Url) and suffix not in STAC_SUFFIXES + RASTER_SUFFIXES:
        return call_with_retries(lambda: fetch_url(location, PROBE_BYTES)).content.lstrip().startswith(b"{")
    return suffix in STAC_SUFFIXES


class _ImageryResolver:
    def __init__(self, bbox: shapely.Geometry | None, event_time: datetime | None) -> None:
        self.bbox, self.event_time = bbox, event_time
        self.messages: list[str] = []

    def resolve_both_phases(
        self, location: Location, pre_bands: Bands | None, post_bands: Bands | None
    ) -> tuple[Acquisition, list[Acquisition]]:
        """Select the pre and post imagery from one STAC catalog.

        Args:
            location: Path or URL of the catalog.
            pre_bands: Band numbers of the pre imagery, or None to detect them.
            post_bands: Band numbers of the post imagery, or None to detect them.

        Returns:
            The pre acquisition and the post acquisitions.

        Raises:
            DmgbenchError: If the catalog is invalid, the event date is unknown, or a phase has no items.
        """
        catalog = StacCatalog(location, self.bbox, self.event_time)
        (pre_acquisition,), post_acquisitions = catalog.open_acquisitions(
            {"pre": pre_bands, "post": post_bands}, self.messages
        )
        return pre_acquisition, post_acquisitions

    def resolve_pre(self, location: Location, bands: Bands | None) -> Acquisition:
        """Resolve the pre argument.

        Args:
            location: File, directory, URL or STAC document.
            bands: Band numbers, or None to detect them.

        Returns:
            One acquisition, which may be a mosaic of several.

        Raises:
            DmgbenchError: If the location has no usable pre imagery.
        """
        if is_stac(location):
            catalog = StacCatalog(location, self.bbox, self.event_time)
            (pre_acquisition,), _ = catalog.open_acquisitions({"pre": bands}, self.messages)
            return pre_acquisition
        acquisitions = sort_acquisitions(self._open_acquisitions(location, bands))
        validate_precedence(acquisitions, ", or remove it from the directory")
        return merge_acquisitions(str(location), acquisitions)

    def resolve_posts(self, location: Location, bands: Bands | None, post_only: bool) -> list[Acquisition]:
        """Resolve one post argument.

        Args:
            location: File, directory, URL or STAC document.
            bands: Band numbers, or None to detect them.
            post_only: Whether the run has no pre scene.

        Returns:
            The acquisitions at the location.

        Raises:
            DmgbenchError: If the location has no usable post imagery, or a required event date is unknown.
        """
        if is_stac(location):
            catalog = StacCatalog(location, self.bbox, self.event_time)
            return catalog.open_acquisitions({"post": bands}, self.messages, post_only)[1]
        return self._open_acquisitions(location, bands)[::-1]  # without dates, the last by name counts as the latest

    def _open_acquisitions(self, location: Location, bands: Bands | None) -> list[Acquisition]:
        if isinstance(location, Url) or not location.is_dir():
            return [Acquisition(str(location), (open_scene_file(location, bands),))]
        files, mask_paths_by_image = open_imagery_directory(location, bands, self.messages)
        file_groups = group_by_acquisition(files)
        return [
            Acquisition(
                f"{location} ({get_location_path(file_group[0].location).name})"
                if len(file_groups) > 1
                else str(location),
                tuple(file_group),
                tuple(
                    open_cloud_mask(mask_paths_by_image[file.location])
                    for file in file_group
                    if file.location in mask_paths_by_image
                ),
            )
            for file_group in file_groups
        ]


def _resolve_existing_location(argument: InputArgument) -> Location:
    location = parse_location(argument)
    if isinstance(location, Path):
        check_path_encoding(location)
        if not location.exists():
            check_accessible(location)
            raise DmgbenchError(f"{location} does not exist.")
    return location


def _assign_cloud_masks(
    posts_by_argument: list[list[Acquisition]], mask_arguments: Sequence[InputArgument]
) -> list[list[Acquisition]]:
    if not mask_arguments:
        return posts_by_argument
    scene_count = sum(map(len, posts_by_argument))
    if scene_count > 1 and not len(mask_arguments) == len(posts_by_argument) == scene_count:
        raise DmgbenchError(
            f"There are {scene_count} post scenes and {len(mask_arguments)} cloud mask(s). "
            "Pass each post scene separately, and specify one --cloud-mask for each, in the same order."
        )
    cloud_masks = [open_cloud_mask(_resolve_existing_location(mask)) for mask in mask_arguments]
    masks_by_scene = [cloud_masks] if scene_count == 1 else [[mask] for mask in cloud_masks]
    return [
        [_add_cloud_masks(acquisition, scene_masks)]
        for (acquisition,), scene_masks in zip(posts_by_argument, masks_by_scene, strict=True)
    ]


def _add_cloud_masks(scene: Acquisition, cloud_masks: list[CloudMask]) -> Acquisition:
    georeference = scene.files[0].georeference
    crs = select_metric_crs(georeference.crs, georeference.lon, georeference.lat)
    for cloud_mask in cloud_masks:
        boundary = cloud_mask.compute_boundary(crs)
        if not shapely.intersects(scene.compute_boundaries(crs), boundary.envelope).any():
            raise DmgbenchError(
                f"The cloud mask {cloud_mask.location} does not overlap {scene.name}. Check the file and its CRS."
            )
    return replace(scene, cloud_masks=(*scene.cloud_masks, *cloud_masks))


def _remove_shared_dates(
    pre_acquisition: Acquisition, post_acquisitions: list[Acquisition]
) -> tuple[Acquisition, list[Acquisition]]:
    """Clear path and save dates that both phases share, because they are event or download dates."""
    shared_dates = {
        acquisition_date
        for post in post_acquisitions
        for acquisition_date in post.dates
        if acquisition_date.by in ("path", "saved")
    } & set(pre_acquisition.dates)
    if not shared_dates:
        return pre_acquisition, post_acquisitions
    pre_acquisition, *post_acquisitions = (
        replace(
            acquisition,
            files=tuple(replace(file, date=None) if file.date in shared_dates else file for file in acquisition.files),
        )
        for acquisition in (pre_acquisition, *post_acquisitions)
    )
    return pre_acquisition, post_acquisitions


def _override_post_metadata(post_acquisitions: list[Acquisition], options: ImageryOptions) -> list[Acquisition]:
    """Apply `--credit` to all post scenes, and `--post-date` to the only one, or the only one without a date."""
    date_override_posts = (
        post_acquisitions
        if len(post_acquisitions) == 1
        else [post for post in post_acquisitions if post.date_reliability < 2]
    )
    if options.post_date and len(date_override_posts) != 1:
        raise DmgbenchError(
            f"--post-date requires one post scene, or exactly one without a date, but "
            f"{len(date_override_posts)} of the {len(post_acquisitions)} have no date. Add dates to their file names."
        )
    return [
        _override_metadata(
            post, options.post_date if post in date_override_posts else None, "--post-date", options.credit
        )
        for post in post_acquisitions
    ]


def _override_metadata(
    acquisition: Acquisition, date_value: str | date | None, option_name: str, credit: str | None
) -> Acquisition:
    if not date_value and not credit:
        return acquisition
    acquisition_date = AcquisitionDate(parse_date(date_value, option_name), "option") if date_value else None
    files = (
        replace(file, date=acquisition_date or file.date, credit=credit or file.credit) for file in acquisition.files
    )
    return replace(acquisition, files=tuple(files))
