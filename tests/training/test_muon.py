import pytest
import torch
from torch import nn

from dmgbench.training.muon import RelativeMuon, orthogonalize_matrices


def test_orthogonalization_equalizes_singular_values():
    matrix = torch.tensor([[[10.0, 0, 0], [0, 0, -0.5]]])
    orthogonalized_matrix = orthogonalize_matrices(matrix)
    assert torch.equal(orthogonalized_matrix.sign(), matrix.sign())
    assert torch.linalg.svdvals(orthogonalized_matrix)[0].tolist() == pytest.approx([0.95, 0.95], abs=0.3)


def test_step_size_is_relative_to_norm_and_independent_of_batching():
    torch.manual_seed(0)
    initial_values = [0.05 * torch.randn(4, 3, 3, 3), 50 * torch.randn(4, 6), torch.randn(8), torch.zeros(5)]
    gradients = list(map(torch.randn_like, initial_values))

    def compute_updates(indices):
        parameters = [nn.Parameter(initial_values[index].clone()) for index in indices]
        for parameter, index in zip(parameters, indices, strict=True):
            parameter.grad = gradients[index].clone()
        RelativeMuon(parameters, 0.1).step()
        return [parameter.data - initial_values[index] for parameter, index in zip(parameters, indices, strict=True)]

    updates = compute_updates(range(4))
    expected_norms = [0.1 * value.norm().item() for value in initial_values[:3]] + [0.1]
    assert [update.norm().item() for update in updates] == pytest.approx(expected_norms, rel=1e-4)
    assert all((update * gradient).sum() < 0 for update, gradient in zip(updates, gradients, strict=True))
    torch.testing.assert_close(compute_updates([1])[0], updates[1], rtol=1e-3, atol=1e-3)
