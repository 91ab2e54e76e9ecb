"""Each network compared with the output of its authors' code, on synthetic weights in their checkpoint format."""

from importlib import import_module

import numpy as np
import pytest
import torch
from dmgbench.solutions.fourth.networks import compute_probabilities

from dmgbench.models.runtime.batch_norm_folding import fold_batch_norms
from dmgbench.models.runtime.torch_model import count_parameters
from tests.parity.synthetic_weights import PARITY_DIRECTORY, generate_state_dict

SOLUTIONS = {
    package: import_module(f"dmgbench.solutions.{package}.model").Solution
    for package in ("first", "second", "third", "fourth", "fifth")
}
NETWORKS = [
    (package, architecture_name)
    for package, solution in SOLUTIONS.items()
    for architecture_name in solution.architectures
]


def test_parity_files_match_architecture_list():
    parity_networks = {
        (checkpoint_path.parent.name.removeprefix("xview2_"), checkpoint_path.stem)
        for checkpoint_path in PARITY_DIRECTORY.glob("xview2_*/*.npz")
    }
    assert parity_networks == set(NETWORKS) and len(parity_networks) == 25


@pytest.mark.parametrize(("package", "architecture_name"), NETWORKS)
def test_network_matches_reference_before_and_after_batch_norm_folding(package, architecture_name, tmp_path):
    solution, reference_stem = SOLUTIONS[package], PARITY_DIRECTORY / f"xview2_{package}" / architecture_name
    architecture, checkpoint_path = solution.architectures[architecture_name], tmp_path / "checkpoint"
    checkpoint_payload = {
        "state_dict": generate_state_dict(f"{reference_stem}.keys.json.gz"),
        "best_score": np.float64(0.8),
    }
    torch.save(
        checkpoint_payload, checkpoint_path, _use_new_zipfile_serialization=False
    )  # the legacy format of the 2020 checkpoints
    del checkpoint_payload
    network = architecture.load_network(checkpoint_path, architecture_name)
    checkpoint_path.unlink()  # all checkpoints total 5 GB
    reference_arrays = np.load(f"{reference_stem}.npz")
    expected_outputs = (
        [reference_arrays["output_loc"], reference_arrays["output_cls"]]
        if package == "fifth"
        else [reference_arrays["output"]]
    )

    def assert_outputs_match():
        with torch.inference_mode():
            outputs = network(*torch.from_numpy(reference_arrays["input"]).split(3, 1))
        outputs = compute_probabilities(outputs) if package == "fourth" else outputs
        for output, expected_output in zip(outputs if package == "fifth" else [outputs], expected_outputs, strict=True):
            np.testing.assert_allclose(
                output.numpy(), expected_output, rtol=0, atol=5e-5 * np.abs(expected_output).max()
            )

    assert_outputs_match()
    unfolded_parameter_count = count_parameters(network)
    fold_batch_norms(network, architecture.build_example_inputs())
    assert count_parameters(network) < unfolded_parameter_count
    assert_outputs_match()
