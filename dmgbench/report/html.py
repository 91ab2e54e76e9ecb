"""Jinja template rendering. All values are autoescaped, and pages embed their assets."""

import base64
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2

from dmgbench.core.damage_classes import BUILDING_CLASSES, CLASS_COLORS, Damage
from dmgbench.core.files import write_bytes
from dmgbench.report.tables.counts import format_class_name


def write_page(output_path: Path, template_name: str, **context: Any) -> None:
    """Render a template and write it atomically.

    Args:
        output_path: Output HTML file.
        template_name: Template path relative to `templates/`.
        **context: Template variables.

    Raises:
        DmgbenchError: If `output_path` cannot be written.
    """
    write_bytes(output_path, _get_environment().get_template(template_name).render(context).encode(errors="replace"))


def format_hex_color(damage_class: Damage) -> str:
    """Format the display color of a damage class for CSS.

    Args:
        damage_class: Class whose palette color is formatted.

    Returns:
        The color as `#rrggbb`.
    """
    return "#{:02x}{:02x}{:02x}".format(*CLASS_COLORS[damage_class])


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dmgbench.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "base64": lambda content: base64.b64encode(content).decode(),
        "hex_color": format_hex_color,
        "class_name": format_class_name,
        "thousands": "{:,}".format,
        "percent": lambda fraction: f"{100 * fraction:.2f}%",
    }
    environment.globals |= {"CLASSES": BUILDING_CLASSES, "VERSION": version("dmgbench")}
    return environment
