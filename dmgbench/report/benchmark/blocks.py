"""Document model of a benchmark report. HTML renders every block; Markdown, CSV and LaTeX export only the tables."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from dmgbench.report.benchmark.gallery import Gallery
from dmgbench.report.benchmark.recommendation import Recommendation
from dmgbench.report.benchmark.tradeoff import TradeoffPlot
from dmgbench.report.tables.table import Table
from dmgbench.results.base import Interval
from dmgbench.results.evaluation import Calibration, ModelScores

# Distinct from the damage class colors, to avoid confusion with them.
MODEL_COLORS = ("#1c5cab", "#c2571a", "#12897f", "#5b6470", "#a88a00", "#5aa9e6", "#7a4a2b", "#17212e")
MODEL_MARKERS = "os^vP*X"
STAGE_COLORS = ("#1f1a3d", "#40357a", "#6553b8", "#8f7fd1", "#b3a8de")  # a hue that no model uses


@dataclass(frozen=True)
class ModelPalette:
    """The color and marker of each model, which are the same in every chart of a report."""

    model_names: Sequence[str]

    def get_color(self, model_name: str) -> str:
        """Return a model's color.

        Args:
            model_name: One of `model_names`.

        Returns:
            The color as `#rrggbb`. The colors repeat after eight models.
        """
        return MODEL_COLORS[self.model_names.index(model_name) % len(MODEL_COLORS)]

    def get_marker(self, model_name: str) -> str:
        """Return a model's marker, which identifies it in grayscale output.

        Args:
            model_name: One of `model_names`.

        Returns:
            A matplotlib marker code.
        """
        return MODEL_MARKERS[self.model_names.index(model_name) % len(MODEL_MARKERS)]


@dataclass(frozen=True)
class LeaderboardTable:
    """A sortable table, in which the recommended model's row is highlighted."""

    table: Table
    recommended_model: str | None = None


@dataclass(frozen=True)
class Heatmap:
    """A table whose first five numeric columns, with values from 0 to 1, are shaded by value."""

    table: Table
    html_only: bool = False  # another exported table contains the same values


@dataclass(frozen=True)
class CollapsibleTables:
    """Tables that the page collapses by default and expands for printing."""

    summary: str
    tables: list[Table]


@dataclass(frozen=True)
class IntervalMarker:
    model: str
    value: float
    interval: Interval | None
    text: str


@dataclass(frozen=True)
class IntervalRow:
    name: str
    support: str
    markers: list[IntervalMarker]  # empty if the group has no scorable damage class


@dataclass(frozen=True)
class IntervalChart:
    """Scores with confidence intervals, on an axis from 0 to 1."""

    title: str
    series: list[str]
    groups: dict[str, list[IntervalRow]]
    notes: list[str]


@dataclass(frozen=True)
class StackedBarChart:
    title: str
    series: list[str]
    rows: list[tuple[str, list[float], str]]  # name, segment widths as fractions, annotation


@dataclass(frozen=True)
class RobustnessCurves:
    metric_name: str
    models: dict[str, ModelScores]


@dataclass(frozen=True)
class ReliabilityDiagram:
    models: dict[str, Calibration]


type Block = (
    Table
    | LeaderboardTable
    | Heatmap
    | CollapsibleTables
    | IntervalChart
    | StackedBarChart
    | TradeoffPlot
    | RobustnessCurves
    | ReliabilityDiagram
    | Gallery
)


@dataclass(frozen=True)
class Subsection:
    title: str  # names the tile set, device or file that the blocks describe
    blocks: list[Block]


@dataclass(frozen=True)
class Section:
    key: str
    title: str
    introduction: str
    subsections: list[Subsection]

    def iter_tables(self) -> Iterator[Table]:
        """Iterate over the tables that text formats export.

        Yields:
            Each table, with its subsection's title appended to its own.
        """
        for subsection in self.subsections:
            for block in subsection.blocks:
                for table in _get_block_tables(block):
                    yield replace(table, title=f"{table.title} [{subsection.title}]") if subsection.title else table


@dataclass(frozen=True)
class Report:
    recommendation: Recommendation
    sections: list[Section]
    palette: ModelPalette

    @property
    def tables(self) -> list[Table]:
        return [table for section in self.sections for table in section.iter_tables()]

    @property
    def galleries(self) -> list[Gallery]:
        blocks = (
            block for section in self.sections for subsection in section.subsections for block in subsection.blocks
        )
        return [block for block in blocks if isinstance(block, Gallery)]


def _get_block_tables(block: Block) -> list[Table]:
    if isinstance(block, LeaderboardTable) or (isinstance(block, Heatmap) and not block.html_only):
        return [block.table]
    if isinstance(block, CollapsibleTables):
        return block.tables
    return [block] if isinstance(block, Table) else []
