import numpy as np
import pytest

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.events import get_hazard, parse_event_name
from dmgbench.data.xbd.tiles import find_tiles
from tests.fakes import save_image, save_tile


@pytest.mark.parametrize(
    ("tile_name", "expected_event", "expected_hazard"),
    [
        ("AOI1-tile_1-3", "hurricane-ida", "wind"),
        ("aoi3-tile-12_4", "hurricane-ida", "wind"),  # the form parsed from xView2 scorer file names
        ("EARTHQUAKE-TURKEY_003679", "earthquake-turkey", "earthquake"),
        ("PAKISTAN-FLOODING_000001", "pakistan-flooding", "flood"),
        ("socal-fire_00000001", "socal-fire", "fire"),
        ("my-town_1", "my-town", "unknown"),
    ],
)
def test_tile_name_determines_event_and_hazard(tile_name, expected_event, expected_hazard):
    assert (parse_event_name(tile_name), get_hazard(expected_event)) == (expected_event, expected_hazard)


@pytest.mark.parametrize(
    ("relative_path", "expected_message"),
    [
        ("target/haiti-earthquake_00000001_building_damage.tif", "BRIGHT, whose post images are radar"),
        ("s2/socal-fire_00000001_pre_disaster_s2.tif", "xBD-S12.*4 m"),
        ("train-label-img/10778_lab.png", "drone set.*no pre images"),
    ],
)
def test_unsupported_dataset_error_names_dataset(tmp_path, relative_path, expected_message):
    save_image(tmp_path / relative_path, np.zeros((8, 8), np.uint8))
    if "BRIGHT" in expected_message:  # BRIGHT images use the xBD file naming scheme.
        save_tile(tmp_path, "haiti-earthquake_00000001", label_directory_name=None, suffix=".tif")
    with pytest.raises(DmgbenchError, match=expected_message):
        find_tiles(tmp_path)
