"""Tests of weight loading from common checkpoint layouts."""

import pickle
from argparse import Namespace
from collections import defaultdict, deque
from enum import Enum
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from dmgbench.core.errors import DmgbenchError
from dmgbench.models.runtime.weight_files import STATE_DICT_KEYS, load_weights, read_state_dict

EXTRA_CHECKPOINT_ENTRIES = {
    "args": Namespace(rate=1e-3, out=Path("runs/a"), sizes=[512], inner=Namespace(seed=0)),
    "best": np.float64(0.7),
    "f1": np.array([0.9, 0.5]),
    "optimizer": torch.optim.Adam(nn.Linear(1, 1).parameters()).state_dict(),
}
PREFIXES = st.lists(st.sampled_from(["module.", "model.", "_orig_mod."]), max_size=3).map("".join)


def build_network(child_name="encoder"):
    return nn.ModuleDict({child_name: nn.Linear(2, 2)})


def assert_weights_load(path, saved_network, child_name="encoder"):
    load_weights(loaded_network := build_network(child_name), path, "net")
    torch.testing.assert_close(loaded_network.state_dict(), saved_network.state_dict(), rtol=0, atol=0)


@given(
    st.sampled_from([None, "generator", *STATE_DICT_KEYS]), PREFIXES, st.sampled_from(["encoder", "model", "module"])
)
def test_wrapped_state_dict_loads_when_child_name_matches_prefix(tmp_path, key, prefix, child_name):
    saved_network = build_network(child_name)
    state_dict = saved_network.state_dict(prefix=prefix)
    torch.save({key: state_dict, **EXTRA_CHECKPOINT_ENTRIES} if key else state_dict, tmp_path / "w.pth")
    assert_weights_load(tmp_path / "w.pth", saved_network, child_name)


def test_safetensors_with_compiled_submodule_loads(tmp_path):
    saved_network = build_network()
    safetensors.torch.save_file(
        saved_network.encoder.state_dict(prefix="encoder._orig_mod."), tmp_path / "w.safetensors"
    )
    assert_weights_load(tmp_path / "w.safetensors", saved_network)


def test_legacy_format_loads_and_prefers_standard_key_over_ema(tmp_path):
    saved_network = build_network()
    payload = {"ema": build_network().state_dict(), "model": saved_network.state_dict(), **EXTRA_CHECKPOINT_ENTRIES}
    torch.save(payload, tmp_path / "w.pth", _use_new_zipfile_serialization=False)
    assert_weights_load(tmp_path / "w.pth", saved_network)


@given(
    st.sampled_from([torch.half, torch.bfloat16, torch.float, torch.long, torch.bool]), st.integers(0, 6), st.booleans()
)
def test_dtypes_and_views_are_preserved(tmp_path, dtype, start_row, is_zip_format):
    base_tensor = torch.arange(24).view(6, 4).to(dtype)
    state_dict = {
        "view": base_tensor[start_row:, ::2].T,
        "base_tensor": base_tensor,
        "scalar": torch.tensor(7),
        "parameter": nn.Parameter(torch.ones(2)),
    }
    torch.save(state_dict, tmp_path / "w.pth", _use_new_zipfile_serialization=is_zip_format)
    torch.testing.assert_close(read_state_dict(tmp_path / "w.pth", state_dict), state_dict, rtol=0, atol=0)


@pytest.mark.parametrize("is_zip_format", [False, True])
def test_pickled_code_is_ignored_and_truncated_file_is_rejected(tmp_path, is_zip_format):
    class Marker:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    saved_network, path = build_network(), tmp_path / "w.pth"
    payload = {
        "hook": Marker(),
        "history": defaultdict(list, loss=[1.0]),
        "module_object": saved_network,
        "net": saved_network.state_dict(),
    }
    torch.save(payload, path, _use_new_zipfile_serialization=is_zip_format)
    assert_weights_load(path, saved_network)
    assert not (tmp_path / "ran").exists()

    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(DmgbenchError, match="truncated"):
        assert_weights_load(path, saved_network)


@pytest.mark.parametrize(
    ("payload", "message"),
    [
        (dict.fromkeys(["teacher", "student"], build_network().state_dict()), "each of .*teacher.*student"),
        (build_network().state_dict() | build_network().state_dict(prefix="model."), "a tensor twice"),
        ({"epoch": 3}, "no state dict"),
        ({"epoch": 3, "model": build_network()}, r"a pickled torch\.nn\..*ModuleDict"),
        ({"w": torch.eye(2).to_sparse()}, "a pickled torch._utils._rebuild_sparse_tensor"),
        (build_network(), r"a pickled torch\.nn\..*ModuleDict, .* Save the tensors alone"),
    ],
)
def test_ambiguous_or_pickled_checkpoint_is_rejected(tmp_path, payload, message):
    torch.save(payload, tmp_path / "w.pth")
    with pytest.raises(DmgbenchError, match=message):
        load_weights(build_network(), tmp_path / "w.pth", "net")


def test_checkpoint_with_torch_version_and_range_loads(tmp_path):
    torch.save({"model": {"w": torch.ones(1)}, "torch": torch.__version__, "epochs": range(3)}, tmp_path / "w.pth")
    assert list(read_state_dict(tmp_path / "w.pth", ["w"])) == ["w"]


class HistoryBuffer:
    """Like MMEngine's class of this name, it stores arrays and references to its own methods."""

    class Mode(Enum):
        MEAN = 1

    def __init__(self):
        self.history, self.methods, self.mode = np.array([0.9, 0.4]), {"init": HistoryBuffer.__init__}, self.Mode.MEAN


class AttributeDict(dict):
    pass


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_state_dict_loads_beside_arbitrary_metadata(tmp_path, protocol):
    saved_network = build_network()
    metadata = {
        "message_hub": {"log_scalars": {"train/loss": HistoryBuffer()}},
        "arrays": [np.int16(3), np.arange(3, dtype=np.int16), np.array(["minor", "major"]), np.str_("pre")],
        "containers": [{1, 2}, frozenset([range(2)]), deque([1]), bytearray(b"a"), {Path("a"): torch.device("cpu")}],
        "rng_state": torch.zeros(2, dtype=torch.uint16),
    }
    payload = AttributeDict(metadata, state_dict=saved_network.state_dict())
    torch.save(payload, tmp_path / "w.pth", pickle_protocol=protocol)
    assert_weights_load(tmp_path / "w.pth", saved_network)


@pytest.mark.parametrize("file_name", ["w.bin", "w.pth", "w", "w.safetensors"])
@pytest.mark.parametrize("save", [safetensors.torch.save_file, torch.save])
def test_format_is_detected_from_content(tmp_path, file_name, save):
    saved_network = build_network()
    save(saved_network.state_dict(), tmp_path / file_name)
    assert_weights_load(tmp_path / file_name, saved_network)


@pytest.mark.parametrize(
    ("write_file", "message"),
    [
        (lambda file: pickle.dump({"w": np.ones(2)}, file), "a pickle that torch.save did not write"),
        (lambda file: np.savez(file, w=np.ones(2)), "a zip archive that torch.save did not write"),
        (lambda file: file.write(b"version https://git-lfs.github.com/spec/v1\n"), "a Git LFS pointer"),
    ],
)
def test_error_names_actual_format(tmp_path, write_file, message):
    with (tmp_path / "w.pth").open("wb") as file:
        write_file(file)
    with pytest.raises(DmgbenchError, match=message):
        read_state_dict(tmp_path / "w.pth", ())
