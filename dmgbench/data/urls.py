"""Local and remote file locations. Signatures and passwords are sent to their server, and never logged or stored."""

import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urljoin, urlsplit

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.identity import IdentityText

_HTTP_URL_PATTERN = re.compile(r"(?:/vsicurl/)?(https?):[/\\]+(.*)", re.I | re.S)  # `Path` collapses // to /
_UNSUPPORTED_URL_PATTERN = re.compile(r"[a-z][a-z0-9+]+://|/vsi[a-z0-9_]+[/?]", re.I)
_PER_FILE_SIGNATURE_PATTERN = re.compile(r"x-(amz|goog)-signature=|AWSAccessKeyId=", re.I)


@dataclass(frozen=True, repr=False)
class Url:
    """An HTTP or HTTPS URL whose string form omits the user, password, query and fragment.

    Attributes:
        address: The full URL, including credentials.
        bearer_token: Token for the `Authorization` header, or None. Links do not inherit it.
        redacted: The URL without credentials, for messages and records.
    """

    address: str
    bearer_token: str | None = field(default=None, compare=False)
    redacted: str = field(init=False, compare=False)

    def __post_init__(self) -> None:
        try:
            url_parts = urlsplit(self.address)
            if not url_parts.hostname or url_parts.port == 0:
                raise ValueError
        except ValueError:  # the password cannot be delimited, so the message omits the whole URL
            raise DmgbenchError(
                "A URL has no valid host and port. In a password, write / as %2F, ? as %3F and # as %23."
            ) from None
        object.__setattr__(
            self, "redacted", f"{url_parts.scheme}://{url_parts.netloc.rpartition('@')[2]}{url_parts.path}"
        )

    @property
    def identity(self) -> IdentityText:
        return IdentityText(self.redacted)

    def __repr__(self) -> str:
        return self.redacted

    @property
    def path(self) -> PurePosixPath:
        return PurePosixPath(unquote(urlsplit(self.address).path))

    def resolve_link(self, link: str, credential_source: "Url | None" = None) -> "Url":
        """Resolve a link relative to this URL.

        Args:
            link: Absolute or relative link.
            credential_source: URL whose credentials the target may inherit; by default, this one.

        Returns:
            The target URL. On the server of `credential_source`, it inherits the password and any signature that is
            not per file.

        Raises:
            DmgbenchError: If the target is not a valid HTTP or HTTPS URL.
        """
        base_parts, target_parts = urlsplit((credential_source or self).address), urlsplit(urljoin(self.address, link))
        if target_parts.scheme not in ("http", "https"):
            raise DmgbenchError(
                f"{self} links to a {target_parts.scheme}: address, and a remote catalog may link only to "
                "http and https URLs. Specify the https address of the imagery itself."
            )
        if (target_parts.scheme, target_parts.netloc) in (
            (base_parts.scheme, base_parts.netloc),
            (base_parts.scheme, base_parts.netloc.rpartition("@")[2]),
        ):
            inherited_query = "" if _PER_FILE_SIGNATURE_PATTERN.search(base_parts.query) else base_parts.query
            target_parts = target_parts._replace(netloc=base_parts.netloc, query=target_parts.query or inherited_query)
        return Url(target_parts.geturl())


type Location = Path | Url


def parse_location(value: str | Location) -> Location:
    """Parse a path or URL.

    Args:
        value: Local path, or HTTP or HTTPS URL with an optional `/vsicurl/` prefix.

    Returns:
        A `Url` or a `Path`.

    Raises:
        DmgbenchError: If the URL is malformed, or uses another scheme or GDAL virtual file system.
    """
    if isinstance(value, Url):
        return value
    if match := _HTTP_URL_PATTERN.fullmatch(str(value).strip()):
        return Url(f"{match[1].lower()}://{match[2]}")
    if _UNSUPPORTED_URL_PATTERN.match(str(value)):
        raise DmgbenchError(
            f"Cannot read {value}: only files and http or https URLs are read. Specify its https address, "
            "signed if it is private."
        )
    return Path(value)


def get_location_path(location: Location) -> PurePosixPath | Path:
    """Return the path component of a location.

    Args:
        location: Local path or URL.

    Returns:
        The local path, or the percent-decoded path of the URL.
    """
    return location.path if isinstance(location, Url) else location
