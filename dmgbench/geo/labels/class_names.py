"""Maps label field values, including third-party class names, to label codes."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dmgbench.core.errors import DmgbenchError
from dmgbench.core.text_formatting import format_truncated_list
from dmgbench.results.correction import CANNOT_TELL, LABEL_VALUES

DAMAGE_FIELDS = (
    "damage",  # dmgbench
    *("damage_gra", "damage_grade", "grading"),  # Copernicus EMS
    *("main_damage_site_class_label", "main_damage_site_class", "main_damag"),  # UNOSAT
    "subtype",  # xBD
)
# The scales of Copernicus EMS and UNOSAT differ from xBD's, so each name maps to the closest class. Numeric codes are
# never mapped, because UNOSAT's run opposite to xBD's and vary between files.
SYNONYMS = {
    "": ("impact crater (damage to road)", "impact crater (damage to field)"),  # UNOSAT sites that are not buildings
    "no-damage": ("no visible damage", "not affected"),
    "minor-damage": (
        *("possibly damaged", "negligible to slight damage", "moderately damaged"),
        *("possible damage", "moderate damage"),
    ),
    "major-damage": ("damaged", "highly damaged", "severe damage"),
    "destroyed": ("completely destroyed", "destroyed (demolition zone)"),
    CANNOT_TELL: ("un-classified", "not-assessed", "not analysed", "not applicable", "unknown"),
}
MAX_LISTED_VALUES = 12


def parse_label_codes(
    path: Path, label_values: Sequence[str], class_names_by_value: Mapping[str, str]
) -> NDArray[np.uint8]:
    """Convert label values to label codes.

    Args:
        path: Source file, for error messages.
        label_values: Text of the label field in each row.
        class_names_by_value: Class name for each custom value. It takes precedence over the built-in names.

    Returns:
        The code of each value, which is 0 for an empty value.

    Raises:
        DmgbenchError: If a value or a target of `class_names_by_value` is not a known class.
    """
    code_by_name = {
        _normalize_name(name): code
        for code, label in enumerate(LABEL_VALUES)
        for name in (label, *SYNONYMS.get(label, ()))
    }
    class_list = ", ".join(LABEL_VALUES[1:])
    if invalid_targets := [
        target_class
        for target_class in class_names_by_value.values()
        if not code_by_name.get(_normalize_name(target_class))
    ]:
        raise DmgbenchError(f"--map specifies the unknown class {invalid_targets[0]!r}. Choose from: {class_list}.")
    code_by_name |= {
        _normalize_name(value): code_by_name[_normalize_name(target_class)]
        for value, target_class in class_names_by_value.items()
    }
    value_counts = Counter(label_values)
    code_by_value = {value: code_by_name.get(_normalize_name(value)) for value in value_counts}
    if unknown_values := [value for value, _ in value_counts.most_common() if code_by_value[value] is None]:
        value_list = format_truncated_list(
            [f"{value[:40]!r} ({value_counts[value]:,})" for value in unknown_values], MAX_LISTED_VALUES
        )
        raise DmgbenchError(
            f"{path} has unknown label values: {value_list}. "
            f'Map each one with --map "VALUE=CLASS", where CLASS is one of: {class_list}.'
        )
    return np.array([code_by_value[value] for value in label_values], np.uint8)


def _normalize_name(name: str) -> str:
    """Casefold `name` and remove the spaces, underscores and hyphens between words."""
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", "", name.strip().casefold())
