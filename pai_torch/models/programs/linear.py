"""Linear regression as a Pyro program."""

from dataclasses import dataclass

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor


def sample_flat(name: str, like: Tensor) -> Tensor:
    """Sample a site with an improper uniform prior. A sampler starts it near zero."""
    return pyro.sample(name, dist.Normal(torch.zeros_like(like), 1.0).to_event().mask(False))


@dataclass(frozen=True)
class LinearRegressionProgram:
    """y ~ N(intercept + X coef, noise_std²), with coef = prior_mean + prior_root z and z ~ N(0, I).

    `prior_root` is a matrix, or a vector for a diagonal one. With `is_flat`, the prior of z is flat. The intercept has
    a flat prior, and is sampled as the `offset` from `target_center` at `feature_center`, in units of `noise_std`.
    """

    prior_mean: Tensor
    prior_root: Tensor
    is_flat: bool
    noise_std: float
    fit_intercept: bool
    feature_center: Tensor
    target_center: float
    batch_size: int | None = None

    def __call__(self, X: Tensor, y: Tensor | None = None) -> None:
        prior_mean, prior_root = self.prior_mean.to(X), self.prior_root.to(X)
        zeros = torch.zeros_like(prior_mean)
        z = sample_flat("z", zeros) if self.is_flat else pyro.sample("z", dist.Normal(zeros, 1.0).to_event(1))
        deviation = prior_root * z if prior_root.ndim == 1 else prior_root @ z
        coef = pyro.deterministic("coef", prior_mean + deviation)
        intercept = zeros.new_zeros(())
        if self.fit_intercept:
            level = self.target_center + self.noise_std * sample_flat("offset", intercept)
            intercept = pyro.deterministic("intercept", level - self.feature_center.to(X) @ coef)
        with pyro.plate("rows", len(X), subsample_size=self.batch_size) as rows:
            pyro.sample(
                "y", dist.Normal(intercept + X[rows] @ coef, self.noise_std), obs=None if y is None else y[rows]
            )
