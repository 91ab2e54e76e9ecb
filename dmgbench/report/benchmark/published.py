"""Scores published by other authors. They come from other tiles, so reports cite them but never rank them."""

from collections.abc import Iterable
from dataclasses import dataclass

from dmgbench.report.tables.table import NumberCell, Table
from dmgbench.results.evaluation import METRIC_NAMES


@dataclass(frozen=True)
class PublishedScore:
    """One model's published metrics.

    Attributes:
        metrics_text: The seven xView2 metrics as published, separated by spaces, with "-" for each missing value.
        dataset: Description of the test set.
        source: Citation.
    """

    metrics_text: str
    dataset: str
    source: str

    @property
    def metrics(self) -> dict[str, NumberCell]:
        name_text_pairs = zip(METRIC_NAMES, self.metrics_text.split(), strict=True)
        return {name: NumberCell(float(text), text) for name, text in name_text_pairs if text != "-"}

    @property
    def score(self) -> float:
        return self.metrics["score"].value


XVIEW2_HOLDOUT = "the xView2 hold-out set"
PUBLISHED_SCORES = {
    "xview2-1": PublishedScore(
        "- - - - - - 0.811", XVIEW2_HOLDOUT, "second-hand, from github.com/sakhi20/Disaster-Damage-Detection"
    ),
    "xview2-3": PublishedScore(
        "- - - - - - 0.805", XVIEW2_HOLDOUT, "from its author, at github.com/BloodAxe/xView2-Solution"
    ),
    "changeos-swin-t": PublishedScore(
        "0.850 0.894 0.580 0.728 0.813 - 0.769",
        XVIEW2_HOLDOUT,
        "from its author, at github.com/Z-Zheng/pytorch-change-models",
    ),
    "siamese-unet": PublishedScore(
        "0.74 - - - - 0.60 0.642",
        "a random tenth of xBD",
        "computed from BLD-1 0.74 and DMG-mean 0.60 in Gholami et al. 2022, Table III; the authors' weights",
    ),
    "xview2-baseline": PublishedScore(
        "0.79 - - - - 0.03 0.258",
        "xBD, after training on tier1",
        "computed from BLD-1 0.79 and DMG-mean 0.03 in Gholami et al. 2022, Table II",
    ),
}


def build_published_scores_table(model_names: Iterable[str]) -> Table:
    """Build the table of published scores and their sources.

    Args:
        model_names: Keys of `PUBLISHED_SCORES`.

    Returns:
        One row per model.
    """
    rows = [
        [
            model_name,
            f"{PUBLISHED_SCORES[model_name].score:.3f} on {PUBLISHED_SCORES[model_name].dataset}; "
            f"{PUBLISHED_SCORES[model_name].source}",
        ]
        for model_name in model_names
    ]
    return Table(
        "Published scores: quoted, not measured here", ["Model", "Score and source"], rows, text_column_count=2
    )
