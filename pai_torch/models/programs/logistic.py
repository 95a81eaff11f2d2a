"""Logistic regression as a Pyro program."""

from dataclasses import dataclass

import pyro
import pyro.distributions as dist
from torch import Tensor


@dataclass(frozen=True)
class LogisticRegressionProgram:
    """The logits are [(X − center)/scale, 1] `weights`, and `y` holds class indices.

    `weights` ~ N(0, `prior_stds`²) has one column for two classes, and one for each class otherwise.
    """

    center: Tensor
    scale: Tensor
    prior_stds: Tensor
    fit_intercept: bool
    batch_size: int | None = None

    def __call__(self, X: Tensor, y: Tensor | None = None) -> None:
        weights = pyro.sample("weights", dist.Normal(0.0, self.prior_stds.to(X)).to_event(2))
        with pyro.plate("rows", len(X), subsample_size=self.batch_size) as rows:
            logits = (X[rows] - self.center.to(X)) / self.scale.to(X) @ weights[:-1] + self.fit_intercept * weights[-1]
            is_binary = weights.shape[1] == 1
            distribution = dist.Bernoulli(logits=logits[:, 0]) if is_binary else dist.Categorical(logits=logits)
            pyro.sample("y", distribution, obs=None if y is None else y[rows])
