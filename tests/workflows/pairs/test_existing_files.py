import pytest

from dmgbench import BackupWarning, infer_pair
from dmgbench.data.synthetic.pair_generation import generate_pair
from tests import fakes


def test_untracked_and_edited_files_are_backed_up_and_recorded_files_are_replaced(tmp_path, fast_model):
    pair, output_directory = generate_pair(3, 256), tmp_path / "out"
    image_paths = fakes.save_image(tmp_path / "a.png", pair.pre), fakes.save_image(tmp_path / "b.png", pair.post)
    output_directory.mkdir()
    for file_name in (
        "a_buildings.geojson",
        "a_damage.png",
    ):  # the first exists before any run, and the second is an edit
        (output_directory / file_name).write_text(f"my {file_name}")
        with pytest.warns(BackupWarning, match=file_name):
            infer_pair(fast_model, *image_paths, output_directory)

    infer_pair(fast_model, *image_paths, output_directory, pixel_size=0.6, overwrite=True)

    assert {path.name: path.read_text() for path in output_directory.glob("*-edited-*")} == {
        "a_buildings-edited-1.geojson": "my a_buildings.geojson",
        "a_damage-edited-1.png": "my a_damage.png",
    }
