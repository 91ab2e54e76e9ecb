"""`FastNet` in int8 on ONNX Runtime. On a CPU it is twice as fast as bf16 and does not import torch."""

import hashlib
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from dmgbench.core.damage_classes import Image, Mask
from dmgbench.core.features import FeatureMap, FeatureMaps, to_cell_slice
from dmgbench.core.files import compute_sha256
from dmgbench.core.hardware import disable_malloc_trimming
from dmgbench.core.model_metadata import ModelCard, ModelSpec, TrainedOn
from dmgbench.core.prediction import Prediction
from dmgbench.models.fast.postprocessing import (
    ENCODER_STRIDES,
    FEATURE_COUNTS,
    FEATURE_STRIDES,
    RECEPTIVE_RADIUS_PX,
    WINDOW_PX,
    build_fast_prediction,
    get_projection_matrix,
)
from dmgbench.models.runtime.int8_files import read_selected_int8_file
from dmgbench.models.runtime.onnx_session import build_session_options, import_onnxruntime
from dmgbench.models.two_stage_model import TwoStageModel

IMAGENET_MEAN_COLOR = (124, 116, 104)  # equivalent to the float network's zero padding after normalization

type Activations = list[NDArray[Any]]  # each (1, height, width, channels)


class Int8Graphs(Struct, frozen=True):
    """Three ONNX models, so that each stage can run separately on the output of the shared encoder."""

    encoder: bytes
    buildings: bytes
    damage: bytes
    feature_steps: list[list[float]]  # quantization scale of each channel of each feature map
    has_reduced_range: bool = False  # whether the weights are between -64 and 64


class Int8File(Struct, frozen=True):
    """Contents of the MessagePack `.int8` file stored next to a checkpoint."""

    graphs: Int8Graphs
    architecture: str
    checkpoint_sha256: str
    parameters: int | None
    macs_per_pixel: float
    training_tiles: list[str]
    licence: str


def load_int8_model(spec: ModelSpec, checkpoint_path: Path) -> "Int8Model | None":
    """Load a checkpoint's int8 model if int8 was requested, or if it is available and is the fastest option.

    Args:
        spec: Device, precision and weights selected by the caller.
        checkpoint_path: Path of the float checkpoint.

    Returns:
        The int8 model, or None if the float checkpoint should be loaded instead.

    Raises:
        DmgbenchError: If int8 was requested but the int8 file is missing, unreadable or built from other weights.
    """
    int8_file = read_selected_int8_file(
        spec, checkpoint_path, Int8File, lambda content: content.checkpoint_sha256 == compute_sha256(checkpoint_path)
    )
    if int8_file is None or (spec.weights and spec.model != int8_file.architecture):
        return None  # the checkpoint reader reports a mismatch of architectures
    return Int8Model(spec.model, int8_file)


def pack_image(image: Image) -> NDArray[np.uint8]:
    """Pad an image for the first convolution and pack each 2 x 2 px block into 12 channels, since 3 channels are slow.

    Args:
        image: RGB uint8 image with even height and width.

    Returns:
        An array of shape (1, height / 2 + 3, width / 2 + 3, 12).
    """
    height, width = (side_px // 2 + 3 for side_px in image.shape[:2])
    padded_image = cv2.copyMakeBorder(image, 4, 2, 4, 2, cv2.BORDER_CONSTANT, value=IMAGENET_MEAN_COLOR)
    pixel_pairs = padded_image.reshape(2 * height, width, 6)  # two horizontally adjacent pixels
    return np.asarray(cv2.merge([pixel_pairs[::2], pixel_pairs[1::2]]), np.uint8)[None]


class Int8Model(TwoStageModel):
    votes = True
    window = WINDOW_PX
    runs_in_workers = True  # one single-threaded session per core is faster than one session on all cores

    def __init__(self, model_name: str, int8_file: Int8File) -> None:
        disable_malloc_trimming()
        graphs = int8_file.graphs
        self._encoder, self._buildings, self._damage = (
            _Session(graph, graphs.has_reduced_range) for graph in (graphs.encoder, graphs.buildings, graphs.damage)
        )
        self._projections = [
            np.array(scales, np.float32)[:, None] * get_projection_matrix(len(scales), feature_count)
            for scales, feature_count in zip(graphs.feature_steps, FEATURE_COUNTS, strict=True)
        ]
        self._macs_per_pixel = int8_file.macs_per_pixel
        self.trained_on = TrainedOn(frozenset(int8_file.training_tiles))
        self.card = ModelCard(
            name=model_name,
            precision="int8",
            parameters=int8_file.parameters,
            passes=1,
            weights_sha256=int8_file.checkpoint_sha256,
            settings_sha256=hashlib.sha256(graphs.encoder + graphs.buildings + graphs.damage).hexdigest(),
            licence=int8_file.licence or None,
        )

    @property
    def receptive_radius_px(self) -> int:
        return RECEPTIVE_RADIUS_PX

    def prepare(self, pre: Image, post: Image) -> list[Activations]:
        return [
            [pack_image(pre_image), pack_image(post_image)] for pre_image, post_image in zip(pre, post, strict=True)
        ]

    def forward(self, inputs: list[Activations]) -> list[Any]:
        return [self._run_both_stages(pre, post, with_features=False) for pre, post in inputs]

    def forward_with_features(self, inputs: list[Activations]) -> list[Any]:
        return [self._run_both_stages(pre, post, with_features=True) for pre, post in inputs]

    def decide(self, scores: list[Any]) -> list[Prediction]:
        return [
            build_fast_prediction(_decode_masks(building_output), _compute_probabilities(damage_logits), features)
            for building_output, damage_logits, features in scores
        ]

    def run_first_stage(self, pre: Image) -> tuple[Mask, Any]:
        pre_features = self._encoder(pack_image(pre))
        masks = _decode_masks(*self._buildings(*pre_features))
        return masks, (masks, pre_features)

    def run_second_stage(
        self, encoder_output: Any, post: Image, bounds: tuple[slice, slice], with_features: bool
    ) -> Prediction:
        (masks, pre_features), (rows, columns) = encoder_output, bounds
        pre_features = [
            feature_map[:, to_cell_slice(rows, stride), to_cell_slice(columns, stride)]
            for feature_map, stride in zip(pre_features, ENCODER_STRIDES, strict=True)
        ]
        damage_logits, features = self._classify_damage(pre_features, pack_image(post[bounds]), with_features)
        return build_fast_prediction(masks[:, rows, columns], _compute_probabilities(damage_logits), features)

    def count_macs(self, inputs: list[Activations]) -> int:
        return round(
            sum(_decode_masks(building_output)[0].size for building_output, *_ in self.forward(inputs))
            * self._macs_per_pixel
        )

    def _run_both_stages(self, pre: NDArray[np.uint8], post: NDArray[np.uint8], with_features: bool) -> tuple[Any, ...]:
        pre_features = self._encoder(pre)
        return *self._buildings(*pre_features), *self._classify_damage(pre_features, post, with_features)

    def _classify_damage(
        self, pre_features: Activations, post: NDArray[np.uint8], with_features: bool
    ) -> tuple[NDArray[np.float32], FeatureMaps | None]:
        post_features = self._encoder(post)
        change_features, damage_logits = self._damage(*pre_features[1:], *post_features[1:])
        if not with_features:
            return damage_logits, None
        feature_maps = (feature_map[0] for feature_map in (*pre_features[:3], *post_features[:3], change_features))
        return damage_logits, FeatureMaps(list(map(FeatureMap, feature_maps, FEATURE_STRIDES, self._projections)))


class _Session:
    def __init__(self, graph: bytes, has_reduced_range: bool) -> None:
        self._arguments, onnxruntime = (graph, has_reduced_range), import_onnxruntime()
        session_options = build_session_options(onnxruntime, has_reduced_range)
        # Each session's arena would retain its peak memory; malloc shares that memory among the three sessions.
        session_options.enable_cpu_mem_arena = session_options.enable_mem_pattern = False
        self._session = onnxruntime.InferenceSession(graph, session_options, ["CPUExecutionProvider"])
        self._input_names = [graph_input.name for graph_input in self._session.get_inputs()]

    def __reduce__(self) -> tuple[Any, ...]:
        return _Session, self._arguments

    def __call__(self, *inputs: NDArray[np.uint8]) -> Activations:
        return self._session.run(None, dict(zip(self._input_names, map(np.ascontiguousarray, inputs), strict=True)))


def _decode_masks(building_output: NDArray[np.uint8]) -> Mask:
    """Threshold `building_output` and apply a 4x pixel shuffle, copying four uint8 pixels as one uint32."""
    height, width = building_output.shape[1:3]
    pixel_groups = (building_output > 0).view(np.uint32).reshape(height, width, 2, 4).transpose(2, 0, 3, 1)
    return np.ascontiguousarray(pixel_groups).view(np.uint8).reshape(2, 4 * height, 4 * width)


def _compute_probabilities(damage_logits: NDArray[np.float32]) -> NDArray[np.float32]:
    upsampled_logits = np.stack(
        [cv2.resize(class_logits, None, fx=2, fy=2) for class_logits in cv2.split(damage_logits[0])]
    )
    exponentials = np.exp(upsampled_logits - upsampled_logits.max(0))
    return np.asarray(exponentials / exponentials.sum(0), np.float32)
