"""Damage classes, their colors, and the ground sample distance."""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

type Image = NDArray[np.uint8]  # RGB, (height, width, 3); a batch has an additional leading axis
type Mask = NDArray[np.uint8]  # (height, width)


class Damage(IntEnum):
    """The value of a building pixel in a damage mask. Outside buildings, 0 is the background."""

    NOT_ASSESSED = 0
    NO_DAMAGE = 1
    MINOR_DAMAGE = 2
    MAJOR_DAMAGE = 3
    DESTROYED = 4

    @property
    def label(self) -> str:
        """The class name used in xBD label files."""
        return self.name.lower().replace("_", "-")


DAMAGE_CLASSES = tuple(Damage)[1:]  # DMG-0..3
BUILDING_CLASSES = (*DAMAGE_CLASSES, Damage.NOT_ASSESSED)  # in the order of tables and legends

# Green, orange, purple and dark pink are the colors of Gholami et al. 2022.
CLASS_COLORS = {
    Damage.NOT_ASSESSED: (160, 160, 160),
    Damage.NO_DAMAGE: (40, 200, 70),
    Damage.MINOR_DAMAGE: (255, 160, 0),
    Damage.MAJOR_DAMAGE: (140, 60, 230),
    Damage.DESTROYED: (230, 20, 120),
}

METRES_PER_PIXEL = 0.5
PIXELS_IN_1000_KM2 = 1e9 / METRES_PER_PIXEL**2
