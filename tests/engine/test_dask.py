"""Tests on a Dask cluster of worker processes on the loopback interface."""

import os
import shutil
import socket
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
from msgspec.structs import replace

from dmgbench import assess_scene, read_result
from dmgbench.core.errors import DmgbenchError
from dmgbench.core.model_metadata import ModelSpec
from dmgbench.core.prediction import Prediction
from dmgbench.engine.executor import ExecutionOptions, open_executor
from dmgbench.engine.executors import dask as dask_module
from dmgbench.models.registry import load_model_from_spec
from tests.geo.synthetic_scenes import (
    EXPECTED_BUILDINGS,
    ColorModel,
    SceneOutputs,
    generate_scene_pair,
    make_map_box,
    run_scene_assessment,
    write_geotiff,
    write_vector_file,
)

distributed = pytest.importorskip("distributed")
SPEC = ModelSpec("tests.geo.synthetic_scenes:ColorModel")


def create_local_cluster(worker_count, **options):
    return distributed.LocalCluster(
        n_workers=worker_count,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        memory_limit=0,
        **options,
    )


@pytest.fixture(scope="module")
def scheduler_address():
    with create_local_cluster(2) as cluster:
        yield cluster.scheduler_address


def run_cluster_pipeline(address, items, load_item):
    with open_executor(load_model_from_spec(SPEC), ExecutionOptions(scheduler=address)) as executor:
        yield from executor.run(partial(summarize_item, load_item), items)


def load_pair(item):
    return generate_scene_pair([(10, 10, 30, 20 + item, 1 + item % 4)], 96)


def summarize_item(load_item, item, predictor):
    prediction = predictor.predict(*load_item(item))
    return item, int(prediction.buildings.sum()), int(prediction.damage.max())


def load_pair_or_kill_worker(marker_path, item):
    if item == 7 and not marker_path.exists():
        marker_path.write_text(str(os.getpid()))
        psutil.Process().kill()
    return load_pair(item)


def test_results_stay_ordered_after_worker_is_killed(scheduler_address, tmp_path):
    results = list(
        run_cluster_pipeline(scheduler_address, range(20), partial(load_pair_or_kill_worker, tmp_path / "killed-pid"))
    )

    assert results == [(item, 20 * (10 + item), 1 + item % 4) for item in range(20)]
    assert int((tmp_path / "killed-pid").read_text()) != os.getpid()


def test_in_flight_item_count_is_bounded(scheduler_address):
    items = iter(range(1000))
    results = run_cluster_pipeline(scheduler_address, items, load_pair)

    next(results)
    results.close()

    assert next(items) <= 7  # three batches for each of two threads, plus one


@pytest.mark.parametrize("with_footprints", [False, True])
def test_cluster_scene_output_matches_local_output(scheduler_address, tmp_path, with_footprints):
    footprints_path = (
        write_vector_file(tmp_path / "f.gpkg", [make_map_box(132, 60, 162, 80)]) if with_footprints else None
    )
    local_outputs = run_scene_assessment(tmp_path, footprints=footprints_path)

    cluster_outputs = run_scene_assessment(
        tmp_path,
        model=load_model_from_spec(SPEC),
        footprints=footprints_path,
        scheduler=scheduler_address,
        out=tmp_path / "shared",
    )

    assert cluster_outputs.features == local_outputs.features != []
    assert np.array_equal(cluster_outputs.raster, local_outputs.raster)


def test_earlier_acquisition_fills_occlusion_on_cluster(scheduler_address, tmp_path):
    pre, post = generate_scene_pair()
    cloudy_post = post.copy()
    cloudy_post[100:220, 280:] = 245
    pre, *post_paths = (
        write_geotiff(tmp_path / f"{index}.tif", image) for index, image in enumerate((pre, post, cloudy_post))
    )

    result = assess_scene(load_model_from_spec(SPEC), pre, post_paths, tmp_path / "out", scheduler=scheduler_address)

    assert (
        SceneOutputs(tmp_path / "out", result).classes_and_areas,
        [acquisition.buildings for acquisition in result.passes],
    ) == (EXPECTED_BUILDINGS, [3, 1])


def test_commands_resolve_paths_relative_to_client_directory(
    scheduler_address, sample_directory, run_cli, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(sample_directory, "data")
    options = ["--event", "joplin-tornado", "--precision", "int8"]
    for output_name, scheduler_options in (("local", []), ("cluster", ["--scheduler", scheduler_address])):
        assert run_cli("infer", "data", "-o", output_name, *options, *scheduler_options).exit_code == 0
        assert run_cli("eval", "data", "--json", f"{output_name}.json", *options, *scheduler_options).exit_code == 0

    local_masks, cluster_masks = (
        [path.read_bytes() for path in sorted(Path(output_name).glob("*.png"))] for output_name in ("local", "cluster")
    )
    assert local_masks == cluster_masks != []
    assert read_result("local.json").results == read_result("cluster.json").results


class RecordingModel(ColorModel):
    """The mask shape reports the batch size and workload. Only a worker's copy has a GPU name and batches."""

    def __init__(self):
        super().__init__()
        self.planned_pixel_count = 0
        if distributed.Worker._instances:
            self.card, self.default_batch_size = replace(self.card, device="cuda:3"), 4

    def configure_for_workload(self, pixel_count):
        self.planned_pixel_count = pixel_count

    def decide(self, scores):
        mask_shape = len(scores[0]), self.planned_pixel_count
        return [Prediction(*np.zeros((2, *mask_shape), np.uint8))] * len(scores[0])


def test_workers_apply_batch_size_and_workload_and_report_device(tmp_path):
    (tmp_path / "recording.py").write_text(Path(__file__).read_text())
    with pytest.MonkeyPatch.context() as patch, create_local_cluster(1) as cluster:
        patch.chdir(tmp_path)
        model = load_model_from_spec(ModelSpec("recording:RecordingModel"))
        with open_executor(model, ExecutionOptions(scheduler=cluster.scheduler_address)) as executor:
            pair = load_pair(0)
            results = list(
                executor.run(lambda _, predictor: predictor.predict(*pair).damage.shape, range(6), pixel_count=7)
            )

    assert executor.model.card.device == "cuda:3"
    assert results == [(4, 7)] * 4 + [(2, 7)] * 2


def raise_load_error(item):
    raise DmgbenchError(f"Tile {item} is corrupt.")


def test_worker_error_propagates_unchanged(scheduler_address):
    with pytest.raises(DmgbenchError, match=r"^Tile 0 is corrupt\.$"):
        list(run_cluster_pipeline(scheduler_address, range(3), raise_load_error))


def test_cluster_without_workers_raises_error(monkeypatch):
    monkeypatch.setattr(dask_module, "WORKER_TIMEOUT_S", 0.3)
    with create_local_cluster(0) as cluster, pytest.raises(DmgbenchError, match="no worker"):
        list(run_cluster_pipeline(cluster.scheduler_address, range(3), load_pair))


def test_scheduler_disconnect_raises_error(monkeypatch):
    monkeypatch.setattr(dask_module, "CONNECT_TIMEOUT_S", 3)
    with create_local_cluster(1, processes=False, protocol="tcp") as cluster:
        results = run_cluster_pipeline(cluster.scheduler_address, range(50), load_pair)
        next(results)

    with pytest.raises(DmgbenchError, match="Lost the connection to the Dask scheduler"):
        list(results)


def test_unreachable_scheduler_raises_error(monkeypatch):
    monkeypatch.setattr(dask_module, "CONNECT_TIMEOUT_S", 0.3)
    with socket.socket() as reserved_socket, pytest.raises(DmgbenchError, match="Cannot reach a Dask scheduler"):
        reserved_socket.bind(("127.0.0.1", 0))
        list(run_cluster_pipeline(f"tcp://127.0.0.1:{reserved_socket.getsockname()[1]}", range(3), load_pair))
