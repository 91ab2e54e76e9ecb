import numpy as np
import pytest

from dmgbench import DmgbenchError, infer_folder, load_model
from dmgbench.data.synthetic.pair_generation import generate_pair
from tests.fakes import save_image

MEADOW_PAIR = np.random.default_rng(0).integers((50, 80, 40), (90, 120, 80), (2, 256, 256, 3), np.uint8)


def save_pairs(directory, image_pairs_by_event):
    for event, images in image_pairs_by_event.items():
        for phase, image in zip(("pre", "post"), images, strict=True):
            save_image(directory / f"{event}_1_{phase}_disaster.png", image)
    return directory


def test_skipping_regions_without_buildings_does_not_change_results(tmp_path):
    town_pair = generate_pair(3, 256)
    image_pairs_by_event = {
        "town": (town_pair.pre, town_pair.post),
        "meadow": MEADOW_PAIR,
        "grey": (MEADOW_PAIR[0], MEADOW_PAIR[1, ..., :1].repeat(3, 2)),
    }
    data_directory = save_pairs(tmp_path / "data", image_pairs_by_event)

    skipping_result = infer_folder(load_model(precision="int8"), data_directory, tmp_path / "skipped")
    full_result = infer_folder(load_model(precision="int8", skip=False), data_directory, tmp_path / "full")

    assert skipping_result.pairs == full_result.pairs
    assert [bool(pair.doubts) for pair in skipping_result.pairs] == [True, False, False]
    mask_contents = [
        [path.read_bytes() for path in sorted(tmp_path.glob(f"{directory_name}/*.png"))]
        for directory_name in ("skipped", "full")
    ]
    assert mask_contents[0] == mask_contents[1] != []


def test_corrupt_post_image_is_reported_on_tile_without_buildings(tmp_path):
    post_path = save_pairs(tmp_path / "data", {"meadow": MEADOW_PAIR}) / "meadow_1_post_disaster.png"
    content = post_path.read_bytes()
    post_path.write_bytes(content[:5000] + bytes(100) + content[5100:])

    with pytest.raises(DmgbenchError, match=r"meadow_1_post_disaster\.png is truncated or damaged"):
        infer_folder(load_model(precision="int8"), tmp_path / "data", tmp_path / "out")
