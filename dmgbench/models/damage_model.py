"""The interface of built-in and user-defined damage models."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import DTypeLike, NDArray

from dmgbench.core.buildings import classify_buildings
from dmgbench.core.damage_classes import Image
from dmgbench.core.errors import DmgbenchError
from dmgbench.core.model_metadata import ModelCard, ModelSpec, TrainedOn
from dmgbench.core.prediction import Prediction
from dmgbench.core.stage_timer import StageTimer
from dmgbench.core.windows import plan_windows, stitch_predictions
from dmgbench.validation.occlusion import detect_occlusion

type ArrayAllocator = Callable[[tuple[int, ...], DTypeLike], NDArray[Any]]  # with the signature of `np.empty`


class DamageModel(ABC):
    """Base class of damage models.

    Callers use `predict`. A subclass sets `card` and implements `prepare`, `forward` and `decide`.

    Attributes:
        card: The model metadata.
        spec: The `load_model` arguments. The registry sets it.
        trained_on: The training set, or None if it is unknown.
        votes: Whether each building gets the class of highest summed probability.
        post_only: Whether the model is known to classify footprints when the pre image is zero-filled.
        multiple: Image sides are padded to a multiple of this number.
        min_side_px: Shorter image sides are padded to this length. Above 1, it must be a multiple of `multiple`.
        window: The window side, in pixels. Larger images are processed in overlapping windows.
        default_batch_size: The number of 1024 px pairs per forward pass, unless the job specifies one.
        runs_in_workers: Whether each worker process runs a pickled copy on one thread. That must not import torch.
        compiled: Whether the network is compiled, which makes the first pass on each new shape slow.
        in_process: False for an external script, which can be timed only in cold mode.
    """

    card: ModelCard
    spec: ModelSpec | None = None
    trained_on: TrainedOn | None = None
    votes = False
    post_only = False
    multiple = 1
    min_side_px = 1
    window = 1024
    default_batch_size = 1
    runs_in_workers = False
    compiled = False
    in_process = True

    @property
    def skips_empty_regions(self) -> bool:
        """Whether the pipeline skips computation for regions without buildings."""
        return False

    @abstractmethod
    def prepare(self, pre: Image, post: Image) -> Any:
        """Convert image batches to the network input.

        Args:
            pre: The padded pre images, RGB uint8 of shape (n, height, width, 3).
            post: The padded post images, of the same shape.

        Returns:
            The input of `forward`, on the model's device.
        """

    @abstractmethod
    def forward(self, inputs: Any) -> Any:
        """Run the network. The `network` timing mode measures this method, and may call it repeatedly on one input.

        Args:
            inputs: The result of `prepare`.

        Returns:
            The network output.
        """

    @abstractmethod
    def decide(self, scores: Any) -> list[Prediction]:
        """Convert the network output to masks. This may run on any thread, concurrently with the next `forward`.

        Args:
            scores: The result of `forward`.

        Returns:
            One prediction for each pair, with the size of the padded input.
        """

    def prepare_images(self, pre: Sequence[Image], post: Sequence[Image]) -> Any:
        """Call `prepare` on images that are separate arrays. A subclass may override this to avoid stacking them.

        Args:
            pre: The padded pre images, RGB uint8 of one shape (height, width, 3).
            post: The padded post images, of the same shape.

        Returns:
            The input of `forward`.
        """
        return self.prepare(*(images[0][None] if len(images) == 1 else np.stack(images) for images in (pre, post)))

    def forward_with_features(self, inputs: Any) -> Any:
        """Run the network, and also return its feature maps if it has any.

        Args:
            inputs: The result of `prepare`.

        Returns:
            The network output, from which `decide` sets `Prediction.features`.
        """
        return self.forward(inputs)

    def decide_into(self, scores: Any, allocators: Sequence[ArrayAllocator]) -> list[Prediction]:
        """Call `decide` for the first pairs of a batch. A subclass may override this to avoid copying the results.

        Args:
            scores: The result of `forward`.
            allocators: For each required prediction, a function that allocates arrays where its consumer reads them.

        Returns:
            One prediction for each allocator.
        """
        return self.decide(scores)[: len(allocators)]

    def pin_host_memory(self, buffer: NDArray[np.uint8]) -> None:  # noqa: B027
        """Page-lock a buffer for its lifetime, if that accelerates transfers to the device.

        Args:
            buffer: Memory that will hold inputs and predictions.
        """

    def synchronize(self) -> None:  # noqa: B027
        """Wait until the device has completed all queued operations."""

    def configure_for_workload(self, pixel_count: float) -> None:  # noqa: B027
        """Enable the optimizations whose startup cost the workload amortizes.

        Args:
            pixel_count: The total number of pixels in the job.
        """

    def add_warnings(self, *warnings: str) -> None:
        """Append performance warnings to `card.remarks`.

        Args:
            *warnings: User-facing sentences. Duplicates are ignored.
        """
        self.card = replace(self.card, remarks=tuple(dict.fromkeys((*self.card.remarks, *warnings))))

    def count_macs(self, inputs: Any) -> int | None:
        """Run `forward` once and count its multiply-accumulate operations.

        Args:
            inputs: The result of `prepare`.

        Returns:
            The operation count, or None if the model does not support counting.
        """
        self.forward(inputs)
        return None

    def predict(self, pre: Image, post: Image) -> list[Prediction]:
        """Predict building and damage masks for a batch of image pairs of any size.

        Args:
            pre: The pre images, RGB uint8 of shape (n, height, width, 3).
            post: The post images, of the same shape.

        Returns:
            One prediction for each pair. Occluded buildings are marked as not assessed.

        Raises:
            DmgbenchError: If the arrays are empty, or have the wrong shape or dtype.
        """
        pre, post = np.asarray(pre), np.asarray(post)
        if pre.shape != post.shape or pre.shape[3:] != (3,) or not pre.size or not pre.dtype == post.dtype == np.uint8:
            raise DmgbenchError(
                f"predict got {pre.dtype} {pre.shape} and {post.dtype} {post.shape}. "
                "Pass two uint8 arrays of the same shape, (pairs, height, width, 3)."
            )
        self.configure_for_workload(pre[..., 0].size)
        return list(map(self.finalize_prediction, self.predict_raw(pre, post), pre, post))

    def predict_raw(
        self, pre: Image, post: Image, with_features: bool = False, timer: StageTimer | None = None
    ) -> list[Prediction]:
        """Run the network on a batch of any image size, without per-building voting or the occlusion mask.

        Args:
            pre: The pre images, RGB uint8 of shape (n, height, width, 3).
            post: The post images, of the same shape.
            with_features: Whether the predictions include the model's feature maps, if it has any.
            timer: Accumulates the time of each stage.

        Returns:
            One raw prediction for each pair.
        """
        stage_timer = timer or StageTimer()

        def predict_padded(padded_pre: Image, padded_post: Image) -> list[Prediction]:
            with stage_timer("prepare"):
                inputs = self.prepare(padded_pre, padded_post)
            with stage_timer("network"):
                scores = self.forward_with_features(inputs) if with_features else self.forward(inputs)
                self.synchronize()
            with stage_timer("decide"):
                return self.decide_into(scores, [np.empty] * len(padded_pre))

        return predict_any_size(predict_padded, pre, post, self.multiple, self.min_side_px, self.window)

    def finalize_prediction(self, prediction: Prediction, pre: Image, post: Image | None) -> Prediction:
        """Mark occluded buildings as not assessed, and apply per-building voting if `votes` is set.

        Args:
            prediction: The raw prediction for one pair.
            pre: The pre image.
            post: The post image, or None if it was not read, in which case nothing is treated as occluded.

        Returns:
            The postprocessed prediction, of the same size.
        """
        occlusion_mask = np.zeros_like(prediction.buildings) if post is None else detect_occlusion(pre, post)
        return classify_buildings(prediction, occlusion_mask, self.votes)

    def pad_images(self, images: Image) -> Image:
        """Pad the bottom and right of images by reflection, to a multiple of `multiple` and at least `min_side_px`.

        Args:
            images: An array of shape (n, height, width, channels).

        Returns:
            The padded array, or `images` itself if it needs no padding.
        """
        return _pad_images(images, self.multiple, self.min_side_px)


def predict_any_size(
    predict_padded: Callable[[Image, Image], list[Prediction]],
    pre: Image,
    post: Image,
    size_multiple: int,
    min_side_px: int,
    window_px: int,
) -> list[Prediction]:
    """Pad a batch for a network, or process it in overlapping windows if an image side exceeds `window_px`.

    Args:
        predict_padded: Runs the network on padded pre and post batches.
        pre: The pre images, of shape (n, height, width, 3).
        post: The post images, of the same shape.
        size_multiple: Image sides are padded to a multiple of this number.
        min_side_px: Shorter image sides are padded to this length.
        window_px: The maximum side of an image that is passed to `predict_padded`, before padding.

    Returns:
        One prediction for each pair, with the size of the input.
    """

    def predict_unpadded(pre_batch: Image, post_batch: Image) -> list[Prediction]:
        rows, columns = (slice(0, side_px) for side_px in pre_batch.shape[1:3])
        predictions = predict_padded(
            *(_pad_images(batch, size_multiple, min_side_px) for batch in (pre_batch, post_batch))
        )
        return [prediction.crop(rows, columns) for prediction in predictions]

    def predict_in_windows(pre_image: Image, post_image: Image) -> Prediction:
        window_predictions = (
            (window, predict_unpadded(pre_image[window.read_bounds][None], post_image[window.read_bounds][None])[0])
            for window in plan_windows(height, width, window_px)
        )
        return stitch_predictions(window_predictions, height, width)

    height, width = pre.shape[1:3]
    return list(map(predict_in_windows, pre, post)) if max(height, width) > window_px else predict_unpadded(pre, post)


def _pad_images(images: Image, size_multiple: int, min_side_px: int) -> Image:
    bottom_padding, right_padding = (
        max(-side_px % size_multiple, min_side_px - side_px) for side_px in images.shape[1:3]
    )
    if not bottom_padding and not right_padding:
        return images
    return np.pad(images, ((0, 0), (0, bottom_padding), (0, right_padding), (0, 0)), "symmetric")
