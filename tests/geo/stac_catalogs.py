"""Synthetic STAC catalogs in the layouts of the Maxar and Vantor open data programs."""

import json

import numpy as np
import rasterio
import rasterio.shutil
import shapely

from dmgbench.geo.grid import LON_LAT, reproject_geometries
from tests.geo.synthetic_scenes import SCENE_SIZE_PX, SCENE_TRANSFORM, UTM_CRS, make_map_box, write_geotiff

COG_MEDIA_TYPE = "image/tiff; application=geotiff; profile=cloud-optimized"


def write_cog(path, image, transform=SCENE_TRANSFORM, blocksize=128, **creation_options):
    draft_path = write_geotiff(path.with_name(".draft.tif"), image, transform, **creation_options)
    rasterio.shutil.copy(draft_path, path, "COG", blocksize=blocksize, compress="deflate", level=1)
    draft_path.unlink()
    return path


def make_lon_lat_box(*pixel_bounds):
    return reproject_geometries(
        [make_map_box(*pixel_bounds or (0, 0, SCENE_SIZE_PX, SCENE_SIZE_PX))], UTM_CRS, LON_LAT
    )[0]


def format_bbox(*pixel_bounds):
    return ",".join(map(str, make_lon_lat_box(*pixel_bounds).bounds))


def write_stac_document(path, fields):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"stac_version": "1.0.0", "id": path.stem, "links": [], **fields}))
    return path


def write_stac_item(path, iso_date, assets, geometry=None, links=(), **properties):
    geometry = geometry or make_lon_lat_box()
    timestamp = iso_date if "T" in iso_date else f"{iso_date}T08:30:00Z"
    fields = {"geometry": shapely.geometry.mapping(geometry), "bbox": geometry.bounds, "links": list(links)}
    assets = {
        key: {"href": href, "type": COG_MEDIA_TYPE} if isinstance(href, str) else href for key, href in assets.items()
    }
    return write_stac_document(
        path, {"type": "Feature", "properties": {"datetime": timestamp, **properties}, "assets": assets, **fields}
    )


def write_stac_collection(path, child_hrefs=(), item_hrefs=(), geometry=None, stac_type="Collection", **fields):
    links = [
        {"rel": rel, "href": href} for rel, hrefs in (("child", child_hrefs), ("item", item_hrefs)) for href in hrefs
    ]
    extent = {"spatial": {"bbox": [(geometry or make_lon_lat_box()).bounds]}, "temporal": {"interval": [[None, None]]}}
    default_fields = {
        "description": "Synthetic",
        "license": "proprietary",
        **({"extent": extent} if stac_type == "Collection" else {}),
    }
    return write_stac_document(path, {"type": stac_type, "links": links, **default_fields, **fields})


def write_maxar_catalog(directory, acquisitions):
    """Write two tiles per acquisition, with relative links. `acquisitions` maps IDs to (date, image, cloud mask)."""
    for acquisition_id, (iso_date, image, cloud_mask) in acquisitions.items():
        links = []
        for left, right in ((0, 250), (250, SCENE_SIZE_PX)):
            tile_directory, tile_transform = (
                directory / "storm/ard/15" / str(left) / iso_date,
                SCENE_TRANSFORM @ rasterio.Affine.translation(left, 0),
            )
            write_cog(tile_directory / f"{acquisition_id}-visual.tif", image[:, left:right], tile_transform)
            assets = {"pan_analytic": f"./{acquisition_id}-pan.tif", "visual": f"./{acquisition_id}-visual.tif"}
            if cloud_mask is not None:
                downsampled_mask = np.ascontiguousarray(cloud_mask[::2, left:right:2, None])
                write_cog(
                    tile_directory / f"{acquisition_id}-clouds.tif",
                    downsampled_mask,
                    tile_transform @ rasterio.Affine.scale(2),
                )
                assets["cloud-mask-raster"] = f"./{acquisition_id}-clouds.tif"
            properties = {"catalog_id": acquisition_id, "ard_metadata_version": "0.0.1", "tile:clouds_percent": 0}
            properties["tile:clouds_percent"] = 0 if cloud_mask is None else 100 * float(np.mean(cloud_mask > 1))
            write_stac_item(
                tile_directory / f"{acquisition_id}.json",
                iso_date,
                assets,
                make_lon_lat_box(left, 0, right, SCENE_SIZE_PX),
                **properties,
            )
            links.append(f"../15/{left}/{iso_date}/{acquisition_id}.json")
        write_stac_collection(
            directory / f"storm/ard/acquisition_collections/{acquisition_id}_collection.json", item_hrefs=links
        )
    child_hrefs = [f"./ard/acquisition_collections/{acquisition_id}_collection.json" for acquisition_id in acquisitions]
    write_stac_collection(directory / "storm/collection.json", child_hrefs)
    write_stac_collection(
        directory / "elsewhere/collection.json", ["./never-opened.json"], geometry=shapely.box(10, 10, 11, 11)
    )
    event_hrefs = ["./storm/collection.json", "./elsewhere/collection.json"]
    return write_stac_collection(directory / "catalog.json", event_hrefs, stac_type="Catalog", license="CC-BY-NC-4.0")


def write_vantor_catalog(directory, build_url, acquisitions):
    """Write a catalog with absolute and duplicate links. `acquisitions` maps IDs to (date, image, phase)."""
    for acquisition_id, (iso_date, image, phase) in acquisitions.items():
        write_cog(directory / f"storm/{acquisition_id}.tif", image)
        visual_asset = {
            "href": build_url(f"storm/{acquisition_id}.tif"),
            "type": COG_MEDIA_TYPE,
            "roles": ["thumbnail"],
        }
        assets = {
            "thumbnail": {"href": build_url(f"storm/{acquisition_id}.jpg"), "type": "image/jpeg"},
            "visual": visual_asset,
        }
        write_stac_item(
            directory / f"storm/{acquisition_id}.json",
            iso_date,
            assets,
            phase=phase,
            title=f"Vantor image {acquisition_id}",
        )
    item_hrefs = [build_url(f"storm/{acquisition_id}.json") for acquisition_id in acquisitions]
    write_stac_collection(directory / "storm/post.json", [build_url("storm/collection.json")], item_hrefs[-1:])
    write_stac_collection(
        directory / "storm/collection.json", [build_url("storm/post.json")], item_hrefs, license="CC-BY-NC-4.0"
    )
    return write_stac_collection(directory / "catalog.json", [build_url("storm/collection.json")], stac_type="Catalog")
