"""Reads a STAC catalog, and opens the selected items as acquisitions."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import datetime

import numpy as np
import shapely

from dmgbench.core.errors import DmgbenchError, raise_validation_errors
from dmgbench.data.bands import Bands
from dmgbench.data.dates import AcquisitionDate
from dmgbench.data.http_client import MAX_CONCURRENT_REQUESTS, UnavailableFileError
from dmgbench.data.urls import Location
from dmgbench.geo.grid import shift_to_longitude
from dmgbench.geo.sources.acquisitions import Acquisition, group_boundaries
from dmgbench.geo.sources.cloud_masks import CloudRaster
from dmgbench.geo.sources.scene_files import SceneFile
from dmgbench.geo.sources.selection import MAX_LISTED_ENTRIES, SelectionCriteria, get_resolution_tier, select_items
from dmgbench.geo.sources.stac import find_items
from dmgbench.geo.sources.stac_items import Phase, StacItem

type _Assets = tuple[SceneFile, CloudRaster | None]


class StacCatalog:
    """The items of a STAC document that intersect a bounding box."""

    def __init__(self, location: Location, bbox: shapely.Geometry | None, event_time: datetime | None) -> None:
        """Read the catalog.

        Args:
            location: Path or URL of the root document.
            bbox: Box in degrees that the items must intersect, or None.
            event_time: Value of `--event-date`, or None to use the catalog's metadata.

        Raises:
            DmgbenchError: If the catalog is invalid, or no item with color imagery intersects `bbox`.
        """
        self.location, self.bbox, self.event_time = location, bbox, event_time
        items, skipped_entries = find_items(location, bbox, event_time)
        if not any(item.visual for item in items):
            error_messages = [item.error for item in items if item.error] + [entry.error for entry in skipped_entries]
            fallback_message = (
                f"No item of {location} has a `visual` asset. Specify the URL of the color imagery directly."
                if items or bbox is None
                else f"No item of {location} intersects --bbox. Specify west,south,east,north in degrees."
            )
            raise_validation_errors(error_messages[:MAX_LISTED_ENTRIES] or [fallback_message])
        reference_lon = (bbox or items[0].geometry).centroid.x
        self.items = _group_tiles(
            [replace(item, geometry=shift_to_longitude(item.geometry, reference_lon)) for item in items]
        )
        self.skipped_entries = [
            replace(entry, region=shift_to_longitude(entry.region, reference_lon)) if entry.region else entry
            for entry in skipped_entries
        ]

    def open_acquisitions(
        self, bands_by_phase: Mapping[Phase, Bands | None], messages: list[str], post_only: bool = False
    ) -> tuple[list[Acquisition], list[Acquisition]]:
        """Select and open the imagery. If an asset is unavailable, the selection is repeated without its item.

        Args:
            bands_by_phase: For each required phase, the red, green and blue band numbers, or None to detect them.
            messages: List to which the reasons for the selection are appended.
            post_only: Whether the run has no pre scene.

        Returns:
            The pre mosaic and the post acquisitions. A list is empty if its phase is not required.

        Raises:
            DmgbenchError: If `select_items` rejects the catalog, or an asset is invalid.
        """
        items, criteria = self._build_criteria(tuple(bands_by_phase), post_only)
        assets_by_item: dict[StacItem, _Assets] = {}
        with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as executor:
            while True:
                selection = select_items(items, self.skipped_entries, criteria)
                bands_by_item = dict.fromkeys(selection.pre_items, bands_by_phase.get("pre"))
                bands_by_item |= dict.fromkeys(selection.post_items, bands_by_phase.get("post"))
                new_items = [item for item in bands_by_item if item not in assets_by_item]
                open_results = executor.map(_open_assets, new_items, map(bands_by_item.get, new_items))
                errors_by_item = {}
                for item, open_result in zip(new_items, open_results, strict=True):
                    if isinstance(open_result, DmgbenchError):
                        errors_by_item[item] = str(open_result)
                    else:
                        assets_by_item[item] = open_result
                if not errors_by_item:
                    break
                items = [
                    replace(item, error=errors_by_item[item]) if item in errors_by_item else item for item in items
                ]
        messages += selection.messages
        tiles_by_acquisition_id: dict[str, list[StacItem]] = {}
        for item in selection.post_items:
            tiles_by_acquisition_id.setdefault(item.acquisition_id, []).append(item)
        return (
            [self._build_acquisition(selection.pre_items, assets_by_item)] if selection.pre_items else [],
            [self._build_acquisition(tiles, assets_by_item) for tiles in tiles_by_acquisition_id.values()],
        )

    def _build_criteria(self, phases: tuple[Phase, ...], post_only: bool) -> tuple[list[StacItem], SelectionCriteria]:
        """Return the candidates and criteria. A catalog that is passed for one phase is assumed to be of that phase."""
        criteria = SelectionCriteria(str(self.location), phases, self.bbox, self.event_time)
        imagery_items = [item for item in self.items if item.visual]
        # In a post-only run, no other check would detect pre-event imagery.
        if len(phases) > 1 or post_only:
            return self.items, criteria
        items = self.items
        if len({item.acquisition_id for item in imagery_items}) == 1 and not self.event_time:
            # The argument overrides `phase`, and pre imagery may come from the catalog of an earlier event.
            is_post = phases == ("post",)
            items = [replace(item, phase=None, event_time=item.event_time if is_post else None) for item in items]
        return items, replace(criteria, default_phase=phases[0])

    def _build_acquisition(self, items: Sequence[StacItem], assets_by_item: Mapping[StacItem, _Assets]) -> Acquisition:
        cloud_masks = []
        for index, item in enumerate(items):
            if cloud_mask := assets_by_item[item][1]:
                covered_region = shapely.union_all(
                    [
                        preceding_item.geometry
                        for preceding_item in items[:index]
                        if preceding_item.acquisition_id != item.acquisition_id
                    ]
                )
                cloud_masks.append(
                    replace(cloud_mask, excluded_region_wkb=None if covered_region.is_empty else covered_region.wkb)
                )
        acquisition_ids = ", ".join(dict.fromkeys(item.acquisition_id for item in items))
        return Acquisition(
            f"{self.location} ({acquisition_ids})" if len(self.items) > 1 else str(self.location),
            tuple(assets_by_item[item][0] for item in items),
            tuple(cloud_masks),
            min(map(get_resolution_tier, items)),
        )


def _group_tiles(items: Sequence[StacItem]) -> list[StacItem]:
    """Give adjacent tiles that have the same sensor, resolution and time the acquisition ID of the first one."""
    indices_by_key: dict[object, list[int]] = {}
    for index, item in enumerate(items):
        if item.sensor is not None:
            indices_by_key.setdefault((item.sensor, get_resolution_tier(item), item.acquired_at), []).append(index)
    grouped_items = list(items)
    for indices in indices_by_key.values():
        for group in group_boundaries(np.array([items[index].geometry for index in indices]), [""] * len(indices)):
            acquisition_id = items[indices[group[0]]].acquisition_id
            for index in (indices[member_index] for member_index in group):
                grouped_items[index] = replace(items[index], acquisition_id=acquisition_id)
    return grouped_items


def _open_assets(item: StacItem, bands: Bands | None) -> _Assets | DmgbenchError:
    """Return the imagery and cloud mask of an item, or the error if the server does not provide one of them."""
    assert item.visual is not None
    try:
        scene_file = SceneFile.from_location(item.visual, bands)
        cloud_mask = CloudRaster.from_location(item.cloud_mask, item.cloud_codes) if item.cloud_mask else None
    except UnavailableFileError as error:
        return error
    return replace(
        scene_file, date=AcquisitionDate(item.acquired_at, "stac"), credit=item.credit or scene_file.credit
    ), cloud_mask
