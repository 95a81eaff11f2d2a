"""The posterior of a structural model's few parameters.

Maximum likelihood often puts a variance at zero, which claims a certainty that the data do not give.
"""

import torch
from torch import Tensor

from pai_torch.core.devices import create_generator, generate_stratified_normal
from pai_torch.core.resampling import compute_effective_sample_size, resample_systematic
from pai_torch.filtering.gradient import Likelihood, evaluate_likelihood
from pai_torch.filtering.model import LinearGaussianStateSpaceModel
from pai_torch.filtering.parameters import ParameterSpace
from pai_torch.filtering.search import ParameterSearch, compute_batch_size
from pai_torch.filtering.structural import StructuralModel

_NUM_PROPOSALS, _MIN_EFFECTIVE_SAMPLE_SIZE, _MAX_NUM_ROUNDS = 384, 32, 12


class ParameterPosterior:
    """The density is over the coordinates of `ParameterSpace`, in which a std is logarithmic."""

    def __init__(self, structure: StructuralModel, y: Tensor, times: Tensor, device: str | torch.device) -> None:
        self._structure, self._y, self._times, self._device = structure, y, times, device
        self._space = ParameterSpace(structure.guess_parameters(y, times))

    def find_mode(self) -> tuple[dict[str, Tensor], bool]:
        """Return the parameters, and whether the search converged. A std lies about one standard error from zero."""
        batch_size = compute_batch_size(len(self._y) * self._build_model(self._space.origin).state_size ** 2)
        search = ParameterSearch(self._compute_likelihood, self._space, batch_size, has_prior=True)
        position, _, converged = search.find_maximum()
        return self._space.compute_values(position), converged

    def sample(self, num_samples: int) -> dict[str, Tensor] | None:
        """Return (num_samples, ...) values by adaptive importance sampling, or None if that does not converge."""
        mean, size = self._space.origin, len(self._space.origin)
        noise, root = generate_stratified_normal(_NUM_PROPOSALS, size), 2 * torch.eye(size).double()
        for _ in range(_MAX_NUM_ROUNDS):
            positions = mean + noise @ root.T
            log_density = self._compute_likelihood(positions).log_likelihood + self._space.compute_log_prior(positions)
            log_weights = log_density + noise.square().sum(-1) / 2
            # A negative coordinate gives the same std as a positive one.
            is_valid = log_weights.isfinite() & (positions[:, self._space.scale_indices] > 0).all(1)
            log_weights = log_weights.where(is_valid, -torch.inf)
            if compute_effective_sample_size(log_weights) >= 2 * _MIN_EFFECTIVE_SAMPLE_SIZE:
                break
            # Clipping the largest weights keeps the next proposal from collapsing onto one point.
            weights = log_weights.clamp(max=log_weights.topk(_MIN_EFFECTIVE_SAMPLE_SIZE // 2).values[-1]).softmax(0)
            mean, (root, status) = (
                weights @ positions,
                torch.linalg.cholesky_ex(1.5 * positions.T.cov(aweights=weights)),
            )
            if status:
                break
        if not compute_effective_sample_size(log_weights) >= _MIN_EFFECTIVE_SAMPLE_SIZE:
            return None
        indices = resample_systematic(log_weights[None], create_generator(0, log_weights.device), num_samples)[0]
        return self._space.compute_values(positions[indices])

    def _compute_likelihood(self, positions: Tensor) -> Likelihood:
        return evaluate_likelihood(self._build_model(positions), self._y, None, self._device)

    def _build_model(self, positions: Tensor) -> LinearGaussianStateSpaceModel:
        return self._structure.build_state_space_model(self._times, **self._space.compute_values(positions))
