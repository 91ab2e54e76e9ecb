"""Assembly of a benchmark report's sections from result files of any kind."""

import shlex
from collections.abc import Callable, Sequence

from dmgbench.core.model_metadata import ModelCard
from dmgbench.report.benchmark.accuracy_blocks import (
    build_calibration_blocks,
    build_error_blocks,
    build_event_blocks,
    build_fairness_blocks,
    build_leaderboard_table,
    build_robustness_blocks,
)
from dmgbench.report.benchmark.blocks import (
    Block,
    LeaderboardTable,
    ModelPalette,
    Report,
    Section,
    StackedBarChart,
    Subsection,
)
from dmgbench.report.benchmark.comparisons import build_datasets_table
from dmgbench.report.benchmark.gallery import MIN_GALLERY_BUILDING_COUNT, Gallery
from dmgbench.report.benchmark.gholami_tables import build_gholami_scores_table, build_gholami_speed_table
from dmgbench.report.benchmark.leaderboard import (
    Leaderboard,
    LeaderboardEntry,
    ResultFile,
    TileSet,
    TimingGroup,
    build_leaderboards,
    group_scores_by_tiles,
    group_timings_by_device,
)
from dmgbench.report.benchmark.machines import build_machine_tables
from dmgbench.report.benchmark.published import build_published_scores_table
from dmgbench.report.benchmark.ranking import MIN_RECOMMENDED_SCORE
from dmgbench.report.benchmark.recommendation import Recommendation, recommend_model
from dmgbench.report.benchmark.tradeoff import build_tradeoff_plot
from dmgbench.report.tables.dispatch import build_result_tables
from dmgbench.report.tables.scene import format_scene_summary
from dmgbench.report.tables.score_cells import has_scorable_damage
from dmgbench.report.tables.speed import PIPELINE_STAGES, format_hardware
from dmgbench.report.tables.table import Table
from dmgbench.results.base import Result
from dmgbench.results.evaluation import EvalResult
from dmgbench.results.fairness import AdaptResult, FairnessResult, FairnessStudyResult
from dmgbench.results.scene import SceneResult
from dmgbench.results.speed import SpeedResult
from dmgbench.results.study import StudyResult

# Title and introduction of each section, by key, in page order.
SECTIONS = {
    "recommendation": (
        "Recommendation",
        "The recommended model is the fastest one that no other model beats significantly, "
        f"if its mean score is at least {MIN_RECOMMENDED_SCORE:.2f}.",
    ),
    "leaderboard": (
        "Leaderboard",
        "The score is the xView2 challenge's: 30% localization F1 (BLD-1) and 70% damage classification F1 "
        "(DMG-mean), from no damage (DMG-0) to destroyed (DMG-3). Only results from the same tiles and hardware "
        "share a table.",
    ),
    "datasets": ("Datasets", "Events outside every model's training set best predict accuracy on a new disaster."),
    "tradeoff": (
        "Accuracy against speed",
        "Higher and further right is better. On the Pareto frontier, no other model is both faster and more accurate.",
    ),
    "machines": ("Machines", "Latency is per image pair. Cost is in the currency of speed --price-per-hour."),
    "paper": ("Gholami et al. 2022", "The paper's values are quoted, and come from other tiles, weights and hardware."),
    "events": (
        "Events and hazards",
        "Unseen events best predict accuracy on a new disaster. Bars are 95% intervals, bootstrapped over tiles; "
        "px counts the true building pixels.",
    ),
    "confusion": (
        "Errors",
        "Each row is a true class, split by the predicted class of its pixels. Missed pixels were not detected as a "
        "building, or were not assessed.",
    ),
    "robustness": (
        "Robustness",
        "The same tiles with controlled degradations. Downsampling and JPEG affect both images, "
        "the rest only the post image.",
    ),
    "calibration": (
        "Calibration",
        "Whether a building's confidence equals the probability that its class is correct. Below the dashed line, "
        "a model is overconfident.",
    ),
    "gallery": (
        "Best and worst tiles",
        "Ranked by accuracy over true and predicted building pixels. Where there are enough, only "
        f"tiles with damage and {MIN_GALLERY_BUILDING_COUNT} buildings or more are considered.",
    ),
    "speed": (
        "Speed",
        "A pair of images counts once. Rows compare only within a table. A network with random weights does the "
        "same work as a trained one, and is never scored.",
    ),
    "fairness": ("Fairness", "Whether accuracy differs between groups of tiles."),
    "studies": ("Studies", "Published values are quoted for comparison, and were not measured here."),
    "scenes": ("Scenes", "Each scene's own report.html has its map."),
    "sources": ("Sources", "The command, hardware and software behind each result."),
}


def build_report(
    result_files: Sequence[ResultFile],
    build_gallery: Callable[[LeaderboardEntry], Gallery] | None = None,
    *,
    include_published_scores: bool = False,
    include_fairness: bool = False,
) -> Report:
    """Build a report from result files.

    Args:
        result_files: Result files of any kind.
        build_gallery: Builds the gallery of one scored model. If None, the report has no gallery section.
        include_published_scores: Whether to include published scores and speed ratios.
        include_fairness: Whether to derive fairness tables from `eval` results.

    Returns:
        The recommendation and the non-empty sections.
    """
    tile_sets, timing_groups = group_scores_by_tiles(result_files), group_timings_by_device(result_files)
    leaderboards = build_leaderboards(tile_sets, timing_groups)
    recommendation = (
        recommend_model(tile_sets, timing_groups) if tile_sets or timing_groups else _summarize_results(result_files)
    )

    def build_file_subsections(*result_types: type) -> list[Subsection]:
        return [
            Subsection(result_file.name, [*build_result_tables(result_file.result)])
            for result_file in result_files
            if isinstance(result_file.result, result_types)
        ]

    def build_tile_set_subsections(build_blocks: Callable[[TileSet], list[Block]]) -> list[Subsection]:
        return [Subsection(tile_set.title, build_blocks(tile_set)) for tile_set in tile_sets]

    subsections_by_key = {
        "recommendation": [Subsection("", [LeaderboardTable(recommendation.table, recommendation.model)])]
        if recommendation.table
        else [],
        "leaderboard": [
            Subsection(leaderboard.title, [build_leaderboard_table(leaderboard, recommendation.model)])
            for leaderboard in leaderboards
        ],
        "datasets": [Subsection("", [build_datasets_table(tile_sets)])] if len(tile_sets) > 1 else [],
        "tradeoff": _build_tradeoff_subsections(leaderboards, include_published_scores),
        "machines": [
            Subsection(f"{mode.capitalize()} mode", [LeaderboardTable(table)])
            for mode, table in build_machine_tables(timing_groups).items()
        ],
        "paper": _build_paper_subsections(tile_sets, timing_groups) if include_published_scores else [],
        "events": build_tile_set_subsections(build_event_blocks),
        "confusion": build_tile_set_subsections(build_error_blocks),
        "robustness": build_tile_set_subsections(build_robustness_blocks),
        "calibration": build_tile_set_subsections(build_calibration_blocks),
        "gallery": build_tile_set_subsections(lambda tile_set: [*map(build_gallery, tile_set.entries)])
        if build_gallery
        else [],
        "speed": [
            Subsection(result_file.name, _build_speed_blocks(result_file.result))
            for result_file in result_files
            if isinstance(result_file.result, SpeedResult)
        ],
        "fairness": (build_tile_set_subsections(build_fairness_blocks) if include_fairness else [])
        + build_file_subsections(FairnessResult),
        "studies": build_file_subsections(StudyResult, FairnessStudyResult, AdaptResult),
        "scenes": build_file_subsections(SceneResult),
        "sources": [
            Subsection(
                "",
                [
                    _build_provenance_table(result_file.name, result_file.result)
                    for result_file in result_files
                    if not isinstance(result_file.result, SceneResult)
                ],
            )
        ],
    }
    sections = [
        Section(
            key, *title_and_introduction, [subsection for subsection in subsections_by_key[key] if subsection.blocks]
        )
        for key, title_and_introduction in SECTIONS.items()
    ]
    palette = ModelPalette(
        list(dict.fromkeys(model_name for tile_set in tile_sets for model_name in tile_set.entries_by_name))
    )
    return Report(recommendation, [section for section in sections if section.subsections], palette)


def _summarize_results(result_files: Sequence[ResultFile]) -> Recommendation:
    """Build the header of a report that has neither scores nor timings."""
    if len(result_files) == 1 and isinstance(scene_result := result_files[0].result, SceneResult):
        return Recommendation(format_scene_summary(scene_result), warnings=scene_result.warnings)
    subjects = dict.fromkeys(
        f"the study “{result_file.result.study}”"
        if isinstance(result_file.result, StudyResult | FairnessStudyResult)
        else result_file.name
        for result_file in result_files
    )
    return Recommendation(
        f"Results of {', '.join(subjects)}.",
        ["To learn which model to use and how long it would take, add files from dmgbench eval and dmgbench speed."],
    )


def _build_paper_subsections(tile_sets: Sequence[TileSet], timing_groups: Sequence[TimingGroup]) -> list[Subsection]:
    tables = [build_gholami_scores_table(tile_sets), *map(build_gholami_speed_table, timing_groups)]
    return [Subsection("", [table for table in tables if table.rows])]


def _build_tradeoff_subsections(leaderboards: Sequence[Leaderboard], include_published: bool) -> list[Subsection]:
    plots_by_title = {
        leaderboard.title: build_tradeoff_plot(leaderboard.tile_set, leaderboard.timing_group, include_published)
        for leaderboard in leaderboards
        if leaderboard.timing_group and has_scorable_damage(leaderboard.tile_set.entries[0].scores.overall)
    }
    published_models = sorted({point.name for plot in plots_by_title.values() for point in plot.published})
    return [
        *(Subsection(title, [plot]) for title, plot in plots_by_title.items()),
        Subsection("", [build_published_scores_table(published_models)] * bool(published_models)),
    ]


def _build_speed_blocks(result: SpeedResult) -> list[Block]:
    rows = []
    for timing in result.results:
        stage_durations_s = [timing.stage_seconds_per_megapixel.get(stage, 0) for stage in PIPELINE_STAGES]
        if (total_seconds := sum(stage_durations_s)) > 0:
            rows.append(
                (
                    timing.model,
                    [stage_seconds / total_seconds for stage_seconds in stage_durations_s],
                    f"{1000 * total_seconds:,.0f} ms/Mpx",
                )
            )
    return [
        *build_result_tables(result),
        *[StackedBarChart("Fraction of time in each pipeline stage", list(PIPELINE_STAGES), rows)] * bool(rows),
    ]


def _build_provenance_table(file_name: str, result: Result) -> Table:
    model_results = result.results if isinstance(result, EvalResult | SpeedResult) else []
    hardware = getattr(result, "hardware", None)
    values_by_item = {
        "Command": shlex.join(result.command) or "none: the Python API wrote it",
        "Data": getattr(result, "data", None) or "synthetic pairs",
        "Content hash": _format_content_hashes(result) if isinstance(result, EvalResult) else None,
        "Machine": getattr(result, "machine_name", None),
        "Hardware": format_hardware(hardware) if hardware else getattr(result, "device", None),
        **{row.model: _format_model_card(row.card) for row in model_results if row.card},
        **{f"{failure.model} failed": failure.error for failure in getattr(result, "failures", [])},
        "Versions": ", ".join(f"{package} {version}" for package, version in result.versions.items()),
    }
    return Table(
        file_name,
        ["Item", "Value"],
        [[item, value] for item, value in values_by_item.items() if value],
        text_column_count=2,
    )


def _format_content_hashes(result: EvalResult) -> str:
    if not result.labels_sha256:
        return "none: an older release wrote this result"
    return f"images {(result.images_sha256 or 'none')[:12]}, labels {result.labels_sha256[:12]}"


def _format_model_card(card: ModelCard) -> str:
    weights_description = (
        "random weights" if card.random_weights else card.weights_sha256 and f"sha256 {card.weights_sha256[:12]}"
    )
    return ", ".join(filter(None, (card.device, card.precision, weights_description)))
