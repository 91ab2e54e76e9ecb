"""Selection of the red, green and blue bands of a raster."""

import re

from rasterio.enums import ColorInterp
from rasterio.io import DatasetReader

from dmgbench.core.errors import DmgbenchError
from dmgbench.data.urls import Location

type Bands = tuple[int, ...]  # 1-based indices of red, green and blue
RGB = ("red", "green", "blue")


class BandSelectionError(DmgbenchError):
    """The raster has no RGB bands, or its metadata does not identify them."""


def parse_bands(option_value: str | None) -> tuple[Bands | None, Bands | None]:
    """Parse the value of `--bands`.

    Args:
        option_value: `3,2,1` for both scenes, or `5,3,2/1,2,3` for pre and post, either of which may be empty.

    Returns:
        The pre and post bands; None where unspecified.

    Raises:
        DmgbenchError: If `option_value` is not one or two sets of three integers.
    """
    if option_value is None:
        return None, None
    scene_bands = [re.findall(r"[^,\s]+", band_numbers) for band_numbers in option_value.split("/")]
    all_band_numbers = [band_number for band_numbers in scene_bands for band_number in band_numbers]
    if (
        len(scene_bands) > 2
        or any(len(band_numbers) not in (0, 3) for band_numbers in scene_bands)
        or not all(map(str.isdecimal, all_band_numbers))
    ):
        raise DmgbenchError(
            f"Cannot read --bands {option_value}. Specify the red, green and blue band numbers, as in 3,2,1, "
            "or one set for each scene, as in 5,3,2/1,2,3."
        )
    band_selections = [tuple(map(int, band_numbers)) or None for band_numbers in scene_bands]
    return band_selections[0], band_selections[-1]


def select_bands(dataset: DatasetReader, location: Location, requested_bands: Bands | None = None) -> Bands:
    """Select the RGB bands from the request, the band descriptions or the color interpretation.

    Args:
        dataset: Raster that is open for reading.
        location: Its path or URL, for error messages.
        requested_bands: Bands specified by the user, if any.

    Returns:
        The 1-based indices of red, green and blue.

    Raises:
        BandSelectionError: If a requested band does not exist, or the RGB bands are missing or ambiguous.
    """
    if requested_bands:
        if not all(1 <= band <= dataset.count for band in requested_bands):
            band_list = ",".join(map(str, requested_bands))
            raise BandSelectionError(
                f"{location} has bands 1 to {dataset.count}, so --bands {band_list} cannot be read."
            )
        return requested_bands
    # Descriptions take precedence: by default, GDAL tags the first three bands of any 8-bit file as RGB.
    descriptions = [(name or "").strip().lower() for name in dataset.descriptions]
    for band_names in (descriptions, [color_interpretation.name for color_interpretation in dataset.colorinterp]):
        if all(band_names.count(color) == 1 for color in RGB):
            return tuple(band_names.index(color) + 1 for color in RGB)
    image_bands = tuple(
        band
        for band, color_interpretation in enumerate(dataset.colorinterp, 1)
        if color_interpretation != ColorInterp.alpha
    )
    if len(image_bands) == 3:
        return image_bands
    if len(image_bands) < 3:
        raise BandSelectionError(
            f"{location} has {len(image_bands)} band(s) of imagery, and the models need red, green and blue. "
            "Use the color (pan-sharpened) product."
        )
    raise BandSelectionError(
        f"{location} has {len(image_bands)} bands and no metadata that identifies red, green and blue, so the order is "
        "ambiguous. Save it as RGB or, for a scene, specify --bands: 1,2,3 for RGB-NIR, 3,2,1 for BGR-NIR, "
        "5,3,2 for 8-band WorldView."
    )
