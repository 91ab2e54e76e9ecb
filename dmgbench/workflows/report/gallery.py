"""Gallery images for reports, rendered from the dataset and the scored masks without running a model."""

from pathlib import Path

from dmgbench.core.errors import DmgbenchError
from dmgbench.data.xbd.file_names import normalize_tile_name
from dmgbench.data.xbd.tiles import IMAGE_ROLES, Tile, index_directory, load_images
from dmgbench.metrics.counts import compute_tile_counts
from dmgbench.report.benchmark.gallery import (
    Gallery,
    GalleryExample,
    decode_gallery_masks,
    render_example,
    select_best_and_worst_tiles,
)
from dmgbench.report.benchmark.leaderboard import LeaderboardEntry, get_ground_truth_key
from dmgbench.results.evaluation import ModelScores, TileCounts
from dmgbench.workflows.evaluation.scoring import read_saved_masks, read_tile_ground_truth


def build_gallery(leaderboard_entry: LeaderboardEntry) -> Gallery:
    """Render the best and worst tiles of a scored model.

    Args:
        leaderboard_entry: The model's scores and the result that contains them.

    Returns:
        The gallery. If its files are unavailable or have changed, it has no examples and records the reason.
    """
    try:
        return Gallery(
            leaderboard_entry.name, _build_examples(leaderboard_entry.scores, Path(leaderboard_entry.result.data))
        )
    except (DmgbenchError, OSError) as error:
        return Gallery(leaderboard_entry.name, error=str(error))


def _build_examples(model_scores: ModelScores, data_directory: Path) -> list[GalleryExample]:
    ranked_tiles = select_best_and_worst_tiles(model_scores.tile_counts)
    if not ranked_tiles:
        raise DmgbenchError("No scored tile contains a building with a ground-truth damage class.")
    indexed_tiles = index_directory(data_directory) if data_directory.is_dir() else {}
    image_tiles_by_key = {key: tile for key, tile in indexed_tiles.items() if IMAGE_ROLES & tile.files.keys()}
    if any(normalize_tile_name(tile_counts.name) not in image_tiles_by_key for _, tile_counts in ranked_tiles):
        raise DmgbenchError(
            f"The images were not found in {data_directory}. Run `dmgbench report` on a machine that has them."
        )
    if model_scores.predictions and not Path(model_scores.predictions).is_dir():
        raise DmgbenchError(
            f"The predictions were not found in {model_scores.predictions}. "
            "Run `dmgbench report` on a machine that has them."
        )
    prediction_tiles = index_directory(Path(model_scores.predictions)) if model_scores.predictions else {}
    return [
        _build_example(
            rank_label,
            tile_counts,
            image_tiles_by_key[normalize_tile_name(tile_counts.name)],
            model_scores,
            prediction_tiles,
        )
        for rank_label, tile_counts in ranked_tiles
    ]


def _build_example(
    rank_label: str, tile_counts: TileCounts, tile: Tile, model_scores: ModelScores, prediction_tiles: dict[str, Tile]
) -> GalleryExample:
    pre, post = load_images(tile)
    ground_truth = read_tile_ground_truth(tile, pre)
    true_masks = ground_truth.buildings, ground_truth.damage
    if model_scores.predictions:
        predicted_masks = read_saved_masks(
            tile, prediction_tiles.get(normalize_tile_name(tile.name)), Path(model_scores.predictions)
        )
        is_unchanged = (
            predicted_masks[0].shape == ground_truth.damage.shape
            and compute_tile_counts(tile_counts.name, ground_truth, *predicted_masks) == tile_counts
        )
    else:
        predicted_masks = decode_gallery_masks(model_scores.gallery_masks.get(tile_counts.name))
        is_unchanged = get_ground_truth_key(
            compute_tile_counts(tile_counts.name, ground_truth, *true_masks)
        ) == get_ground_truth_key(tile_counts)
    if not is_unchanged:
        raise DmgbenchError(f"The files of {tile.name} have changed since they were scored. Run `dmgbench eval` again.")
    return render_example(rank_label, tile_counts, pre, post, true_masks, predicted_masks)
