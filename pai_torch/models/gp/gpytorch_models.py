"""A fitted prior and posterior as GPyTorch models, in the model's units."""

import copy
from collections.abc import Sequence

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from gpytorch.models import ApproximateGP, ExactGP
from gpytorch.variational import CholeskyVariationalDistribution, VariationalStrategy
from torch import Tensor

from pai_torch.core.gaussians import compute_cholesky
from pai_torch.models.gp.marginal_likelihood import Observations
from pai_torch.models.gp.posterior import LatentPosterior
from pai_torch.models.gp.prior import GPPrior


class ExactModel(ExactGP):  # type: ignore[misc]
    def __init__(self, prior: GPPrior, observations: Observations) -> None:
        likelihood = FixedNoiseGaussianLikelihood(torch.ones_like(observations.targets))
        # The constructor would raise the noise to GPyTorch's floor.
        likelihood.noise = observations.compute_noise_variances(prior).detach()
        super().__init__(observations.points, observations.targets, likelihood)
        self.mean_module, self.covar_module = copy.deepcopy((prior.mean, prior.kernel))
        self.eval()

    def forward(self, x: Tensor) -> MultivariateNormal:
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))


class VariationalModel(ApproximateGP):  # type: ignore[misc]
    """Several posteriors on the same inducing points form a batch."""

    def __init__(self, prior: GPPrior, posteriors: Sequence[LatentPosterior]) -> None:
        points = posteriors[0].points
        weights = torch.stack([x.weights for x in posteriors]).squeeze(0)
        precision_factors = [x.precision_factor for x in posteriors if x.precision_factor is not None]
        roots = torch.stack([compute_cholesky(torch.cholesky_inverse(x)) for x in precision_factors]).squeeze(0)
        distribution = CholeskyVariationalDistribution(len(points), batch_shape=weights.shape[:-1]).double()
        distribution.load_state_dict({"variational_mean": weights, "chol_variational_covar": roots})
        strategy = VariationalStrategy(self, points, distribution, learn_inducing_locations=False, jitter_val=0.0)
        strategy.variational_params_initialized.fill_(1)
        super().__init__(strategy)
        self.mean_module, self.covar_module = copy.deepcopy((prior.mean, prior.kernel))
        self.eval()

    def forward(self, x: Tensor) -> MultivariateNormal:
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))
