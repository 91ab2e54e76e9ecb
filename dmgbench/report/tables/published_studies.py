"""The experiments of Gholami et al. 2022, with their published metrics."""

from dmgbench.data.xbd.splits import LEAVE_OUT_PREFIX
from dmgbench.results.evaluation import METRIC_NAMES
from dmgbench.results.study import Experiment

JOPLIN_SPLIT, NEPAL_SPLIT = f"{LEAVE_OUT_PREFIX}joplin-tornado", f"{LEAVE_OUT_PREFIX}nepal-flooding"


def _build_published_experiment(title: str, split: str, hazard: str | None, *published_values: float) -> Experiment:
    name = f"{split}-{hazard}" if hazard else split
    published_metrics = dict(zip(METRIC_NAMES, published_values, strict=False))
    return Experiment(name=name, title=title, split=split, damage_hazard=hazard, quoted=published_metrics)


# The `paper` study quotes Table III, and the `tier1` study quotes Table II.
PUBLISHED_STUDIES = {
    "paper": [
        _build_published_experiment("Random 80/10/10", "random", None, 0.74, 0.89, 0.43, 0.54, 0.73, 0.60),
        _build_published_experiment("Joplin held out", JOPLIN_SPLIT, None, 0.76, 0.89, 0.50, 0.36, 0.81, 0.56),
        _build_published_experiment(
            "Joplin held out, wind only", JOPLIN_SPLIT, "wind", 0.74, 0.87, 0.57, 0.39, 0.82, 0.60
        ),
        _build_published_experiment("Nepal held out", NEPAL_SPLIT, None, 0.63, 0.42, 0.17, 0.23, 0.02, 0.06),
        _build_published_experiment(
            "Nepal held out, floods only", NEPAL_SPLIT, "flood", 0.64, 0.54, 0.12, 0.27, 0.073, 0.14
        ),
    ],
    "tier1": [Experiment(name="tier1", title="Tier 1 alone", split="tier1", quoted={"bld_1": 0.74, "dmg_mean": 0.58})],
}
