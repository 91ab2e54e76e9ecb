"""Traverses a static STAC catalog or the pages of a STAC API to find the items in a bounding box."""

import json
import re
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import pystac
import shapely
from shapely.errors import ShapelyError

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.files import build_read_error
from dmgbench.data.dates import find_date_in_names, parse_date
from dmgbench.data.http_client import MAX_CONCURRENT_REQUESTS, UnavailableFileError, call_with_retries, fetch_url
from dmgbench.data.urls import Location, Url
from dmgbench.geo.grid import shift_to_longitude
from dmgbench.geo.sources.stac_items import StacItem, build_bbox_polygon, parse_item, parse_item_geometry
from dmgbench.geo.sources.stac_links import (
    API_ENDPOINT_NAMES,
    LinkResolver,
    add_search_parameters,
    remove_search_parameters,
)

MAX_DOCUMENTS = 5000
_FIELD_ERRORS = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    pystac.STACError,
    pystac.STACTypeError,
    ShapelyError,
)


@dataclass(frozen=True)
class SkippedEntry:
    """A part of a catalog that is unavailable or invalid.

    Attributes:
        error: Message that names the part and the cause.
        region: Area in degrees in which the part may have imagery, or None if that is unknown.
    """

    error: str
    region: shapely.Geometry | None


@dataclass(frozen=True)
class _Link:
    """A document to read, and the metadata that it inherits from its ancestors."""

    location: Location
    is_required: bool = False  # true for the root and for API pages, which cannot be skipped
    credential_source: Url | None = None  # set for a `next` link, whose own query contains a paging token
    region: shapely.Geometry | None = None
    owner: str | None = None
    license_name: str | None = None
    event_time: datetime | None = None


def find_items(
    root_location: Location, bbox: shapely.Geometry | None, event_time: datetime | None = None
) -> tuple[list[StacItem], list[SkippedEntry]]:
    """Find the items of a catalog by breadth-first traversal.

    Args:
        root_location: Path or URL of a STAC item, item collection, newline-delimited items, collection, catalog or
            search.
        bbox: Box in degrees that the items must intersect, or None for all items.
        event_time: Date of the event, which restricts the dates that are requested from an API.

    Returns:
        The items, and the linked documents and items that are unavailable or invalid.

    Raises:
        DmgbenchError: If `root_location` or an API page is unreadable or invalid, a connection fails, or there are
            more than `MAX_DOCUMENTS` documents and paged items.
    """
    if isinstance(root_location, Url) and root_location.path.name in API_ENDPOINT_NAMES:
        root_location = add_search_parameters(root_location, bbox, event_time)
    traversal = _Traversal(bbox, event_time)
    traversal.enqueue_link(_Link(root_location, is_required=True))
    with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as executor, warnings.catch_warnings(action="ignore"):
        while traversal.pending_links:
            links, traversal.pending_links = traversal.pending_links, []
            for link, read_result in zip(links, executor.map(_read_document, links), strict=True):
                traversal.add_document(link, read_result)
            if len(traversal.visited_keys) + traversal.paged_item_count > MAX_DOCUMENTS:
                raise DmgbenchError(
                    f"{root_location} links to over {MAX_DOCUMENTS:,} files or items. Specify a small --bbox or "
                    "one event's collection."
                )
    return traversal.items, traversal.skipped_entries


def _read_document(link: _Link) -> tuple[Location, bytes] | DmgbenchError:
    """Return the location after redirects and the content, or the error if the document is unavailable."""
    location = link.location
    try:
        if isinstance(location, Path):
            return location, location.read_bytes()
        response = call_with_retries(lambda: fetch_url(location))
    except UnavailableFileError as error:
        return error
    except OSError as error:
        return build_read_error(error)
    return response.final_url, response.content


@dataclass
class _Traversal:
    bbox: shapely.Geometry | None
    event_time: datetime | None
    items: list[StacItem] = field(default_factory=list)
    skipped_entries: list[SkippedEntry] = field(default_factory=list)
    pending_links: list[_Link] = field(default_factory=list)
    visited_keys: set[Location] = field(default_factory=set)
    paged_item_count: int = 0

    def enqueue_link(self, link: _Link) -> None:
        location_key = link.location.resolve() if isinstance(link.location, Path) else link.location
        if location_key not in self.visited_keys:
            self.visited_keys.add(location_key)
            self.pending_links.append(link)

    def add_document(self, link: _Link, read_result: tuple[Location, bytes] | DmgbenchError) -> None:
        with self._skip_on_error(str(link.location), link.region, link.is_required):
            if isinstance(read_result, DmgbenchError):
                raise read_result
            base_location, content = read_result
            document, credential_source = _decode_document(content), link.credential_source
            if credential_source is None and isinstance(link.location, Url):
                credential_source = remove_search_parameters(link.location)
            resolver = LinkResolver(base_location, credential_source, _find_self_href(document))
            match document["type"]:
                case "Feature":
                    self._add_item(str(link.location), link, resolver, document)
                case "FeatureCollection":
                    self._add_page(link, resolver, document)
                case "Collection" | "Catalog":
                    self._add_catalog(link, resolver, document)
                case _:
                    raise ValueError

    def _add_item(self, entry_name: str, link: _Link, resolver: LinkResolver, fields: dict[str, Any]) -> None:
        with self._skip_on_error(entry_name, link.region):
            geometry = parse_item_geometry(fields)
            if not self._intersects_bbox(geometry):
                return
            with self._skip_on_error(entry_name, geometry):
                item = parse_item(fields, geometry, replace(resolver, self_href=_find_self_href(fields)).resolve_href)
                inherited_link = self._inherit_metadata(link, fields | fields["properties"])
                credit = ", ".join(filter(None, (inherited_link.owner, inherited_link.license_name))) or None
                self.items.append(replace(item, event_time=inherited_link.event_time, credit=credit))

    def _add_page(self, link: _Link, resolver: LinkResolver, document: dict[str, Any]) -> None:
        for entry_number, fields in enumerate(document["features"], 1):
            self._add_item(f"Entry {entry_number} of {link.location}", link, resolver, fields)
        for next_link in _find_links(document, "next")[:1] if document["features"] else []:
            if not _is_json_get_link(next_link):
                raise DmgbenchError(
                    f"The next page of {link.location} requires a POST request. Specify the search as a URL instead."
                )
            self.paged_item_count += len(document["features"])
            location = resolver.resolve_href(next_link["href"])
            self.enqueue_link(
                replace(link, location=location, is_required=True, credential_source=resolver.credential_source)
            )

    def _add_catalog(self, link: _Link, resolver: LinkResolver, document: dict[str, Any]) -> None:
        region = link.region
        if document["type"] == "Collection":  # its extent avoids opening the thousands of items of another event
            extent_polygons = [build_bbox_polygon(bounds) for bounds in document["extent"]["spatial"]["bbox"]]
            if not any(map(self._intersects_bbox, extent_polygons)):
                return
            region = shapely.union_all(shapely.make_valid(extent_polygons))
        parent_link = replace(self._inherit_metadata(link, document), region=region)
        child_links = _find_links(document, "child", "item")
        for child_link in child_links:
            with self._skip_on_error(str(link.location), region):
                self.enqueue_link(replace(parent_link, location=resolver.resolve_href(child_link["href"])))
        if _find_links(document, "item"):
            return
        api_links = _find_links(document, "items") or ([] if child_links else _find_links(document, "search"))
        if api_link := next(filter(_is_json_get_link, api_links), None):
            location = resolver.resolve_href(api_link["href"])
            if isinstance(location, Url):
                location = add_search_parameters(location, self.bbox, self.event_time or parent_link.event_time)
            self.enqueue_link(replace(parent_link, location=location, is_required=link.is_required))

    def _inherit_metadata(self, link: _Link, fields: dict[str, Any]) -> _Link:
        owners = [
            provider["name"]
            for provider in fields.get("providers") or []
            if {"producer", "licensor"} & set(provider.get("roles") or ["producer"])
        ]
        license_name, event_date = fields.get("license"), fields.get("odp:event_date")
        has_license = license_name not in (None, "proprietary", "various", "other")
        return _Link(
            link.location,
            owner=", ".join(owners) or link.owner or _infer_owner(fields),
            license_name=str(license_name) if has_license else link.license_name,
            event_time=self._parse_event_date(str(event_date), link.location) if event_date else link.event_time,
        )

    def _parse_event_date(self, date_text: str, location: Location) -> datetime | None:
        try:
            return parse_date(date_text, f"odp:event_date in {location},")
        except DmgbenchError as error:
            # The date may be valid even if the time is malformed, as in 2026-04-24:T00.00.00Z.
            if parsed_date := find_date_in_names([date_text]):
                return parsed_date.time
            self.skipped_entries.append(SkippedEntry(str(error), shapely.Polygon()))
            return None

    def _intersects_bbox(self, geometry: shapely.Geometry) -> bool:
        return self.bbox is None or bool(shift_to_longitude(geometry, self.bbox.centroid.x).intersects(self.bbox))

    @contextmanager
    def _skip_on_error(
        self, entry_name: str, region: shapely.Geometry | None, is_required: bool = False
    ) -> Iterator[None]:
        """Record an error in the block as a skipped entry, or raise it as `DmgbenchError` if `is_required`."""
        try:
            yield
            return
        except DmgbenchError as error:
            message = str(error)
        except _FIELD_ERRORS as error:
            is_json = not isinstance(error, json.JSONDecodeError | UnicodeError)
            cause = "a field is missing or invalid" if is_json else "it is not JSON"
            message = (
                f"{entry_name} is not a STAC item, collection or catalog: {cause}. Download it again, or specify "
                "the imagery directly."
            )
        if is_required:
            raise DmgbenchError(message)
        self.skipped_entries.append(SkippedEntry(message, region))


def _decode_document(content: bytes) -> Any:
    """Decode JSON. Newline-delimited items are returned as one item collection."""
    try:
        return json.loads(content)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise
        lines = filter(str.strip, error.doc.split("\n"))
        return {"type": "FeatureCollection", "features": [json.loads(line) for line in lines]}


def _find_links(document: dict[str, Any], *relations: str) -> list[dict[str, Any]]:
    return [link for link in document.get("links") or [] if link.get("rel") in relations]


def _find_self_href(document: dict[str, Any]) -> str | None:
    return next((link["href"] for link in _find_links(document, "self")), None)


def _is_json_get_link(link: dict[str, Any]) -> bool:
    return link.get("method", "GET") == "GET" and "json" in (link.get("type") or "json")


def _infer_owner(fields: dict[str, Any]) -> str | None:
    """Infer the owner of an open data catalog, which lists no provider."""
    if "ard_metadata_version" in fields:
        return "Maxar"
    match = re.match(r"(maxar|vantor)\b", str(fields.get("title") or fields["id"]), re.I)
    return match[1].title() if match else None
