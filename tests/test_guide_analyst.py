"""Runs the analyst guide on a synthetic scene, with a catalog on a local HTTP server."""

import csv
from pathlib import Path

import numpy as np
import shapely

from dmgbench import assess_scene, read_result
from dmgbench.data.synthetic.pair_generation import generate_pair
from dmgbench.geo.grid import LON_LAT, reproject_geometries
from tests.geo.file_server import serve_directory
from tests.geo.stac_catalogs import format_bbox, write_maxar_catalog
from tests.geo.synthetic_scenes import (
    SCENE_SIZE_PX,
    UTM_CRS,
    SceneOutputs,
    make_map_box,
    to_map_geometry,
    write_geotiff,
    write_vector_file,
)
from tests.geo.vectors.test_reading import save_parquet
from tests.guides import run_guide


def test_analyst_guide_produces_estimated_counts_from_catalog(tmp_path, monkeypatch, run_cli):
    monkeypatch.chdir(tmp_path)
    pair, bbox = generate_pair(0, SCENE_SIZE_PX), format_bbox(2, 2, SCENE_SIZE_PX - 2, SCENE_SIZE_PX - 2)
    cloudy_post, cloud_mask = pair.post.copy(), np.ones((SCENE_SIZE_PX, SCENE_SIZE_PX), np.uint8)
    cloudy_post[:, 230:], cloud_mask[:, 230:] = 245, 2
    acquisitions_by_id = {
        "A": ("2023-01-01", pair.pre, None),
        "B": ("2023-02-08", pair.post, None),
        "C": ("2023-02-11", cloudy_post, cloud_mask),
    }
    write_maxar_catalog(tmp_path / "www", acquisitions_by_id)
    footprints = to_map_geometry(np.array([shapely.Polygon(building.polygon) for building in pair.buildings]))
    save_parquet(
        Path("buildings.parquet"),
        reproject_geometries(footprints, UTM_CRS, LON_LAT),
        {"truth": [building.damage.label for building in pair.buildings]},
    )
    districts = [make_map_box(0, 0, 192, SCENE_SIZE_PX), make_map_box(192, 0, SCENE_SIZE_PX, SCENE_SIZE_PX)]
    write_vector_file(Path("admin.gpkg"), districts, ADM3_EN=["West", "East"], ADM3_PCODE=["TR01", "TR02"])

    def simulate_manual_steps(arguments):
        arguments[:] = [server.build_url("catalog.json") if "://" in argument else argument for argument in arguments]
        if "--bbox" in arguments:
            arguments[arguments.index("--bbox") + 1] = bbox
        if arguments[0] == "correct":
            true_damage_labels = SceneOutputs(Path("town"), None).read_layer()["truth"]
            building_ids = [
                int(row["building_id"])
                for row in csv.DictReader(Path("town/sample.csv").read_text("utf-8-sig").splitlines())
            ]
            Path(arguments[-1]).write_text(
                "building_id,damage\n"
                + "".join(f"{building_id},{true_damage_labels[building_id - 1]}\n" for building_id in building_ids)
            )

    with serve_directory(tmp_path / "www") as server:
        run_guide("guide-analyst.md", run_cli, simulate_manual_steps)

    building_layer, scene_result = SceneOutputs(Path("town"), None).read_layer(), read_result("town/scene.json")
    scene_paths = write_geotiff(Path("pre.tif"), pair.pre), write_geotiff(Path("post.tif"), pair.post)
    assess_scene("slim", *scene_paths, "local", footprints="buildings.parquet", bbox=bbox)
    assert building_layer["model_damage"] == SceneOutputs(Path("local"), None).read_layer()["damage"]
    assert set(building_layer["post_date"]) == {"2023-02-08", "2023-02-11"}
    assert scene_result.estimates.damaged.count == sum(
        damage_label != "no-damage" for damage_label in building_layer["truth"]
    )
    assert "TR02" in Path("town/districts.csv").read_text("utf-8-sig")
    assert read_result("post-only/scene.json").post_only == len(building_layer["truth"])
