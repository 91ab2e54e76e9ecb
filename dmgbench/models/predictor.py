"""The blocking interface through which a worker task sends inference requests to the job's model."""

import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from dmgbench.core.damage_classes import Image, Mask
from dmgbench.core.lazy_post_image import LazyPostImage
from dmgbench.core.prediction import Prediction
from dmgbench.core.stage_timer import StageTimer
from dmgbench.core.windows import GRID_PX
from dmgbench.models.damage_model import DamageModel, predict_any_size
from dmgbench.models.reference_model import confirm_predicted_damage, get_reference_model
from dmgbench.models.two_stage_model import Localization, TwoStageModel

REFERENCE_WINDOW_PX = 1024

_device_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)


class ModelInfo(NamedTuple):
    """The model attributes that are sent to worker processes. `DamageModel` documents them."""

    name: str
    device: str
    votes: bool
    skips_empty_regions: bool
    multiple: int
    min_side_px: int
    window: int

    @classmethod
    def from_model(cls, model: DamageModel) -> "ModelInfo":
        """Collect the attributes of a loaded model.

        Args:
            model: The model whose attributes are copied.

        Returns:
            The picklable record.
        """
        card = model.card
        return cls(
            card.name,
            card.device,
            model.votes,
            model.skips_empty_regions,
            model.multiple,
            model.min_side_px,
            model.window,
        )


class BatchRequest(NamedTuple):
    """A forward pass on padded images of shape (n, height, width, 3). The response is a list of n predictions."""

    pre: Image
    post: Image
    use_reference_model: bool = False


class LocalizationRequest(NamedTuple):
    """The first stage of a two-stage model. The response is one prediction."""

    pre: Image


class ClassificationRequest(NamedTuple):
    """The second stage, for the image of the preceding `LocalizationRequest`. The response is one prediction."""

    post: Image
    selection_mask: Mask


type Request = BatchRequest | LocalizationRequest | ClassificationRequest


class Predictor:
    """Runs inference and returns raw predictions, without per-building voting or the occlusion mask.

    Every method blocks. The predictions may be views of shared memory that is reused after the item is processed.

    Attributes:
        model_info: The name and attributes of the job's model.
        timer: Accumulates the time of each stage for the job.
    """

    def __init__(self, model_info: ModelInfo, send_request: Callable[[Request], Any], timer: StageTimer) -> None:
        self.model_info, self.timer, self._send_request = model_info, timer, send_request

    @classmethod
    def from_model(
        cls, model: DamageModel, with_features: bool = False, timer: StageTimer | None = None
    ) -> "Predictor":
        """Create a predictor that runs a model on the calling thread, without batching.

        Args:
            model: Model that executes requests.
            with_features: Whether predictions include the model's feature maps, if it has any.
            timer: Accumulates the time of each stage.

        Returns:
            A predictor for use by one thread at a time.
        """
        timer = timer or StageTimer()
        return cls(ModelInfo.from_model(model), ModelSession(model, with_features, timer).execute_request, timer)

    def predict(self, pre: Image, post: Image) -> Prediction:
        """Run the job's model on one pair of any size.

        Args:
            pre: The pre image, RGB uint8 of shape (height, width, 3).
            post: The post image, of the same shape.

        Returns:
            The raw prediction.
        """
        model_info = self.model_info
        return predict_any_size(
            self._send_batch, pre[None], post[None], model_info.multiple, model_info.min_side_px, model_info.window
        )[0]

    def predict_lazily(self, pre: Image, lazy_post: LazyPostImage) -> tuple[Prediction, Image | None]:
        """Run the job's model, and skip the second stage and the post image where the model supports that.

        Args:
            pre: The pre image, RGB uint8 of shape (height, width, 3).
            lazy_post: Reads the post image, and selects the pixels to classify.

        Returns:
            The raw prediction, and the post image or None if it was not read.
        """
        if not self.model_info.skips_empty_regions or max(pre.shape[:2]) > self.model_info.window:
            with self.timer("decode"):
                post = lazy_post.read()
            return self.predict(pre, post), post
        localization_prediction = self._send_request(LocalizationRequest(pre))
        with self.timer("decode"):
            selection_mask = lazy_post.select_pixels(localization_prediction)
            if selection_mask is None:
                return localization_prediction, None
            post = lazy_post.read()
        return self._send_request(ClassificationRequest(post, selection_mask)), post

    def predict_with_reference_model(self, pairs: Sequence[tuple[Image, Image]]) -> list[Prediction]:
        """Run the reference model, so that a validation result does not depend on the job's model.

        It runs as a batch on the job's GPU. For a job without one, it runs on the calling thread.

        Args:
            pairs: The pre and post image of each crop.

        Returns:
            The raw prediction for each crop, after `confirm_predicted_damage`.
        """
        predictions = self._run_reference_model(pairs)
        return [
            confirm_predicted_damage(*pair, prediction) for pair, prediction in zip(pairs, predictions, strict=True)
        ]

    def _run_reference_model(self, pairs: Sequence[tuple[Image, Image]]) -> list[Prediction]:
        if not self.model_info.device.startswith("cuda"):
            return [get_reference_model("cpu").predict_raw(pre[None], post[None])[0] for pre, post in pairs]
        send_batch = partial(self._send_batch, use_reference_model=True)
        predictions = []
        for _, same_shape_pairs in groupby(pairs, lambda pair: pair[0].shape):
            pre_batch, post_batch = map(np.stack, zip(*same_shape_pairs, strict=True))
            predictions += predict_any_size(
                send_batch,
                pre_batch,
                post_batch,
                size_multiple=GRID_PX,
                min_side_px=GRID_PX,
                window_px=REFERENCE_WINDOW_PX,
            )
        return predictions

    def _send_batch(self, pre: Image, post: Image, use_reference_model: bool = False) -> list[Prediction]:
        return list(self._send_request(BatchRequest(pre, post, use_reference_model)))


class ModelSession:
    """Executes the requests for one item synchronously, and retains the encoder output between the two stages."""

    _localization: Localization

    def __init__(self, model: DamageModel, with_features: bool, timer: StageTimer) -> None:
        self.model, self.with_features, self.timer = model, with_features, timer

    def execute_request(self, request: Request) -> Any:
        """Run the model on the calling thread.

        Args:
            request: Forward pass to run. A localization or classification request requires a `TwoStageModel`.

        Returns:
            The response that the request's class documents.
        """
        model = self.model
        if isinstance(request, BatchRequest):
            with get_device_lock(model.card.device):
                if request.use_reference_model:
                    return get_reference_model(model.card.device).predict_raw(request.pre, request.post)
                return model.predict_raw(request.pre, request.post, self.with_features, self.timer)
        assert isinstance(model, TwoStageModel)
        with self.timer("network"):
            if isinstance(request, LocalizationRequest):
                self._localization = model.localize_buildings(request.pre)
                return self._localization.prediction
            prediction = model.classify_damage(self._localization, *request, self.with_features)
        del self._localization
        return prediction


def get_device_lock(device: str) -> AbstractContextManager[Any]:
    """Return the lock that serializes the forward passes of a Dask worker's threads on one GPU.

    Args:
        device: The device name. "cpu" gets a context manager that does not lock.

    Returns:
        A context manager that all threads of this process share for `device`.
    """
    return nullcontext() if device == "cpu" else _device_locks[device]
