"""Convert published probability maps of xView2's first place on Ida-BD to masks, for the leaderboard's suite.

    python -m benchmarks.leaderboard.first_place_masks MAPS IDA

MAPS is a copy of github.com/asmaemou/xview2_1st_place_solution at commit f3f7dc0. That third party stored the maps of
each ensemble member, apparently from the released weights. Three of its 16 directories hold invalid maps and are
omitted. The other 13 are averaged and passed through the solution's own post-processing.
"""

import argparse
from pathlib import Path

import cv2
import numpy as np
from dmgbench.solutions.first.model import postprocess_pair

from dmgbench.data.xbd.tiles import find_tiles
from dmgbench.workflows.evaluation.saved_predictions import write_masks

OUTPUT_DIRECTORY = Path(__file__).with_name("first-place-masks")
LOCALIZATION_DIRECTORIES = ["pred34_loc", "pred154_loc"]
DAMAGE_DIRECTORIES = [
    *(f"{family}_{seed}_tuned" for family in ("res34cls2", "res50cls_cce", "se154cls") for seed in range(3)),
    *(f"dpn92cls_cce_{seed}_tuned" for seed in (1, 2)),
]


def read_mean_map(maps_directory: Path, member_directories: list[str], file_name: str) -> np.ndarray:
    """Return the mean probabilities of the ensemble members, with channels in the order in which OpenCV wrote them."""
    member_maps = [
        cv2.imdecode(np.fromfile(maps_directory / directory_name / file_name, np.uint8), cv2.IMREAD_UNCHANGED)
        for directory_name in member_directories
    ]
    return np.mean(member_maps, 0) / 255


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("maps_directory", type=Path, metavar="MAPS")
    parser.add_argument("data_directory", type=Path, metavar="IDA")
    arguments = parser.parse_args()
    for tile in find_tiles(arguments.data_directory):
        part_1_name, part_2_name = (f"{tile.name}_pre_disaster_part{part}.png" for part in (1, 2))
        building_probabilities = read_mean_map(arguments.maps_directory, LOCALIZATION_DIRECTORIES, part_1_name)
        # Part 1 has channels 0 to 2, and part 2 has channels 2 to 4. Channels 1 to 4 are the damage classes.
        damage_probabilities = np.dstack(
            [
                read_mean_map(arguments.maps_directory, DAMAGE_DIRECTORIES, name)[..., 1:]
                for name in (part_1_name, part_2_name)
            ]
        )
        prediction = postprocess_pair(building_probabilities, damage_probabilities.transpose(2, 0, 1))
        write_masks(OUTPUT_DIRECTORY, tile.name, (prediction.buildings, prediction.damage))
    print(f"Wrote the masks to {OUTPUT_DIRECTORY}.")


if __name__ == "__main__":
    main()
