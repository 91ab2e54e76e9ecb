"""Time every command, through the CLI and the Python API, on a small input and on one ten times larger.

    python -m benchmarks.speed.commands XBD [--only NAME]...

XBD contains labeled 1024 px pairs. Scenes repeat the first four, which should be densely built. URLs point to a local
server. Each run is a new process, and the API timings exclude imports.
"""

import contextlib
import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import click
import numpy as np
import pyarrow.parquet
import pyogrio
import rasterio.shutil
from pyproj import CRS

import dmgbench
from benchmarks.common.inputs import read_mosaic_blocks, repeat_tiles, write_labels, write_vrt_scenes
from benchmarks.common.measurement import DMGBENCH_EXECUTABLE, measure_command, print_hardware
from dmgbench.data.synthetic.land_sample import write_land_sample
from dmgbench.data.xbd.file_names import FileRole
from dmgbench.data.xbd.tiles import find_pairs
from dmgbench.workflows.speed.warm_timing import write_resized_pairs
from tests.geo.file_server import serve_directory

SMALL_TILE_COUNT, SMALL_DOWNLOAD_BYTES = 6, 30_000_000
WEIGHTS_MIRROR_PATH = "github.com/DIUx-xView/xView2_fifth_place/releases/download/final/weight.pth"
NETWORK_SOURCE = """from torch import nn

def Net():
    return nn.Sequential(nn.Conv2d(6, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 5, 1))
"""
NETWORK_DESCRIPTION = (
    'inputs = "six-channels"\ncolours = "rgb"\ndivide_by = 255\noutputs = ["damage"]\nscores = "logits"\n'
)
# Job name: (size of the small input, CLI arguments, API function, API arguments).
JOBS = {
    "infer, one pair": (
        "1 Mpx",
        "infer {pre} {post} -o {output}",
        "infer_pair",
        "dmgbench.load_model(), pre, post, output",
    ),
    "infer, directory": ("6 tiles", "infer {data} -o {output}", "infer_folder", "dmgbench.load_model(), data, output"),
    "eval": ("6 tiles", "eval {data}", "evaluate", "dmgbench.load_model(), data"),
    "eval --predictions": ("6 tiles", "eval {data} --predictions {masks}", "evaluate_predictions", "masks, data"),
    "speed": ("6 tiles", "speed {data} --mode network", "measure_speed", "data=data, modes=['network']"),
    "report": ("6 tiles", "report {result} -o {output}.html", "write_report", "[result], output + '.html'"),
    "sample": ("6 tiles", "sample {output} --tiles {count}", "write_sample", "output, count"),
    "fairness": (
        "6 tiles",
        "fairness {land} --predictions {land_masks}",
        "fairness_of_predictions",
        "land_masks, land",
    ),
    "train": (
        "6 tiles, 5 steps",
        "train {data} -o {output} --steps 5 --no-pretrained",
        "train",
        "data, output, steps=5, pretrained=False",
    ),
    "study": (
        "6 tiles, 5 steps",
        "study paper {data} -o {output} --steps 5 --no-pretrained",
        "run_study",
        "'paper', data, output, steps=5, pretrained=False",
    ),
    "adapt": ("6 tiles", "adapt {data} --event {event} -o {output}", "adapt", "data, event, output"),
    "export": ("fixed", "export fast -o {output}.onnx", "export_onnx", "'fast', output + '.onnx'"),
    "infer, scene": (
        "1 Mpx",
        "infer {pre_scene} {post_scene} -o {output}",
        "assess_scene",
        "'fast', pre_scene, post_scene, output",
    ),
    "infer, scene by URL": (
        "1 Mpx",
        "infer {url}/pre.tif {url}/post.tif -o {output}",
        "assess_scene",
        "'fast', url + '/pre.tif', url + '/post.tif', output",
    ),
    "infer, two post scenes": (
        "1 Mpx",
        "infer {pre_scene} {post_scene} {clouded} -o {output}",
        "assess_scene",
        "'fast', pre_scene, [post_scene, clouded], output",
    ),
    "infer, GeoParquet footprints": (
        "1 Mpx",
        "infer {pre_scene} {post_scene} --footprints {footprints} -o {output}",
        "assess_scene",
        "'fast', pre_scene, post_scene, output, footprints=footprints",
    ),
    "infer, no pre image": (
        "1 Mpx",
        "infer --post {post_scene} --footprints {footprints} -o {output}",
        "assess_scene",
        "'fast', None, post_scene, output, footprints=footprints",
    ),
    "correct": ("1 Mpx", "correct {scene_directory} --labels {labels}", "correct_scene", "scene_directory, labels"),
    "eval --robustness": (
        "3 synthetic 256 px tiles",
        "eval {synthetic} --robustness",
        "evaluate",
        "'fast', synthetic, robustness=True",
    ),
    "report --table": (
        "6 tiles",
        "report {result} --table leaderboard -o {output}.tex",
        "write_table",
        "[result], 'leaderboard', output + '.tex'",
    ),
    "download": ("30 MB", "download xview2-5 --mirror {url}", "download", "'xview2-5', mirror=url"),
    "train --model mine:Net": (
        "6 tiles, 5 steps",
        "train {data} -o {output} --steps 5 --model mine:Net",
        "train",
        "data, output, steps=5, model='mine:Net'",
    ),
}
API_PROGRAM_TEMPLATE = """
import dmgbench, time, pathlib
globals().update({inputs!r})
function = dmgbench.{function}
start = time.perf_counter()
function({arguments})
pathlib.Path(output + '.seconds').write_text(str(time.perf_counter() - start))
"""


def write_inputs(xbd_directory: Path, scale_factor: int, output_directory: Path, base_url: str) -> dict[str, object]:
    tile_count, image_size_px = SMALL_TILE_COUNT * scale_factor, round(1024 * scale_factor**0.5)
    data_directory = repeat_tiles(xbd_directory, tile_count, output_directory / "data", event="benchmark")
    [pair] = write_resized_pairs(find_pairs(data_directory)[:1], (image_size_px, image_size_px), output_directory)
    model = dmgbench.load_model()
    dmgbench.infer_folder(model, data_directory, output_directory / "masks")
    dmgbench.write_result(
        dmgbench.evaluate_predictions(output_directory / "masks", data_directory), output_directory / "result.json"
    )
    write_land_sample(output_directory / "land", tile_count, 512, 0)
    write_land_sample(output_directory / "land_masks", tile_count, 512, 1)
    dmgbench.write_sample(output_directory / "synthetic", tile_count // 2, 256)
    (output_directory / WEIGHTS_MIRROR_PATH).parent.mkdir(parents=True)
    (output_directory / WEIGHTS_MIRROR_PATH).write_bytes(
        np.random.default_rng(0).bytes(SMALL_DOWNLOAD_BYTES * scale_factor)
    )
    paths_by_input = {name: output_directory / name for name in ("data", "masks", "land", "land_masks", "synthetic")}
    paths_by_input |= {
        "pre": pair.require_path(FileRole.PRE_IMAGE),
        "post": pair.require_path(FileRole.POST_IMAGE),
        "result": output_directory / "result.json",
    }
    paths_by_input |= write_scene_inputs(xbd_directory, image_size_px, output_directory)
    return {name: str(path) for name, path in paths_by_input.items()} | {
        "count": tile_count,
        "event": "benchmark",
        "url": base_url,
    }


def write_scene_inputs(xbd_directory: Path, image_size_px: int, output_directory: Path) -> dict[str, Path]:
    """Write the scenes, footprints of the detected buildings, and labels. The second post scene is 25% white."""
    pre_block, post_block = read_mosaic_blocks(xbd_directory)
    clouded_block = post_block.copy()
    clouded_block[:, np.arange(post_block.shape[1]) % 1000 < 250] = 250
    vrt_paths = (
        *write_vrt_scenes(output_directory / "a", image_size_px, [pre_block, post_block]),
        write_vrt_scenes(output_directory / "b", image_size_px, [pre_block, clouded_block])[1],
    )
    paths_by_input = {
        "pre_scene": output_directory / "pre.tif",
        "post_scene": output_directory / "post.tif",
        "clouded": output_directory / "post-later.tif",
    }
    for vrt_path, path in zip(vrt_paths, paths_by_input.values(), strict=True):
        rasterio.shutil.copy(vrt_path, path, "COG", compress="deflate", level=1, overviews="none")
    scene_directory, footprints_path = output_directory / "scene", output_directory / "footprints.parquet"
    dmgbench.assess_scene("fast", paths_by_input["pre_scene"], paths_by_input["post_scene"], scene_directory)
    layer_metadata, table = pyogrio.read_arrow(scene_directory / "buildings.gpkg", "buildings", columns=[])
    geometry_columns = {"geom": {"encoding": "WKB", "crs": CRS(layer_metadata["crs"]).to_json_dict()}}
    geo_metadata = json.dumps({"version": "1.0.0", "primary_column": "geom", "columns": geometry_columns})
    pyarrow.parquet.write_table(table.replace_schema_metadata({"geo": geo_metadata}), footprints_path)
    write_labels(scene_directory, output_directory / "labels.csv")
    return paths_by_input | {
        "scene_directory": scene_directory,
        "footprints": footprints_path,
        "labels": output_directory / "labels.csv",
    }


def measure_job(
    job_name: str, interface: str, inputs: dict[str, object], temporary_directory: Path
) -> tuple[float, int]:
    _, command_template, function_name, api_arguments = JOBS[job_name]
    inputs = inputs | {"output": str(temporary_directory / f"output-{time.monotonic_ns()}")}
    shutil.rmtree(temporary_directory / "cache", ignore_errors=True)
    if interface == "CLI":
        return measure_command(
            DMGBENCH_EXECUTABLE, *(argument.format(**inputs) for argument in command_template.split())
        )
    program_source = API_PROGRAM_TEMPLATE.format(inputs=inputs, function=function_name, arguments=api_arguments)
    _, peak_bytes = measure_command(sys.executable, "-c", program_source)
    return float(Path(f"{inputs['output']}.seconds").read_text()), peak_bytes


@click.command(help=__doc__)
@click.argument("xbd", type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path))
@click.option("--only", multiple=True, type=click.Choice(list(JOBS)))
def main(xbd: Path, only: tuple[str, ...]) -> None:
    print_hardware()
    print("| Command | Small input | Interface | Small, s | 10x, s | Growth | Small, MiB | 10x, MiB |")
    print("|---|---|---|--:|--:|--:|--:|--:|")
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        serve_directory(Path(temporary_directory)) as file_server,
        contextlib.chdir(temporary_directory),
    ):
        os.environ["DMGBENCH_CACHE"] = str(Path(temporary_directory, "cache"))
        Path("mine.py").write_text(NETWORK_SOURCE)
        Path("mine.toml").write_text(NETWORK_DESCRIPTION)
        inputs_by_scale = [
            write_inputs(
                xbd, scale_factor, Path(temporary_directory, str(scale_factor)), file_server.build_url(scale_factor)
            )
            for scale_factor in (1, 10)
        ]
        for job_name in only or JOBS:
            for interface in ("CLI", "API"):
                (small_seconds, small_bytes), (large_seconds, large_bytes) = (
                    measure_job(job_name, interface, inputs, Path(temporary_directory)) for inputs in inputs_by_scale
                )
                formatted_cells = (
                    f"{small_seconds:.2f} | {large_seconds:.2f} | {large_seconds / small_seconds:.1f}x | "
                    f"{small_bytes >> 20:,} | {large_bytes >> 20:,}"
                )
                print(f"| `{job_name}` | {JOBS[job_name][0]} | {interface} | {formatted_cells} |", flush=True)


if __name__ == "__main__":
    main()
