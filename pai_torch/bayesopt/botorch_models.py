"""BoTorch's `Model` interface on the cached Cholesky factors of the surrogates, with one output for each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pai_torch.bayesopt.botorch_imports import Model, Posterior
from pai_torch.bayesopt.surrogate import MIN_NOISE_VARIANCE, Surrogate
from pai_torch.core.gaussians import compute_cholesky, solve_lower
from pai_torch.models.gp.posterior import sample_functions


class Fantasies:
    """A surrogate, conditioned on each of several joint samples of its noise-free `values` (point, sample) at `points`.

    The samples extend the Cholesky factor by one block, and their whitened residuals are `normals` (point, sample).
    """

    def __init__(self, surrogate: Surrogate, points: Tensor, normals: Tensor) -> None:
        prior, posterior = surrogate.prior, surrogate.posterior
        self._kernel, self._constant = prior.kernel, float(prior.mean.constant)
        self._variance = float(prior.kernel.log_variance.exp())
        self._points, self._factor = torch.cat([posterior.points, points]), posterior.factor
        self._weights = torch.cat([posterior.weights[:, None].expand(-1, normals.shape[1]), normals])
        if len(points):
            features = posterior.compute_features(prior, points)
            covariance = prior.compute_covariance(points, points) - features.T @ features
            covariance.diagonal().clamp_(min=0).add_(MIN_NOISE_VARIANCE * max(1, self._variance))
            self._factor = torch.block_diag(posterior.factor, compute_cholesky(covariance))
            self._factor[len(features) :, : len(features)] = features.T
        self.values = self._constant + self._factor[len(posterior.points) :] @ self._weights

    def compute_marginals(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the means (point, sample), and the variances (point, 1), which all samples share."""
        features = solve_lower(self._factor, self._kernel.forward(self._points, points)).T
        return features @ self._weights + self._constant, self._variance - features.square().sum(1, keepdim=True)


@dataclass(frozen=True)
class Marginals:
    """The members of a posterior that analytic acquisition functions read."""

    mean: Tensor
    variance: Tensor


class FantasyModel(Model):  # type: ignore[misc]
    """An ensemble with one member for each fantasy, over which BoTorch averages an acquisition function."""

    def __init__(self, outputs: Sequence[Fantasies]) -> None:
        super().__init__()
        self._outputs, self._is_ensemble = outputs, outputs[0].values.shape[1] > 1

    @property
    def num_outputs(self) -> int:
        return len(self._outputs)

    def posterior(self, X: Tensor, **_: Any) -> Marginals:
        """Map (point, 1, feature) to moments of shape (point, fantasy, 1, output). One fantasy has no axis."""
        marginals = [output.compute_marginals(X[:, 0]) for output in self._outputs]
        means, variances = (torch.stack(parts, -1).unsqueeze(2) for parts in zip(*marginals, strict=True))
        means, variances = (means, variances.expand_as(means)) if self._is_ensemble else (means[:, 0], variances[:, 0])
        return Marginals(means, variances)


@dataclass(frozen=True)
class JointPosterior(Posterior):  # type: ignore[misc]
    surrogates: Sequence[Surrogate]
    points: Tensor
    generator: torch.Generator

    @property
    def device(self) -> torch.device:
        return self.points.device

    @property
    def dtype(self) -> torch.dtype:
        return self.points.dtype

    def rsample(self, sample_shape: torch.Size) -> Tensor:
        """Return (sample, point, output) values."""
        arguments = self.points, sample_shape.numel(), self.generator
        return torch.stack([sample_functions(x.prior, x.posterior, *arguments) for x in self.surrogates], -1)


class JointModel(Model):  # type: ignore[misc]
    """A model whose samples are whole functions, for Thompson sampling."""

    def __init__(self, surrogates: Sequence[Surrogate], generator: torch.Generator) -> None:
        super().__init__()
        self._surrogates, self._generator = surrogates, generator

    def posterior(self, X: Tensor, **_: Any) -> JointPosterior:
        return JointPosterior(self._surrogates, X, self._generator)
