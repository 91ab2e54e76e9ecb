"""Time the stages of a scene run with a precomputed prediction, and print the measurements as JSON.

    python -P benchmarks/scenes/replayed_scene.py PRE POST

The interpreter of commit 33dc543 can run this file too, so it imports nothing else from `benchmarks`.
"""

import json
import os
import sys
import tempfile
import time
from contextlib import suppress

import numpy as np
import rasterio
from msgspec.structs import replace

import dmgbench

WINDOW_PX = 1664


class PrecomputedWindowModel(dmgbench.DamageModel):
    """GPU model stub that returns one cached prediction of `fast`, with its features, for every window."""

    window = WINDOW_PX

    def __init__(self, images) -> None:
        model = dmgbench.load_model("fast", device="cpu", precision="int8")
        self.card = replace(model.card, device="cuda:0")
        pre_batch, post_batch = (image[None, :WINDOW_PX, :WINDOW_PX] for image in images)
        if hasattr(model, "predict_raw"):
            [self.prediction] = model.predict_raw(pre_batch, post_batch, with_features=True)
        else:
            model.keeps_features = True
            [self.prediction] = model.decide(model.forward(model.prepare(pre_batch, post_batch)))

    def prepare(self, pre, post):
        return len(pre)

    def forward(self, inputs):
        return inputs

    def decide(self, scores):
        return [self.prediction] * scores


class EmptyModel(PrecomputedWindowModel):
    """Stub of the reference model on a GPU that detects no buildings."""

    def __init__(self) -> None:
        self.card = dmgbench.ModelCard(name="empty", device="cuda:0")

    def prepare(self, pre, post):
        return pre.shape[:3]

    def decide(self, scores):
        return [dmgbench.Prediction(mask, mask) for mask in np.zeros(scores, np.uint8)]


def replace_reference_model() -> None:
    with suppress(ImportError):
        from dmgbench.models import reference_model

        reference_model._load_reference_model = lambda device: EmptyModel()


def read_first_window(scene_path: str) -> np.ndarray:
    with rasterio.open(scene_path) as dataset:
        return np.ascontiguousarray(dataset.read(window=((0, WINDOW_PX), (0, WINDOW_PX))).transpose(1, 2, 0))


def main(pre_path: str, post_path: str) -> None:
    model, timestamps_by_stage = PrecomputedWindowModel(map(read_first_window, (pre_path, post_path))), {}
    replace_reference_model()

    def record_timestamp(stage_name: str) -> None:
        timestamps_by_stage[stage_name] = time.perf_counter(), time.process_time()

    def record_progress(task: str, completed_count: int, total_count: int) -> None:
        record_timestamp("windows" if completed_count else "opening")

    with tempfile.TemporaryDirectory() as output_directory:
        record_timestamp("start")
        start_cpu_seconds = sum(os.times()[:4])
        result = dmgbench.assess_scene(model, pre_path, post_path, output_directory, progress=record_progress)
        record_timestamp("outputs")
    seconds_by_stage = dict(
        zip(list(timestamps_by_stage)[1:], np.diff(list(timestamps_by_stage.values()), axis=0).tolist(), strict=True)
    )
    measurements = {
        "stages": seconds_by_stage,  # wall seconds, and CPU seconds of the main process
        "total_cpu_seconds": sum(os.times()[:4]) - start_cpu_seconds,
        "building_count": sum(result.totals.classes.values()),
    }
    print(json.dumps(measurements))


if __name__ == "__main__":
    main(*sys.argv[1:])
