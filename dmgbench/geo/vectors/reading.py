"""Reading of footprints, districts and labels from any supported vector format."""

from pathlib import Path

import numpy as np
import shapely
from pyproj.exceptions import ProjError

from dmgbench.core.errors import DmgbenchError
from dmgbench.geo.grid import LON_LAT, reproject_geometries
from dmgbench.geo.vectors.features import Features
from dmgbench.geo.vectors.gdal_files import read_gdal_file
from dmgbench.geo.vectors.geojson_files import read_geojson
from dmgbench.geo.vectors.spatial_filter import Region

PARQUET_SUFFIXES = (".parquet", ".geoparquet")


def read_features(
    path: Path, layer_name: str | None = None, *, layer_option: str | None = None, region: Region | None = None
) -> Features:
    """Read and validate a vector file.

    Args:
        path: Vector file, ZIP archive or directory.
        layer_name: Layer name, for a file with several layers.
        layer_option: Command-line option that selects the layer, for error messages.
        region: Spatial filter. It applies only to the formats of regional datasets: GeoParquet, CSV and gzip.

    Returns:
        The features, with 2D geometries and None in place of empty ones.

    Raises:
        DmgbenchError: If the file is unreadable, has no CRS or invalid coordinates, or has no feature in `region`.
    """
    features = _read_by_format(path, layer_name, layer_option, region)
    if not features.crs:
        raise DmgbenchError(f"{path} has no CRS. Put its .prj file beside it, or assign one with ogr2ogr -a_srs.")
    geometries = features.geometries
    is_3d = shapely.get_coordinate_dimension(geometries) > 2
    geometries[is_3d] = shapely.force_2d(geometries[is_3d])
    geometries[shapely.is_empty(geometries)] = None
    if features.excluded_count and shapely.is_missing(geometries).all():
        raise DmgbenchError(
            f"None of the {features.excluded_count:,} footprints in {path} intersects the scene. "
            "Check that it is the file for this area, and that longitude comes before latitude."
        )
    if not _has_valid_coordinates(features):
        raise DmgbenchError(
            f"The coordinates of {path} are outside the valid range of its CRS. Check that longitude comes before "
            "latitude, or assign the right CRS with ogr2ogr -a_srs."
        )
    return features


def _read_by_format(path: Path, layer_name: str | None, layer_option: str | None, region: Region | None) -> Features:
    suffix = path.suffix.lower()
    if suffix in (".geojson", ".json") and layer_name is None and (features := read_geojson(path)) is not None:
        return features
    parquet_paths = _list_parquet_files(path)
    if not (parquet_paths or suffix == ".gz" or (suffix == ".csv" and not path.with_suffix(".prj").exists())):
        return read_gdal_file(path, layer_name, layer_option)
    if layer_name is not None:
        raise DmgbenchError(f"{path} has no layers to choose from. Omit {layer_option or 'the layer name'}.")
    if parquet_paths:
        from dmgbench.geo.vectors.geoparquet import read_geoparquet

        return read_geoparquet(path, parquet_paths, region)
    from dmgbench.geo.vectors.text_files import read_text_file

    return read_text_file(path, region)


def _list_parquet_files(path: Path) -> list[Path]:
    """Return `path` if it is a Parquet file, or the parts below it if it is a directory without a Shapefile."""
    if not path.is_dir():
        return [path] if path.suffix.lower() in PARQUET_SUFFIXES else []
    if any(path.glob("*.shp", case_sensitive=False)):
        return []
    return sorted(
        part_path
        for part_path in path.rglob("*")
        if part_path.suffix.lower() in PARQUET_SUFFIXES
        and part_path.is_file()
        # Hidden and temporary files start with "." or "_".
        and not any(part.startswith((".", "_")) for part in part_path.relative_to(path).parts)
    )


def _has_valid_coordinates(features: Features) -> bool:
    sample_geometries = features.geometries[~shapely.is_missing(features.geometries)][:1000]
    try:
        latitudes = shapely.bounds(reproject_geometries(sample_geometries, features.crs, LON_LAT))[:, 1]
    except ProjError:
        return False
    return not len(sample_geometries) or bool((np.abs(latitudes) <= 90).any())
