"""Tests that docs/architecture.md matches the source tree."""

import re
import tomllib
from pathlib import Path

REPOSITORY_ROOT = Path(__file__).parents[1]
PACKAGE_DIRECTORY = REPOSITORY_ROOT / "dmgbench"
ARCHITECTURE_DOCS = (REPOSITORY_ROOT / "docs" / "architecture.md").read_text("utf-8")
DIRECTORY_PATTERN = re.compile(r"`([\w/]+)/`")
DIRECTORIES_BY_LAYER = {
    layer: DIRECTORY_PATTERN.findall(description)
    for layer, description in re.findall(r"^\| `(\w+)/` \|(.*)", ARCHITECTURE_DOCS, re.M)
}
DOCUMENTED_DIRECTORIES = {
    PACKAGE_DIRECTORY / layer / directory
    for layer, directories in DIRECTORIES_BY_LAYER.items()
    for directory in ("", *directories)
}


def test_documented_directories_exist():
    names_in_prose = DIRECTORY_PATTERN.findall(re.sub(r"^\|.*", "", ARCHITECTURE_DOCS, flags=re.M))

    assert [directory for directory in DOCUMENTED_DIRECTORIES if not directory.is_dir()] == []
    assert [
        name for name in names_in_prose if not ((REPOSITORY_ROOT / name).is_dir() or name in DIRECTORIES_BY_LAYER)
    ] == []


def test_every_package_is_documented():
    assert {path.parent for path in PACKAGE_DIRECTORY.glob("*/**/__init__.py")} - DOCUMENTED_DIRECTORIES == set()


def test_documented_layer_order_matches_import_contracts():
    contracts = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text("utf-8"))["tool"]["importlinter"][
        "contracts"
    ]
    layer_contracts = [contract for contract in contracts if contract["type"] == "layers"]
    layers_by_container = {contract["containers"][0]: contract["layers"][::-1] for contract in layer_contracts}

    assert layers_by_container == {
        "dmgbench": list(DIRECTORIES_BY_LAYER),
        "dmgbench.geo": ["grid", *DIRECTORIES_BY_LAYER["geo"]],
    }


def test_test_directories_mirror_package_layout():
    directories = {
        path.parent.relative_to(REPOSITORY_ROOT / "tests") for path in (REPOSITORY_ROOT / "tests").rglob("test_*.py")
    }

    assert [
        directory
        for directory in directories
        if not ((PACKAGE_DIRECTORY / directory).is_dir() or (REPOSITORY_ROOT / directory).is_dir())
    ] == []
