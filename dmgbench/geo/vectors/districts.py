"""District names, and spatial assignment of geometries to districts."""

import re
from collections import Counter

import numpy as np
import pyarrow as pa
import shapely
from numpy.typing import NDArray
from pyproj import CRS

from dmgbench.core.errors import DmgbenchError
from dmgbench.geo.grid import LON_LAT, Geometries
from dmgbench.geo.vectors.features import Features
from dmgbench.geo.vectors.geometries import repair_geometries, transform_geometries

NO_DISTRICT = "(no district)"
NAME_FIELD_PATTERN = re.compile("name|district|_en", re.IGNORECASE)
NUMBER_FIELD_PATTERN = re.compile("name|district|ward|zone|sector|tract|block|precinct", re.IGNORECASE)


class Districts:
    """District polygons in their source CRS; the scene's CRS may not represent very large or distant ones."""

    def __init__(self, features: Features, name_field: str | None = None) -> None:
        """Repair the district polygons and select their names.

        Args:
            features: District features.
            name_field: Attribute that contains the names; by default, it is selected automatically.

        Raises:
            DmgbenchError: If there are no polygons, or `name_field` does not exist.
        """
        self.features, self.crs = features, features.crs
        geometries = features.transform_to(self.crs)
        self._geometries = np.where(shapely.get_dimensions(geometries) == 2, geometries, shapely.Polygon())
        if shapely.is_empty(self._geometries).all():
            raise DmgbenchError(f"{features.path} has no polygons. Districts must be polygons.")
        self.names = [NO_DISTRICT, *_build_district_names(features, name_field)]  # indexed by district ID
        self._areas = self._compute_relative_areas(self._geometries)

    def assign_ids(self, geometries: Geometries, crs: str) -> NDArray[np.intp]:
        """Assign each geometry to one district, so that district totals sum to the overall total.

        Args:
            geometries: Building footprints or points.
            crs: CRS of `geometries`.

        Returns:
            The 1-based ID of the smallest district that contains each geometry's interior point; 0 if there is none.
        """
        interior_points = transform_geometries(shapely.point_on_surface(geometries), crs, self.crs)
        district_indices, point_indices = shapely.STRtree(interior_points).query(self._geometries, "intersects")
        sort_indices = np.lexsort((district_indices, self._areas[district_indices], point_indices))
        matched_indices, first_match_indices = np.unique(point_indices[sort_indices], return_index=True)
        district_ids = np.zeros(len(geometries), np.intp)
        district_ids[matched_indices] = district_indices[sort_indices][first_match_indices] + 1
        return district_ids

    def clip(self, area: shapely.Geometry, crs: str) -> tuple[Geometries, NDArray[np.float64]]:
        """Intersect each district with an area.

        Args:
            area: Clipping geometry.
            crs: CRS of `area` and of the result.

        Returns:
            The intersections, and the fraction of each district that they cover (NaN if it has no polygon).
        """
        # The intermediate transform to degrees splits the area at the antimeridian.
        (local_area,) = transform_geometries(transform_geometries(np.array([area]), crs, LON_LAT), LON_LAT, self.crs)
        intersections = repair_geometries(shapely.intersection(self._geometries, local_area or shapely.Polygon()))
        return transform_geometries(intersections, self.crs, crs), self._compute_relative_areas(
            intersections
        ) / np.where(self._areas > 0, self._areas, np.nan)

    def _compute_relative_areas(self, geometries: Geometries) -> NDArray[np.float64]:
        """Return areas in arbitrary units, which are valid only for ratios."""
        if CRS(self.crs).is_geographic:  # a degree of longitude shrinks towards the poles
            geometries = shapely.transform(
                geometries, lambda xy: np.column_stack([xy[:, 0], np.sin(np.radians(xy[:, 1]))])
            )
        return shapely.area(geometries)


def _build_district_names(features: Features, field_name: str | None) -> list[str]:
    """Return a name for each district. Parentheses distinguish generated names from attribute values."""
    table, name_format = features.attributes, "{value}"
    column_index = _select_name_field(table) if field_name is None else _get_field_index(features, field_name)
    if field_name is None and column_index is not None:
        field_name = table.column_names[column_index]
        if table.schema.types[column_index] != pa.string() and not NUMBER_FIELD_PATTERN.search(field_name):
            name_format = "({field} {value})"  # the value may be only a row number
    values = [None] * len(features) if column_index is None else table[column_index].cast(pa.string()).to_pylist()
    return [
        name_format.format(field=field_name, value=value) if value and value.strip() else f"(unnamed #{district_id})"
        for district_id, value in enumerate(values, 1)
    ]


def _get_field_index(features: Features, field_name: str) -> int:
    field_names = features.attributes.column_names
    matching_names = [name for name in field_names if name.casefold() == field_name.casefold()]
    if not matching_names:
        error_hint = (
            f"Set --district-field to one of: {', '.join(field_names)}" if field_names else "Omit --district-field"
        )
        raise DmgbenchError(f"{features.path} has no field called {field_name}. {error_hint}.")
    return field_names.index(field_name if field_name in matching_names else matching_names[0])


def _select_name_field(table: pa.Table) -> int | None:
    """Return the index of the text or integer field with the most distinct values, preferring name-like fields."""

    def score_field(column_index: int) -> tuple[int, int, int]:
        field_name, value_counts = (
            table.column_names[column_index],
            Counter(table[column_index].drop_null().to_pylist()),
        )
        is_text = table.schema.types[column_index] == pa.string()
        if not (is_text or all(type(value) in (int, float) and value % 1 == 0 for value in value_counts)):
            return 0, 0, 0
        has_name_keyword = bool((NAME_FIELD_PATTERN if is_text else NUMBER_FIELD_PATTERN).search(field_name))
        is_distinctive = 2 * len(value_counts) >= len(table) and len(value_counts) >= min(2, len(table))
        return is_distinctive * (1 + is_text + 2 * has_name_keyword), len(value_counts), has_name_keyword

    best_index = max(range(table.num_columns), key=score_field, default=None)
    return best_index if best_index is not None and score_field(best_index)[1] else None
