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

    def __call__(self, X: Tensor, y: Tensor | None = None) -> None:
        zeros = torch.zeros_like(self.prior_mean)
        z = sample_flat("z", zeros) if self.is_flat else pyro.sample("z", dist.Normal(zeros, 1.0).to_event(1))
        deviation = self.prior_root * z if self.prior_root.ndim == 1 else self.prior_root @ z
        coef = pyro.deterministic("coef", self.prior_mean + deviation)
        intercept = zeros.new_zeros(())
        if self.fit_intercept:
            level = self.target_center + self.noise_std * sample_flat("offset", intercept)
            intercept = pyro.deterministic("intercept", level - self.feature_center @ coef)
        with pyro.plate("rows", len(X)):
            pyro.sample("y", dist.Normal(intercept + X @ coef, self.noise_std), obs=y)
