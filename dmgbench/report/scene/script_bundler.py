"""Bundler for the scene page's JavaScript modules, because a page opened from a file: URL cannot import modules."""

import re
from graphlib import TopologicalSorter
from importlib.resources import files

_IMPORT_PATTERN = re.compile(r'^import .*"\./(.+)";\n', re.MULTILINE)
_EXPORT_PATTERN = re.compile(r"^export ", re.MULTILINE)


def bundle_scripts() -> str:
    """Concatenate the modules in dependency order, without their import and export syntax.

    The modules share one scope, so their top-level names must be unique.

    Returns:
        The source of a single module script.
    """
    template_paths = sorted((files("dmgbench.report") / "templates" / "scene").iterdir(), key=str)
    sources_by_module = {path.name: path.read_text("utf-8") for path in template_paths if path.name.endswith(".js")}
    module_order = TopologicalSorter(
        {module_name: _IMPORT_PATTERN.findall(source) for module_name, source in sources_by_module.items()}
    ).static_order()
    return "\n".join(
        _EXPORT_PATTERN.sub("", _IMPORT_PATTERN.sub("", sources_by_module[module_name])) for module_name in module_order
    )
