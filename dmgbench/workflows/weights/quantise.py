"""Int8 quantization of a checkpoint or of a user's network, for faster CPU inference."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import zip_longest
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct

from dmgbench.core.buildings import BuildingStatistics, find_buildings
from dmgbench.core.damage_classes import Image
from dmgbench.core.errors import DmgbenchError, build_missing_extra_error
from dmgbench.core.files import check_writable, compute_sha256
from dmgbench.core.model_metadata import ModelSpec
from dmgbench.core.output_files import write_output_file
from dmgbench.core.prediction import Prediction
from dmgbench.core.progress import Progress, ignore_progress, track_progress
from dmgbench.data.xbd.tiles import Tile, find_pairs, load_images
from dmgbench.models.catalog import BUILT_IN_CHECKPOINTS, MODELS, is_callable_reference
from dmgbench.models.checkpoint import Checkpoint
from dmgbench.models.checkpoint_model import read_named_checkpoint
from dmgbench.models.damage_model import DamageModel
from dmgbench.models.external.conversion import load_float_network, quantize_graph, trace_described_model
from dmgbench.models.external.int8_network import Int8NetworkFile, Int8NetworkModel
from dmgbench.models.fast.int8 import Int8File, Int8Model
from dmgbench.models.fast.model import FastModel
from dmgbench.models.fast.network import ResNet18Backbone
from dmgbench.models.runtime.int8_files import get_int8_path
from dmgbench.models.runtime.weight_files import is_safetensors_file

CALIBRATION_PAIR_COUNT, CALIBRATION_CROP_PX = 96, 512
VALIDATION_PAIR_COUNT, VALIDATION_CROP_PX = 32, 1024
MAX_CHANGED_FRACTION = 0.01
SUPPORTED_MODELS_HINT = (
    "Specify a checkpoint of `slim` or of `fast` on ResNet-18, or --model package.module:Net --weights FILE."
)


@dataclass(frozen=True)
class DamageClassChanges:
    """The disagreement between two predictions of the same buildings.

    Attributes:
        buildings: Number of buildings compared.
        changed: Number of buildings whose damage class differs.
    """

    buildings: int
    changed: int

    def __str__(self) -> str:
        return f"{self.changed:,} of {self.buildings:,} building damage classes ({self.changed / self.buildings:.1%})"


def quantise(
    model: str | Path,
    data: str | Path,
    *,
    weights: str | Path | None = None,
    max_changed: float = MAX_CHANGED_FRACTION,
    progress: Progress = ignore_progress,
) -> DamageClassChanges:
    """Quantize a checkpoint or a user's network to int8 for faster CPU inference.

    Writes an `.int8` file next to the weights, which is then used automatically on a CPU. No label file is opened.

    Args:
        model: Path of a checkpoint of "slim", or of "fast" with a ResNet-18 backbone. With `weights`, one of those two
            names or a `package.module:callable` that builds a torch module.
        data: xBD directory. Up to 96 pairs are used for calibration, and up to 32 to compare int8 with fp32.
        weights: Weights file, if `model` is not itself a checkpoint.
        max_changed: The fraction of buildings with a changed damage class at which int8 is rejected.
        progress: Callback, called as `progress(task, done, total)`.

    Returns:
        The number of buildings compared, and the number whose damage class differs in int8.

    Raises:
        DmgbenchError: If the model cannot be quantized, the `onnx` extra is not installed, no building is
            detected in `data`, or int8 changes the class of `max_changed` of the buildings or more. No file is
            written.
    """
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise build_missing_extra_error("Quantising", "onnx")
    model_name, weights_path = str(model), Path(weights or model)
    _validate_arguments(model_name, weights)
    check_writable(get_int8_path(weights_path))
    tiles = _interleave_events(find_pairs(Path(data)))

    def iter_crops(task_name: str, selected_tiles: list[Tile], side_px: int) -> Iterator[Image]:
        for tile in track_progress(selected_tiles, task_name, len(selected_tiles), progress):
            yield _load_center_crops(tile, side_px)

    calibration_crops = iter_crops("Calibrating", tiles[:CALIBRATION_PAIR_COUNT], CALIBRATION_CROP_PX)
    int8_file, *compared_models = (
        _quantize_network(model_name, weights_path, calibration_crops)
        if is_callable_reference(model_name)
        else _quantize_checkpoint(read_named_checkpoint(model_name, weights), weights_path, calibration_crops)
    )
    class_changes = count_class_changes(
        [compared_model.predict(pre[None], post[None])[0] for compared_model in compared_models]
        for pre, post in iter_crops("Comparing with fp32", tiles[-VALIDATION_PAIR_COUNT:], VALIDATION_CROP_PX)
    )
    _validate_int8_accuracy(class_changes, max_changed, model, data)
    with write_output_file(get_int8_path(weights_path)) as temporary_path:
        temporary_path.write_bytes(msgspec.msgpack.encode(int8_file))
    return class_changes


def _validate_arguments(model_name: str, weights: str | Path | None) -> None:
    if model_name in MODELS and model_name not in BUILT_IN_CHECKPOINTS:
        raise DmgbenchError(f"{model_name} does not support int8. {SUPPORTED_MODELS_HINT}")
    if model_name in BUILT_IN_CHECKPOINTS and not weights:
        raise DmgbenchError(f"{model_name} is built in and already uses int8 where supported. {SUPPORTED_MODELS_HINT}")
    if is_callable_reference(model_name) and not weights:
        raise DmgbenchError(
            f"Specify the weights of {model_name} with --weights FILE. The int8 file is written next to them."
        )
    if (weights_path := Path(weights or model_name)).suffix.lower() == ".int8":
        raise DmgbenchError(f"{weights_path} has the extension of the output file. Specify the float weights.")
    if not (weights or is_safetensors_file(weights_path)) and weights_path.is_file():
        raise DmgbenchError(f"{model_name} is not a checkpoint from `dmgbench train`. {SUPPORTED_MODELS_HINT}")


def _quantize_network(
    callable_reference: str, weights_path: Path, calibration_crops: Iterable[Image]
) -> tuple[Struct, DamageModel, DamageModel]:
    """Return the int8 file, the float model and the int8 model of a user's network."""
    float_model = load_float_network(callable_reference, weights_path)
    graph, description = trace_described_model(float_model)
    int8_file = Int8NetworkFile(
        graph=quantize_graph(graph, float_model, calibration_crops),
        description=description,
        checkpoint_sha256=compute_sha256(weights_path),
        settings_sha256=str(float_model.card.settings_sha256),
        parameters=float_model.card.parameters,
    )
    return int8_file, float_model, Int8NetworkModel(int8_file, get_int8_path(weights_path), callable_reference)


def _quantize_checkpoint(
    checkpoint: Checkpoint, checkpoint_path: Path, calibration_crops: Iterable[Image]
) -> tuple[Struct, DamageModel, DamageModel]:
    """Return the int8 file, the float model and the int8 model of a checkpoint of `fast` or `slim`."""
    from dmgbench.models.fast.quantization import build_int8_graphs, calibrate_network  # requires the onnx extra

    if not isinstance(getattr(checkpoint.network, "trunk", None), ResNet18Backbone):
        raise DmgbenchError(f"{checkpoint_path} does not support int8. {SUPPORTED_MODELS_HINT}")
    float_model = FastModel(checkpoint, ModelSpec(device="cpu", precision="fp32"))
    calibration = calibrate_network(float_model.network, map(float_model.pad_images, calibration_crops))
    zero_batch = np.zeros((1, float_model.multiple, float_model.multiple, 3), np.uint8)
    int8_file = Int8File(
        graphs=build_int8_graphs(float_model.network, calibration),
        architecture=checkpoint.architecture,
        checkpoint_sha256=compute_sha256(checkpoint_path),
        parameters=float_model.card.parameters,
        macs_per_pixel=float_model.count_macs(float_model.prepare(zero_batch, zero_batch)) / float_model.multiple**2,
        training_tiles=sorted(checkpoint.training_tiles),
        licence=checkpoint.licence,
    )
    return int8_file, float_model, Int8Model(str(checkpoint_path), int8_file)


def _validate_int8_accuracy(
    class_changes: DamageClassChanges, max_changed_fraction: float, model: str | Path, data_directory: str | Path
) -> None:
    if not class_changes.buildings:
        raise DmgbenchError(
            f"{model} detects no buildings in {data_directory}, so int8 cannot be validated. "
            "Provide images that contain buildings."
        )
    if class_changes.changed >= max_changed_fraction * class_changes.buildings:
        raise DmgbenchError(
            f"int8 would change {class_changes} in {data_directory}, so {model} was not quantized. "
            f"Provide more images, or raise --max-changed from {max_changed_fraction:g} and check the score with eval."
        )


def count_class_changes(prediction_pairs: Iterable[Sequence[Prediction]]) -> DamageClassChanges:
    """Count the buildings whose damage class differs between two models.

    Args:
        prediction_pairs: A reference and a candidate prediction for each image pair. The reference defines the
            buildings.

    Returns:
        The total and changed building counts.
    """
    building_count = changed_count = 0
    for prediction_pair in prediction_pairs:
        instances = find_buildings(prediction_pair[0])
        reference_classes, candidate_classes = (
            BuildingStatistics.from_prediction(instances, prediction).damage for prediction in prediction_pair
        )
        building_count, changed_count = (
            building_count + instances.count,
            changed_count + int((reference_classes != candidate_classes).sum()),
        )
    return DamageClassChanges(building_count, changed_count)


def _interleave_events(tiles: list[Tile]) -> list[Tile]:
    tiles_by_event = defaultdict(list)
    for tile in tiles:
        tiles_by_event[tile.event].append(tile)
    return [tile for tile_group in zip_longest(*tiles_by_event.values()) for tile in tile_group if tile]


def _load_center_crops(tile: Tile, side_px: int) -> Image:
    """Return center crops of the pre and post images, stacked along the first axis."""
    images = load_images(tile)
    top, left = (max(length_px - side_px, 0) // 2 for length_px in images[0].shape[:2])
    return np.stack([image[top : top + side_px, left : left + side_px] for image in images])
