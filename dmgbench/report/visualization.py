"""Color visualizations of predictions. Raw masks with values 0 to 4 appear black in an image viewer."""

from collections.abc import Mapping

import cv2
import numpy as np
import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont

from dmgbench.core.damage_classes import BUILDING_CLASSES, CLASS_COLORS, Damage, Image, Mask
from dmgbench.core.morphology import create_square_kernel, resample_mask

PANEL_SIZE_RANGE_PX = (640, 1536)  # minimum and maximum length of a panel's longer side
TEXT_BAND_HEIGHT_PX = 44
_PALETTE = np.array([CLASS_COLORS[damage] for damage in Damage], np.uint8)


def draw_building_overlay(image: Image, building_mask: Mask, damage_mask: Mask) -> Image:
    """Draw each building's boundary and a light fill in the color of its damage class.

    Args:
        image: RGB background image. It is not modified.
        building_mask: Binary building mask of the same size.
        damage_mask: Damage class of each pixel.

    Returns:
        A copy of `image` with the overlay.
    """
    class_map = building_mask * (1 + damage_mask)
    boundary_map = cv2.morphologyEx(class_map, cv2.MORPH_GRADIENT, create_square_kernel(5))
    is_building = building_mask > 0
    opacity = np.where(boundary_map[is_building] > 0, 1.0, 0.15)[:, None]
    overlay = image.copy()
    overlay[is_building] = opacity * _PALETTE[damage_mask[is_building]] + (1 - opacity) * image[is_building]
    return overlay


def render_overview(
    pre_image: Image,
    post_image: Image,
    building_mask: Mask,
    damage_mask: Mask,
    counts_by_class: Mapping[Damage, int],
    model_name: str,
) -> Image:
    """Render the pre image, the post image and the damage overlay side by side, above a legend.

    Args:
        pre_image: Pre-disaster RGB image.
        post_image: Post-disaster RGB image.
        building_mask: Binary building mask.
        damage_mask: Damage class of each pixel.
        counts_by_class: Building count per damage class, for the legend.
        model_name: Name shown in the title of the overlay panel.

    Returns:
        The composite RGB image.
    """
    scale = float(np.clip(max(damage_mask.shape), *PANEL_SIZE_RANGE_PX)) / max(damage_mask.shape)
    height, width = (max(1, round(side_px * scale)) for side_px in damage_mask.shape)
    pre_panel, post_panel = (
        cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA) for image in (pre_image, post_image)
    )
    masks = [resample_mask(mask, (height, width)) for mask in (building_mask, damage_mask)]
    panels_by_title = {
        "Before": pre_panel,
        "After": post_panel,
        f"Damage, by {model_name}": draw_building_overlay(post_panel, *masks),  # type: ignore[arg-type]
    }

    panel_stride = max(width, PANEL_SIZE_RANGE_PX[0]) + 8
    canvas = PIL.Image.new("RGB", (3 * panel_stride - 8, height + 2 * TEXT_BAND_HEIGHT_PX), "white")
    image_draw, font = PIL.ImageDraw.Draw(canvas), PIL.ImageFont.load_default(26)
    for index, (title, panel) in enumerate(panels_by_title.items()):
        canvas.paste(PIL.Image.fromarray(panel), (index * panel_stride, TEXT_BAND_HEIGHT_PX))
        image_draw.text((index * panel_stride + 8, TEXT_BAND_HEIGHT_PX / 2), title, "black", font, anchor="lm")
    legend_x, legend_y = 8.0, height + 1.5 * TEXT_BAND_HEIGHT_PX
    for damage_class in BUILDING_CLASSES:
        text = f"{damage_class.label.replace('-', ' ')}: {counts_by_class[damage_class]:,}"
        image_draw.rectangle((legend_x, legend_y - 12, legend_x + 24, legend_y + 12), CLASS_COLORS[damage_class])
        image_draw.text((legend_x + 34, legend_y), text, "black", font, anchor="lm")
        legend_x += 80 + image_draw.textlength(text, font)
    return np.asarray(canvas)
