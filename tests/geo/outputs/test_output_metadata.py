"""Every output file embeds the dates, the imagery credit and the license."""

import csv
import json
from datetime import UTC, datetime

import msgspec
import pyogrio
import rasterio

import dmgbench
from tests.geo.synthetic_scenes import (
    ColorModel,
    generate_scene_pair,
    make_map_box,
    run_scene_assessment,
    write_geotiff,
    write_vector_file,
)


def test_outputs_embed_metadata_before_and_after_correction(tmp_path):
    model, post_path = ColorModel(), write_geotiff(tmp_path / "b_20230208.tif", generate_scene_pair()[1])
    model.card = msgspec.structs.replace(model.card, licence="CC BY-NC-SA 4.0")
    with rasterio.open(post_path, "r+") as dataset:
        dataset.update_tags(TIFFTAG_COPYRIGHT="© Ürün Air")
    districts_path = write_vector_file(tmp_path / "wards.gpkg", [make_map_box(0, 0, 384, 384)], name=["Old town"])
    start_time = datetime.now(UTC).replace(microsecond=0)
    outputs = run_scene_assessment(
        tmp_path, post=post_path, model=model, districts=districts_path, pre_date="2022-12-01", title="İslahiye"
    )
    output_directory, result = outputs.directory, outputs.result
    expected_metadata = {
        "title": "İslahiye",
        "pre_date": "2022-12-01",
        "post_date": "2023-02-08",
        "imagery_credit": "© Ürün Air",
        "run_date": result.run_date,
        "model": "colours",
        "weights_licence": "CC BY-NC-SA 4.0",
    }

    def iter_output_metadata():
        with rasterio.open(output_directory / "damage.tif") as dataset:
            yield dataset.tags()
        for layer_name in ("buildings", "districts"):
            yield pyogrio.read_info(output_directory / "buildings.gpkg", layer_name)["layer_metadata"]
            yield json.loads((output_directory / f"{layer_name}.geojson").read_bytes())["metadata"]
        yield next(csv.DictReader((output_directory / "districts.csv").read_text("utf-8-sig").splitlines()))

    assert start_time <= datetime.fromisoformat(result.run_date) <= datetime.now(UTC)
    assert all(expected_metadata.items() <= metadata.items() for metadata in iter_output_metadata())
    (tmp_path / "labels.csv").write_text(f"building_id,damage,run\n1,destroyed,{result.job}\n")
    dmgbench.correct_scene(output_directory, tmp_path / "labels.csv")
    assert all(expected_metadata.items() <= metadata.items() for metadata in iter_output_metadata())
