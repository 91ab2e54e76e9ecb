"""Discovery of the files that an external model reads, so that its identity changes with any of them."""

import os
import re
import site
import sys
from collections.abc import Iterator
from pathlib import Path

SOURCE_SUFFIXES = (".py", ".sh", ".toml", ".yaml", ".yml")
# Protobuf encoding of {key: "location", value: FILE}. onnxruntime does not expose it, and onnx is optional.
_LOCATION_ENTRY = re.compile(rb"\n\x08location\x12([\x80-\xff]?[\x01-\x7f])")


def list_onnx_files(model_path: Path) -> list[Path]:
    """List the files of an ONNX model.

    Args:
        model_path: ONNX file.

    Returns:
        `model_path`, followed by the existing external data files that it references.
    """
    model_bytes, data_file_names = model_path.read_bytes(), set()
    for match in _LOCATION_ENTRY.finditer(model_bytes):
        name_length = sum((byte & 127) << 7 * byte_index for byte_index, byte in enumerate(match[1]))
        data_file_names.add(os.fsdecode(model_bytes[match.end() : match.end() + name_length]))
    return [
        model_path,
        *(
            model_path.parent / file_name
            for file_name in sorted(data_file_names)
            if (model_path.parent / file_name).is_file()
        ),
    ]


def list_model_files(path: Path) -> list[Path]:
    """List the files at a path, excluding hidden files, caches and virtual environments.

    Args:
        path: File or directory.

    Returns:
        `path` itself if it is a file, otherwise the sorted files below it.
    """
    return [path] if path.is_file() else sorted(_walk_model_files(path))


def list_source_files(checkout_directory: Path) -> list[Path]:
    """List the source and configuration files of a checkout.

    Args:
        checkout_directory: Repository directory.

    Returns:
        The sorted files whose suffix is in `SOURCE_SUFFIXES`.
    """
    return [path for path in list_model_files(checkout_directory) if path.suffix in SOURCE_SUFFIXES]


def list_imported_files(module_name: str) -> list[Path]:
    """List the local source files that a module may depend on.

    Args:
        module_name: Name of an imported module.

    Returns:
        The sorted files of the imported modules in its package and, unless that package is in site-packages, of the
        imported modules in the same parent directory.
    """
    package_name = module_name.partition(".")[0]
    module_path = Path(sys.modules[module_name].__file__ or "")
    import_directory = module_path.parents[module_name.count(".") + (module_path.stem == "__init__")]
    is_installed = import_directory in map(Path, [*site.getsitepackages(), site.getusersitepackages()])
    source_paths = set()
    for loaded_name, loaded_module in list(sys.modules.items()):
        top_level_name, module_file = (
            loaded_name.partition(".")[0],
            getattr(loaded_module, "__dict__", {}).get("__file__"),
        )
        if module_file and top_level_name != "dmgbench" and (top_level_name == package_name or not is_installed):
            source_path = Path(module_file)
            if (
                source_path.is_relative_to(import_directory / top_level_name)
                or source_path == import_directory / f"{top_level_name}.py"
            ):
                source_paths.add(source_path)
    return sorted(filter(Path.is_file, source_paths))


def _walk_model_files(root_directory: Path) -> Iterator[Path]:
    """Yield the files below `root_directory`, skipping hidden files, caches and virtual environments."""
    for directory, subdirectories, file_names in os.walk(root_directory):
        subdirectories[:] = [
            name for name in subdirectories if name[0] != "." and not _is_generated_directory(Path(directory, name))
        ]
        yield from filter(Path.is_file, (Path(directory, name) for name in file_names if name[0] != "."))


def _is_generated_directory(directory: Path) -> bool:
    return directory.name == "__pycache__" or any(directory.glob("pyvenv.cfg")) or any(directory.glob("conda-meta"))
