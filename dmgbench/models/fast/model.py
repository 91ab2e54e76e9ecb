"""The fast network as a damage model, on torch."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dmgbench.core.damage_classes import Image, Mask
from dmgbench.core.features import FeatureMap, FeatureMaps, to_cell_slice
from dmgbench.core.prediction import Prediction
from dmgbench.models.checkpoint_model import CheckpointModel
from dmgbench.models.damage_model import ArrayAllocator
from dmgbench.models.fast.network import ResNet18Backbone
from dmgbench.models.fast.postprocessing import (
    DAMAGE_STRIDE,
    ENCODER_STRIDES,
    FEATURE_COUNTS,
    FEATURE_STRIDES,
    RECEPTIVE_RADIUS_PX,
    WINDOW_PX,
    build_fast_prediction,
    get_projection_matrix,
)
from dmgbench.models.runtime.transfers import copy_rows_to_host, copy_to_numpy
from dmgbench.models.two_stage_model import TwoStageModel


class FastModel(CheckpointModel, TwoStageModel):
    votes = True
    window = WINDOW_PX
    network: Any

    @property
    def receptive_radius_px(self) -> int | None:
        return RECEPTIVE_RADIUS_PX if isinstance(self.network.trunk, ResNet18Backbone) else None

    def compute_scores(self, pre: Tensor, post: Tensor) -> Any:
        return self.network(pre, post, False)

    def forward_with_features(self, inputs: tuple[Tensor, Tensor]) -> Any:
        return self.run_optimized(self.network, *inputs, True)

    def decide(self, scores: Sequence[Tensor]) -> list[Prediction]:
        return self.decide_into(scores, [np.empty] * len(scores[0]))

    def decide_into(self, scores: Sequence[Tensor], allocators: Sequence[ArrayAllocator]) -> list[Prediction]:
        """Compute every array on the device, so that the host does no postprocessing.

        Args:
            scores: The building logits, the damage logits and any feature maps.
            allocators: For each required prediction, the function that allocates its host arrays.

        Returns:
            One prediction for each allocator.
        """
        building_logits, damage_logits, *feature_maps = scores
        with self._translate_torch_errors():
            masks, probabilities = _compute_masks(building_logits), _compute_probabilities(damage_logits)
            class_indices = (probabilities.max(1).indices + 1).to(torch.uint8)[:, :, None, :, None]
            damage_masks = (
                class_indices.expand(-1, -1, DAMAGE_STRIDE, -1, DAMAGE_STRIDE).reshape_as(masks[:, 0]) * masks[:, 0]
            )
            host_arrays_by_pair = copy_rows_to_host(
                [masks, damage_masks, probabilities, *_project_features(feature_maps)], allocators
            )
        return [
            Prediction(
                footprint_mask,
                damage_mask,
                row_probabilities,
                DAMAGE_STRIDE,
                interior_mask,
                features=_wrap_features(projected_maps),
            )
            for (footprint_mask, interior_mask), damage_mask, row_probabilities, *projected_maps in host_arrays_by_pair
        ]

    def run_first_stage(self, pre: Image) -> tuple[Mask, Any]:
        with self._translate_torch_errors(), torch.inference_mode():
            pre_features = self.network.encode_images(self._upload_images(pre[None]))
            [masks] = copy_to_numpy(_compute_masks(self.network.localize_buildings(pre_features)))
        return masks, (masks, pre_features)

    def run_second_stage(
        self, encoder_output: Any, post: Image, bounds: tuple[slice, slice], with_features: bool
    ) -> Prediction:
        (masks, pre_features), (rows, columns) = encoder_output, bounds
        pre_features = [
            feature_map[..., to_cell_slice(rows, stride), to_cell_slice(columns, stride)]
            for feature_map, stride in zip(pre_features, ENCODER_STRIDES, strict=True)
        ]
        with self._translate_torch_errors(), torch.inference_mode():
            damage_logits, feature_maps = self.network.classify_damage(
                pre_features, self.network.encode_images(self._upload_images(post[bounds][None]))
            )
            tensors = [_compute_probabilities(damage_logits), *_project_features(feature_maps if with_features else [])]
            [(probabilities, *projected_maps)] = copy_rows_to_host(tensors, [np.empty])
        return build_fast_prediction(masks[:, rows, columns], probabilities, _wrap_features(projected_maps))


def _compute_masks(building_logits: Tensor) -> Tensor:
    return (building_logits > 0).contiguous().view(torch.uint8)


def _compute_probabilities(damage_logits: Tensor) -> Tensor:
    return F.interpolate(damage_logits.float(), scale_factor=2.0, mode="bilinear").softmax(1)


def _project_features(feature_maps: Sequence[Tensor]) -> list[Tensor]:
    """Project `feature_maps` to `FEATURE_COUNTS` channels on the device, which reduces the host transfer by 75%."""
    return [
        feature_map.permute(0, 2, 3, 1)
        @ _upload_projection_matrix(feature_map.shape[1], feature_count, feature_map.device, feature_map.dtype)
        for feature_map, feature_count in zip(feature_maps, FEATURE_COUNTS, strict=False)
    ]


@cache
def _upload_projection_matrix(
    channel_count: int, feature_count: int, device: torch.device, dtype: torch.dtype
) -> Tensor:
    return torch.from_numpy(get_projection_matrix(channel_count, feature_count)).to(device, dtype)


def _wrap_features(projected_maps: Sequence[Any]) -> FeatureMaps | None:
    return FeatureMaps(list(map(FeatureMap, projected_maps, FEATURE_STRIDES))) if projected_maps else None
