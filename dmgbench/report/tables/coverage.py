"""Warnings about evaluations that cover only part of a dataset or split."""

from dmgbench.core.text_formatting import format_noun_count
from dmgbench.results.evaluation import EvalResult


def build_coverage_warnings(result: EvalResult) -> list[str]:
    """Describe the tiles that an evaluation omits.

    Args:
        result: Result of `eval`.

    Returns:
        One sentence each for a partial split, a tile limit and skipped unlabeled tiles, where applicable.
    """
    warnings = []
    if result.missing_events:
        warnings.append(
            f"The split {result.split} is partial: no tile of {', '.join(result.missing_events)} was scored, "
            "so the scores are not comparable with published scores on this split."
        )
    if result.limit:
        warnings.append(f"The scores are of a sample of {format_noun_count(result.limit, 'tile')} (--limit).")
    if result.unlabelled_tiles:
        warnings.append(f"Skipped {format_noun_count(result.unlabelled_tiles, 'tile')} without labels.")
    return warnings
