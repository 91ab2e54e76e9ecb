"""Deferred reading of a post image, for models that localize buildings first."""

from collections.abc import Callable
from typing import NamedTuple

from dmgbench.core.damage_classes import Image, Mask
from dmgbench.core.prediction import Prediction


class LazyPostImage(NamedTuple):
    """A post image that is read only if the first-stage output requires it.

    Attributes:
        read: Reads the image.
        select_pixels: Maps the first-stage prediction to a mask of the pixels to classify, or to None to skip the read.
    """

    read: Callable[[], Image]
    select_pixels: Callable[[Prediction], Mask | None]
