"""QGIS styles, which QGIS applies on load from the `layer_styles` table of a GeoPackage."""

from itertools import pairwise

import pyarrow as pa

from dmgbench.core.damage_classes import BUILDING_CLASSES, CLASS_COLORS, Damage
from dmgbench.geo.vectors.layer import GEOMETRY_COLUMN

DESTROYED_FRACTION_BREAKS = (0, 0.01, 0.1, 0.25, 0.5, 1)


def build_buildings_style() -> str:
    """Return the QML style that colors buildings by damage class."""
    categories_xml = "".join(
        f'<category value="{damage_class.label}" label="{damage_class.label}" symbol="{symbol_index}" render="true"/>'
        for symbol_index, damage_class in enumerate(BUILDING_CLASSES)
    )
    symbols = [
        _format_fill_symbol(symbol_index, (*CLASS_COLORS[damage_class], 170), CLASS_COLORS[damage_class])
        for symbol_index, damage_class in enumerate(BUILDING_CLASSES)
    ]
    return _format_style("categorizedSymbol", "damage", f"<categories>{categories_xml}</categories>", symbols)


def build_districts_style() -> str:
    """Build the style that colors districts by the destroyed fraction of their assessed buildings.

    A district with a low destroyed fraction is gray if at least half of it is not assessed.

    Returns:
        The QML document.
    """
    style_classes = [(-1.0, -0.5, "mostly not assessed", (*CLASS_COLORS[Damage.NOT_ASSESSED], 110))] + [
        (
            lower_bound,
            upper_bound,
            f"{lower_bound:.0%}-{upper_bound:.0%} of assessed destroyed",
            (*CLASS_COLORS[Damage.DESTROYED], 25 * symbol_index),
        )
        for symbol_index, (lower_bound, upper_bound) in enumerate(pairwise(DESTROYED_FRACTION_BREAKS))
    ]
    ranges_xml = "".join(
        f'<range lower="{lower_bound}" upper="{upper_bound}" label="{label}" symbol="{symbol_index}" render="true"/>'
        for symbol_index, (lower_bound, upper_bound, label, _) in enumerate(style_classes)
    )
    symbols = [
        _format_fill_symbol(symbol_index, color, (40, 40, 40)) for symbol_index, (*_, color) in enumerate(style_classes)
    ]
    fraction_expression = "coalesce(assessed_share_destroyed, -1)"
    unassessed_expression = "2 * not_assessed &gt;= buildings or seen_share &lt; 0.5"
    value_expression = (
        f"if(({unassessed_expression}) and {fraction_expression} &lt; {DESTROYED_FRACTION_BREAKS[2]}, "
        f"-1, {fraction_expression})"
    )
    return _format_style("graduatedSymbol", value_expression, f"<ranges>{ranges_xml}</ranges>", symbols)


def build_style_table(styles_by_layer: dict[str, str]) -> pa.Table:
    """Build the `layer_styles` table.

    Args:
        styles_by_layer: QML document for each layer name.

    Returns:
        A table with one default style per layer.
    """
    empty_fields = dict.fromkeys(("styleSLD", "description", "owner", "ui", "update_time"), "")
    return pa.Table.from_pylist(
        [
            {
                "f_table_catalog": "",
                "f_table_schema": "",
                "f_table_name": layer_name,
                "f_geometry_column": GEOMETRY_COLUMN,
            }
            | {"styleName": "damage", "styleQML": style, **empty_fields, "useAsDefault": True}
            for layer_name, style in styles_by_layer.items()
        ]
    )


def _format_style(renderer_type: str, value_expression: str, classes_xml: str, symbols: list[str]) -> str:
    return (
        f'<qgis version="3.22.0" styleCategories="Symbology">'
        f'<renderer-v2 type="{renderer_type}" attr="{value_expression}">'
        f"{classes_xml}<symbols>{''.join(symbols)}</symbols></renderer-v2></qgis>"
    )


def _format_fill_symbol(symbol_index: int, fill_color: tuple[int, ...], outline_color: tuple[int, ...]) -> str:
    symbol_options = {"color": fill_color, "outline_color": (*outline_color, 255), "outline_width": (0.26,)}
    options_xml = "".join(
        f'<Option name="{key}" type="QString" value="{",".join(map(str, value))}"/>'
        for key, value in symbol_options.items()
    )
    return (
        f'<symbol name="{symbol_index}" type="fill" alpha="1"><layer class="SimpleFill" enabled="1">'
        f'<Option type="Map">{options_xml}</Option></layer></symbol>'
    )
