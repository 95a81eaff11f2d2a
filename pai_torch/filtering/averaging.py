"""Posterior samples of a structural model's few parameters, by adaptive importance sampling in batches."""

import torch
from torch import Tensor

from pai_torch.core.devices import create_generator, generate_stratified_normal
from pai_torch.core.resampling import compute_effective_sample_size, resample_systematic
from pai_torch.filtering.kalman import compute_log_likelihood
from pai_torch.filtering.parameters import ParameterSpace
from pai_torch.filtering.structural import StructuralModel

_NUM_PROPOSALS, _MIN_EFFECTIVE_SAMPLE_SIZE, _MAX_NUM_ROUNDS = 384, 32, 12


def sample_parameters(
    structure: StructuralModel, y: Tensor, times: Tensor, num_samples: int, device: str | torch.device
) -> dict[str, Tensor] | None:
    """Return (num_samples, ...) values of the parameters of None, or None if the proposal does not converge."""
    space = ParameterSpace(structure.guess_parameters(y, times))
    size = len(space.origin)
    noise, mean, root = generate_stratified_normal(_NUM_PROPOSALS, size), space.origin, 2 * torch.eye(size).double()
    for _ in range(_MAX_NUM_ROUNDS):
        positions = mean + noise @ root.T
        model = structure.build_state_space_model(times, **space.compute_values(positions))
        log_densities = compute_log_likelihood(model, y, device=device) + space.compute_log_prior(positions)
        log_weights = (log_densities + noise.square().sum(-1) / 2).nan_to_num(-torch.inf, -torch.inf, -torch.inf)
        if compute_effective_sample_size(log_weights) >= 2 * _MIN_EFFECTIVE_SAMPLE_SIZE:
            break
        # Clipping the largest weights keeps the next proposal from collapsing onto one point.
        weights = log_weights.clamp(max=log_weights.topk(_MIN_EFFECTIVE_SAMPLE_SIZE // 2).values[-1]).softmax(0)
        mean, root = weights @ positions, torch.linalg.cholesky(1.5 * positions.T.cov(aweights=weights))
    if not compute_effective_sample_size(log_weights) >= _MIN_EFFECTIVE_SAMPLE_SIZE:
        return None
    indices = resample_systematic(log_weights[None], create_generator(0, log_weights.device), num_samples)[0]
    return space.compute_values(positions[indices])
