"""Writes and reads refit.npz, the per-building predictions and features. `correct` reads it and never modifies it."""

import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import shapely
from numpy.typing import NDArray

from dmgbench.core.buildings import pad_feature_columns
from dmgbench.core.damage_classes import Damage
from dmgbench.core.errors import DmgbenchError
from dmgbench.core.files import write_atomically
from dmgbench.geo.grid import LON_LAT, transform_points
from dmgbench.geo.mapping.buildings import BuildingBatch
from dmgbench.geo.outputs.review_sample import write_sample_csv
from dmgbench.results.correction import REFIT_NPZ, SAMPLE_CSV


@dataclass(frozen=True)
class BuildingPredictions:
    """Model outputs in `building_id` order. With 256 features, each building takes 530 bytes."""

    damage: NDArray[np.uint8]
    probabilities: NDArray[np.float32]
    reasons: NDArray[np.bytes_]  # one per building that was not assessed
    features: NDArray[np.float16]  # one row per assessed building; zero columns if the model has no features

    @property
    def assessed_indices(self) -> NDArray[np.intp]:
        return np.flatnonzero(self.damage != Damage.NOT_ASSESSED)


class PredictionCollector:
    """Collects the data for refit.npz and sample.csv while building batches are written.

    Attributes:
        crs: CRS of the grid.
    """

    def __init__(self, crs: str) -> None:
        self.crs = crs
        self._batches: list[BuildingPredictions] = []
        self._interior_points: list[NDArray[np.float64]] = []

    def add_batch(self, batch: BuildingBatch) -> None:
        """Record the predictions and positions of a batch.

        Args:
            batch: The next buildings in `building_id` order.
        """
        statistics, is_assessed = batch.statistics, batch.statistics.damage != Damage.NOT_ASSESSED
        mean_features = statistics.features[is_assessed] / statistics.visibility[is_assessed, :1].astype(np.float32)
        damage_classes, probabilities = statistics.damage.astype(np.uint8), statistics.probabilities.astype(np.float32)
        self._batches.append(
            BuildingPredictions(
                damage_classes, probabilities, batch.reasons[~is_assessed].astype("S"), mean_features.astype(np.float16)
            )
        )
        points = shapely.get_coordinates(shapely.point_on_surface(batch.projected_geometries[is_assessed]))
        self._interior_points.append(transform_points(points, self.crs, LON_LAT))

    def extend(self, other_collector: "PredictionCollector") -> None:
        """Append the batches that another collector recorded.

        Args:
            other_collector: A collector of the next buildings in `building_id` order.
        """
        self._batches += other_collector._batches
        self._interior_points += other_collector._interior_points

    def write_files(self, output_directory: Path, job_id: str, sample_seed: int) -> None:
        """Write refit.npz and sample.csv.

        Args:
            output_directory: Directory that contains the run's output files.
            job_id: Run identifier to store in refit.npz.
            sample_seed: Seed of the order of sample.csv.

        Raises:
            DmgbenchError: If a file cannot be written.
        """
        predictions = _concatenate_predictions(self._batches)
        with write_atomically(output_directory / REFIT_NPZ) as temporary_path:
            np.savez(temporary_path, job=job_id, **vars(predictions))
        write_sample_csv(
            output_directory / SAMPLE_CSV,
            predictions.assessed_indices + 1,
            np.vstack(self._interior_points),
            sample_seed,
        )


def _concatenate_predictions(batches: Sequence[BuildingPredictions]) -> BuildingPredictions:
    return BuildingPredictions(
        np.concatenate([batch.damage for batch in batches]),
        np.concatenate([batch.probabilities for batch in batches]),
        np.concatenate([batch.reasons for batch in batches]),
        np.concatenate(pad_feature_columns([batch.features for batch in batches])),
    )


def read_building_predictions(output_directory: Path, job_id: str) -> BuildingPredictions:
    """Read refit.npz.

    Args:
        output_directory: Directory that contains the run's output files.
        job_id: Expected run identifier.

    Returns:
        The predictions for all buildings.

    Raises:
        DmgbenchError: If the file is missing or corrupt, or belongs to another run.
    """
    path, error_hint = output_directory / REFIT_NPZ, "Run `dmgbench infer` again, with --overwrite."
    if not path.exists():
        raise DmgbenchError(f"{output_directory} has no {REFIT_NPZ}, which dmgbench 0.1 did not write. {error_hint}")
    try:
        with np.load(path) as arrays:
            if str(arrays["job"]) != job_id:
                raise DmgbenchError(f"{path} belongs to a different run than the other output files. {error_hint}")
            return BuildingPredictions(**{name: arrays[name] for name in BuildingPredictions.__annotations__})
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise DmgbenchError(f"{path} is corrupt. {error_hint}") from error
