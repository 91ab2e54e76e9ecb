"""Executor integration tests with the built-in models, on each device."""

from functools import partial

import numpy as np
import pytest
from msgspec.structs import replace

from dmgbench import evaluate, infer_folder, load_model
from dmgbench.core.lazy_post_image import LazyPostImage
from dmgbench.data.synthetic.pair_generation import generate_pair
from dmgbench.engine.executor import ExecutionOptions, open_executor
from dmgbench.models.predictor import Predictor

requires_gpu = partial(pytest.param, marks=pytest.mark.gpu)


def predict_pair(pair, predictor):
    pre, post = pair
    prediction, _ = predictor.predict_lazily(
        pre, LazyPostImage(lambda: post, lambda localization: localization.buildings)
    )
    return prediction, *predictor.predict_with_reference_model([(pre, post), (pre[:100], post[:100])])


def assert_predictions_agree(actual, expected):
    """Assert approximate equality, with a tolerance for rounding differences between batch sizes or precisions."""
    assert (actual.damage != expected.damage).mean() < 0.005
    assert (actual.buildings != expected.buildings).mean() < 0.005
    for actual_map, expected_map in zip(
        *(prediction.features.maps if prediction.features else () for prediction in (actual, expected)), strict=True
    ):
        actual_values, expected_values = (np.float32(feature_map.values) for feature_map in (actual_map, expected_map))
        assert np.linalg.norm(actual_values - expected_values) <= 0.02 * np.linalg.norm(expected_values)


@pytest.mark.parametrize(
    ("model_name", "device", "precision", "worker_count"),
    [
        ("slim", "cpu", "int8", 1),
        ("slim", "cpu", "fp32", 1),
        ("slim", "simulated GPU", "fp16", 1),
        requires_gpu("slim", "cuda", "auto", 0),
        requires_gpu("slim", "cuda:all", "auto", 3),
        requires_gpu("fast", "cuda", "bf16", 2),
        requires_gpu("siamese-unet", "cuda", "auto", 2),
    ],
)
def test_batched_predictions_match_direct_predictions(model_name, device, precision, worker_count):
    is_real_gpu = device.startswith("cuda")
    model = load_model(model_name, device=device if is_real_gpu else "cpu", precision=precision)
    if device == "simulated GPU":  # selects padded batches, and `decide` on other threads
        model.card, model.default_batch_size = replace(model.card, device="cuda:99"), 4
    sides_px = [1700, 200, *[512] * 6] if is_real_gpu else [200, 200, 160]  # 1700 px extends the shared memory
    pairs = [(pair.pre, pair.post) for pair in map(generate_pair, range(3, 20), sides_px)]
    expected_results = [predict_pair(pair, Predictor.from_model(model, with_features=True)) for pair in pairs]
    repeat_count = 5 if is_real_gpu else 1  # reuses the shared memory while other transfers are in progress

    with open_executor(model, ExecutionOptions(worker_count, batch_size=4)) as executor:
        actual_results = list(executor.run(predict_pair, pairs * repeat_count, with_features=True))

    assert expected_results[0][0].damage.any()
    for actual_predictions, expected_predictions in zip(actual_results, expected_results * repeat_count, strict=True):
        for actual_prediction, expected_prediction in zip(actual_predictions, expected_predictions, strict=True):
            assert_predictions_agree(actual_prediction, expected_prediction)


@pytest.mark.parametrize("device", ["cpu", requires_gpu("cuda")])
def test_workflows_give_identical_results_on_threads_and_processes(device, sample_directory, tmp_path):
    model = load_model("slim", device=device, precision="int8" if device == "cpu" else "auto")
    summaries, mask_contents, tile_counts = [], [], []
    for worker_count in (0, 2):
        summaries.append(
            infer_folder(model, sample_directory, tmp_path / str(worker_count), workers=worker_count).pairs
        )
        mask_contents.append([path.read_bytes() for path in sorted((tmp_path / str(worker_count)).glob("*.png"))])
        tile_counts.append(evaluate(model, sample_directory, workers=worker_count).results[0].tile_counts)

    assert (summaries[0], mask_contents[0], tile_counts[0]) == (summaries[1], mask_contents[1], tile_counts[1])
    assert len(mask_contents[0]) == 12
