"""Inference on the int8 graph that `quantise` creates from a user's network. This module does not import torch."""

import hashlib
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from dmgbench.models.external.described_model import translate_errors
from dmgbench.models.external.description import Description
from dmgbench.models.external.onnx_file import CPU_PROVIDER, OnnxModel
from dmgbench.models.runtime.onnx_session import build_session_options, import_onnxruntime


class Int8NetworkFile(Struct, frozen=True):
    """Contents of the MessagePack `.int8` file stored next to the weights of a user's network."""

    graph: bytes  # an ONNX model whose weights are between -64 and 64
    description: Description
    checkpoint_sha256: str
    settings_sha256: str  # hash of the float network's code and description
    parameters: int | None


class Int8NetworkModel(OnnxModel):
    runs_in_workers = True

    def __init__(self, int8_file: Int8NetworkFile, int8_path: Path, model_name: str) -> None:
        self._graph = int8_file.graph
        with translate_errors(f"onnxruntime cannot load {int8_path}", "Run `dmgbench quantise` again"):
            session = self._open_session()
        super().__init__(session, int8_file.description, int8_path, model_name)
        self.card = replace(
            self.card,
            precision="int8",
            parameters=int8_file.parameters,
            weights_sha256=int8_file.checkpoint_sha256,
            settings_sha256=hashlib.sha256(int8_file.settings_sha256.encode() + int8_file.graph).hexdigest(),
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"session": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.session = self._open_session()

    def _open_session(self) -> Any:
        onnxruntime = import_onnxruntime()
        session_options = build_session_options(onnxruntime, has_reduced_range=True)
        return onnxruntime.InferenceSession(self._graph, session_options, [CPU_PROVIDER])
