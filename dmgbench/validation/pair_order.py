"""Detection of swapped pre and post images from their file names and dates."""

from pathlib import PurePath

from dmgbench.data.dates import AcquisitionDate
from dmgbench.data.xbd.file_names import are_named_in_order
from dmgbench.results.validation_findings import ValidationFinding

SWAPPED_PAIR_HINT = "Pass the pre-disaster image first."


def check_pair_order(
    pre_path: PurePath, post_path: PurePath, acquisition_dates: tuple[AcquisitionDate | None, AcquisitionDate | None]
) -> list[ValidationFinding]:
    """Detect swapped pre and post images from their file names and dates.

    A file's save date is ignored, because it may be the export date. A date in a path may be the download date, so
    keywords such as "pre" and "post" in the names take precedence over it.

    Args:
        pre_path: Path of the pre-disaster image.
        post_path: Path of the post-disaster image.
        acquisition_dates: Dates of `pre_path` and `post_path`, each None if unknown.

    Returns:
        One "swapped" finding, or an empty list if there is no evidence of a swap.
    """
    are_names_in_order = are_named_in_order(pre_path, post_path)
    if are_names_in_order is False:
        return [
            ValidationFinding(
                "swapped", f"The file names indicate that {pre_path} and {post_path} are swapped.", SWAPPED_PAIR_HINT
            )
        ]
    pre_date, post_date = acquisition_dates
    unreliable_sources = {"saved", "path"} if are_names_in_order else {"saved"}
    if (
        pre_date
        and post_date
        and not unreliable_sources & {pre_date.by, post_date.by}
        and str(post_date) < str(pre_date)
    ):
        return [
            ValidationFinding(
                "swapped",
                f"The dates indicate that {pre_path} ({pre_date}) and {post_path} ({post_date}) are swapped.",
                SWAPPED_PAIR_HINT,
            )
        ]
    return []
