"""A small synthetic dataset in xBD's layout."""

import os
import uuid
from pathlib import Path
from typing import Any

import msgspec

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.events import XBD_EVENT_HAZARDS, is_synthetic_tile
from dmgbench.core.output_files import OutputWriter, open_output_writer
from dmgbench.data.codecs import encode_xbd_png
from dmgbench.data.synthetic.pair_generation import SyntheticBuilding, SyntheticPair, check_size, generate_pair
from dmgbench.data.xbd.file_names import parse_file_name

FIRST_ID = 90_000_000  # above every non-synthetic tile ID
ID_COUNT = 10_000_000
MAX_TILE_COUNT = 10_000
EVENTS = (
    "joplin-tornado",
    "nepal-flooding",
    "hurricane-michael",
    "hurricane-harvey",
    "moore-tornado",
    "midwest-flooding",
)


def write_sample(folder: str | Path, tiles: int = 12, size: int = 1024, seed: int = 0) -> list[str]:
    """Write synthetic image pairs and labels in xBD's layout.

    Args:
        folder: Output directory, in which `images/` and `labels/` are created.
        tiles: Number of tiles, from 1 to 10,000.
        size: Image side in pixels, from 128 to 8192.
        seed: Non-negative random seed.

    Returns:
        The tile names.

    Raises:
        DmgbenchError: If an argument is out of range, or `folder` contains non-synthetic data or cannot be written.
    """
    folder = Path(folder)
    check_size(size)
    if not 1 <= tiles <= MAX_TILE_COUNT or seed < 0:
        raise DmgbenchError(
            f"Cannot generate {tiles} tiles with seed {seed}. "
            f"Specify 1 to {MAX_TILE_COUNT:,} tiles, and a seed of 0 or more."
        )
    _reject_non_synthetic_tiles(folder)
    tile_names = []
    with open_output_writer(folder) as writer:
        for index in range(tiles):
            event = EVENTS[index % len(EVENTS)]
            # IDs differ by seed; otherwise another sample's tiles would count as part of a model's training set.
            tile_seed = seed * MAX_TILE_COUNT + index
            tile_names.append(f"{event}_{FIRST_ID + tile_seed % ID_COUNT}")
            _write_tile(writer, tile_names[-1], event, generate_pair(tile_seed, size, XBD_EVENT_HAZARDS[event]))
    return tile_names


def _reject_non_synthetic_tiles(directory: Path) -> None:
    """Raise if `directory` contains non-synthetic tiles, because synthetic tiles would invalidate its metrics."""
    for _, _, file_names in os.walk(directory):
        for file_name in file_names:
            name_and_role = parse_file_name(Path(file_name))
            if name_and_role and not is_synthetic_tile(name_and_role[0]):
                raise DmgbenchError(
                    f"{directory} contains real data ({file_name}). Write the sample to a new directory."
                )


def _write_tile(writer: OutputWriter, tile_name: str, event: str, pair: SyntheticPair) -> None:
    for phase, image in (("pre", pair.pre), ("post", pair.post)):
        stem = f"{tile_name}_{phase}_disaster"
        features = [
            _build_feature(building, f"{tile_name}/{index}", phase) for index, building in enumerate(pair.buildings)
        ]
        label_document = {
            "features": {"lng_lat": [], "xy": features},
            "metadata": _build_metadata(stem, event, len(image)),
        }
        writer.write_bytes(writer.directory / "images" / f"{stem}.png", encode_xbd_png(image))
        writer.write_bytes(writer.directory / "labels" / f"{stem}.json", msgspec.json.encode(label_document))


def _build_feature(building: SyntheticBuilding, building_key: str, phase: str) -> dict[str, Any]:
    properties = {"feature_type": "building", "uid": str(uuid.uuid5(uuid.NAMESPACE_OID, building_key))}
    if phase == "post":
        properties["subtype"] = building.damage.label
    ring_wkt = ", ".join(f"{x:.3f} {y:.3f}" for x, y in [*building.polygon, building.polygon[0]])
    return {"properties": properties, "wkt": f"POLYGON (({ring_wkt}))"}


def _build_metadata(stem: str, event: str, size_px: int) -> dict[str, Any]:
    return {
        "sensor": "SYNTHETIC",
        "disaster": event,
        "disaster_type": {"flood": "flooding", "wind": "wind"}[XBD_EVENT_HAZARDS[event]],
        **dict.fromkeys(("original_width", "original_height", "width", "height"), size_px),
        "img_name": f"{stem}.png",
    }
