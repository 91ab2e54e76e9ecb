"""Write `33dc543.tar.xz`. Run this script with the interpreter of an installation of commit 33dc543.

The archive holds synthetic inputs, the output directories that this version wrote for them, and `manifest.json`,
which records the arguments of each run, the expected digests and the modification times in nanoseconds.
"""

import csv
import json
import os
import shutil
import sys
import tarfile
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
import rasterio
from affine import Affine

import dmgbench

ROOT = Path("/tmp/dmgbench-33dc543")
ARCHIVE = Path(__file__).resolve().with_name("33dc543.tar.xz")
LEFT, TOP = 500_000, 4_100_000
TRAINED_ON = '[trained_on]\nevents = ["joplin-tornado"]\nsplits = ["train"]\n'
MODEL_FILES = {
    "released_network.py": "import torch\n\n\ndef build():\n    return torch.nn.Conv2d(6, 5, 1)\n",
    "released_network.toml": 'inputs = "six-channels"\ncolours = "bgr"\ndivide_by = 255\noutputs = ["damage"]\n'
    f'scores = "logits"\nlicence = "MIT"\n{TRAINED_ON}',
    "checkout/run.py": "",
    "solution.toml": f'command = ["{{python}}", "run.py", "{{pre}}", "{{post}}", "{{damage}}"]\n{TRAINED_ON}',
}


def write_raster(path, pixels, **options):
    bands = np.atleast_3d(pixels).transpose(2, 0, 1)
    count, height, width = bands.shape
    transform = Affine(0.5, 0, LEFT, 0, -0.5, TOP)
    with rasterio.open(
        path, "w", "GTiff", width, height, count, "EPSG:32615", transform, bands.dtype, **options
    ) as raster:
        raster.write(bands)


def write_polygons(path, polygons):
    """Write `polygons`, which are lists of (column, row) vertices, as GeoJSON."""
    features = []
    for index, polygon in enumerate(polygons):
        ring = [(LEFT + column / 2, TOP - row / 2) for column, row in [*polygon, polygon[0]]]
        geometry = {"type": "Polygon", "coordinates": [ring]}
        features.append({"type": "Feature", "properties": {"name": f"Area {index}"}, "geometry": geometry})
    crs = {"type": "name", "properties": {"name": "EPSG:32615"}}
    Path(path).write_text(json.dumps({"type": "FeatureCollection", "crs": crs, "features": features}))


def write_labels(path, output_directory, start, stop):
    """Label rows `start` to `stop` of the run's sample as destroyed."""
    job = dmgbench.read_result(Path(output_directory, "scene.json")).job
    rows = list(csv.DictReader(Path(output_directory, "sample.csv").read_text("utf-8-sig").splitlines()))
    lines = [f"{row['building_id']},destroyed,{job}\n" for row in rows[start:stop]]
    Path(path).write_text("building_id,damage,run\n" + "".join(lines))


def write_inputs():
    names = dmgbench.write_sample("sample", tiles=7, size=256)
    for phase in ("pre", "post"):
        images = [cv2.imread(f"sample/images/{name}_{phase}_disaster.png")[..., ::-1] for name in names]
        images = [cv2.medianBlur(image, 3) // 16 * 16 + 7 for image in images]  # for a higher compression ratio
        write_raster(f"wide-{phase}.tif", np.hstack(images)[:160])
        write_raster(f"{phase}.tif", images[0].astype(np.uint16) * 16)
        cv2.imwrite(f"{phase}.png", images[0][:128, :128, ::-1])
    label = json.loads(Path(f"sample/labels/{names[0]}_pre_disaster.json").read_text())
    rings = [feature["wkt"][len("POLYGON ((") : -2].split(", ")[:-1] for feature in label["features"]["xy"]]
    write_polygons("footprints.geojson", [[tuple(map(float, point.split())) for point in ring] for ring in rings])
    write_polygons("districts.geojson", [[(0, 0), (256, 0), (256, 256), (0, 256)]])
    write_polygons("cloud.geojson", [[(0, 0), (8, 0), (8, 8)]])
    cloud_codes = np.ones((256, 256), np.uint8)
    cloud_codes[-4:, -4:] = 3
    write_raster("cloud.tif", cloud_codes)
    cv2.imwrite("cloud.png", np.zeros((128, 128), np.uint8))
    shutil.rmtree("sample")
    dmgbench.write_sample("tiles", tiles=2, size=128)
    for name, text in MODEL_FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)


def interrupt_after_first_step(task, completed_count, total_count):
    if completed_count:
        raise KeyboardInterrupt


def write_outputs():
    """Write the output directories, and return the manifest without the modification times."""
    model = dmgbench.load_model("fast", device="cpu", precision="fp32")
    arguments = {
        "finished-scene": {
            "pre": "pre.tif",
            "post": "post.tif",
            "footprints": "footprints.geojson",
            "districts": "districts.geojson",
            "cloud_mask": ["cloud.tif", "cloud.geojson"],
            "pre_date": "2023-01-05",
            "post_date": "2023-02-06T01:17:35Z",
            "credit": "Synthetic imagery",
            "title": "Finished scene",
            "offset": "1,0",
        },
        "interrupted-scene": {"pre": "wide-pre.tif", "post": "wide-post.tif"},
        "finished-pair": {
            "pre": "pre.png",
            "post": "post.png",
            "cloud_mask": "cloud.png",
            "pixel_size": 0.5,
            "offset": "1,0",
        },
        "interrupted-training": {
            "data": "tiles",
            "model": "fast",
            "steps": 2,
            "batch_size": 2,
            "crop": 64,
            "rate": 0.001,
            "pretrained": False,
            "all_tiles": True,
            "device": "cpu",
            "precision": "fp32",
        },
    }
    finished = dmgbench.assess_scene(model, out="finished-scene", **arguments["finished-scene"])
    write_labels("first-labels.csv", "finished-scene", 0, 3)
    write_labels("more-labels.csv", "finished-scene", 3, 5)
    dmgbench.correct_scene("finished-scene", "first-labels.csv")

    uninterrupted = dmgbench.assess_scene(model, out="uninterrupted", **arguments["interrupted-scene"])
    write_labels("wide-labels.csv", "uninterrupted", 0, 4)
    shutil.rmtree("uninterrupted")
    with suppress(KeyboardInterrupt):
        dmgbench.assess_scene(
            model, out="interrupted-scene", progress=interrupt_after_first_step, **arguments["interrupted-scene"]
        )

    dmgbench.infer_pair(model, out="finished-pair", **arguments["finished-pair"])
    with suppress(KeyboardInterrupt):
        dmgbench.train(
            out="interrupted-training", progress=interrupt_after_first_step, **arguments["interrupted-training"]
        )
    # Keep only the run record: the weights and the optimizer state take 100 MB.
    record = Path("interrupted-training", ".dmgbench-run.jsonl")
    content = record.read_bytes()
    shutil.rmtree(record.parent)
    record.parent.mkdir()
    record.write_bytes(content)

    network = dmgbench.load_model("released_network:build", device="cpu", allow_random_weights=True)
    script = dmgbench.load_model("solution.toml", device="cpu", checkout="checkout")
    return {
        "arguments": arguments,
        "jobs": {"finished-scene": finished.job, "interrupted-scene": uninterrupted.job},
        "uninterrupted_building_count": uninterrupted.totals.buildings,
        "settings_sha256": {"network": network.card.settings_sha256, "script": script.card.settings_sha256},
    }


def remove_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main():
    sys.dont_write_bytecode = True
    ROOT.mkdir()
    os.chdir(ROOT)
    try:
        write_inputs()
        manifest = write_outputs()
        manifest["mtimes_ns"] = {str(path): path.stat().st_mtime_ns for path in Path().rglob("*") if path.is_file()}
        Path("manifest.json").write_text(json.dumps(manifest, indent=2))
        with tarfile.open(ARCHIVE, "w:xz") as archive:
            archive.add(".", filter=remove_owner)
    finally:
        shutil.rmtree(ROOT)


if __name__ == "__main__":
    main()
