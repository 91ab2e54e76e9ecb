"""Descriptions of the weight files that a model's authors published."""

from dataclasses import dataclass

HUGGING_FACE_URL = "https://huggingface.co"


@dataclass(frozen=True)
class Asset:
    """One file to fetch: a checkpoint, an archive of them, or a part of an archive."""

    name: str
    checksum: str | None = None  # `sha256:HEX`, or `git:HEX` for a Git blob ID


@dataclass(frozen=True, kw_only=True)
class Release:
    page_url: str  # human-readable release page
    base_url: str  # an asset's URL is `{base_url}/{name}`
    checkpoints: tuple[tuple[str, ...], ...]  # the accepted file names of each required checkpoint
    assets: tuple[Asset, ...] = ()
    listing_url: str | None = None  # GitHub API URL that lists the assets, if `assets` is not known

    def is_checkpoint(self, file_name: str) -> bool:
        """Check whether a file is one of the required checkpoints.

        Args:
            file_name: Base name of an asset or an archive member.

        Returns:
            True if it is an accepted name of any checkpoint.
        """
        return any(file_name in accepted_names for accepted_names in self.checkpoints)

    def find_missing_checkpoints(self, file_names: list[str]) -> list[str]:
        """Find the required checkpoints that are absent.

        Args:
            file_names: Names of the available files.

        Returns:
            The last accepted name of each missing checkpoint.
        """
        return [accepted_names[-1] for accepted_names in self.checkpoints if not set(accepted_names) & set(file_names)]


def build_github_release(
    repository: str, tag: str, checkpoints: list[tuple[str, ...]], assets: list[str] | None = None
) -> Release:
    """Describe a GitHub release.

    Args:
        repository: Repository as `owner/name`.
        tag: Git tag that identifies the release in its URLs.
        checkpoints: Accepted file names of each required checkpoint.
        assets: Asset names, or None to list them through the GitHub API.

    Returns:
        The release with its GitHub page and download URLs.
    """
    return Release(
        page_url=f"https://github.com/{repository}/releases/tag/{tag}",
        base_url=f"https://github.com/{repository}/releases/download/{tag}",
        checkpoints=tuple(checkpoints),
        assets=tuple(map(Asset, assets or ())),
        listing_url=None if assets else f"https://api.github.com/repos/{repository}/releases/tags/{tag}",
    )


def build_single_file_release(page_url: str, base_url: str, file_name: str, checksum: str) -> Release:
    """Describe a release that consists of one checkpoint file.

    Args:
        page_url: Human-readable release page.
        base_url: URL of the directory that contains the file.
        file_name: Base name of the checkpoint, relative to `base_url`.
        checksum: `sha256:HEX` or `git:HEX`.

    Returns:
        A release with one asset, which is its only required checkpoint.
    """
    return Release(
        page_url=page_url, base_url=base_url, checkpoints=((file_name,),), assets=(Asset(file_name, checksum),)
    )
