"""Resolves the links of STAC documents, and builds the queries of STAC API requests."""

import os
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from urllib.parse import quote, urlencode, urlsplit
from urllib.request import url2pathname

import shapely

from dmgbench.core.errors import DmgbenchError
from dmgbench.data.urls import Location, Url, parse_location

API_PAGE_SIZE = 100
API_PRE_EVENT_YEARS, API_POST_EVENT_YEARS = 5, 1
API_ENDPOINT_NAMES = ("search", "items")
# Parameters of Item Search and its extensions. Any other parameter may be an access key or a signature.
SEARCH_PARAMETERS = frozenset(
    {"bbox", "collections", "datetime", "ids", "intersects", "limit", "offset", "page"}
    | {"fields", "filter", "filter-crs", "filter-lang", "q", "query", "sortby"}
)


@dataclass(frozen=True)
class LinkResolver:
    """Resolves the links of one document.

    Attributes:
        base: Location of the document after redirects.
        credential_source: URL whose password and query are inherited by links to its server. None for a local file.
        self_href: Target of the document's `self` link, if it has one.
    """

    base: Location
    credential_source: Url | None = None
    self_href: str | None = None

    def resolve_href(self, href: str) -> Location:
        """Resolve a link. If a local target is missing, `href` is resolved against the `self` URL.

        Args:
            href: Absolute or relative link.

        Returns:
            The target.

        Raises:
            DmgbenchError: If a remote document links to anything but a URL, or a local target does not exist.
        """
        href = convert_bucket_uri(href)
        if isinstance(self.base, Url):
            return self.base.resolve_link(href, self.credential_source)
        target = parse_location(url2pathname(urlsplit(href).path) if href.startswith("file:") else href)
        if isinstance(target, Url):
            return target
        if (local_path := Path(os.path.normpath(self.base.parent / target))).exists():
            return local_path
        if self.self_href and isinstance(self_url := parse_location(convert_bucket_uri(self.self_href)), Url):
            return self_url.resolve_link(href, remove_search_parameters(self_url))
        raise DmgbenchError(
            f"{self.base} links to {local_path}, which does not exist. Download it too, or specify the URL."
        )


def convert_bucket_uri(href: str) -> str:
    """Convert an Amazon S3 or Google Cloud Storage URI to its public HTTPS URL.

    Args:
        href: Link target with any scheme.

    Returns:
        The HTTPS URL, or `href` if it is not an `s3://` or `gs://` URI.
    """
    scheme, _, path = href.partition("://")
    bucket, _, object_key = quote(path, "/%=").partition("/")
    if scheme == "gs":
        return f"https://storage.googleapis.com/{bucket}/{object_key}"
    if scheme == "s3":  # Amazon's wildcard certificate does not match a bucket name that contains dots
        return (
            f"https://s3.amazonaws.com/{bucket}/{object_key}"
            if "." in bucket
            else f"https://{bucket}.s3.amazonaws.com/{object_key}"
        )
    return href


def remove_search_parameters(url: Url) -> Url:
    """Remove the search parameters from a URL.

    Args:
        url: URL of a STAC document.

    Returns:
        The URL with its other parameters unchanged, including their encoding.
    """
    url_parts = urlsplit(url.address)
    parameters = [
        query_parameter
        for query_parameter in url_parts.query.split("&")
        if query_parameter.partition("=")[0] not in SEARCH_PARAMETERS
    ]
    return Url(url_parts._replace(query="&".join(parameters)).geturl())


def add_search_parameters(url: Url, bbox: shapely.Geometry | None, event_time: datetime | None) -> Url:
    """Restrict a STAC API request to the area and the dates of a run. Parameters that `url` has are not changed.

    Args:
        url: URL of a search or items endpoint.
        bbox: Box in degrees, or None.
        event_time: Date of the event, or None.

    Returns:
        The URL with a page size, and with `bbox` and `datetime` parameters if they are known.
    """
    url_parts = urlsplit(url.address)
    existing_names = {query_parameter.partition("=")[0] for query_parameter in url_parts.query.split("&")}
    parameters = {"limit": str(API_PAGE_SIZE)}
    if bbox and "intersects" not in existing_names:
        west, south, east, north = bbox.bounds
        west, east = (lon - 360 if lon > 180 else lon for lon in (west, east))
        parameters["bbox"] = f"{west},{south},{east},{north}"
    if event_time:
        year_duration = timedelta(days=365.25)
        time_range = event_time - API_PRE_EVENT_YEARS * year_duration, event_time + API_POST_EVENT_YEARS * year_duration
        parameters["datetime"] = "/".join(f"{range_endpoint:%Y-%m-%d}T00:00:00Z" for range_endpoint in time_range)
    new_query = urlencode({name: value for name, value in parameters.items() if name not in existing_names}, safe=",:/")
    return Url(url_parts._replace(query="&".join(filter(None, (url_parts.query, new_query)))).geturl())
