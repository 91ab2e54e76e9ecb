"""Adapter that runs a solution's single-pair script as configured in its `solution.toml`."""

import os
import re
import secrets
import shutil
import sys
import tempfile
import weakref
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from dmgbench.core.damage_classes import Image
from dmgbench.core.errors import DmgbenchError
from dmgbench.core.files import compute_sha256, write_bytes
from dmgbench.core.hardware import list_visible_gpus, parse_gpu_index
from dmgbench.core.identity import IdentityText, compute_fingerprint, serialize_record
from dmgbench.core.model_metadata import ModelCard, ModelSpec
from dmgbench.core.prediction import Prediction
from dmgbench.data.codecs import encode_xbd_png
from dmgbench.data.masks import read_class_indices
from dmgbench.models.damage_model import DamageModel
from dmgbench.models.external.outputs import build_prediction_from_masks
from dmgbench.models.external.process import ProcessExit, run_process
from dmgbench.models.external.settings import SizeMultiple, TrainingData, WindowSize, parse_training_data, read_settings
from dmgbench.models.external.source_files import list_model_files, list_source_files

PLACEHOLDER_PATTERN = re.compile(r"\{(\w+)\}")
PLACEHOLDER_NAMES = ("python", "checkout", "weights", "pre", "post", "buildings", "damage")


class Script(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The keys of a script's TOML file, documented in docs/your-model.md."""

    command: tuple[str, ...]
    gpu_flags: tuple[str, ...] | None = None  # None if the script runs only on the CPU
    folder: str = "."  # working directory, relative to the checkout
    weights: str | None = None  # path at which the script expects its weights, relative to `folder`
    isolate: bool = False  # run in a new directory of symlinks, for scripts that leave temporary files
    timeout_s: Annotated[float, Meta(gt=0, le=1e6)] = 3600
    multiple: SizeMultiple = 1
    window: WindowSize = 1024
    name: str | None = None
    licence: str | None = None  # license of the weights
    repository: str | None = None  # URL from which to clone the checkout
    precision: str = "own"
    parameters: int | None = None
    passes: int | None = None
    trained_on: TrainingData | None = None

    def __post_init__(self) -> None:
        if unknown_placeholders := sorted(self.placeholders - set(PLACEHOLDER_NAMES)):
            raise ValueError(
                f"`command` has {{{unknown_placeholders[0]}}}, which is not one of {', '.join(PLACEHOLDER_NAMES)}"
            )
        if not self.placeholders >= {"pre", "post", "damage"}:
            raise ValueError(f"`command` must pass {{pre}}, {{post}} and {{damage}}, but is {list(self.command)}")

    @property
    def identity(self) -> IdentityText:
        return serialize_record(
            "Script",
            {
                "command": self.command,
                "gpu_flags": self.gpu_flags,
                "folder": self.folder,
                "weights": self.weights,
                "isolate": self.isolate,
                "timeout_s": self.timeout_s,
                "multiple": self.multiple,
                "window": self.window,
                "name": self.name,
                "licence": self.licence,
                "repository": self.repository,
                "precision": self.precision,
                "parameters": self.parameters,
                "passes": self.passes,
                "trained_on": self.trained_on,
            },
        )

    @property
    def script_files(self) -> list[str]:
        return [argument for argument in self.command[:2] if argument.endswith((".py", ".sh")) and "{" not in argument]

    @property
    def placeholders(self) -> set[str]:
        return {
            name
            for argument in (*self.command, *(self.gpu_flags or ()))
            for name in PLACEHOLDER_PATTERN.findall(argument)
        }


class PairFiles:
    """The files of one pair, in a temporary directory that is deleted when this object is garbage collected."""

    def __init__(self, pre: Image, post: Image) -> None:
        self.shape = pre.shape[:2]
        self.root = Path(tempfile.mkdtemp(prefix="dmgbench-"))
        weakref.finalize(self, shutil.rmtree, self.root, ignore_errors=True)
        # Use a random name: some scripts derive scratch file names from it and would reuse those of an earlier run.
        tile_name = f"pair_{secrets.randbelow(10**8):08}"
        suffixes_by_role = {
            "pre": "pre_disaster",
            "post": "post_disaster",
            "buildings": "localization",
            "damage": "damage",
        }
        self.paths = {role: self.root / f"{tile_name}_{suffix}.png" for role, suffix in suffixes_by_role.items()}
        for role, image in (("pre", pre), ("post", post)):
            write_bytes(self.paths[role], encode_xbd_png(image))


class ScriptModel(DamageModel):
    in_process = False

    def __init__(self, script: Script, toml_path: Path, spec: ModelSpec) -> None:
        self.script, self.toml_path = script, toml_path
        self.multiple, self.window = script.multiple, max(script.window, script.multiple)
        self.trained_on = parse_training_data(script.trained_on)
        self.name = script.name or spec.model
        self.checkout = self._find_checkout(spec.checkout)
        self.script_directory = self.checkout / script.folder
        self.python = _find_python(spec.python)
        self.weights = self._find_weights(spec.weights)
        self.card = ModelCard(
            name=self.name,
            device=self._select_device(spec.device),
            precision=script.precision,
            parameters=script.parameters,
            passes=script.passes,
            licence=script.licence,
            weights_sha256=compute_sha256(*list_model_files(self.weights)) if self.weights else None,
            settings_sha256=compute_fingerprint(script, *map(compute_sha256, list_source_files(self.checkout))),
        )
        self.environment = self._build_environment()

    def prepare(self, pre: Image, post: Image) -> list[PairFiles]:
        pair_file_sets = [PairFiles(*pair) for pair in zip(pre, post, strict=True)]
        if self.script.isolate:
            for pair_files in pair_file_sets:
                self._create_isolated_directory(self._get_working_directory(pair_files))
        return pair_file_sets

    def forward(self, inputs: list[PairFiles]) -> list[PairFiles]:
        for pair_files in inputs:
            self._run_script(pair_files)
        return inputs

    def decide(self, scores: list[PairFiles]) -> list[Prediction]:
        return [
            build_prediction_from_masks(
                self._read_mask(pair_files, "buildings"),
                self._read_mask(pair_files, "damage"),
                pair_files.shape,
                self.name,
            )
            for pair_files in scores
        ]

    def _find_checkout(self, checkout_option: str | None) -> Path:
        if checkout_option is None and self.script.repository:
            raise DmgbenchError(
                f"{self.name} runs its authors' script. Clone {self.script.repository} and pass it with --checkout."
            )
        checkout_directory = (
            Path(checkout_option).expanduser() if checkout_option else self.toml_path.parent
        ).absolute()
        for required_path in (".", *self.script.script_files):
            if not (checkout_directory / self.script.folder / required_path).exists():
                raise DmgbenchError(
                    f"There is no {checkout_directory / self.script.folder / required_path}, which {self.name} runs. "
                    "Specify the root directory of its repository with --checkout."
                )
        return checkout_directory

    def _find_weights(self, weights_option: str | None) -> Path | None:
        default_weights, has_placeholder = self.script.weights, "weights" in self.script.placeholders
        is_linked = self.script.isolate and default_weights is not None and len(Path(default_weights).parts) == 1
        if weights_option and not has_placeholder and not is_linked:
            raise DmgbenchError(f"{self.toml_path} has no {{weights}} in `command`. Add it, or omit --weights.")
        weights_path = (
            Path(weights_option).expanduser().absolute()
            if weights_option
            else self.script_directory / default_weights
            if default_weights
            else None
        )
        if weights_path is None and not has_placeholder:
            return None
        if weights_path is None or not (weights_path.is_file() or any(weights_path.glob("[!.]*"))):
            location_suffix = f" in {weights_path}" if weights_path else ""
            raise DmgbenchError(
                f"There are no weights for {self.name}{location_suffix}. Specify them with --weights NAME=PATH."
            )
        return weights_path

    def _select_device(self, device: str) -> str:
        gpu_index = parse_gpu_index(device)
        if device == "auto":
            return "cuda:0" if self.script.gpu_flags is not None and list_visible_gpus() else "cpu"
        if device == "cpu":
            return device
        if self.script.gpu_flags is None:
            raise DmgbenchError(
                f"The script of {self.name} has no `gpu_flags`, so it runs on the CPU. Use --device cpu."
            )
        if gpu_index >= len(list_visible_gpus()):
            raise DmgbenchError(f"There is no device {device}. Use --device cpu, or check the driver with nvidia-smi.")
        return f"cuda:{gpu_index}"

    def _get_working_directory(self, pair_files: PairFiles) -> Path:
        return pair_files.root / "work" if self.script.isolate else self.script_directory

    def _create_isolated_directory(self, working_directory: Path) -> None:
        target_paths_by_name = {entry.name: entry for entry in self.script_directory.iterdir()}
        if self.weights and self.script.weights and "weights" not in self.script.placeholders:
            target_paths_by_name[Path(self.script.weights).name] = self.weights
        working_directory.mkdir()
        for name, target_path in target_paths_by_name.items():
            (working_directory / name).symlink_to(target_path)

    def _run_script(self, pair_files: PairFiles) -> None:
        output_roles = [role for role in ("buildings", "damage") if role in self.script.placeholders]
        for role in output_roles:
            pair_files.paths[role].unlink(missing_ok=True)
        command = self._build_command(pair_files)
        try:
            process_exit = run_process(
                command, self._get_working_directory(pair_files), self.environment, self.script.timeout_s
            )
        except OSError as error:
            raise DmgbenchError(
                f"Cannot start {command[0]}: {error.strerror}. Check --python, and `command` in {self.toml_path}."
            ) from error
        if process_exit.timed_out:
            timeout_text = f"{self.script.timeout_s:g} s"
            raise self._build_script_error(
                f"timed out after {timeout_text}. Increase `timeout_s` in {self.toml_path}", process_exit
            )
        if process_exit.exit_code:
            raise self._build_script_error(
                f"exited with status {process_exit.exit_code}. Check --python and --weights", process_exit
            )
        for role in output_roles:
            if not pair_files.paths[role].is_file():
                raise self._build_script_error(
                    f"wrote nothing to {{{role}}}. Check --python, --weights and `command`", process_exit
                )

    def _build_command(self, pair_files: PairFiles) -> list[str]:
        values_by_placeholder = {
            "python": self.python,
            "checkout": self.checkout,
            "weights": self.weights,
            **pair_files.paths,
        }
        gpu_flags = () if self.card.device == "cpu" else self.script.gpu_flags or ()
        return [
            PLACEHOLDER_PATTERN.sub(lambda match: str(values_by_placeholder[match[1]]), argument)
            for argument in (*self.script.command, *gpu_flags)
        ]

    def _build_environment(self) -> dict[str, str]:
        gpu_index = self.card.device.partition(":")[2]
        return os.environ | {
            "PATH": os.pathsep.join([str(self.python.parent), *os.get_exec_path()]),  # for scripts that call `python`
            "CUDA_VISIBLE_DEVICES": list_visible_gpus()[int(gpu_index)] if gpu_index else "",
        }

    def _read_mask(self, pair_files: PairFiles, role: str) -> Any:
        if role not in self.script.placeholders:
            return None
        try:
            return read_class_indices(pair_files.paths[role])
        except DmgbenchError as error:
            raise DmgbenchError(f"The script of {self.name} wrote an invalid {{{role}}} file: {error}") from error

    def _build_script_error(self, failure_summary: str, process_exit: ProcessExit) -> DmgbenchError:
        output_suffix = f" Its last output:\n{process_exit.output_tail}" if process_exit.output_tail else ""
        return DmgbenchError(f"The script of {self.name} {failure_summary}.{output_suffix}")


def _find_python(python_option: str | None) -> Path:
    executable = shutil.which(Path(python_option).expanduser()) if python_option else sys.executable
    if not executable:
        raise DmgbenchError(
            f"{python_option} is not an executable. Pass an interpreter to --python, such as venv/bin/python."
        )
    return Path(executable).absolute()  # do not resolve: a virtual environment's python is a symlink


def load_script_model(toml_path: Path, spec: ModelSpec) -> ScriptModel:
    """Load a model that runs as an external script.

    Args:
        toml_path: The script's TOML file.
        spec: Device, precision and weights selected by the caller.

    Returns:
        An adapter that starts one subprocess per pair.

    Raises:
        DmgbenchError: If the TOML file is invalid or describes a network, or the checkout, interpreter, weights or
            device is unavailable.
    """
    for suffix in (".onnx", ".pt2", ".pt"):
        if toml_path.with_suffix(suffix).is_file() and "command" not in read_settings(toml_path, dict):
            raise DmgbenchError(f"{toml_path} only describes a network. Use --model {toml_path.with_suffix(suffix)}.")
    return ScriptModel(read_settings(toml_path, Script), toml_path, spec)
