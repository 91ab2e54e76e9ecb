"""The labels that a user can assign to a building, in the order of the shortcut keys 1 to 6.

The damage classes follow xBD's scale.
"""

from typing import NamedTuple

from dmgbench.core.damage_classes import Damage
from dmgbench.report.tables.counts import format_class_name
from dmgbench.results.correction import CANNOT_TELL, NOT_A_BUILDING


class LabelOption(NamedTuple):
    """One button of the labeling dialog.

    Attributes:
        label: Value written to the labels CSV.
        name: Button caption.
        description: Visual criteria for choosing this label.
    """

    label: str
    name: str
    description: str


_CLASS_DESCRIPTIONS = {
    Damage.NO_DAMAGE: "Roof as before; no water or burn marks",
    Damage.MINOR_DAMAGE: "Roofing missing, a tarpaulin, partly burnt, or water close by",
    Damage.MAJOR_DAMAGE: "Roof or walls partly collapsed, or standing in water or mud",
    Damage.DESTROYED: "Collapsed, burnt out, under water or mud, or gone",
}
LABEL_OPTIONS = [
    *(
        LabelOption(damage_class.label, format_class_name(damage_class), description)
        for damage_class, description in _CLASS_DESCRIPTIONS.items()
    ),
    LabelOption(NOT_A_BUILDING, "Not a building", "The polygon had no building before the event"),
    LabelOption(CANNOT_TELL, "Cannot tell", "Hidden by cloud, trees or blur. Use it sparingly"),
]
