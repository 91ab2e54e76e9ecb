"""Compact columnar encoding of a scene's buildings and districts. templates/scene/data.js decodes it."""

import gzip
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import shapely
from numpy.typing import NDArray

from dmgbench.core.damage_classes import Damage
from dmgbench.geo.grid import Geometries
from dmgbench.geo.labels.label_store import SavedLabel
from dmgbench.geo.outputs.building_table import VIEW_COLUMNS
from dmgbench.metrics.sampling import compute_sample_order
from dmgbench.report.html import format_hex_color
from dmgbench.report.scene.embedded_imagery import compute_frame_sizes
from dmgbench.report.scene.extra_fields import ExtraFields
from dmgbench.report.scene.features import Properties, build_modified_file_error, iter_feature_batches
from dmgbench.report.scene.map_geometry import UNITS_PER_METRE, Columns, MapProjection, encode_polygons
from dmgbench.report.tables.counts import REASON_DESCRIPTIONS, build_district_labels, format_class_name
from dmgbench.results.correction import BY_REFIT
from dmgbench.results.scene import (
    BUILDINGS_GEOJSON,
    DISTRICTS_GEOJSON,
    WITHOUT_FOOTPRINT_GEOJSON,
    GridRecord,
    SceneResult,
)

MAX_UNLABELED_SAMPLE_SIZE = 200
DEGREE_DECIMALS = 6
# Stored as differences between consecutive values, which compress much better.
DELTA_ENCODED_COLUMNS = ("id", "lon", "lat", "building_x", "building_y", "district_x", "district_y")
CATEGORY_FIELDS = ("damage", "model_damage", "graded_by", "reason", "district", "district_id", *VIEW_COLUMNS)
DAMAGE_BY_LABEL = {damage.label: damage for damage in Damage}

type DistrictNameGetter = Callable[[Properties], str | None]


@dataclass(frozen=True)
class MapData:
    """The encoded data that the scene page embeds.

    Attributes:
        metadata: JSON-serializable map size, string tables and layout of `columns`.
        columns: Concatenated columns as gzipped little-endian 32-bit integers.
        fields: Gzipped JSON list of values for each additional building field.
        omitted_fields: Names of the additional fields that exceed the size limit.
        sample_size: Number of buildings of the random sample that the page includes.
        unlabeled_bounds: Pixel bounds of the sample's buildings that have no label yet.
        without_footprint_count: Number of located buildings that have no footprint.
    """

    metadata: dict[str, Any]
    columns: bytes
    fields: dict[str, bytes]
    omitted_fields: list[str]
    sample_size: int
    unlabeled_bounds: NDArray[np.float64]
    without_footprint_count: int


class PackedBuildings:
    """Accumulates the features of buildings.geojson as columns, while the file is written or read."""

    def __init__(self, output_directory: Path, grid: GridRecord, field_names: Sequence[str]) -> None:
        """Create an empty accumulator.

        Args:
            output_directory: Output directory of the scene run.
            grid: Raster grid of the scene.
            field_names: The footprint attributes to embed.
        """
        self.path, self.projection = output_directory / BUILDINGS_GEOJSON, MapProjection(grid)
        self.extra_fields = ExtraFields(field_names)
        self._category_indices: dict[tuple[Any, ...], int] = {}  # keyed by the values of `CATEGORY_FIELDS`
        self._batches: list[Columns] = []

    @classmethod
    def from_directory(cls, output_directory: Path, result: SceneResult) -> "PackedBuildings":
        """Read the buildings of a finished scene run.

        Args:
            output_directory: Output directory that contains buildings.geojson.
            result: Record of the run.

        Returns:
            An accumulator that holds every building.

        Raises:
            DmgbenchError: If buildings.geojson is missing or was modified.
        """
        packed_buildings = cls(output_directory, result.grid, result.page_fields)
        for batch in iter_feature_batches(packed_buildings.path):
            packed_buildings.add_batch(*batch)
        return packed_buildings

    def add_batch(self, geometries: Geometries, properties: list[Properties]) -> None:
        """Append a batch of buildings.

        Args:
            geometries: Building geometries in longitude and latitude.
            properties: GeoJSON properties of each building.

        Raises:
            DmgbenchError: If a required property is missing or invalid.
        """
        category_indices = self._category_indices
        with self._translate_property_errors():
            values_by_column = {
                "id": [feature["building_id"] for feature in properties],
                "area": [round(min(feature["area_m2"] or 0, 2**31 - 1)) for feature in properties],
                "category": [
                    category_indices.setdefault(tuple(map(feature.get, CATEGORY_FIELDS)), len(category_indices))
                    for feature in properties
                ],
            }
            columns = {name: np.array(values, np.int32) for name, values in values_by_column.items()}
        self.extra_fields.add_batch(properties)
        projected_geometries = self.projection(geometries)
        bounds = shapely.bounds(projected_geometries) / self.projection.units_per_pixel
        self._batches.append(
            columns
            | _compute_representative_points(geometries)
            | encode_polygons(projected_geometries, "building")
            | {"bounds": bounds}
        )

    def extend(self, other: "PackedBuildings") -> None:
        """Append the buildings of another accumulator, such as one that a worker filled.

        Args:
            other: Accumulator of the subsequent buildings, created with the same arguments.
        """
        category_indices = self._category_indices
        new_indices = np.array(
            [category_indices.setdefault(key, len(category_indices)) for key in other._category_indices], np.int32
        )
        self._batches += [batch | {"category": new_indices[batch["category"]]} for batch in other._batches]
        self.extra_fields.extend(other.extra_fields)

    def build_columns(
        self, string_indices: dict[str | None, int], get_district_name: DistrictNameGetter, result: SceneResult
    ) -> Columns:
        """Concatenate the batches into one array per column.

        Args:
            string_indices: String table. New reasons, district names and acquisition names are added in place.
            get_district_name: Returns the district display name for a feature's properties.
            result: Record of the scene run.

        Returns:
            The building columns by name.

        Raises:
            DmgbenchError: If a required property is missing or invalid.
        """
        columns = {name: np.concatenate([batch[name] for batch in self._batches]) for name in self._batches[0]}
        with self._translate_property_errors():
            categories = [dict(zip(CATEGORY_FIELDS, category, strict=True)) for category in self._category_indices]
            category_columns, building_categories = (
                _build_category_columns(categories, string_indices, get_district_name, result),
                columns.pop("category"),
            )
        return (
            {"id": columns["id"]}
            | {name: values[building_categories] for name, values in category_columns.items()}
            | columns
        )

    @contextmanager
    def _translate_property_errors(self) -> Iterator[None]:
        """Convert exceptions caused by invalid feature properties to `DmgbenchError`."""
        try:
            yield
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise build_modified_file_error(self.path, error) from error


def pack_map_data(
    output_directory: Path, result: SceneResult, buildings: PackedBuildings, labels_by_id: Mapping[int, SavedLabel]
) -> MapData:
    """Encode a scene's buildings, districts and random sample for the page.

    Args:
        output_directory: Output directory of the scene run.
        result: Record of the run.
        buildings: Every building of the scene.
        labels_by_id: Labels that `correct` has applied, by building id.

    Returns:
        The data to embed in the page.

    Raises:
        DmgbenchError: If a GeoJSON output file is missing or was modified.
    """
    string_indices: dict[str | None, int] = {None: 0}  # string table of reasons, districts and acquisitions
    projection, get_district_name = buildings.projection, _build_district_name_getter(result)
    columns = buildings.build_columns(string_indices, get_district_name, result)
    bounds = columns.pop("bounds")
    columns["frame"] = compute_frame_sizes(bounds)
    columns["sample"], unlabeled_indices = _select_sample(columns, labels_by_id, result.sample_seed)

    district_batches = (
        list(iter_feature_batches(buildings.path.with_name(DISTRICTS_GEOJSON))) if result.districts else []
    )
    district_geometries = np.concatenate([np.empty(0, object), *(geometries for geometries, _ in district_batches)])
    columns |= encode_polygons(projection(district_geometries), "district")
    columns |= _read_points(output_directory / WITHOUT_FOOTPRINT_GEOJSON, projection)
    for name in DELTA_ENCODED_COLUMNS:
        columns[name] = np.diff(columns[name], prepend=0)
    metadata = {
        "run": result.job,
        "width": float(projection.size[0]),
        "height": float(projection.size[1]),
        "unitsPerMetre": UNITS_PER_METRE,
        "unitsPerPixel": projection.units_per_pixel,
        "degreeDecimals": DEGREE_DECIMALS,
        "classes": [
            {"label": damage.label, "name": format_class_name(damage), "color": format_hex_color(damage)}
            for damage in Damage
        ],
        "strings": list(string_indices),
        "districts": [get_district_name(feature) or "" for _, properties in district_batches for feature in properties],
        "districtNames": list(build_district_labels(result.districts).values()),  # includes "no district"
        "labels": dict(labels_by_id),
        "unlabeledSample": unlabeled_indices.tolist(),
        "hasEstimates": result.estimates is not None,
        "deltaEncodedColumns": DELTA_ENCODED_COLUMNS,
        "columns": [[name, len(values)] for name, values in columns.items()],
    }
    column_bytes = np.concatenate([values.astype("<i4") for values in columns.values()]).tobytes()
    compressed_fields = buildings.extra_fields.compress()
    return MapData(
        metadata,
        gzip.compress(column_bytes, 3, mtime=0),
        *compressed_fields,
        len(columns["sample"]),
        bounds[unlabeled_indices],
        len(columns["point_damage"]),
    )


def _read_points(geojson_path: Path, projection: MapProjection) -> Columns:
    """Return the position and class of each building without a footprint, or no rows if `geojson_path` is missing."""
    batches = list(iter_feature_batches(geojson_path)) if geojson_path.exists() else []
    points = np.concatenate([np.empty(0, object), *(geometries for geometries, _ in batches)])
    x, y = shapely.bounds(shapely.centroid(projection(points)))[:, :2].round().T
    lon, lat = _compute_representative_points(points).values()
    damage_classes = [
        DAMAGE_BY_LABEL.get(point.get("damage", ""), 0) for _, properties in batches for point in properties
    ]
    return {"point_x": x, "point_y": y, "point_lon": lon, "point_lat": lat, "point_damage": np.array(damage_classes)}


def _build_district_name_getter(result: SceneResult) -> DistrictNameGetter:
    """Return a function that maps a feature to its district's display name.

    Buildings written by the first release have no `district_id`, and keep their stored name.
    """
    district_labels = build_district_labels(result.districts)
    display_names = {(row.name, row.district_id): district_labels[row.district_id] for row in result.districts}

    def get_district_name(properties: Properties) -> str | None:
        district_name = properties.get("district")
        if not district_labels:
            return None
        return display_names.get((district_name, properties.get("district_id")), district_name)  # type: ignore[arg-type]

    return get_district_name


def _format_acquisition(properties: Properties) -> str | None:
    # `post_scene` is a full path if two scenes have the same file name, and the page must not disclose directories.
    description = ", ".join(filter(None, (PurePath(properties["post_scene"] or "").name, properties["post_date"])))
    return f"{description}, with no pre image" if properties["post_only"] else description or None


def _build_category_columns(
    categories: list[Properties],
    string_indices: dict[str | None, int],
    get_district_name: DistrictNameGetter,
    result: SceneResult,
) -> Columns:
    def intern_string(value: str | None) -> int:
        return string_indices.setdefault(value, len(string_indices))

    model_class_field = "model_damage" if result.correction else "damage"
    rows = [
        (
            DAMAGE_BY_LABEL[category["damage"]],
            DAMAGE_BY_LABEL[category[model_class_field]],
            category["graded_by"] == BY_REFIT,
            intern_string(REASON_DESCRIPTIONS.get(category["reason"], category["reason"])),
            intern_string(get_district_name(category)),
            intern_string(_format_acquisition(category) if result.passes else None),
            bool(result.passes and category["post_only"]),
        )
        for category in categories
    ]
    column_names = ("damage", "model", "refitted", "reason", "district", "acquisition", "post_only")
    return dict(zip(column_names, np.reshape(rows, (-1, len(column_names))).astype(np.int32).T, strict=True))


def _compute_representative_points(geometries: Geometries) -> Columns:
    """Return a point inside each geometry, because the centroid of a concave building can lie outside it."""
    lon_lat = np.nan_to_num(shapely.bounds(shapely.point_on_surface(geometries))[:, :2])
    return dict(zip(("lon", "lat"), (lon_lat * 10**DEGREE_DECIMALS).round().astype(np.int32).T, strict=True))


def _select_sample(
    columns: Columns, labels_by_id: Mapping[int, SavedLabel], seed: int
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the indices of the leading buildings of the random sample, and of those among them without a label."""
    assessed_indices = np.flatnonzero(columns["model"] != Damage.NOT_ASSESSED)
    sample_indices = assessed_indices[compute_sample_order(columns["id"][assessed_indices], seed)]
    labeled_sample_ids = [building_id for building_id, label in labels_by_id.items() if label.is_sample_label]
    unlabeled_ranks = np.flatnonzero(~np.isin(columns["id"][sample_indices], labeled_sample_ids))
    end_index = (
        unlabeled_ranks[MAX_UNLABELED_SAMPLE_SIZE - 1] + 1
        if len(unlabeled_ranks) >= MAX_UNLABELED_SAMPLE_SIZE
        else len(sample_indices)
    )
    return sample_indices[:end_index], sample_indices[unlabeled_ranks[:MAX_UNLABELED_SAMPLE_SIZE]]
