"""The sidecar files that georeference a PNG or JPEG image."""

from pathlib import Path

WORLD_FILE_SUFFIXES = {
    ".png": (".pgw", ".pngw", ".wld"),
    ".jpg": (".jgw", ".jpgw", ".wld"),
    ".jpeg": (".jgw", ".jpegw", ".wld"),
}


def has_world_file(path: Path) -> bool:
    """Test whether a file is a PNG or JPEG image with a world file.

    Args:
        path: Path of a candidate image. Other file types yield False.

    Returns:
        True if a world file with the same stem exists.
    """
    return any(find_sidecar(path, suffix) for suffix in WORLD_FILE_SUFFIXES.get(path.suffix.lower(), ()))


def find_sidecar(path: Path, suffix: str) -> Path | None:
    """Find the file that has the stem of `path` and another suffix, in lower or upper case, as GDAL does.

    Args:
        path: Image whose directory and stem the sidecar shares.
        suffix: The sidecar's suffix, in lower case.

    Returns:
        The sidecar's path, or None if it does not exist.
    """
    return next(filter(Path.is_file, (path.with_suffix(suffix), path.with_suffix(suffix.upper()))), None)
