import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pynvml
import pytest

from dmgbench import load_model, read_result
from dmgbench.core.errors import OutOfDeviceMemoryError
from dmgbench.core.model_metadata import ModelCard
from dmgbench.data.xbd.tiles import find_pairs
from dmgbench.engine import monitor
from dmgbench.engine.executor import ExecutionOptions
from dmgbench.engine.executors import batching
from dmgbench.metrics.timing import add_timing_statistics
from dmgbench.report.tables.speed import build_speed_tables
from dmgbench.results.speed import ResourceUsage, SpeedResult, Timing
from dmgbench.workflows.speed import measure, warm_timing
from dmgbench.workflows.speed.measure import measure_speed
from tests.fakes import ChannelModel


def test_statistics_use_median_sample():
    sample_seconds = [1, 2, 2, 4, 50]
    timing = add_timing_statistics(
        Timing(
            model="m",
            mode="network",
            seconds=sample_seconds,
            latency_seconds=sample_seconds,
            pixels_per_sample=8_000_000,
            usage=ResourceUsage(gpu_watts=100),
        )
    )

    assert (timing.latency_p50_seconds, timing.latency_p99_seconds) == pytest.approx((2, 4 + 0.96 * 46))
    assert (timing.pixels_per_second, timing.seconds_per_1000_km2) == (4e6, 1000)  # 1,000 km2 is 4e9 px at 0.5 m
    assert (timing.spread, timing.noisy, timing.joules_per_megapixel) == (1, True, pytest.approx(25))


@pytest.mark.parametrize(("seconds_per_megapixel", "expected_size"), [(0.1, None), (5, 512), (100, 256)])
def test_slow_model_is_extrapolated_from_smaller_size(
    sample_directory, tmp_path, monkeypatch, seconds_per_megapixel, expected_size
):
    clock_seconds = [0.0]
    monkeypatch.setattr(warm_timing, "time", SimpleNamespace(perf_counter=lambda: clock_seconds[0]))
    model = ChannelModel()
    model.forward = lambda inputs: clock_seconds.append(
        clock_seconds.pop() + seconds_per_megapixel * inputs[0].size / 3e6
    )

    [timing] = warm_timing.time_warm_modes(model, ["network"], find_pairs(sample_directory), (1024, 1024), 20, tmp_path)

    assert timing.extrapolated_from_px == expected_size
    assert timing.latency_seconds[0] == pytest.approx(seconds_per_megapixel * 1024**2 / 1e6)
    assert add_timing_statistics(timing).pixels_per_second == pytest.approx(1e6 / seconds_per_megapixel)


def test_compile_time_is_excluded_and_oversized_batch_is_halved(sample_directory, tmp_path, monkeypatch):
    clock_seconds, input_shapes = [0.0], set()

    class LowMemoryModel(ChannelModel):
        default_batch_size = 8

        def configure_for_workload(self, pixel_count):
            self.compiled = True

        def forward(self, inputs):
            if len(inputs[0]) > 2:
                raise OutOfDeviceMemoryError
            clock_seconds[0] += 0.25
            if self.compiled and inputs[0].shape not in input_shapes:
                input_shapes.add(inputs[0].shape)
                clock_seconds[0] += 30
            return inputs

    monkeypatch.setattr(warm_timing, "time", SimpleNamespace(perf_counter=lambda: clock_seconds[0]))
    monkeypatch.setattr(batching, "BATCH_TIMEOUT_S", 60)  # the simulated clock charges a partial batch in full
    tiles = warm_timing.write_resized_pairs(find_pairs(sample_directory)[:1], (512, 512), tmp_path)

    timings = warm_timing.time_warm_modes(
        LowMemoryModel(), ["network", "pipeline"], tiles, (512, 512), 20, tmp_path, ExecutionOptions(workers=0)
    )

    assert [(timing.extrapolated_from_px, timing.batch_size, timing.compiled) for timing in timings] == [
        (None, 2, True)
    ] * 2
    assert [add_timing_statistics(timing).pixels_per_second for timing in timings] == pytest.approx(
        [2 * 512**2 / 0.25] * 2
    )
    assert input_shapes == {(2, 512, 512, 3)}


@pytest.mark.parametrize("device", ["cuda:0", "cpu"])
def test_slow_first_pass_does_not_reduce_workload_size(sample_directory, tmp_path, monkeypatch, device):
    clock_seconds, input_shapes = [0.0], set()

    class SlowFirstPassModel(ChannelModel):
        card = ModelCard(name="cold", device=device)
        default_batch_size = 1 if device == "cpu" else 8

        def forward(self, inputs):
            clock_seconds[0] += 0.02 + 7 * (
                inputs[0].shape not in input_shapes
            )  # size-independent, as on an underutilized GPU
            input_shapes.add(inputs[0].shape)
            return inputs

    monkeypatch.setattr(warm_timing, "time", SimpleNamespace(perf_counter=lambda: clock_seconds[0]))
    monkeypatch.setattr(warm_timing, "_run_file_pipeline", lambda executor, *_: executor.model.forward([np.zeros(1)]))

    network_timing, pipeline_timing = warm_timing.time_warm_modes(
        SlowFirstPassModel(), ["network", "pipeline"], find_pairs(sample_directory), (512, 512), 40, tmp_path
    )

    assert network_timing.extrapolated_from_px is None
    assert add_timing_statistics(network_timing).pixels_per_second == pytest.approx(
        network_timing.batch_size * 512**2 / 0.02
    )
    assert pipeline_timing.pixels_per_sample >= 48 * 512**2


def test_ensemble_disables_compilation_by_default(monkeypatch):
    compile_flags = []
    monkeypatch.setattr(measure, "_time_request", lambda request, _: compile_flags.append(request.spec.compile) or [])
    for model_names in (["fast", "xview2-5"], ["fast", "xview2-1"]):
        measure_speed(model_names, modes=["network"], size=128)
    assert compile_flags == [None, None, False, False]


def test_peak_memory_excludes_compile_workers():
    with monitor.ResourceMonitor(include_self=False) as baseline_monitor:  # counts the browsers of other tests
        pass
    source_code = "buffer = bytearray(b'x') * 200_000_000; print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", source_code, "_inductor/compile_worker/__main__.py"], stdin=-1, stdout=-1
    ) as worker_process:
        worker_process.stdout.readline()
        with monitor.ResourceMonitor(include_self=False) as resource_monitor:
            pass
        worker_process.communicate(b"\n")
    assert resource_monitor.usage.peak_memory_bytes < baseline_monitor.usage.peak_memory_bytes + 150_000_000


def test_all_modes_are_timed_and_model_failure_is_recorded():
    result = measure_speed(["no_such_module:model", "fast"], size=128, budget_seconds=1, price_per_hour=3600)

    failed_timings, successful_timings = result.results[:3], result.results[3:]
    assert all("no_such_module" in timing.error for timing in failed_timings)
    assert [timing.mode for timing in successful_timings] == ["network", "pipeline", "cold"]
    assert all(
        timing.cost_per_1000_km2 == pytest.approx(4e9 / timing.pixels_per_second) for timing in successful_timings
    )
    assert all(timing.usage.peak_memory_bytes > 1e7 for timing in successful_timings)
    assert successful_timings[1].stage_seconds_per_megapixel.keys() >= {"decode", "network", "decide", "write"}
    assert successful_timings[0].gmac_per_pair == pytest.approx(65.8 / 64, rel=0.01)
    assert all("synthetic" in table.title for table in build_speed_tables(result) if "On" in table.columns)


def test_gpu_without_energy_counter_uses_power_samples(monkeypatch):
    def raise_not_supported(_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    for function_name, stub in {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByUUID": lambda uuid: uuid,
        "nvmlDeviceGetTotalEnergyConsumption": raise_not_supported,
        "nvmlDeviceGetPowerUsage": lambda _: 150_000,
        "nvmlDeviceGetMemoryInfo": lambda _: SimpleNamespace(used=5),
        "nvmlDeviceGetUtilizationRates": lambda _: SimpleNamespace(gpu=80),
    }.items():
        monkeypatch.setattr(pynvml, function_name, stub)

    with monitor.ResourceMonitor("GPU-1") as resource_monitor:
        pass

    assert (
        resource_monitor.usage.gpu_watts,
        resource_monitor.usage.peak_gpu_bytes,
        resource_monitor.usage.gpu_utilisation,
    ) == (150, 5, 0.8)


def test_speed_command_prints_and_saves_timing(run_cli, tmp_path):
    cli_result = run_cli(
        "speed", "--mode", "network", "--size", 128, "--budget", 0.2, "--json", tmp_path / "speed.json"
    )

    [timing] = read_result(tmp_path / "speed.json").results
    assert f"{timing.pixels_per_second:,.0f}" in cli_result.stdout


@pytest.mark.parametrize("skip", [True, False])
def test_skipping_applies_only_to_pipeline_mode_and_is_reported(sample_directory, tmp_path, skip):
    model, tiles = load_model(precision="int8", skip=skip), find_pairs(sample_directory)[:1]

    timings = warm_timing.time_warm_modes(model, ["network", "pipeline"], tiles, (256, 256), 0.1, tmp_path)

    assert [timing.skipping for timing in timings] == [False, skip]
    result = SpeedResult(
        hardware=monitor.describe_hardware(), data=None, synthetic=True, size=(256, 256), results=timings
    )
    assert ("Skipping was on for slim" if skip else "Skipping was off") in " ".join(build_speed_tables(result)[1].notes)


def test_models_with_duplicate_names_are_named_by_reference(monkeypatch):
    monkeypatch.setattr(measure, "_time_request", lambda request, _: [Timing(model="MyNet", mode=request.modes[0])])
    for model_names, expected_names in ((["mine:A", "mine:B"], {"mine:A", "mine:B"}), (["mine:A"], {"MyNet"})):
        assert {timing.model for timing in measure_speed(model_names, size=128).results} == expected_names


@pytest.mark.parametrize(("pass_seconds", "expected_pass_count"), [(1, 20), (4, 5), (30, 3)])
def test_modes_share_budget(sample_directory, tmp_path, monkeypatch, pass_seconds, expected_pass_count):
    """A model that is slower than the budget runs one warm-up pass and one pass for each mode."""
    forward_calls = []
    monkeypatch.setattr(warm_timing, "time", SimpleNamespace(perf_counter=lambda: len(forward_calls) * pass_seconds))
    model = ChannelModel()
    model.forward = lambda inputs: forward_calls.append(None) or inputs

    timings = warm_timing.time_warm_modes(
        model, ["network", "pipeline"], find_pairs(sample_directory), (256, 256), 20, tmp_path
    )

    assert 3 <= len(forward_calls) <= expected_pass_count
    assert [add_timing_statistics(timing).pixels_per_second for timing in timings] == pytest.approx(
        [256**2 / pass_seconds] * 2
    )


def test_speed_command_saves_other_timings_and_exits_1_if_one_model_fails(run_cli, tmp_path):
    cli_result = run_cli(
        *("speed", "--model", "no_such_module:model", "--model", "slim", "--mode", "network", "--size", 128),
        *("--budget", 0.2, "--machine-name", "NC6", "--json", tmp_path / "speed.json"),
    )

    result = read_result(tmp_path / "speed.json")
    assert (cli_result.exit_code, result.machine_name) == (1, "NC6")
    assert [timing.error is None for timing in result.results] == [False, True]
    assert "Timing slim (model 2 of 2)" in cli_result.stderr
    assert "Error: no_such_module:model: Cannot import" in cli_result.stderr


def test_slow_ensemble_runs_one_full_pass_after_warm_up_on_small_crop(sample_directory, tmp_path, monkeypatch):
    input_sizes_px = []

    class EnsembleModel(ChannelModel):
        card = ModelCard(name="ensemble", passes=96)

        def forward(self, inputs):
            input_sizes_px.append(inputs[0].shape[1])

        def count_macs(self, inputs):
            self.forward(inputs)
            return 1000 * input_sizes_px[-1] ** 2

    monkeypatch.setattr(
        warm_timing, "time", SimpleNamespace(perf_counter=lambda: sum(size_px**2 / 1024 for size_px in input_sizes_px))
    )

    [timing] = warm_timing.time_warm_modes(
        EnsembleModel(), ["network"], find_pairs(sample_directory), (256, 256), 20, tmp_path
    )

    assert (input_sizes_px, timing.seconds) == ([64, 256], [64])
    assert timing.gmac_per_pair == pytest.approx(1000 * 256**2 / 1e9)
