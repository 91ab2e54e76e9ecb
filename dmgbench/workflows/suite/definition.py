"""The format of suite files, and their validation. The keys are documented in docs/suites.md."""

import re
import tomllib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from dmgbench.core.arguments import to_list
from dmgbench.core.errors import DmgbenchError, raise_validation_errors
from dmgbench.core.events import parse_training_names
from dmgbench.core.files import build_read_error
from dmgbench.core.model_metadata import ModelSpec
from dmgbench.core.text_formatting import convert_to_file_name
from dmgbench.core.timing_modes import TIMING_MODES
from dmgbench.data.error_collection import run_collecting_errors
from dmgbench.models.catalog import MODEL_NAMES, is_callable_reference
from dmgbench.models.registry import validate_model_spec

BUILT_IN_SUITES = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}
PRECISIONS = ("auto", "float", "fp32", "fp16", "bf16", "int8")
FAIRNESS_GROUPINGS = ("event", "hazard", "density")

type Text = Annotated[str, Meta(min_length=1)]
type Names = Text | list[Text]


class SyntheticData(Struct, frozen=True, forbid_unknown_fields=True):
    """The `synthetic` table of a dataset: the tile count, tile size in pixels and random seed for `write_sample`."""

    tiles: Annotated[int, Meta(ge=1, le=10_000)] = 6
    size: Annotated[int, Meta(ge=128, le=8192)] = 1024
    seed: Annotated[int, Meta(ge=0)] = 0


class DatasetEntry(Struct, frozen=True, kw_only=True):
    """A `[[datasets]]` table. After `read_suite`, it has a `name`, and either an absolute `path` or `synthetic`."""

    name: str = ""
    path: Text | None = None
    synthetic: SyntheticData | None = None
    events: Names = ""
    split: Text | None = None
    limit: Annotated[int, Meta(ge=1)] | None = None
    skip_unlabelled: bool = False
    include_trained: bool = False
    robustness: bool = False
    by: Names = ""
    timing_only: bool = False
    optional: bool = False


class ModelEntry(Struct, frozen=True, kw_only=True):
    """A `[[models]]` table. After `read_suite`, it has a `name`, and its paths are absolute."""

    name: str = ""
    model: Text | None = None
    predictions: Text | None = None
    weights: Text | None = None
    checkout: Text | None = None
    python: Text | None = None
    device: str = "auto"
    precision: str = "auto"
    compile: bool | None = None
    skip: bool = True
    trained_on: Names | None = None
    datasets: Names = ""
    timing_only: bool = False

    def to_spec(self) -> ModelSpec:
        """Return the arguments that load the model of an entry that has `model`."""
        assert self.model is not None
        return ModelSpec(
            self.model,
            weights=self.weights,
            checkout=self.checkout,
            python=self.python,
            device=self.device,
            precision=self.precision,
            compile=self.compile,
            skip=self.skip,
            trained_on=None if self.trained_on is None else parse_training_names(self.trained_on),
        )


class SpeedSettings(Struct, frozen=True, kw_only=True):
    """The `[speed]` table of a suite file, which configures `measure_speed`. `budget` is in seconds per model."""

    modes: Names = msgspec.field(default_factory=lambda: list(TIMING_MODES))
    budget: Annotated[float, Meta(gt=0, le=1e9)] = 20
    size: Annotated[int, Meta(ge=128, le=2048)] | None = None
    price_per_hour: Annotated[float, Meta(ge=0, le=1e9)] | None = None
    machine_name: Text | None = None
    workers: Annotated[int, Meta(ge=0)] | None = None
    batch_size: Annotated[int, Meta(ge=1)] | None = None
    datasets: Names = ""


class _TopLevelTable(Struct, frozen=True, kw_only=True):
    name: Text | None = None
    machine_name: Text | None = None
    quoted: bool = False
    datasets: list[dict[str, Any]] = []
    models: list[dict[str, Any]] = []
    speed: dict[str, Any] | None = None


@dataclass(frozen=True)
class Suite:
    """A validated suite.

    Attributes:
        name: The suite's name.
        path: The absolute path of its file.
        datasets: The datasets, in file order.
        models: The models and directories of saved masks, in file order.
        speed: The timing settings, or None if nothing is timed.
        machine_name: The name of the machine, if the file has one.
        quoted: Whether the report shows published metrics beside the measured ones.
    """

    name: str
    path: Path
    datasets: list[DatasetEntry]
    models: list[ModelEntry]
    speed: SpeedSettings | None
    machine_name: str | None
    quoted: bool


def list_names(names: str | Sequence[str]) -> list[str]:
    """Convert the value of a key that accepts one name or several to a list.

    Args:
        names: One name or a list of names. An empty string means that the key is absent.

    Returns:
        The names as a list, which is empty if the key is absent.
    """
    return to_list(names or None)


def includes_dataset(dataset_names: str | Sequence[str], dataset: DatasetEntry) -> bool:
    """Test whether the value of a `datasets` key selects a dataset.

    Args:
        dataset_names: Value of the `datasets` key. Empty selects every dataset.
        dataset: Entry whose `name` is matched.

    Returns:
        True if the dataset is selected.
    """
    return not dataset_names or dataset.name in list_names(dataset_names)


@contextmanager
def locate_errors(suite_path: Path, table_name: str) -> Iterator[None]:
    """Prefix each message of a `DmgbenchError` from the block with its location in a suite file.

    Args:
        suite_path: Path of the TOML file, for the message prefix.
        table_name: The table, such as "[[models]] 2".
    """
    try:
        yield
    except DmgbenchError as error:
        raise_validation_errors([f"{suite_path}, {table_name}: {message}" for message in error.messages])


def read_suite(source: str | Path, data_directories: str | Path | Mapping[str, str | Path] | None = None) -> Suite:
    """Read a suite, and check its keys, values and paths.

    Args:
        source: A TOML file, or the name of a built-in suite.
        data_directories: A directory for the datasets that have no `path`, or directories by dataset name,
            which replace `path`.

    Returns:
        The suite, with default names filled in and paths resolved relative to its file.

    Raises:
        DmgbenchError: If the file is unreadable or invalid. The message lists every error with its line or table.
    """
    suite_path = Path(source)
    if not suite_path.is_file():
        if str(source).lower() not in BUILT_IN_SUITES:
            raise DmgbenchError(
                f"There is no suite file {source}. Specify a TOML file, or one of {', '.join(BUILT_IN_SUITES)}."
            )
        suite_path = BUILT_IN_SUITES[str(source).lower()]
    with locate_errors(suite_path, "top level"):
        top_level_table = _convert_table(_read_toml(suite_path), _TopLevelTable)
    base_directory = suite_path.absolute().parent

    def read_table(table_name: str, table_content: dict[str, Any], table_type: type[Struct], resolve_entry: Any) -> Any:
        with locate_errors(suite_path, table_name):
            return resolve_entry(_convert_table(table_content, table_type))

    resolve_dataset, resolve_model = (
        partial(_resolve_dataset, base_directory, data_directories),
        partial(_resolve_model, base_directory),
    )
    entries = run_collecting_errors(
        *(
            partial(read_table, f"[[datasets]] {table_number}", table_content, DatasetEntry, resolve_dataset)
            for table_number, table_content in enumerate(top_level_table.datasets, 1)
        ),
        *(
            partial(read_table, f"[[models]] {table_number}", table_content, ModelEntry, resolve_model)
            for table_number, table_content in enumerate(top_level_table.models, 1)
        ),
        partial(read_table, "[speed]", top_level_table.speed or {}, SpeedSettings, _resolve_speed),
    )
    suite = Suite(
        name=top_level_table.name or suite_path.stem,
        path=suite_path.absolute(),
        datasets=[entry for entry in entries if isinstance(entry, DatasetEntry)],
        models=[entry for entry in entries if isinstance(entry, ModelEntry)],
        speed=None if top_level_table.speed is None else entries[-1],
        machine_name=top_level_table.machine_name or entries[-1].machine_name,
        quoted=top_level_table.quoted,
    )
    raise_validation_errors(
        [f"{suite_path}, {message}" for message in _find_cross_table_errors(suite, data_directories)]
    )
    return suite


def _read_toml(suite_path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(suite_path.read_text("utf-8-sig"))
    except OSError as error:
        raise build_read_error(error) from error
    except UnicodeDecodeError as error:
        raise DmgbenchError("the file is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        raise DmgbenchError(
            f"invalid TOML: {error}. Put text in quotes, and a path with backslashes in single quotes."
        ) from error


def _convert_table[Table: Struct](table_content: dict[str, Any], table_type: type[Table]) -> Table:
    """Convert a table whose keys may be spelled with hyphens, like the command-line options."""
    valid_keys = table_type.__struct_fields__
    values_by_field, error_messages = {}, []
    for key, value in table_content.items():
        if (field_name := key.lower().replace("-", "_")) not in valid_keys:
            similar_keys = get_close_matches(field_name, valid_keys, 1)
            hint = f"Did you mean {similar_keys[0]}?" if similar_keys else f"The keys are {', '.join(valid_keys)}."
            error_messages.append(f"unknown key {key!r}. {hint}")
        elif field_name in values_by_field:
            error_messages.append(f"the key {field_name} is specified twice. Remove one.")
        values_by_field[field_name] = value
    raise_validation_errors(error_messages)
    try:
        return msgspec.convert(values_by_field, table_type)
    except msgspec.ValidationError as error:
        raise DmgbenchError(f"{str(error).replace('`$.', '`')}. The keys are described in docs/suites.md.") from error


def _resolve_dataset(
    base_directory: Path, data_directories: str | Path | Mapping[str, str | Path] | None, dataset_entry: DatasetEntry
) -> DatasetEntry:
    dataset_name = dataset_entry.name.strip() or (Path(dataset_entry.path).name if dataset_entry.path else "") or "data"
    dataset_entry = replace(
        dataset_entry, name=dataset_name, by=_normalize_choices("by", dataset_entry.by, FAIRNESS_GROUPINGS)
    )
    if dataset_entry.path and dataset_entry.synthetic:
        raise DmgbenchError("both path and synthetic are specified. Remove one.")
    default_data_path = None if dataset_entry.path or dataset_entry.synthetic else data_directories
    data_path = data_directories.get(dataset_name) if isinstance(data_directories, Mapping) else default_data_path
    if data_path is not None:
        return replace(dataset_entry, path=_resolve_path(Path.cwd(), "--data", str(data_path)), synthetic=None)
    if not (dataset_entry.path or dataset_entry.synthetic):
        raise DmgbenchError(f"the dataset {dataset_name} has no path. Specify its directory with --data.")
    return replace(dataset_entry, path=_resolve_path(base_directory, "path", dataset_entry.path))


def _resolve_model(base_directory: Path, model_entry: ModelEntry) -> ModelEntry:
    model_reference = (
        model_entry.model.lower()
        if model_entry.model and model_entry.model.lower() in MODEL_NAMES
        else model_entry.model
    )
    model_name = model_entry.name.strip() or model_reference or Path(model_entry.predictions or "").name
    if model_entry.predictions:
        if model_entry != ModelEntry(
            name=model_entry.name, predictions=model_entry.predictions, datasets=model_entry.datasets
        ):
            raise DmgbenchError("predictions runs no model, so only name and datasets apply. Remove the other keys.")
        return replace(
            model_entry,
            name=model_name,
            predictions=_resolve_path(base_directory, "predictions", model_entry.predictions),
        )
    if not model_reference:
        raise DmgbenchError('there is no model key. Add one, such as model = "slim".')
    # `validate_model_spec` explains how to name a Python file.
    if (
        Path(model_reference).suffix[1:]
        and not is_callable_reference(model_reference)
        and not re.search(r"\.py(:|$)", model_reference)
    ):
        model_reference = str(_resolve_path(base_directory, "model", model_reference))
    is_command_name = model_entry.python and Path(model_entry.python).name == model_entry.python  # looked up on PATH
    model_entry = replace(
        model_entry,
        name=model_name,
        model=model_reference,
        weights=_resolve_path(base_directory, "weights", model_entry.weights),
        checkout=_resolve_path(base_directory, "checkout", model_entry.checkout),
        python=model_entry.python if is_command_name else _resolve_path(base_directory, "python", model_entry.python),
        precision=_normalize_choices("precision", model_entry.precision or "auto", PRECISIONS)[0],
    )
    validate_model_spec(model_entry.to_spec())
    return model_entry


def _resolve_speed(speed_settings: SpeedSettings) -> SpeedSettings:
    if not speed_settings.modes:
        raise DmgbenchError(f"modes is empty. Choose from {', '.join(TIMING_MODES)}.")
    return replace(speed_settings, modes=_normalize_choices("modes", speed_settings.modes, list(TIMING_MODES)))


def _resolve_path(base_directory: Path, key: str, path_text: str | None) -> str | None:
    if path_text is None:
        return None
    path = base_directory / Path(path_text).expanduser()
    if not path.exists():
        raise DmgbenchError(f"{key} is {path_text!r}, but there is no {path}. Correct the path.")
    return str(path)


def _normalize_choices(key: str, specified_values: str | Sequence[str], valid_values: Sequence[str]) -> list[str]:
    normalized_values = [value.strip().lower() for value in list_names(specified_values)]
    if unknown_values := [value for value in normalized_values if value not in valid_values]:
        raise DmgbenchError(
            f"{key} has the unknown value {unknown_values[0]!r}. Choose from {', '.join(valid_values)}."
        )
    return normalized_values


def _find_cross_table_errors(
    suite: Suite, data_directories: str | Path | Mapping[str, str | Path] | None
) -> Iterator[str]:
    dataset_names = [dataset.name for dataset in suite.datasets]
    if not suite.models:
        yield "top level: there is no [[models]] table. Add one for each model."
    if not (suite.datasets or suite.speed):
        yield "top level: there is no [[datasets]] or [speed] table, so there is nothing to run."
    if suite.speed is None and any(
        [entry.timing_only for entry in suite.datasets] + [entry.timing_only for entry in suite.models]
    ):
        yield "top level: timing_only is set, but there is no [speed] table. Add one."
    for table_name, names in (
        ("[[datasets]]", [convert_to_file_name(name).lower() for name in dataset_names]),
        ("[[models]]", [model.name for model in suite.models]),
    ):
        for name in (name for name, name_count in Counter(names).items() if name_count > 1):
            yield f"{table_name}: several tables have the name {name!r}. Give each a different name."
    dataset_names_by_table = {
        f"[[models]] {table_number}": model.datasets for table_number, model in enumerate(suite.models, 1)
    }
    dataset_names_by_table["[speed]"] = suite.speed.datasets if suite.speed else ""
    dataset_names_by_table["--data"] = list(data_directories) if isinstance(data_directories, Mapping) else ""
    for table_name, referenced_names in dataset_names_by_table.items():
        for name in (name for name in list_names(referenced_names) if name not in dataset_names):
            yield f"{table_name}: there is no dataset {name!r}. Choose from {', '.join(dataset_names)}."
    if isinstance(data_directories, str | Path) and str(Path.cwd() / Path(data_directories).expanduser()) not in (
        dataset.path for dataset in suite.datasets
    ):
        yield f"--data: every dataset has a path. To replace one, write NAME={data_directories}."
