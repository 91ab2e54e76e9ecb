"""The three fairness experiments of Zhang et al. 2022 on LoveDA."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import torch

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.events import is_synthetic_tile
from dmgbench.core.progress import Progress, ignore_progress
from dmgbench.data.loveda.tiles import AREAS, CLASSES, LandTile, find_land_tiles
from dmgbench.engine.run_directory import RunIdentity
from dmgbench.metrics.fairness import compute_fairness
from dmgbench.models.checkpoint import Checkpoint, write_checkpoint
from dmgbench.models.land_cover import SIZE_MULTIPLE_PX, Segmenter, predict_land_cover
from dmgbench.results.base import write_result
from dmgbench.results.fairness import ClassCounts, FairnessStudyResult, LandSettings, StudyRow
from dmgbench.results.provenance import get_package_versions
from dmgbench.results.study import STUDY_FILE
from dmgbench.training.land_cover import LandCoverObjective, build_adaptation_plan, train_land_cover
from dmgbench.training.processes import TrainingProcesses
from dmgbench.training.self_training import initialize_single_process
from dmgbench.training.training_directory import open_training_directory
from dmgbench.workflows.fairness.scoring import GroupedTiles, score_land_cover, validate_land_cover_tiles

HOLDOUT_STRIDE = 5
NETWORKS = {"U-Net": ("unet", "none"), "DeepLabV3+": ("deeplabv3plus", "none")}
METHODS = {
    "No adaptation": ("deeplabv3plus", "none"),
    "CBST": ("deeplabv3plus", "cbst"),
    "IAST": ("deeplabv3plus", "iast"),
}
STUDIES = {
    "fairness-a": (NETWORKS, "Every fifth tile of each area in Train is scored; the others train."),
    "fairness-b": (METHODS, "Train has labels; Val is the unlabelled target, and is scored."),
    "fairness-c": (METHODS, "Train/Rural is scored after training on Train/Urban, and the other way round."),
}
PAPER_SETTINGS = LandSettings()


@dataclass(frozen=True)
class DomainShift:
    """The labelled source tiles and the scored target tiles of one experiment."""

    name: str
    source: list[LandTile]
    target: list[LandTile]
    target_area: str | None = None  # "urban" or "rural"; None if the target contains both


def fairness_study(
    name: str,
    data: str | Path,
    out: str | Path,
    settings: LandSettings = PAPER_SETTINGS,
    *,
    device: str = "auto",
    overwrite: bool = False,
    command: Sequence[str] = (),
    progress: Progress = ignore_progress,
) -> FairnessStudyResult:
    """Train and score the models of a LoveDA fairness study. Repeat the call to resume an interrupted run.

    Args:
        name: "fairness-a" compares U-Net with DeepLabV3+. "fairness-b" compares self-training methods from Train to
            Val, and "fairness-c" compares them between urban and rural tiles.
        data: LoveDA directory, in its original layout.
        out: Output directory for `study.json` and the checkpoints.
        settings: Step count, backbone, crop size, batch size and use of pretrained weights. The defaults are the
            paper's. The crop size is limited to the smallest tile, and synthetic data disables pretrained weights.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        overwrite: Whether to discard saved progress and replace existing results in `out`.
        command: The command line to record in the result.
        progress: Callback, called as `progress(task, done, total)`.

    Returns:
        The fairness metrics of each model, as written to `study.json`.

    Raises:
        DmgbenchError: If `name` or `settings` is invalid, required tiles are missing or invalid, the `loveda` extra
            is not installed, or `out` is locked or contains a different job.
    """
    if name not in STUDIES or settings.steps < 1 or settings.crop < SIZE_MULTIPLE_PX:
        raise DmgbenchError(
            f"Cannot run {name} for {settings.steps} steps on {settings.crop} px crops. "
            f"Choose from {', '.join(STUDIES)}, with 1 step or more and crops of {SIZE_MULTIPLE_PX} px or more."
        )
    data_directory = Path(data)
    domain_shifts = _build_domain_shifts(name, data_directory)
    training_processes = initialize_single_process(device)
    tiles = list(
        dict.fromkeys(tile for domain_shift in domain_shifts for tile in domain_shift.source + domain_shift.target)
    )
    is_synthetic = any(is_synthetic_tile(tile.name) for tile in tiles)
    settings = msgspec.structs.replace(
        settings,
        crop=min(settings.crop, validate_land_cover_tiles(tiles)),
        pretrained=settings.pretrained and not is_synthetic,  # skip the weights download for synthetic tiles
    )
    study, (model_configs, protocol) = (
        _FairnessStudy(data_directory, Path(out), domain_shifts, settings, training_processes, progress),
        STUDIES[name],
    )

    def run_experiments(work_directory: Path) -> FairnessStudyResult:
        result = FairnessStudyResult(
            versions=get_package_versions(),
            command=list(command),
            study=name,
            data=str(data_directory.resolve()),
            synthetic=is_synthetic,
            protocol=protocol,
            settings=settings,
            rows=[
                study.run_experiment(row_name, *model_config, work_directory)
                for row_name, model_config in model_configs.items()
            ],
        )
        write_result(result, study.output_directory / STUDY_FILE)
        return result

    # File sizes distinguish different tiles with the same names, and are invariant to moving or copying the files.
    file_sizes = [(tile.id, tile.image_path.stat().st_size, tile.mask.stat().st_size) for tile in tiles]
    run_identity = RunIdentity.from_settings({"study": name, **settings.identity, "tiles": file_sizes})
    checkpoint_paths = [
        study.get_checkpoint_path(domain_shift, *model_config)
        for model_config in model_configs.values()
        for domain_shift in domain_shifts
    ]
    with open_training_directory(study.output_directory, overwrite, training_processes) as training_directory:
        training_directory.reserve_job(
            STUDY_FILE, run_identity, [study.output_directory / STUDY_FILE, *checkpoint_paths]
        )
        return training_directory.run_job_once(STUDY_FILE, FairnessStudyResult, run_experiments)


def _build_domain_shifts(study_name: str, data_directory: Path) -> list[DomainShift]:
    tiles = find_land_tiles(data_directory)

    def select_tiles(split: str, areas: Sequence[str] = AREAS) -> list[LandTile]:
        if selected_tiles := [tile for tile in tiles if tile.split == split and tile.area in areas]:
            return selected_tiles
        expected_directories = " or ".join(f"{split.title()}/{area.title()}/masks_png" for area in areas)
        raise DmgbenchError(
            f"{study_name} requires tiles in {expected_directories}, but {data_directory} has none. "
            "Use LoveDA's original directory layout."
        )

    if study_name == "fairness-b":
        return [DomainShift("train-to-val", select_tiles("train"), select_tiles("val"))]
    if study_name == "fairness-c":
        return [
            DomainShift(
                f"{source_area}-to-{target_area}",
                select_tiles("train", [source_area]),
                select_tiles("train", [target_area]),
                target_area,
            )
            for source_area, target_area in (AREAS[::-1], AREAS)
        ]
    training_tiles = select_tiles("train")
    held_out_tiles = [
        tile for area in AREAS for tile in [tile for tile in training_tiles if tile.area == area][::HOLDOUT_STRIDE]
    ]
    if len(held_out_tiles) == len(training_tiles):
        raise DmgbenchError(
            f"{data_directory} has too few tiles in Train for a held-out set. Provide at least 2 tiles of one area."
        )
    return [
        DomainShift("train", sorted({*training_tiles} - {*held_out_tiles}, key=lambda tile: tile.id), held_out_tiles)
    ]


@dataclass(frozen=True)
class _FairnessStudy:
    data_directory: Path
    output_directory: Path
    shifts: list[DomainShift]
    settings: LandSettings
    processes: TrainingProcesses
    progress: Progress

    def get_checkpoint_path(self, domain_shift: DomainShift, architecture: str, method: str) -> Path:
        """Return the checkpoint path of one trained network.

        Args:
            domain_shift: Source and target domains of the training run.
            architecture: Name of the segmentation network, from `NETWORKS`.
            method: Self-training method, or "none".

        Returns:
            A path in the output directory.
        """
        return self.output_directory / f"{domain_shift.name}-{architecture}-{method}.safetensors"

    def run_experiment(self, row_name: str, architecture: str, method: str, work_directory: Path) -> StudyRow:
        """Train and score one model on each domain shift.

        Args:
            row_name: Name of the row in the study's table.
            architecture: Name of the segmentation network, from `NETWORKS`.
            method: Self-training method, or "none".
            work_directory: Directory for the resumable training state.

        Returns:
            The fairness metrics, pooled over all domain shifts.
        """
        tile_counts: list[ClassCounts] = []
        for domain_shift in self.shifts:
            predict = partial(
                predict_land_cover,
                self._train_network(domain_shift, architecture, method, work_directory),
                runtime=self.processes.runtime,
            )
            grouped_tiles = GroupedTiles(self.data_directory, {tile: str(tile.area) for tile in domain_shift.target})
            tile_counts += score_land_cover(
                predict, f"{row_name}, {domain_shift.name}", grouped_tiles, self.progress
            ).tile_counts
        counts_by_area = {
            area: np.array(area_counts)
            for area in AREAS
            if (area_counts := [tile.hits for tile in tile_counts if tile.group == area])
        }
        checkpoint_names = [
            self.get_checkpoint_path(domain_shift, architecture, method).name for domain_shift in self.shifts
        ]
        return StudyRow(
            name=row_name,
            checkpoints=checkpoint_names,
            fairness=compute_fairness(counts_by_area, CLASSES),
            tile_counts=tile_counts,
        )

    def _train_network(
        self, domain_shift: DomainShift, architecture: str, method: str, work_directory: Path
    ) -> Segmenter:
        settings, run_name = self.settings, f"{domain_shift.name}-{architecture}"
        torch.manual_seed(0)
        network = Segmenter(architecture, settings.backbone, settings.pretrained)
        target_image_paths = [tile.image_path for tile in domain_shift.target]
        objective = LandCoverObjective(network, domain_shift.source, target_image_paths, settings, self.processes)
        train_land_cover(
            objective,
            build_adaptation_plan(method, domain_shift.target_area),
            work_directory / run_name,
            run_name,
            self.progress,
        )
        unlabeled_ids = [tile.id for tile in domain_shift.target if objective.method]
        training_config = {
            **msgspec.structs.asdict(settings),
            "method": method,
            "images_seen_without_labels": unlabeled_ids,
        }
        labeled_ids = frozenset(tile.id for tile in domain_shift.source)
        checkpoint = Checkpoint(architecture, network, {"backbone": settings.backbone}, labeled_ids, training_config)
        write_checkpoint(checkpoint, self.get_checkpoint_path(domain_shift, architecture, method))
        return network
