"""Output files of `infer` for a pair of plain images."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec import Struct

from dmgbench.core.buildings import BuildingStatistics, compute_building_statistics
from dmgbench.core.damage_classes import DAMAGE_CLASSES, Damage, Image
from dmgbench.core.instances import Instances
from dmgbench.core.morphology import resample_mask
from dmgbench.core.occlusion_reason import OcclusionReason
from dmgbench.core.output_files import OutputWriter
from dmgbench.core.prediction import Prediction
from dmgbench.data.codecs import encode_png
from dmgbench.data.images import Size
from dmgbench.data.xbd.file_names import format_prediction_names
from dmgbench.data.xbd.tiles import Tile
from dmgbench.report.visualization import render_overview
from dmgbench.results.validation_findings import ValidationFinding


@dataclass(frozen=True)
class PairOutputs:
    """The location and selection of the output files for each pair.

    Attributes:
        output_directory: Parent directory of all output files.
        competition_names: Whether the masks have the file names that the xView2 scorer expects.
        geojson: Whether the building polygons are written.
        with_overview: Whether the overview image is written.
    """

    output_directory: Path
    competition_names: bool = False
    geojson: bool = False
    with_overview: bool = False

    def get_paths(self, tile_name: str) -> dict[str, Path]:
        """Return the output paths of one pair.

        Args:
            tile_name: Pair identifier from which the file names are derived.

        Returns:
            Paths keyed by "buildings", "damage" and, if enabled, "geojson" and "overview".
        """
        file_names_by_kind = dict(
            zip(("buildings", "damage"), format_prediction_names(tile_name, self.competition_names), strict=True)
        )
        if self.geojson:
            file_names_by_kind["geojson"] = f"{tile_name}_buildings.geojson"
        if self.with_overview:
            file_names_by_kind["overview"] = f"{tile_name}_overview.png"
        return {kind: self.output_directory / name for kind, name in file_names_by_kind.items()}

    def get_findings_path(self, tile_name: str) -> Path:
        """Return the path of a pair's validation findings file, which is written only if there are findings.

        Args:
            tile_name: Pair identifier from which the file name is derived.

        Returns:
            The path of `<tile_name>_doubts.json`.
        """
        return self.output_directory / f"{tile_name}_doubts.json"


class PairSummary(Struct, frozen=True):
    """The inference result for one pair, as stored in the run record.

    Attributes:
        name: Name of the pair.
        buildings: Building counts, indexed by `Damage` value.
        pixels: Pixel count at 0.5 m per pixel.
        hidden_pixels: Number of those pixels that are occluded or masked.
        offset_m: East and north offset of the post image that was corrected, in meters.
        doubts: Validation findings.
        forced: Whether the pair was classified despite its findings.
    """

    name: str
    buildings: list[int]
    pixels: int
    hidden_pixels: int
    offset_m: tuple[float, float] = (0, 0)
    doubts: list[ValidationFinding] = []
    forced: bool = False

    @property
    def is_rejected(self) -> bool:
        """Whether the pair failed validation, so that all its buildings are marked as not assessed."""
        return bool(self.doubts) and not self.forced


def write_pair_outputs(
    pair_outputs: PairOutputs,
    writer: OutputWriter,
    model_name: str,
    tile: Tile,
    pre: Image,
    post: Image,
    prediction: Prediction,
    input_size: Size | None = None,
) -> PairSummary:
    """Write the masks of one pair and, if enabled, its overview image and building polygons.

    Args:
        pair_outputs: Location and selection of the output files.
        writer: Writes the files and records their checksums.
        model_name: Name shown in the overview image.
        tile: The pair's tile, which determines the file names.
        pre: Pre image, as passed to the model.
        post: Post image with the same shape as `pre`.
        prediction: Final prediction for the pair.
        input_size: Height and width of the input files, to which masks and polygons are scaled.
            Defaults to that of `pre`.

    Returns:
        The pair's building and pixel counts.

    Raises:
        DmgbenchError: If a file cannot be written.
    """
    input_size = input_size or pre.shape[:2]
    instances, building_statistics = compute_building_statistics(prediction)
    building_counts = np.bincount(building_statistics.damage, minlength=len(Damage)).tolist()
    png_bytes_by_kind = {
        "buildings": encode_png(resample_mask(prediction.buildings, input_size)),
        "damage": encode_png(resample_mask(prediction.damage, input_size)),
    }
    if pair_outputs.with_overview:
        counts_by_class = dict(zip(Damage, building_counts, strict=True))
        png_bytes_by_kind["overview"] = encode_png(
            render_overview(pre, post, prediction.buildings, prediction.damage, counts_by_class, model_name)
        )
    paths_by_kind = pair_outputs.get_paths(tile.name)
    for kind, png_bytes in png_bytes_by_kind.items():
        writer.write_bytes(paths_by_kind[kind], png_bytes)
    if pair_outputs.geojson:
        with writer.open(paths_by_kind["geojson"]) as temporary_path:
            _write_polygons(temporary_path, instances, building_statistics, np.divide(input_size, pre.shape[:2])[::-1])
    occluded_pixel_count = 0 if prediction.hidden is None else int(np.count_nonzero(prediction.hidden))
    return PairSummary(tile.name, building_counts, prediction.buildings.size, occluded_pixel_count)


def _write_polygons(
    geojson_path: Path, instances: Instances, building_statistics: BuildingStatistics, scale_factors: np.ndarray
) -> None:
    import shapely  # deferred: not required when only masks are written

    from dmgbench.core.geojson import encode_features, open_geojson_writer
    from dmgbench.core.polygonization import polygonize_instances

    feature_properties = (
        {
            "damage": Damage(damage_class).label,
            "confidence": round(float(building_statistics.probabilities[index, damage_class - 1]), 3)
            if damage_class in DAMAGE_CLASSES
            else None,
            "reason": OcclusionReason(building_statistics.occlusion_reasons[index]).label
            if building_statistics.occlusion_reasons[index]
            else None,
            "area_px": round(building_statistics.area_px[index] * scale_factors.prod()),
        }
        for index, damage_class in enumerate(building_statistics.damage.tolist())
    )
    units = "pixels: x to the right and y down from the image's top left corner"
    polygons = shapely.transform(polygonize_instances(instances), lambda points: points * scale_factors)
    with open_geojson_writer(geojson_path, units=units) as add_features:
        add_features(encode_features(polygons, feature_properties, include_ids=True))
