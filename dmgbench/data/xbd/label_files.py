"""Reader for xBD's JSON labels, which have a polygon and a damage class for each building."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from dmgbench.core.damage_classes import DAMAGE_CLASSES, Damage, Mask
from dmgbench.core.errors import DmgbenchError
from dmgbench.data.images import Size, check_pixel_limit

SUBTYPES = {damage_class.label: damage_class for damage_class in DAMAGE_CLASSES} | {
    "un-classified": Damage.NOT_ASSESSED
}
MAX_COORDINATE_PX = 100_000


class _Properties(Struct):
    subtype: str | None = None


class _Feature(Struct):
    wkt: str
    properties: _Properties


class _Features(Struct):
    xy: list[_Feature]


class _Metadata(Struct):
    width: int | None = None
    height: int | None = None


class _LabelFile(Struct):
    features: _Features
    metadata: _Metadata = msgspec.field(default_factory=_Metadata)


@dataclass(frozen=True)
class Label:
    rings: list[NDArray[np.float64]]  # the exterior of each building, as x, y in pixels
    damage: list[Damage]  # the class of each ring; `NOT_ASSESSED` for the subtype "un-classified"
    size: Size | None

    def rasterize_buildings(self, mask_size: Size) -> Mask:
        """Rasterize the building polygons.

        Args:
            mask_size: Output (height, width) in pixels.

        Returns:
            A mask with 1 on buildings and 0 elsewhere.
        """
        return self.rasterize([1] * len(self.rings), mask_size)

    def rasterize_damage(self, mask_size: Size) -> Mask:
        """Rasterize the damage classes.

        Args:
            mask_size: Output (height, width) in pixels.

        Returns:
            A mask of `Damage` values.
        """
        return self.rasterize([int(damage_class) for damage_class in self.damage], mask_size)

    def rasterize(self, fill_values: list[int], mask_size: Size) -> Mask:
        """Fill the polygons as in the official targets: vertices are rounded and boundary pixels are included.

        Args:
            fill_values: Fill value for each polygon.
            mask_size: Output (height, width) in pixels.

        Returns:
            A uint8 mask with background 0.
        """
        mask = np.zeros(mask_size, np.uint8)
        for ring, value in zip(self.rings, fill_values, strict=True):
            cv2.fillPoly(mask, [ring.round().astype(np.int32)], value)
        return mask


def read_label(path: Path, require_damage: bool) -> Label:
    """Read an xBD JSON label.

    Args:
        path: Label file.
        require_damage: Whether to read damage classes, as for a post label. Otherwise all are `NOT_ASSESSED`.

    Returns:
        The building polygons, their damage classes and, if declared, the image size.

    Raises:
        DmgbenchError: If the file is unreadable, or a geometry, required subtype or image size is invalid.
    """
    import shapely

    try:
        label_file = msgspec.json.decode(path.read_text("utf-8-sig"), type=_LabelFile, strict=False)
        geometries = shapely.from_wkt([feature.wkt for feature in label_file.features.xy])
    except (OSError, UnicodeError, msgspec.DecodeError, shapely.errors.ShapelyError) as error:
        raise DmgbenchError(f"{path} is not a complete xBD label in UTF-8 ({error}). Download it again.") from error
    polygons, feature_indices = shapely.get_parts(geometries, return_index=True)
    if (shapely.get_type_id(polygons) != shapely.GeometryType.POLYGON).any():
        raise DmgbenchError(f"{path} has a building that is not a polygon. Convert it to a polygon, or remove it.")
    damage_classes = [
        _parse_subtype(feature.properties.subtype, path) if require_damage else Damage.NOT_ASSESSED
        for feature in label_file.features.xy
    ]
    if not (np.abs(shapely.get_coordinates(polygons)) < MAX_COORDINATE_PX).all():
        raise DmgbenchError(f"{path} has an out-of-range vertex coordinate. Specify `xy` polygons in pixels.")
    is_nonempty = ~shapely.is_empty(polygons)
    rings = [shapely.get_coordinates(ring) for ring in shapely.get_exterior_ring(polygons[is_nonempty])]
    height, width = label_file.metadata.height, label_file.metadata.width
    image_size = (height, width) if height and width and min(height, width) > 0 else None
    if image_size:
        check_pixel_limit(path, *image_size)
    return Label(rings, [damage_classes[feature_index] for feature_index in feature_indices[is_nonempty]], image_size)


def _parse_subtype(subtype: str | None, path: Path) -> Damage:
    if subtype is None:
        raise DmgbenchError(f"{path} has a building with no subtype, as in a pre label. Specify the post label.")
    normalized_subtype = subtype.strip().lower().replace("_", "-").replace(" ", "-")
    if normalized_subtype not in SUBTYPES:
        raise DmgbenchError(f"{path} has a building of subtype {subtype!r}. Use one of {', '.join(SUBTYPES)}.")
    return SUBTYPES[normalized_subtype]
