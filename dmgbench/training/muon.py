"""The Muon optimizer (Jordan et al. 2024), with step sizes relative to the norm of each parameter."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

MOMENTUM = 0.95
NEWTON_SCHULZ_COEFFICIENTS, NEWTON_SCHULZ_ITERATION_COUNT = (3.4445, -4.7750, 2.0315), 5
# Lower bounds on the norm that scales a step, so that a parameter that is initialized to zero can change.
MIN_VECTOR_NORM, MIN_MATRIX_NORM = 1.0, 0.1


class RelativeMuon(torch.optim.Optimizer):
    """Changes each parameter by `learning_rate` times its norm, along its orthogonalized Nesterov momentum.

    The kernels of a pruned network differ in scale by a factor of 100 or more, so no absolute step size suits them
    all. `torch.optim.Muon` has absolute step sizes, and rejects convolution kernels.
    """

    def __init__(self, parameters: Iterable[Tensor], learning_rate: float) -> None:
        super().__init__(parameters, {"lr": learning_rate})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for parameter_group in self.param_groups:
            # Matrices with equal row counts are processed as one batch, which saves most kernel launches on a GPU.
            parameters_by_row_count = defaultdict(list)
            for parameter in parameter_group["params"]:
                if parameter.grad is not None:
                    parameters_by_row_count[len(parameter) if parameter.ndim > 1 else 1].append(parameter)
            for row_count, parameters in parameters_by_row_count.items():
                self._update_parameters(parameters, row_count, parameter_group["lr"])

    def _update_parameters(self, parameters: list[Any], row_count: int, learning_rate: float) -> None:
        for parameter in parameters:
            if not self.state[parameter]:
                self.state[parameter]["momentum"] = torch.zeros_like(parameter)
        gradients = [parameter.grad for parameter in parameters]
        momenta = [self.state[parameter]["momentum"] for parameter in parameters]
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        directions = torch._foreach_lerp(gradients, momenta, MOMENTUM)
        # Padding with zero columns does not change the orthogonalization.
        matrices = pad_sequence([direction.reshape(row_count, -1).T for direction in directions], batch_first=True).mT
        norms = torch.stack(torch._foreach_norm(parameters))
        norms.clamp_(min=MIN_VECTOR_NORM if row_count == 1 else MIN_MATRIX_NORM)
        updates = _normalize_matrices(orthogonalize_matrices(matrices)) * norms.view(-1, 1, 1)
        for parameter, update in zip(parameters, updates, strict=True):
            parameter.sub_(update[:, : parameter.numel() // row_count].reshape(parameter.shape), alpha=learning_rate)


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Approximate the nearest semi-orthogonal matrices by Newton-Schulz iteration.

    Args:
        matrices: Shape (n, rows, columns).

    Returns:
        Matrices with the same singular vectors, whose significant singular values are between about 0.7 and 1.2.
    """
    linear_coefficient, cubic_coefficient, quintic_coefficient = NEWTON_SCHULZ_COEFFICIENTS
    matrices = _normalize_matrices(matrices)
    for _ in range(NEWTON_SCHULZ_ITERATION_COUNT):
        gram_matrices = matrices @ matrices.mT
        matrices = torch.baddbmm(
            matrices,
            torch.baddbmm(
                gram_matrices, gram_matrices, gram_matrices, beta=cubic_coefficient, alpha=quintic_coefficient
            ),
            matrices,
            beta=linear_coefficient,
        )
    return matrices


def _normalize_matrices(matrices: Tensor) -> Tensor:
    return matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp_min(1e-12)
