"""Terminal output for image pairs without georeferencing."""

from collections.abc import Iterator

from dmgbench.cli._output import print_tables, print_warnings
from dmgbench.cli._verification import print_unverified_warning
from dmgbench.core.events import is_synthetic_tile
from dmgbench.core.model_metadata import ModelCard
from dmgbench.report.tables.counts import build_counts_table
from dmgbench.report.tables.table import format_synthetic_suffix
from dmgbench.results.scene import DamageCounts
from dmgbench.validation.scale import format_pixel_size_note
from dmgbench.workflows.pairs.infer import InferenceResult


def print_pair_summary(result: InferenceResult, model_card: ModelCard) -> None:
    """Print the warnings, building counts and output paths of an inference run.

    Args:
        result: Result of `infer_pair` or `infer_folder`.
        model_card: Metadata of the model that produced `result`.
    """
    print_unverified_warning(model_card, None)
    print_warnings(result.warnings)
    damage_counts = DamageCounts.from_building_counts(
        {(damage.label, None): building_count for damage, building_count in result.buildings.items()}
    )
    title = f"{damage_counts.building_count:,} buildings" + format_synthetic_suffix(
        any(is_synthetic_tile(pair.name) for pair in result.pairs)
    )
    print_tables([build_counts_table(damage_counts, title, list(_iter_notes(result)))])


def _iter_notes(result: InferenceResult) -> Iterator[str]:
    pairs = result.pairs
    yield format_pixel_size_note(result.pixel_size)
    if rejected_count := sum(pair.is_rejected for pair in pairs):
        yield f"{rejected_count} of {len(pairs)} pairs failed validation and were masked; --force classifies them."
    if len(pairs) == 1 and any(offset_m := pairs[0].offset_m):
        yield f"Corrected the post image's offset of {offset_m[0]:g} m east, {offset_m[1]:g} m north."
    elif translated_count := sum(any(pair.offset_m) for pair in pairs):
        yield f"Corrected the offset of {translated_count} of {len(pairs)} post images."
    if occluded_pixel_count := sum(pair.hidden_pixels for pair in pairs if not pair.is_rejected):
        yield f"{occluded_pixel_count / sum(pair.pixels for pair in pairs):.1%} of the area is occluded."
    if result.resumed:
        yield f"{result.resumed} of {len(pairs)} pairs were already done."
    if len(pairs) == 1:
        yield from (f"Wrote {path}" for path in result.outputs.get_paths(pairs[0].name).values())
    else:
        yield f"The masks of {len(pairs)} pairs are in {result.outputs.output_directory}"
