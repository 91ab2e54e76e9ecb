"""Tests of the GPU code path with mocked hardware. Tests that require a physical GPU are marked `gpu`."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pynvml
import pytest
import torch

from dmgbench.core import hardware
from dmgbench.core.errors import DmgbenchError, OutOfDeviceMemoryError
from dmgbench.models.registry import load_model
from dmgbench.models.runtime import devices, torch_model, transfers
from dmgbench.models.runtime.devices import check_kernel_support

GPU_DEVICE = torch.device("cuda", 1)


@pytest.mark.parametrize(
    ("gpu_name", "capability", "expected_hint"),
    [("Tesla K80", (3, 7), "torch==2.7.1.*cu118"), ("Tesla V100", (7, 0), "torch==2.14.*cu126")],
)
def test_unsupported_gpu_error_suggests_compatible_torch(gpu_name, capability, expected_hint):
    latest_architectures = ["sm_75", "sm_80", "sm_90", "sm_100", "sm_120", "compute_120"]
    with pytest.raises(DmgbenchError, match=f"{gpu_name}.*{expected_hint}"):
        check_kernel_support(gpu_name, capability, latest_architectures)
    check_kernel_support(gpu_name, capability, ["sm_37", "sm_70"])
    check_kernel_support("L4", (8, 9), latest_architectures)


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_outdated_driver_raises_error_without_cpu_fallback(monkeypatch, device):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)  # queries NVML, not CUDA
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    for name in ("get_nvml_handles", "list_visible_gpus"):
        monkeypatch.setattr(devices, name, lambda: ["0", "1"])
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCudaComputeCapability", lambda _: (3, 7))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetName", lambda _: "Tesla K80")
    monkeypatch.setattr(pynvml, "nvmlSystemGetDriverVersion", lambda: "470.82")
    with pytest.raises(DmgbenchError, match=r"Tesla K80 with driver 470.82.*cu118"):
        devices.select_runtime(device)


@pytest.mark.parametrize("method_name", ["_upload_images", "compute_scores", "decide"])
def test_out_of_memory_error_is_translated_at_every_step(monkeypatch, method_name):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    model = load_model("siamese-unet", device="cpu")
    monkeypatch.setattr(model, method_name, raise_out_of_memory)
    with pytest.raises(OutOfDeviceMemoryError, match="--device cpu"):
        model.predict(*np.ones((2, 1, 32, 32, 3), np.uint8))


def test_compile_error_suggests_no_compile_flag(fast_model, monkeypatch):
    def raise_compile_error(graph, inputs):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(
        fast_model, "network", torch.compile(lambda pre, post, _: pre + post, backend=raise_compile_error)
    )
    with pytest.raises(DmgbenchError, match=r"C compiler.*--no-compile"):
        fast_model.predict(*np.ones((2, 1, 32, 32, 3), np.uint8))


def test_k80_disables_cudnn_with_warning(monkeypatch):
    monkeypatch.setattr(devices, "_select_device", lambda _: GPU_DEVICE)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (3, 7))
    with torch.backends.cudnn.flags(enabled=True):
        runtime = devices.select_runtime()
        assert (runtime.precision, torch.backends.cudnn.enabled) == ("fp32", False)
    assert "cuDNN is disabled" in runtime.warnings[0]


@pytest.mark.parametrize(
    ("environment_value", "expected_gpus"),
    [("none", []), ("-1", []), ("", []), ("7", []), ("1, 0", ["1", "0"]), ("1,-1,0", ["1"]), ("GPU-ab", ["GPU-ab"])],
)
def test_visible_gpus_follow_cuda_visible_devices(monkeypatch, environment_value, expected_gpus):
    monkeypatch.setattr(hardware, "get_nvml_handles", lambda: ["first", "second"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", environment_value)
    assert hardware.list_visible_gpus() == expected_gpus


def test_cuda_build_detection_matches_torch_version():
    assert hardware.has_torch_cuda_build() == bool(torch.version.cuda)


def test_mps_is_selected_only_when_available(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(DmgbenchError, match="Apple silicon"):
        devices.select_runtime("mps")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert devices.select_runtime("mps") == devices.Runtime(torch.device("mps"), "fp16")


@pytest.mark.parametrize("device_name", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_transfers_are_ordered_with_computation(device_name):
    device = torch.device(device_name)
    side_px = 2048 if device.type == "cuda" else 8  # on a GPU, the copies must outlast the host code that follows them
    images = np.random.default_rng(0).integers(0, 100, (8, side_px, side_px, 3), np.uint8)
    outputs = np.zeros_like(images)
    if device.type == "cuda":
        for buffer in (images, outputs):
            transfers.pin_host_memory(buffer, device)
            assert torch.from_numpy(buffer).is_pinned()

    for increment in (1, 2, 3):
        device_images = transfers.copy_to_device(images, device) + 0
        for _ in range(20 * increment):
            device_images += 1
        transfers.copy_rows_to_host([device_images], [lambda *_, row=row: row for row in outputs])
        assert np.array_equal(outputs[::-1], images[::-1] + 20 * increment)
    assert np.array_equal(
        transfers.copy_to_numpy(transfers.copy_to_device(images[..., ::-1], device)), images[..., ::-1]
    )


@pytest.mark.parametrize("model_name", ["fast", "siamese-unet"])
def test_network_outputs_use_runtime_device_and_dtype(model_name, monkeypatch):
    monkeypatch.setattr(torch_model, "select_runtime", lambda *_: devices.Runtime(torch.device("meta"), "fp16"))
    model = load_model(model_name, precision="fp16")
    scores = model.forward(model.prepare(*np.ones((2, 2, 64, 64, 3), np.uint8)))
    assert {(tensor.device.type, tensor.dtype) for tensor in scores[:2]} == {("meta", torch.float16)}


def test_prediction_probabilities_are_downsampled():
    [prediction] = load_model("siamese-unet", device="cpu").predict(*np.ones((2, 1, 64, 64, 3), np.uint8))
    assert prediction.probabilities.nbytes == prediction.damage.nbytes


def load_compiled_model(backend, monkeypatch):
    model = load_model("siamese-unet", device="cpu", precision="fp32", compile=True)
    torch.compiler.reset()
    original_compile = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda *arguments, **options: original_compile(*arguments, backend=backend, **options)
    )
    model.configure_for_workload(1)
    return model


def test_smaller_batch_does_not_trigger_recompilation(monkeypatch):
    graphs = []
    model = load_compiled_model(lambda graph, inputs: graphs.append(inputs) or graph, monkeypatch)
    for pair_count, size_px in ((2, 32), (1, 32), (2, 16), (2, 32)):
        model.predict(*np.ones((2, pair_count, size_px, size_px, 3), np.uint8))
    assert len(graphs) == 1


def test_reduced_batch_is_compiled_on_worker_thread_after_out_of_memory(monkeypatch):
    compilations = []

    def record_compilation(graph, inputs):
        pair_count = next(len(tensor) for tensor in inputs if tensor.shape[-1] == 32 and tensor.ndim == 4)
        compilations.append((pair_count, torch._dynamo.config.cache_size_limit))
        return graph

    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    model = load_compiled_model(record_compilation, monkeypatch)
    with monkeypatch.context() as patch, pytest.raises(OutOfDeviceMemoryError):
        patch.setattr(model, "compute_scores", raise_out_of_memory)
        model.predict(*np.ones((2, 2, 32, 32, 3), np.uint8))
    with ThreadPoolExecutor(1) as thread_pool:
        thread_pool.submit(model.predict, *np.ones((2, 1, 32, 32, 3), np.uint8)).result()
    assert compilations == [(1, torch_model.MAX_COMPILED_GRAPHS)]


def test_automatic_compile_failure_falls_back_to_eager_mode(monkeypatch):
    def raise_compile_error(graph, inputs):
        raise RuntimeError("Python.h: No such file")

    model = load_compiled_model(raise_compile_error, monkeypatch)
    model._compile = None

    assert len(model.predict(*np.ones((2, 1, 32, 32, 3), np.uint8))) == 1
    assert not model.compiled and "Python.h" in model.card.remarks[0]
