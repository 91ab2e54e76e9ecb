"""Inference on ONNX files with onnxruntime, without torch."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from dmgbench.core.damage_classes import Image
from dmgbench.core.errors import DmgbenchError
from dmgbench.core.files import compute_sha256
from dmgbench.core.hardware import parse_gpu_index
from dmgbench.core.identity import compute_fingerprint
from dmgbench.core.model_metadata import ModelCard, ModelSpec
from dmgbench.models.external.described_model import DescribedModel, translate_errors
from dmgbench.models.external.description import ONNX_METADATA_KEY, Description, read_description
from dmgbench.models.external.source_files import list_onnx_files
from dmgbench.models.runtime.onnx_session import build_session_options, import_onnxruntime

INPUT_TYPES = {"tensor(float)": ("fp32", np.float32), "tensor(float16)": ("fp16", np.float16)}
CUDA_PROVIDER, CPU_PROVIDER = "CUDAExecutionProvider", "CPUExecutionProvider"


class OnnxModel(DescribedModel):
    """Runs an ONNX Runtime session. The caller adds the checksums and the parameter count to `card`."""

    def __init__(self, session: Any, description: Description, model_path: Path, model_name: str) -> None:
        self.session = session
        self.apply_description(_validate_inputs(description, session.get_inputs(), model_path), str(model_path))
        self.input_names = [graph_input.name for graph_input in session.get_inputs()]
        precision, self.dtype = INPUT_TYPES[session.get_inputs()[0].type]
        cuda_options = session.get_provider_options().get(CUDA_PROVIDER)
        self.ort_device = ("cpu", 0) if cuda_options is None else ("cuda", int(cuda_options["device_id"]))
        self.card = ModelCard(
            name=description.name or model_name,
            device="cpu" if cuda_options is None else f"cuda:{cuda_options['device_id']}",
            precision=precision,
            passes=None if self.description.size else 1,
            licence=description.licence,
        )
        self.detect_crop()

    def measure_output_shapes(self) -> list[tuple[int, ...]]:
        output_shapes = [tuple(output.shape) for output in self.session.get_outputs()]
        is_static = all(
            len(shape) > 2 and all(isinstance(side_px, int) for side_px in shape[-2:]) for shape in output_shapes
        )
        return output_shapes if self.description.size and is_static else super().measure_output_shapes()

    def upload_images(self, images: Sequence[Image]) -> Any:
        channel_planes = np.array([image.transpose(2, 0, 1) for image in images], np.float32, order="C")
        channel_planes /= self.divisor
        channel_planes -= self.offset
        channel_planes = channel_planes.reshape(1, -1, *channel_planes.shape[2:]).astype(self.dtype, copy=False)
        return import_onnxruntime().OrtValue.ortvalue_from_numpy(channel_planes, *self.ort_device)

    def run_network(self, arguments: Sequence[Any]) -> Sequence[Any]:
        """Run with inputs and outputs bound to the device, so that `network` mode timings exclude transfers.

        Args:
            arguments: One `OrtValue` for each graph input.

        Returns:
            One `OrtValue` for each graph output, on the device.
        """
        io_binding = self.session.io_binding()
        for input_name, argument in zip(self.input_names, arguments, strict=True):
            io_binding.bind_ortvalue_input(input_name, argument)
        for output in self.session.get_outputs():
            io_binding.bind_output(output.name, *self.ort_device)
        self.session.run_with_iobinding(io_binding)
        io_binding.synchronize_outputs()
        return io_binding.get_outputs()

    def download_output(self, output: Any) -> NDArray[Any]:
        return np.array(output.numpy())  # copy the data, because the I/O binding owns the original buffer


def load_onnx_file(model_path: Path, spec: ModelSpec) -> OnnxModel:
    """Load an ONNX file.

    Args:
        model_path: Model file, with an embedded description or a TOML description of the same base name.
        spec: Device, precision and weights selected by the caller.

    Returns:
        The inference model.

    Raises:
        DmgbenchError: If the file or its description is invalid, or ONNX Runtime cannot use the device.
    """
    with translate_errors(f"{model_path} is not an ONNX model that onnxruntime can run", "Copy or export it again"):
        session = _open_session(model_path, spec.device)
    model = OnnxModel(session, _read_onnx_description(model_path, session), model_path, spec.model)
    model.card = replace(
        model.card,
        parameters=_count_parameters(model_path),
        weights_sha256=compute_sha256(*list_onnx_files(model_path)),
        settings_sha256=compute_fingerprint(model.description),
    )
    return model


def _open_session(model_path: Path, device: str) -> Any:
    onnxruntime = import_onnxruntime()
    providers: list[Any] = [CPU_PROVIDER]
    if device != "cpu" and CUDA_PROVIDER in onnxruntime.get_available_providers():
        onnxruntime.preload_dlls()  # pip installs the CUDA libraries outside the library search path
        providers.insert(0, (CUDA_PROVIDER, {"device_id": parse_gpu_index(device)}))
    session = onnxruntime.InferenceSession(model_path, build_session_options(onnxruntime), providers)
    if device not in ("auto", "cpu") and CUDA_PROVIDER not in session.get_providers():
        raise DmgbenchError(  # both packages install the same files, so they conflict
            f"onnxruntime cannot use the device {device}. Use --device cpu or, for an NVIDIA GPU, run: "
            "pip uninstall -y onnxruntime onnxruntime-gpu && pip install onnxruntime-gpu"
        )
    return session


def _count_parameters(model_path: Path) -> int | None:
    try:
        import onnx
    except ImportError:  # onnxruntime can run the file, but does not expose its weights
        return None
    initializers = onnx.load(model_path, "protobuf", load_external_data=False).graph.initializer
    return sum(
        math.prod(initializer.dims) for initializer in initializers if initializer.data_type != onnx.TensorProto.INT64
    )


def _read_onnx_description(model_path: Path, session: Any) -> Description:
    """Read the TOML description if it exists, otherwise the one that `dmgbench export` embedded in the model."""
    embedded_json = session.get_modelmeta().custom_metadata_map.get(ONNX_METADATA_KEY)
    if embedded_json is None or model_path.with_suffix(".toml").is_file():
        return read_description(model_path)
    with translate_errors(f"{model_path} has metadata that this dmgbench version cannot read", "Export it again"):
        return msgspec.json.decode(embedded_json, type=Description)


def _validate_inputs(description: Description, graph_inputs: Sequence[Any], model_path: Path) -> Description:
    """Validate the graph inputs against `description`, and return it with any fixed input size applied."""
    input_count, channel_count = (2, 3) if description.inputs == "two-images" else (1, 6)
    input_shapes = [
        [dimension if isinstance(dimension, int) else None for dimension in graph_input.shape]
        for graph_input in graph_inputs
    ]
    shapes_match = all(
        len(shape) == 4 and shape[0] in (1, None) and shape[1] in (channel_count, None) for shape in input_shapes
    )
    if (
        len(graph_inputs) != input_count
        or not shapes_match
        or any(graph_input.type not in INPUT_TYPES for graph_input in graph_inputs)
    ):
        actual_inputs = ", ".join(f"{graph_input.type} {graph_input.shape}" for graph_input in graph_inputs)
        raise DmgbenchError(
            f'{model_path} takes {actual_inputs}, but inputs = "{description.inputs}" means {input_count} x float '
            f"[1, {channel_count}, height, width]. Correct its TOML file, or export it with those inputs."
        )
    if (
        description.inputs == "two-images"
        and "post" in graph_inputs[0].name.lower()
        and "pre" in graph_inputs[1].name.lower()
    ):
        raise DmgbenchError(
            f"{model_path} takes {graph_inputs[0].name} before {graph_inputs[1].name}. "
            "Export it with the pre image first."
        )
    return description.apply_fixed_size(input_shapes[0][2], input_shapes[0][3], model_path)
