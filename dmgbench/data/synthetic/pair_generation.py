"""Synthetic image pairs: an overhead view of a suburb before and after wind or flood damage."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from dmgbench.core.damage_classes import DAMAGE_CLASSES, Damage, Image
from dmgbench.core.errors import DmgbenchError

MIN_SIZE_PX, MAX_SIZE_PX = 128, 8192  # the smallest tile contains four houses, one of each class
SYNTHETIC_HAZARDS = ("wind", "flood")

LOT_WIDTH_PX, SETBACK_PX, STREET_SPACING_PX = 50, 30, 128  # the setback is from the house center to the street
LOTS_PER_BLOCK = 7
GRASS_COLOR, SOIL_COLOR = (74, 92, 56), (116, 110, 82)
ROAD_COLOR, CONCRETE_COLOR, SHADOW_COLOR = (128, 124, 114), (160, 154, 138), (26, 34, 30)
LEAF_COLORS = ((34, 54, 34), (44, 66, 40), (56, 80, 46), (68, 92, 54))
ROOF_COLORS = ((112, 112, 108), (150, 152, 148), (186, 186, 178), (124, 102, 84), (88, 90, 92), (156, 130, 106))
RUBBLE_COLORS = ((198, 182, 160), (168, 142, 116), (216, 208, 196), (120, 102, 84), (66, 58, 50), (150, 140, 128))
TARPAULIN_COLOR, TIMBER_COLOR, WATER_COLOR = (62, 104, 190), (176, 146, 112), (112, 104, 76)
SUBPIXEL_BITS = 4

type Points = NDArray[np.float64]  # (n, 2) of x, y


@dataclass(frozen=True)
class SyntheticBuilding:
    polygon: Points  # vertices in pixels; the ring is not closed
    damage: Damage


@dataclass(frozen=True)
class SyntheticPair:
    pre: Image
    post: Image
    buildings: tuple[SyntheticBuilding, ...]


@dataclass(frozen=True)
class House:
    """A house in street grid coordinates, before rotation."""

    center: Points
    half_size: Points  # half the width and half the depth
    street_y: float
    roof_color: Points  # RGB


def check_size(size_px: int) -> None:
    """Check the size of a synthetic pair.

    Args:
        size_px: Image side in pixels.

    Raises:
        DmgbenchError: If `size_px` is outside `MIN_SIZE_PX` to `MAX_SIZE_PX`.
    """
    if not MIN_SIZE_PX <= size_px <= MAX_SIZE_PX:
        raise DmgbenchError(
            f"Cannot generate a pair of {size_px} px. Choose a size from {MIN_SIZE_PX} to {MAX_SIZE_PX}."
        )


def generate_pair(seed: int, size_px: int = 1024, hazard: str = "wind") -> SyntheticPair:
    """Generate a deterministic pair with buildings of all four damage classes.

    Args:
        seed: Determines the street layout, the buildings and their damage.
        size_px: Image side in pixels.
        hazard: `wind` or `flood`.

    Returns:
        The two images and their labeled buildings.

    Raises:
        DmgbenchError: If `size_px` or `hazard` is invalid.
    """
    check_size(size_px)
    if hazard not in SYNTHETIC_HAZARDS:
        raise DmgbenchError(f"Cannot generate the hazard {hazard!r}. Choose {' or '.join(SYNTHETIC_HAZARDS)}.")
    rng = np.random.default_rng(seed)
    pre_canvas = Canvas(_generate_terrain(rng, size_px), rng.uniform(0, np.pi))
    houses = _generate_houses(rng, pre_canvas)
    damage_classes = _assign_damage_classes(rng, houses)
    _draw_streets(pre_canvas, houses)
    _draw_trees(rng, pre_canvas, houses)

    post_canvas = Canvas(pre_canvas.pixels.copy(), pre_canvas.angle)
    for house, damage_class in zip(houses, damage_classes, strict=True):
        _draw_ground_damage(rng, post_canvas, house, damage_class, hazard)
    for house, damage_class in zip(houses, damage_classes, strict=True):
        _draw_house(pre_canvas, house)
        _draw_damaged_house(rng, post_canvas, house, damage_class, hazard)
    buildings = tuple(
        SyntheticBuilding(
            pre_canvas.transform_points(_compute_box_corners(house.center, house.half_size)), damage_class
        )
        for house, damage_class in zip(houses, damage_classes, strict=True)
    )
    return SyntheticPair(_simulate_sensor(rng, pre_canvas.pixels), _simulate_sensor(rng, post_canvas.pixels), buildings)


class Canvas:
    """An image with a street grid coordinate system, rotated by `angle` radians about the image center."""

    def __init__(self, pixels: Image, angle_rad: float) -> None:
        self.pixels, self.angle, self.size = pixels, angle_rad, len(pixels)
        self._rotation = np.array([[np.cos(angle_rad), np.sin(angle_rad)], [-np.sin(angle_rad), np.cos(angle_rad)]])

    def transform_points(self, points: Points) -> Points:
        """Convert street grid coordinates to pixel coordinates.

        Args:
            points: (n, 2) grid coordinates.

        Returns:
            The (n, 2) pixel coordinates.
        """
        return points @ self._rotation + (self.size - 1) / 2

    def fill_polygon(self, points: Points, color: ArrayLike, offset_px: float = 0) -> None:
        """Draw an antialiased convex polygon.

        Args:
            points: Vertices in grid coordinates.
            color: RGB fill color.
            offset_px: Translation along both image axes, in pixels.
        """
        corners = ((self.transform_points(points) + offset_px) * 2**SUBPIXEL_BITS).astype(np.int32)
        cv2.fillConvexPoly(self.pixels, corners, np.asarray(color).tolist(), cv2.LINE_AA, SUBPIXEL_BITS)

    def draw_strokes(
        self, rng: np.random.Generator, points: Points, colors: ArrayLike, max_length_px: float, thickness_px: int
    ) -> None:
        """Draw short line segments in random directions.

        Args:
            rng: Source of the segment directions and lengths.
            points: Start points in grid coordinates.
            colors: RGB colors, assigned cyclically.
            max_length_px: Maximum extent along each axis, in pixels.
            thickness_px: Line width in pixels.
        """
        start_points = self.transform_points(points)
        strokes = np.stack(
            [start_points, start_points + rng.uniform(-max_length_px, max_length_px, start_points.shape)], 1
        ).astype(np.int32)
        palette = np.asarray(colors).tolist()
        for index, color in enumerate(palette):
            cv2.polylines(self.pixels, list(strokes[index :: len(palette)]), False, color, thickness_px)


def _compute_box_corners(center: ArrayLike, half_size: ArrayLike) -> Points:
    return np.asarray(center) + np.array([[-1.0, -1], [1, -1], [1, 1], [-1, 1]]) * half_size


def _generate_noise(rng: np.random.Generator, size_px: int, scale_px: float) -> NDArray[np.float32]:
    """Return smooth noise with a standard deviation near 1 and a correlation length of about `scale_px`."""
    coarse_noise = rng.standard_normal((int(size_px / scale_px) + 2,) * 2, np.float32)
    return np.asarray(cv2.resize(coarse_noise, (size_px, size_px), interpolation=cv2.INTER_CUBIC), np.float32)


def _generate_terrain(rng: np.random.Generator, size_px: int) -> Image:
    palette_indices = (
        (100 + 45 * _generate_noise(rng, size_px, 70) + 35 * _generate_noise(rng, size_px, 12))
        .clip(0, 255)
        .astype(np.uint8)
    )
    terrain_palette = np.linspace(GRASS_COLOR, SOIL_COLOR, 256) + rng.uniform(-6, 6, 3)
    return terrain_palette.astype(np.uint8).take(palette_indices, 0)


def _generate_houses(rng: np.random.Generator, canvas: Canvas) -> list[House]:
    houses = []
    column_count, street_count = (
        int(0.71 * canvas.size / spacing_px) + 1 for spacing_px in (LOT_WIDTH_PX, STREET_SPACING_PX)
    )
    for street_index, side_index, column_index in np.ndindex(2 * street_count + 1, 2, 2 * column_count):
        column_index, street_y = column_index - column_count, (street_index - street_count) * STREET_SPACING_PX
        is_central = street_y == 0 and column_index in (-1, 0)  # these four lots fit in any tile, and are never empty
        if not is_central and (column_index % LOTS_PER_BLOCK == LOTS_PER_BLOCK // 2 or rng.random() < 0.35):
            continue
        center = np.array(
            [(column_index + 0.5) * LOT_WIDTH_PX, street_y + (2 * side_index - 1) * SETBACK_PX]
        ) + rng.uniform(-2, 2, 2)
        half_size = rng.uniform((12, 9), (17, 13))
        corners = canvas.transform_points(_compute_box_corners(center, half_size))
        if corners.min() >= 0 and corners.max() <= canvas.size - 1:
            houses.append(House(center, half_size, street_y, rng.choice(ROOF_COLORS) * rng.uniform(0.92, 1.08)))
    return houses


def _assign_damage_classes(rng: np.random.Generator, houses: list[House]) -> list[Damage]:
    """Assign damage that decreases with the distance from a random line: the tornado track or the river."""
    heading_rad = rng.uniform(0, np.pi)
    projections = np.array([house.center for house in houses]) @ [np.cos(heading_rad), np.sin(heading_rad)]
    distance_ranks = np.abs(projections - rng.choice(projections)).argsort().argsort()
    houses_per_class = max(1, len(houses) // 6)
    return [DAMAGE_CLASSES[max(0, 3 - rank // houses_per_class)] for rank in distance_ranks]


def _draw_streets(canvas: Canvas, houses: list[House]) -> None:
    for house in houses:
        x, y = house.center
        canvas.fill_polygon(
            _compute_box_corners((x + house.half_size[0] / 2, (y + house.street_y) / 2), (3, SETBACK_PX / 2)),
            CONCRETE_COLOR,
        )
    max_street_index = canvas.size // STREET_SPACING_PX + 1
    for index in range(-max_street_index, max_street_index + 1):
        canvas.fill_polygon(_compute_box_corners((0, index * STREET_SPACING_PX), (canvas.size, 6)), ROAD_COLOR)
        canvas.fill_polygon(
            _compute_box_corners(((index + 0.5) * LOTS_PER_BLOCK * LOT_WIDTH_PX, 0), (6, canvas.size)), ROAD_COLOR
        )


def _draw_trees(rng: np.random.Generator, canvas: Canvas, houses: list[House]) -> None:
    """Draw trees along the rear lot boundaries, where they occlude no roof."""
    tree_count = 3 * len(houses)
    lot_boundary_ys = (
        np.round(rng.uniform(-0.71, 0.71, tree_count) * canvas.size / STREET_SPACING_PX - 0.5) + 0.5
    ) * STREET_SPACING_PX
    tree_centers = np.stack(
        [rng.uniform(-0.71, 0.71, tree_count) * canvas.size, lot_boundary_ys + rng.uniform(-12, 12, tree_count)], 1
    )
    canopy_points = (tree_centers[:, None] + rng.normal(0, 3.6, (tree_count, 30, 2))).reshape(-1, 2)
    canvas.draw_strokes(rng, canopy_points[::2], [SHADOW_COLOR], 3, 5)
    canvas.draw_strokes(rng, canopy_points, LEAF_COLORS, 2, 2)


def _draw_house(canvas: Canvas, house: House) -> None:
    """Draw a shadow and a hipped roof, with each of the four faces shaded by its angle to the sun."""
    eave_corners = _compute_box_corners(house.center, house.half_size)
    ridge_points = _compute_box_corners(house.center, (max(1, house.half_size[0] - house.half_size[1]), 0))
    for offset_px in (1.5, 3):
        canvas.fill_polygon(eave_corners, SHADOW_COLOR, offset_px)
    for face_index in range(4):
        corner_indices = [face_index, (face_index + 1) % 4]
        illumination_gain = 1 + 0.16 * np.cos(canvas.angle + face_index * np.pi / 2 + np.pi / 4)
        canvas.fill_polygon(
            np.vstack([eave_corners[corner_indices], ridge_points[corner_indices[::-1]]]),
            house.roof_color * illumination_gain,
        )


def _sample_points_near(rng: np.random.Generator, house: House, point_count: int, relative_radius: float) -> Points:
    return house.center + rng.uniform(-relative_radius, relative_radius, (point_count, 2)) * house.half_size


def _draw_ground_damage(
    rng: np.random.Generator, canvas: Canvas, house: House, damage_class: Damage, hazard: str
) -> None:
    severity = damage_class - Damage.NO_DAMAGE
    if hazard == "flood" and damage_class >= Damage.MAJOR_DAMAGE:
        canvas.draw_strokes(rng, _sample_points_near(rng, house, 20, 2.4), [WATER_COLOR], 14, 44)
    elif hazard == "flood" and severity:
        canvas.draw_strokes(rng, _sample_points_near(rng, house, 6, 1.6), [SOIL_COLOR, WATER_COLOR], 8, 12)
    elif severity:
        canvas.draw_strokes(rng, _sample_points_near(rng, house, 8 * severity, 2), [SOIL_COLOR], 8, 8)
        canvas.draw_strokes(rng, _sample_points_near(rng, house, 18 * severity**2, 2), RUBBLE_COLORS, 2, 1)


def _draw_damaged_house(
    rng: np.random.Generator, canvas: Canvas, house: House, damage_class: Damage, hazard: str
) -> None:
    if damage_class == Damage.DESTROYED:
        if hazard == "wind":
            canvas.draw_strokes(rng, _sample_points_near(rng, house, 150, 1.1), RUBBLE_COLORS, 4, 2)
        canvas.draw_strokes(rng, _sample_points_near(rng, house, 60, 1.1), RUBBLE_COLORS, 3, 1)
        return
    _draw_house(canvas, house)
    if damage_class == Damage.MINOR_DAMAGE:
        canvas.fill_polygon(
            _compute_box_corners(_sample_points_near(rng, house, 1, 0.5), house.half_size * 0.25), TARPAULIN_COLOR
        )
        canvas.draw_strokes(
            rng, _sample_points_near(rng, house, 25, 0.8), np.array([TIMBER_COLOR, house.roof_color * 0.5]), 2, 1
        )
    elif damage_class == Damage.MAJOR_DAMAGE and hazard == "wind":
        roof_hole = House(
            _sample_points_near(rng, house, 1, 0.4)[0], house.half_size * 0.7, house.street_y, house.roof_color
        )
        canvas.fill_polygon(_compute_box_corners(roof_hole.center, roof_hole.half_size), TIMBER_COLOR)
        canvas.draw_strokes(rng, _sample_points_near(rng, roof_hole, 70, 1.3), RUBBLE_COLORS, 3, 1)


def _simulate_sensor(rng: np.random.Generator, pixels: Image) -> Image:
    """Apply optical blur, illumination gain and noise. The noise also gives the PNG a realistic file size."""
    size_px = len(pixels)
    luminance_noise = 2.1 * _generate_noise(rng, size_px, 1) + 0.7 * _generate_noise(rng, size_px, 4)
    gain_matrix = np.diag(rng.uniform(0.97, 1.03, 3) * rng.uniform(0.95, 1.08))
    blurred_image = cv2.transform(cv2.GaussianBlur(pixels, (5, 5), 0.8), gain_matrix)
    band_noise = [luminance_noise + 0.4 * _generate_noise(rng, size_px, 3) for _ in range(3)]
    return np.asarray(cv2.add(blurred_image, cv2.merge(band_noise), dtype=cv2.CV_8U), np.uint8)
