"""Training of a damage model on a directory of labelled tiles."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.progress import Progress, ignore_progress
from dmgbench.data.xbd.splits import Partition, Split, find_split, is_labeled, partition_tiles, select_test_tiles
from dmgbench.data.xbd.tiles import Tile, find_pairs, resolve_events
from dmgbench.training.config import DEFAULT_STEP_COUNT, TrainingConfig
from dmgbench.training.processes import initialize_processes
from dmgbench.training.tile_store import TileStore
from dmgbench.training.trainer import Trainer, TrainingResult
from dmgbench.training.training_directory import open_training_directory

OFFICIAL_TEST_SPLITS = ("test", "hold")
CACHE_DIRECTORY_NAME = "decoded-tiles"


@dataclass(frozen=True)
class TrainResult:
    """The result of `train`.

    Attributes:
        trained: Checkpoint path, resolved training configuration and per-stage summaries.
        held_out_pairs: Number of test pairs that were excluded from training.
        unlabelled_tiles: Number of tiles that were skipped because they have no labels.
        is_main: False in all `torchrun` processes except the main one.
    """

    trained: TrainingResult
    held_out_pairs: int
    unlabelled_tiles: int
    is_main: bool


def train(
    data: str | Path,
    out: str | Path,
    *,
    model: str | None = None,
    hold_out: Sequence[str] = (),
    split: str | None = None,
    damage_hazard: str | None = None,
    start: str | Path | None = None,
    teacher: str | Path | None = None,
    all_tiles: bool = False,
    steps: int = DEFAULT_STEP_COUNT,
    batch_size: int | None = None,
    crop: int | None = None,
    rate: float | None = None,
    seed: int = 0,
    backbone: str | None = None,
    pretrained: bool | None = None,
    augmentation: str | None = None,
    optimizer: str | None = None,
    cache: str | Path | None = None,
    device: str = "auto",
    precision: str = "auto",
    overwrite: bool = False,
    progress: Progress = ignore_progress,
) -> TrainResult:
    """Train or fine-tune a damage model on labelled xBD tiles. Repeat the call to resume an interrupted run.

    Args:
        data: Directory of xBD images and labels. Unlabelled tiles are skipped.
        out: Output directory for `best.safetensors` and `metrics.jsonl`.
        model: Built-in architecture, or "package.module:Net" reference to a torch module. None uses the architecture
            of `start`, or "fast" if there is no `start`.
        hold_out: Names of events to exclude from training. Their files are never opened.
        split: Name of a split whose test tiles are excluded from training. None excludes the `test` and `hold`
            directories, unless they contain all the tiles.
        damage_hazard: Hazard type, such as "wind" or "flood", whose tiles alone supervise damage classification.
            None uses all tiles.
        start: Checkpoint file or built-in model to fine-tune. It corresponds to the `--from` option.
        teacher: Checkpoint file or built-in model to distill from. Not allowed with `damage_hazard`.
        all_tiles: Whether to train on all tiles without a validation set, and keep the final weights.
        steps: Number of optimizer steps in each training stage.
        batch_size: Crops per step in each process. None uses 32 on a GPU and 4 on a CPU.
        crop: Side of a training crop in pixels, a multiple of 32 from 64 to 2048. None uses 256, or 512 for "fast"
            on a GPU.
        rate: Peak learning rate. None derives it from the model and the batch size.
        seed: Random seed for weight initialization and crop sampling.
        backbone: Name of a timm model to use as the backbone of "fast". None uses ResNet-18. Not allowed with `start`.
        pretrained: Whether to initialize the backbone with ImageNet weights, which are downloaded once. None does so
            unless the data is synthetic. True is not allowed with `start`.
        augmentation: "robust" for image degradations and synthetic roof damage, or "basic" for mild color jitter. None
            uses "robust", except when resuming a run that used "basic".
        optimizer: "adamw" or "muon". None uses "adamw", or "muon" to fine-tune "slim".
        cache: Directory in which decoded tiles are kept for later runs. None uses a temporary cache in `out`.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        precision: Precision for mixed-precision training: "auto", "fp32", "fp16" or "bf16".
        overwrite: Whether to discard saved progress and replace existing results in `out`.
        progress: Callback, called as `progress(task, done, total)`.

    Returns:
        A summary of the run. `trained.checkpoint` is the path of the best checkpoint.

    Raises:
        DmgbenchError: If an argument or tile is invalid, no tile is labelled, `start` or `teacher` was trained on
            held-out data, or `out` is locked or contains a different job.
    """
    training_config = TrainingConfig(
        model=model,
        steps=steps,
        batch_size=batch_size,
        crop=crop,
        rate=rate,
        seed=seed,
        damage_hazard=damage_hazard,
        start=str(start) if start else None,
        teacher=str(teacher) if teacher else None,
        backbone=backbone,
        pretrained=pretrained,
        augmentation=augmentation,
        optimizer=optimizer,
        all_tiles=all_tiles,
    )
    tiles = find_labeled_dataset(Path(data))
    partition = _partition_tiles(tiles, split, resolve_events(hold_out, tiles, Path(data)))
    processes = initialize_processes(device, precision)
    with (
        open_training_directory(Path(out), overwrite, processes) as training_directory,
        open_tile_store(training_directory.path, cache) as tile_store,
    ):
        trainer = Trainer(partition, training_directory.apply_implicit_options(training_config), tile_store, processes)
        training_result = trainer.train_stages(
            training_directory, progress=progress if processes.is_main else ignore_progress
        )
    return TrainResult(
        training_result, len(partition.test), sum(not is_labeled(tile) for tile in tiles), processes.is_main
    )


def find_labeled_dataset(data_directory: Path) -> list[Tile]:
    """Find the tiles of a dataset that must be at least partly labelled.

    Args:
        data_directory: Directory to search.

    Returns:
        All tiles, including unlabelled ones.

    Raises:
        DmgbenchError: If there are no tiles, or none has labels.
    """
    tiles = find_pairs(data_directory)
    if not any(map(is_labeled, tiles)):
        raise DmgbenchError(
            f"No tile under {data_directory} has labels. Add files such as {tiles[0].name}_post_disaster.json."
        )
    return tiles


@contextmanager
def open_tile_store(output_directory: Path | None, cache_directory: str | Path | None) -> Iterator[TileStore]:
    """Open the cache of decoded tiles.

    Args:
        output_directory: Directory that contains the default cache, which is deleted after a successful run. If
            None, a temporary directory is used.
        cache_directory: User-specified cache directory. It takes precedence, and is never deleted.

    Yields:
        A `TileStore` backed by the cache directory.
    """
    if cache_directory:
        yield TileStore(Path(cache_directory))
    elif output_directory:
        yield (tile_store := TileStore(output_directory / CACHE_DIRECTORY_NAME))
        tile_store.delete_cache()
    else:
        with tempfile.TemporaryDirectory() as temporary_directory:
            yield TileStore(Path(temporary_directory))


def _partition_tiles(tiles: Sequence[Tile], split_name: str | None, held_out_events: set[str]) -> Partition:
    if split_name:
        select_test_tiles(split_name, tiles)  # raises if the split has no test tiles in this dataset
        return partition_tiles(find_split(split_name), tiles, held_out_events)
    has_only_test_tiles = all(tile.split in OFFICIAL_TEST_SPLITS for tile in tiles)
    return partition_tiles(
        Split(test_splits=() if has_only_test_tiles else OFFICIAL_TEST_SPLITS), tiles, held_out_events
    )
