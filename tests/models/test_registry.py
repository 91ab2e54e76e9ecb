import subprocess
import sys
from pkgutil import resolve_name

import numpy as np
import pytest

from dmgbench.models.catalog import BUILT_IN_CHECKPOINTS, MODELS
from dmgbench.models.checkpoint import read_checkpoint_metadata
from dmgbench.models.registry import load_model


def test_list_models_does_not_import_torch():
    source_code = "import sys, dmgbench.models.registry as r; r.list_models(); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", source_code], timeout=120).returncode == 0


@pytest.mark.parametrize("entry", MODELS.values(), ids=list(MODELS))
def test_entry_references_existing_code_and_files(entry):
    assert entry.weights or entry.release or entry.weights_source
    assert all(callable(resolve_name(reference)) for reference in (entry.loader, entry.architecture) if reference)
    assert all(path.is_file() for path in (entry.weights, entry.script) if path)


@pytest.mark.parametrize("model_name", BUILT_IN_CHECKPOINTS)
def test_model_card_records_weights_license(model_name):
    licenses = [
        load_model(model_reference).card.licence for model_reference in (model_name, BUILT_IN_CHECKPOINTS[model_name])
    ]
    assert (
        licenses
        == [read_checkpoint_metadata(BUILT_IN_CHECKPOINTS[model_name])["licence"]] * 2
        == [MODELS[model_name].licence] * 2
    )


def test_predict_compiles_when_requested(monkeypatch):
    compiled_networks = []
    monkeypatch.setattr("torch.nn.Module.compile", lambda network, **_: compiled_networks.append(network))
    model = load_model("fast", device="cpu", compile=True)
    model.predict(*[np.zeros((1, 32, 32, 3), np.uint8)] * 2)
    assert model.compiled and compiled_networks == [model.network]
