"""Linear regression that tolerates outliers, as a Pyro program."""

from dataclasses import dataclass

import pyro
import pyro.distributions as dist
from torch import Tensor

from pai_torch.models.standardization import Standardization


@dataclass(frozen=True)
class RobustRegressionProgram:
    """Student's t errors with 4 degrees of freedom, and weak priors in the standardized `units`."""

    units: Standardization

    def __call__(self, X: Tensor, y: Tensor | None = None) -> None:
        units = self.units
        features = (X - units.feature_center.to(X)) / units.feature_scale.to(X)
        weights = pyro.sample("weights", dist.Normal(X.new_zeros(X.shape[1]), 1.0).to_event(1))
        intercept = pyro.sample("intercept", dist.Normal(0.0, 2.0))
        # The floor keeps the posterior proper where the rows lie exactly on a plane.
        scale = 1e-4 + pyro.sample("scale", dist.LogNormal(-1.0, 1.5))
        mean = units.target_center + units.target_scale * (intercept + features @ weights)
        with pyro.plate("rows", len(X)):
            pyro.sample("y", dist.StudentT(4.0, mean, units.target_scale * scale), obs=y)
