"""Test data writers, and a fake model whose output can be computed by hand."""

import json

import numpy as np
import PIL.Image

from dmgbench.core.model_metadata import ModelCard
from dmgbench.core.prediction import Prediction
from dmgbench.models.damage_model import DamageModel

SUBTYPE_NAMES = ["un-classified", "no-damage", "minor-damage", "major-damage", "destroyed"]


class ChannelModel(DamageModel):
    """Predicts a building where the pre image's red channel is 200, with the post image's green channel as damage."""

    card = ModelCard(name="channel-model", weights_sha256="0")

    def prepare(self, pre, post):
        return pre, post

    def forward(self, inputs):
        return inputs

    def decide(self, scores):
        building_masks = (scores[0][..., 0] == 200).astype(np.uint8)
        return [
            Prediction(mask, mask * post[..., 1].clip(0, 4))
            for mask, post in zip(building_masks, scores[1], strict=True)
        ]


def make_encoded_pair(damage_mask):
    """Return the pre and post images for which `ChannelModel` predicts `damage_mask`."""
    pre, post = np.full((2, *damage_mask.shape, 3), 90, np.uint8)
    pre[damage_mask > 0, 0] = 200
    post[..., 1] = damage_mask
    return pre, post


def predict_uniform_pair(item, predictor):
    """Process an item `(side_px, damage_class)`. With `ChannelModel`, the result equals the item."""
    side_px, damage_class = item
    with predictor.timer("decode"):
        pair = make_encoded_pair(np.full((side_px, side_px), damage_class, np.uint8))
    damage_mask = predictor.predict(*pair).damage
    return len(damage_mask), int(damage_mask[0, 0])


def make_four_class_mask():
    """Return a 32 x 32 px damage mask with one 4 x 4 px building of each class."""
    damage_mask = np.zeros((32, 32), np.uint8)
    for damage_class in range(1, 5):
        damage_mask[4:8, 6 * damage_class : 6 * damage_class + 4] = damage_class
    return damage_mask


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    PIL.Image.fromarray(np.asarray(pixels)).save(path, **options)
    return path


def save_label(path, boxes, side_px=32):
    """Write an xBD label file. Each of `boxes` is `(left, top, right, bottom, subtype)`."""
    features = [
        {
            "properties": {"subtype": subtype},
            "wkt": f"POLYGON (({left} {top}, {right} {top}, {right} {bottom}, {left} {bottom}, {left} {top}))",
        }
        for left, top, right, bottom, subtype in boxes
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"features": {"xy": features}, "metadata": {"width": side_px, "height": side_px}}))
    return path


def save_tile(data_directory, tile_name, label_directory_name="labels", suffix=".png"):
    """Write `make_four_class_mask` as an xBD tile.

    The labels are JSON files if `label_directory_name` is "labels", and otherwise target PNGs.
    """
    damage_mask = make_four_class_mask()
    for phase, image in zip(("pre", "post"), make_encoded_pair(damage_mask), strict=True):
        stem = f"{tile_name}_{phase}_disaster"
        save_image(data_directory / "images" / f"{stem}{suffix}", image)
        if label_directory_name == "labels":
            save_label(
                data_directory / label_directory_name / f"{stem}.json",
                [
                    (6 * damage_class, 4, 6 * damage_class + 3, 7, SUBTYPE_NAMES[damage_class])
                    for damage_class in range(1, 5)
                ],
            )
        elif label_directory_name:
            save_image(
                data_directory / label_directory_name / f"{stem}_target.png",
                damage_mask if phase == "post" else damage_mask.clip(0, 1),
            )
