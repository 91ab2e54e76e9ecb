"""Extracts the fields that imagery selection uses from a STAC item."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Literal

import pystac
import shapely

from dmgbench.core.errors import DmgbenchError
from dmgbench.data.cloud_codes import MAXAR_CODES, CloudCodes, parse_cloud_codes
from dmgbench.data.dates import convert_to_utc
from dmgbench.data.urls import Location
from dmgbench.geo.grid import unwrap_geometry

RASTER_ASSET_PATTERN = re.compile(r"tiff|jp2|\.tif", re.I)
CLOUD_ASSET_PATTERN = re.compile(r"cloud|udm2", re.I)
SENSOR_PROPERTIES = ("constellation", "platform", "vehicle_name")

type Phase = Literal["pre", "post"]


@dataclass(frozen=True, kw_only=True)
class StacItem:
    """A candidate for the pre or post imagery.

    Attributes:
        acquisition_id: ID that all tiles of one acquisition share.
        geometry: Footprint in degrees.
        acquired_at: Nominal acquisition time.
        time_range: First and last acquisition time. Both equal `acquired_at` unless the item specifies a range.
        sensor: Identifies the instrument, for grouping tiles. None if the item specifies its acquisition ID.
        phase: The `phase` property, if the item has one.
        event_time: Event date that the item inherits from its catalog.
        cloud_percent: Cloud cover, or 0 if it is unknown.
        gsd_m: Ground sample distance, if the item specifies it.
        credit: Owner and license.
        visual: Color imagery asset, or None if there is none or `error` is set.
        cloud_mask: Cloud mask asset.
        cloud_codes: Encoding of `cloud_mask`, if the item specifies it.
        error: Message that explains why an asset is unavailable.
    """

    acquisition_id: str
    geometry: shapely.Geometry
    acquired_at: datetime
    time_range: tuple[datetime, datetime]
    sensor: str | None = None
    phase: Phase | None = None
    event_time: datetime | None = None
    cloud_percent: float = 0
    gsd_m: float | None = None
    credit: str | None = None
    visual: Location | None = None
    cloud_mask: Location | None = None
    cloud_codes: CloudCodes | None = None
    error: str | None = None


def parse_item(fields: dict[str, Any], geometry: shapely.Geometry, resolve_href: Callable[[str], Location]) -> StacItem:
    """Parse a STAC item, without the metadata that it inherits from its catalog.

    Args:
        fields: Decoded JSON of the item.
        geometry: Result of `parse_item_geometry`.
        resolve_href: Converts an asset's `href` to a location, or raises `DmgbenchError`.

    Returns:
        The item. If an asset cannot be resolved, its `error` is set.

    Raises:
        Exception: Any error that pystac or a conversion raises for a missing or invalid field.
    """
    stac_item = pystac.Item.from_dict(fields, migrate=False)
    properties, metadata = stac_item.properties, stac_item.common_metadata
    acquired_at = stac_item.datetime or metadata.start_datetime
    assert acquired_at is not None  # pystac requires one of them
    visual_key, mask_key = _select_asset_keys(stac_item.assets)
    visual_fields = stac_item.assets[visual_key].extra_fields if visual_key else {}
    gsd_m = visual_fields.get("gsd") or properties.get("gsd") or properties.get("pan_gsd")
    phases_by_name: dict[str, Phase] = {"pre": "pre", "post": "post"}
    item = StacItem(
        acquisition_id=str(properties.get("catalog_id") or stac_item.id),
        geometry=geometry,
        acquired_at=convert_to_utc(acquired_at),
        time_range=(
            convert_to_utc(metadata.start_datetime or acquired_at),
            convert_to_utc(metadata.end_datetime or acquired_at),
        ),
        sensor=None
        if properties.get("catalog_id")
        else repr([stac_item.collection_id, *map(properties.get, SENSOR_PROPERTIES)]),
        phase=phases_by_name.get(str(properties.get("phase")).lower()),
        cloud_percent=float(properties.get("tile:clouds_percent") or properties.get("eo:cloud_cover") or 0),
        gsd_m=float(gsd_m) if gsd_m else None,
    )
    if visual_key is None:
        return item
    try:
        return replace(
            item,
            visual=resolve_href(_select_href(stac_item.assets[visual_key])),
            cloud_mask=resolve_href(_select_href(stac_item.assets[mask_key])) if mask_key else None,
            cloud_codes=_parse_cloud_codes(mask_key, stac_item.assets[mask_key]) if mask_key else None,
        )
    except DmgbenchError as error:
        return replace(item, error=str(error))


def parse_item_geometry(fields: dict[str, Any]) -> shapely.Geometry:
    """Parse the footprint of a STAC item.

    Args:
        fields: Decoded JSON of the item.

    Returns:
        A valid geometry in degrees: the item's geometry, else its bounding box, else the whole globe.
    """
    if not fields.get("geometry"):
        return build_bbox_polygon(fields.get("bbox") or (-180, -90, 180, 90))
    geometry = shapely.geometry.shape(fields["geometry"])
    return shapely.make_valid(unwrap_geometry(geometry, shapely.get_coordinates(geometry)[0, 0]))


def build_bbox_polygon(bounds: Sequence[float]) -> shapely.Geometry:
    """Convert a STAC bounding box to a polygon.

    Args:
        bounds: Four values, or six if the box includes heights.

    Returns:
        The box in degrees. If it crosses the antimeridian, its east edge is greater than 180.
    """
    (west, south), (east, north) = bounds[:2], bounds[len(bounds) // 2 :][:2]
    return shapely.box(west, south, east if west <= east else east + 360, north)


def _select_asset_keys(assets_by_key: dict[str, pystac.Asset]) -> tuple[str | None, str | None]:
    """Return the keys of the color imagery and of the cloud mask, each None if there is no such asset."""
    roles_by_key = {
        key: asset.roles or []
        for key, asset in assets_by_key.items()
        if RASTER_ASSET_PATTERN.search(f"{asset.media_type} {asset.href}")
    }
    mask_keys = [key for key, roles in roles_by_key.items() if CLOUD_ASSET_PATTERN.search(" ".join([key, *roles]))]
    image_keys = [key for key in roles_by_key if key not in mask_keys]
    visual_keys = (
        [key for key in image_keys if key == "visual"]
        or [key for key in image_keys if "visual" in roles_by_key[key]]
        or (image_keys if len(image_keys) == 1 else [])
    )
    return next(iter(visual_keys), None), next(iter(mask_keys), None)


def _select_href(asset: pystac.Asset) -> str:
    """Return the asset's `href`, or an HTTP `alternate` if `href` has another scheme, such as `s3`."""
    if not re.match(r"(?!https?:|file:)\w\w+://", asset.href, re.I):
        return asset.href
    alternate_hrefs = (
        alternate_asset.get("href", "") for alternate_asset in asset.extra_fields.get("alternate", {}).values()
    )
    return next((href for href in alternate_hrefs if re.match(r"https?://", href, re.I)), asset.href)


def _parse_cloud_codes(asset_key: str, mask_asset: pystac.Asset) -> CloudCodes | None:
    asset_fields = mask_asset.extra_fields
    for fields in (asset_fields, *asset_fields.get("bands", []), *asset_fields.get("raster:bands", [])):
        class_entries = fields.get("classification:classes", [])
        if codes := parse_cloud_codes(
            {class_entry["value"]: class_entry.get("name") or "" for class_entry in class_entries}
        ):
            return codes
    return MAXAR_CODES if asset_key == "cloud-mask-raster" else None
