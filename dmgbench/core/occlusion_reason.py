"""The values of an occlusion mask."""

from enum import IntEnum

from dmgbench.core.identity import IdentityText


class OcclusionReason(IntEnum):
    """The reason that a pixel is occluded. In an occlusion mask, 0 means that the pixel is visible."""

    NO_DATA = 1
    CLOUD = 2
    OUTSIDE = 3  # outside the overlap of the pre and post scenes
    SHADOW = 4  # cloud shadow
    LOW_CONTRAST = 5  # night, smoke, haze or a constant fill
    DOUBTFUL_PAIR = 6  # a pair in a directory that failed validation, and would be rejected as a single input
    SAME_PIXELS = 7  # a region of the post image that is a copy of the pre image
    GREY = 8  # a radar or panchromatic region
    # Regions of a scene that fail validation. Their labels equal the kinds of the findings for a whole pair.
    SWAPPED = 9
    NO_MATCH = 10
    FALSE_COLOUR = 11
    TOO_COARSE = 12

    @property
    def identity(self) -> IdentityText:
        stored_names = {
            1: "NO_DATA",
            2: "CLOUD",
            3: "OUTSIDE",
            4: "SHADOW",
            5: "LOW_CONTRAST",
            6: "DOUBTFUL_PAIR",
            7: "SAME_PIXELS",
            8: "GREY",
        }
        return IdentityText(f"<Hidden.{stored_names.get(self.value, self.name)}: {self.value}>")

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", "-")
