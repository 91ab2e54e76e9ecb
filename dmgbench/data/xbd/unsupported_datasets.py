"""Detection of damage datasets that resemble xBD but do not consist of high-resolution RGB pairs."""

import re
from collections.abc import Iterable
from pathlib import Path

from dmgbench.core.errors import DmgbenchError

_UNSUPPORTED_DATASETS = {
    r".+_building_damage\.tiff?": "BRIGHT, whose post images are radar and whose labels have three classes",
    r".+_(pre|post)_disaster_s[12](_tci)?\.tiff?": "xBD-S12, whose Sentinel images have pixels of 4 m",
    r"\d+_lab\.png": "a drone set such as RescueNet or FloodNet, which has no pre images",
}


def reject_unsupported_datasets(paths: Iterable[Path]) -> None:
    """Reject files whose names identify an unsupported dataset.

    Args:
        paths: Files to check.

    Raises:
        DmgbenchError: If a file is from BRIGHT, xBD-S12 or a drone dataset.
    """
    for path in paths:
        for pattern, description in _UNSUPPORTED_DATASETS.items():
            if re.fullmatch(pattern, path.name, re.IGNORECASE):
                raise DmgbenchError(
                    f"{path} is from {description}. These models need RGB pairs at about 0.5 m/px, with four classes "
                    "of damage. Specify a directory with only such data: xBD, Ida-BD or EBD."
                )
