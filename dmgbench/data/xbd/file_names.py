"""Parsing and formatting of xBD file names, which encode the tile and the role of a file."""

import re
from enum import StrEnum
from pathlib import Path, PurePath

from dmgbench.data.images import IMAGE_SUFFIXES


class FileRole(StrEnum):
    """Role of a file in a tile. The values appear in messages."""

    PRE_IMAGE = "pre image"
    POST_IMAGE = "post image"
    PRE_LABEL = "pre label"
    POST_LABEL = "post label"
    PRE_TARGET = "building target"
    POST_TARGET = "damage target"
    PRE_MASK = "building mask"  # user-generated, with the same file name as the image
    POST_MASK = "damage mask"
    LOCALIZATION = "localization prediction"
    DAMAGE = "damage prediction"


_XBD_PATTERN = re.compile(r"(?P<tile>.+)[_-](?P<when>pre|post)[_-]disaster(?P<target>_target)?", re.I)
_COMPETITION_PATTERN = re.compile(r"(?P<split>test|hold)_(?P<when>pre|post)_(?P<id>\d+)(?P<target>_target)?", re.I)
_SCORER_PATTERN = re.compile(
    r"(?P<split>test|hold)_(?P<what>localization|damage)_(?P<id>[^_]+)_(?P<side>prediction|target)", re.I
)
_PREDICTION_PATTERN = re.compile(r"(?P<tile>.+)_(?P<what>localization|damage)", re.I)
_PHASE_KEYWORDS = {"pre": {"pre", "before", "predisaster"}, "post": {"post", "after", "postdisaster"}}
_MASK_DIRECTORIES = {"masks", "targets"}


def parse_file_name(path: Path) -> tuple[str, FileRole] | None:
    """Identify a file by its name.

    Args:
        path: File in the xBD, xView2 competition, scorer or dmgbench naming scheme.

    Returns:
        The tile name and file role, or None for an unrelated file.
    """
    suffix = path.suffix.lower()
    if suffix != ".json" and suffix not in IMAGE_SUFFIXES:
        return None
    if match := _XBD_PATTERN.fullmatch(path.stem) or _COMPETITION_PATTERN.fullmatch(path.stem):
        tile_name = match["tile"] if match.re is _XBD_PATTERN else _format_competition_name(match["split"], match["id"])
        directory_kind = "MASK" if path.parent.name.lower() in _MASK_DIRECTORIES else "IMAGE"
        file_kind = "LABEL" if suffix == ".json" else "TARGET" if match["target"] else directory_kind
        return tile_name, FileRole[f"{match['when'].upper()}_{file_kind}"]
    if suffix == ".json":
        return None
    if match := _SCORER_PATTERN.fullmatch(path.stem):
        role = FileRole[match["what"].upper()]
        if match["side"].lower() == "target":
            role = FileRole.PRE_TARGET if role is FileRole.LOCALIZATION else FileRole.POST_TARGET
        if match["id"].isdigit():
            return _format_competition_name(match["split"], match["id"]), role
        return re.sub(r"-(\d+)$", r"_\1", match["id"]), role
    if match := _PREDICTION_PATTERN.fullmatch(path.stem):
        return match["tile"], FileRole[match["what"].upper()]
    return None


def are_named_in_order(pre_path: PurePath, post_path: PurePath) -> bool | None:
    """Check the order of a pair from keywords in the file names or, as a fallback, the directory names.

    Args:
        pre_path: Path specified as the pre image.
        post_path: Path specified as the post image.

    Returns:
        False if both names indicate the reverse order, None if neither has a keyword, otherwise True.
    """
    for names in ((pre_path.stem, post_path.stem), (pre_path.parent.name, post_path.parent.name)):
        pre_words, post_words = ({word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)} for name in names)
        if any(phases := (_infer_phase(pre_words - post_words), _infer_phase(post_words - pre_words))):
            return phases != ("post", "pre")
    return None


def _infer_phase(words: set[str]) -> str | None:
    phases = [phase for phase, keywords in _PHASE_KEYWORDS.items() if words & keywords]
    return phases[0] if len(phases) == 1 else None


def normalize_tile_name(name: str) -> str:
    """Normalize a tile name. Underscores become hyphens, because the scorer's tile IDs cannot contain them.

    Args:
        name: Tile or event name.

    Returns:
        A key that is equal for all spellings of the name.
    """
    return name.lower().replace("_", "-")


def get_pair_name(pre_path: Path) -> str:
    """Derive the name of a pair.

    Args:
        pre_path: Path of the pre image.

    Returns:
        The xBD tile name, or the file stem for other naming schemes.
    """
    return match["tile"] if (match := _XBD_PATTERN.fullmatch(pre_path.stem)) else pre_path.stem


def format_prediction_names(tile_name: str, use_competition_names: bool = False) -> tuple[str, str]:
    """Format the file names of a tile's predicted masks.

    Args:
        tile_name: Name of the tile.
        use_competition_names: Whether to use the naming scheme of the xView2 scorer.

    Returns:
        The names of the building mask and the damage mask.
    """
    if not use_competition_names:
        return f"{tile_name}_localization.png", f"{tile_name}_damage.png"
    match = _COMPETITION_PATTERN.fullmatch(tile_name)
    split, tile_id = (match["split"].lower(), match["id"]) if match else ("test", tile_name.replace("_", "-"))
    return f"{split}_localization_{tile_id}_prediction.png", f"{split}_damage_{tile_id}_prediction.png"


def _format_competition_name(split: str, tile_id: str) -> str:
    return f"{split.lower()}_pre_{tile_id}"
