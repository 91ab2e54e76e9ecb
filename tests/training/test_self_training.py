import numpy as np
import pytest
import torch
from torch import nn

from dmgbench.core.progress import ignore_progress
from dmgbench.data.loveda.tiles import find_land_tiles
from dmgbench.data.synthetic.land_sample import write_land_sample
from dmgbench.models.land_cover import predict_land_cover
from dmgbench.results.fairness import LandSettings
from dmgbench.training.land_cover import LandCoverObjective, build_adaptation_plan, train_land_cover
from dmgbench.training.processes import initialize_processes
from dmgbench.training.self_training import sample_aligned_crops, split_steps
from dmgbench.workflows.fairness.scoring import GroupedTiles, score_land_cover


class PixelClassifier(nn.Sequential):
    """A per-pixel network without batch norm, so that the target domain affects it only through pseudo-labels."""

    def __init__(self):
        super().__init__(nn.Conv2d(3, 64, 1), nn.ReLU(), nn.Conv2d(64, 64, 1), nn.ReLU(), nn.Conv2d(64, 7, 1))

    def forward(self, images):
        return super().forward(8 * images - 4)


@pytest.fixture(scope="module")
def tiles_by_area(tmp_path_factory):
    directory = tmp_path_factory.mktemp("land")
    write_land_sample(directory, tile_count=48, size_px=32)
    return [[tile for tile in find_land_tiles(directory) if tile.area == area] for area in ("rural", "urban")]


def train_rural_to_urban(tiles_by_area, method_name, step_count, state_directory, progress=ignore_progress):
    rural_tiles, urban_tiles = tiles_by_area
    torch.manual_seed(0)
    settings = LandSettings(steps=step_count, crop=16, batch=4)
    objective = LandCoverObjective(
        PixelClassifier(),
        rural_tiles,
        [tile.image for tile in urban_tiles],
        settings,
        initialize_processes("cpu", "fp32"),
    )
    train_land_cover(objective, build_adaptation_plan(method_name, "urban"), state_directory, "", progress)
    return objective


def test_self_training_improves_mean_iou_on_hazy_target_domain(tiles_by_area, tmp_path):
    def measure_mean_iou(method_name):
        objective = train_rural_to_urban(tiles_by_area, method_name, 750, tmp_path)
        urban_tiles = GroupedTiles(tmp_path, dict.fromkeys(tiles_by_area[1], "urban"))
        return score_land_cover(
            lambda image: predict_land_cover(objective.network, image, objective.processes.runtime),
            "",
            urban_tiles,
            ignore_progress,
        ).union.mean_iou

    assert min(measure_mean_iou("cbst"), measure_mean_iou("iast")) > measure_mean_iou("none") + 0.05


def test_resumed_self_training_reproduces_weights(tiles_by_area, tmp_path):
    def interrupt_last_round(title, completed_count, total_count):
        if title.endswith("round 3 of 3") and completed_count == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_rural_to_urban(tiles_by_area, "cbst", 105, tmp_path / "interrupted", interrupt_last_round)
    task_titles = []
    resumed_objective = train_rural_to_urban(
        tiles_by_area, "cbst", 105, tmp_path / "interrupted", lambda title, *_: task_titles.append(title)
    )
    uninterrupted_objective = train_rural_to_urban(tiles_by_area, "cbst", 105, tmp_path / "uninterrupted")

    torch.testing.assert_close(
        resumed_objective.network.state_dict(), uninterrupted_objective.network.state_dict(), rtol=0, atol=0
    )
    assert not any("round 1 of 3" in task for task in task_titles)
    assert [path.name for path in (tmp_path / "interrupted" / "cbst").iterdir()] == ["round-3"]


def test_split_steps_returns_equal_non_empty_rounds():
    assert split_steps(range(4000, 15000), 11) == [range(start, start + 1000) for start in range(4000, 15000, 1000)]
    assert split_steps(range(2), 5) == [range(1), range(1, 2)]
    assert split_steps(range(0), 1) == []


def test_image_and_mask_crops_stay_aligned():
    mask = np.arange(35).reshape(5, 7)
    for seed in range(16):
        image, labels = sample_aligned_crops([np.dstack([mask] * 3), mask], 4, np.random.default_rng(seed))
        assert labels.shape == (4, 4) and (image == labels[..., None]).all()
