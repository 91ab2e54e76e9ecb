"""Listing and probing of release assets on their host or a mirror."""

import os
import re
from dataclasses import dataclass
from typing import Annotated
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta, Struct

from dmgbench.core.errors import DmgbenchError
from dmgbench.data.http_client import PROBE_BYTES, call_with_retries, fetch_url
from dmgbench.data.urls import Url, parse_location
from dmgbench.models.published.release import HUGGING_FACE_URL, Asset, Release

# Without a published checksum, a login page would otherwise be recorded as the weights.
_TEXT_RESPONSE = re.compile(rb"\s*(<!doctype|<html|<\?xml|version https://git-lfs)", re.I)


@dataclass(frozen=True)
class RemoteFile:
    asset: Asset
    url: Url
    size_bytes: int
    version: str


class _ListedAsset(Struct):
    name: Annotated[str, Meta(pattern=r"^\w[\w.+-]*\Z")]  # used as a file name
    digest: Annotated[str, Meta(pattern=r"^sha256:")] | None = None


class _Listing(Struct):
    assets: list[_ListedAsset]


def resolve_download_url(published_url: str, mirror_url: str | None) -> Url:
    """Resolve the URL from which to download a published file.

    Args:
        published_url: Original URL, `https://HOST/PATH`.
        mirror_url: Root URL of a mirror that serves it at `MIRROR/HOST/PATH`, the layout of `wget -x`, or None.

    Returns:
        The mirror URL or, without a mirror, `published_url` with `HF_ENDPOINT` and the Hugging Face token
        applied if it is on that host.

    Raises:
        DmgbenchError: If `mirror_url` is not an HTTP or HTTPS URL.
    """
    if not mirror_url:
        return _resolve_hub_url(published_url) if published_url.startswith(HUGGING_FACE_URL) else Url(published_url)
    if not isinstance(mirror_root := parse_location(mirror_url), Url):
        raise DmgbenchError(f"The mirror {mirror_url} is not an http or https URL. Pass local files with --weights.")
    url_parts = urlsplit(mirror_root.address)
    return Url(
        url_parts._replace(path=f"{url_parts.path.rstrip('/')}/{published_url.removeprefix('https://')}").geturl()
    )


def _resolve_hub_url(published_url: str) -> Url:
    from huggingface_hub import get_token

    endpoint = os.environ.get("HF_ENDPOINT", "").rstrip("/") or HUGGING_FACE_URL
    return Url(endpoint + published_url.removeprefix(HUGGING_FACE_URL), get_token())


def list_assets(release: Release, mirror_url: str | None) -> list[Asset]:
    """List the assets to download for a release.

    Args:
        release: Declares the assets, or the API URL that lists them.
        mirror_url: Root URL of a mirror, or None.

    Returns:
        The declared assets or those listed by the GitHub API. If the listing has every checkpoint as a separate file,
        only those are returned.

    Raises:
        DmgbenchError: If the listing cannot be fetched or parsed.
    """
    if not release.listing_url:
        return list(release.assets)
    url = resolve_download_url(release.listing_url, mirror_url)
    try:
        listed_assets = msgspec.json.decode(call_with_retries(lambda: fetch_url(url)).content, type=_Listing).assets
    except msgspec.DecodeError as error:
        raise DmgbenchError(
            f"{url} does not list a release's files ({error}). Get them from {release.page_url}, and use --weights."
        ) from error
    assets = [Asset(listed_asset.name, listed_asset.digest) for listed_asset in listed_assets]
    checkpoint_assets = [asset for asset in assets if release.is_checkpoint(asset.name)]
    return (
        assets if release.find_missing_checkpoints([asset.name for asset in checkpoint_assets]) else checkpoint_assets
    )


def probe_asset(asset: Asset, url: Url) -> RemoteFile:
    """Request the first bytes of an asset to get its size and version, without retrying.

    Args:
        asset: Asset to probe.
        url: Its download URL.

    Returns:
        The asset with its URL, size and version.

    Raises:
        DmgbenchError: If the request fails, or the response is a text page, is empty or has no size.
    """
    response = fetch_url(url, PROBE_BYTES)
    if _TEXT_RESPONSE.match(response.content):
        raise DmgbenchError(f"{url} returned a text page, not weights. Check the mirror, or log in to the network.")
    if not response.size_bytes:
        raise DmgbenchError(
            f"{url} is empty or reports no size, so the download cannot be verified. Use another --mirror."
        )
    return RemoteFile(asset, url, response.size_bytes, response.version)
