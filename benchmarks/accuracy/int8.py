"""Compare the scores of int8 and fp32, and measure the fraction of buildings whose damage class changes.

python -m benchmarks.accuracy.int8 XBD[:EVENT]...
"""

import sys
from pathlib import Path

from dmgbench import load_model
from dmgbench.data.xbd.ground_truth import read_ground_truth
from dmgbench.data.xbd.tiles import Tile, find_pairs, load_images
from dmgbench.metrics.counts import compute_tile_counts
from dmgbench.metrics.scores import SCORED_CLASS_NAMES, score_tiles
from dmgbench.workflows.weights.quantise import count_class_changes

PRECISIONS = ("fp32", "int8")


def compare_precisions(model_name: str, dataset_title: str, tiles: list[Tile]) -> None:
    models = [load_model(model_name, device="cpu", precision=precision) for precision in PRECISIONS]
    counts_by_tile = []

    def predict_tile(tile: Tile) -> list:
        (pre_image, post_image), ground_truth = load_images(tile), read_ground_truth(tile)
        predictions = [model.predict(pre_image[None], post_image[None])[0] for model in models]
        counts_by_tile.append(
            [
                compute_tile_counts(tile.name, ground_truth, prediction.buildings, prediction.damage)
                for prediction in predictions
            ]
        )
        return predictions

    class_changes = count_class_changes(map(predict_tile, tiles))
    for precision, precision_counts in zip(PRECISIONS, zip(*counts_by_tile, strict=True), strict=True):
        scores = score_tiles(precision_counts)
        metric_values = [*(getattr(scores, metric) for metric in SCORED_CLASS_NAMES), scores.ranking_score]
        print(
            f"| `{model_name}` | {dataset_title} | {precision} |",
            " | ".join(f"{metric:.4f}" for metric in metric_values),
            "|",
        )
    print(f"int8 changes {class_changes}", flush=True)


if __name__ == "__main__":
    print("| Model | Tiles | Precision |", " | ".join(SCORED_CLASS_NAMES), "| score |")
    for argument in sys.argv[1:] or sys.exit(__doc__):
        directory, *events = argument.split(":")
        for model_name in ("fast", "slim"):
            compare_precisions(model_name, argument, find_pairs(Path(directory), events))
