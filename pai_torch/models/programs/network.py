"""A Bayesian neural network as a Pyro program."""

from collections.abc import Callable
from dataclasses import dataclass

import pyro
import pyro.distributions as dist
from torch import Tensor

from pai_torch.core.errors import InputError
from pai_torch.models.networks.likelihoods import CategoricalLikelihood, GaussianLikelihood, Likelihood
from pai_torch.models.networks.posterior import WeightPosterior
from pai_torch.nn.base import ForwardOptions, Network


@dataclass(frozen=True)
class NetworkProgram:
    """`weights` ~ N(`prior_means`, `prior_stds`²), and y ~ `likelihood`(`network`(`weights`, `encode`(X))).

    X and y are in the user's units, and a label is its index in `classes_`.
    """

    network: Network
    likelihood: Likelihood
    prior_means: Tensor
    prior_stds: Tensor
    encode: Callable[[Tensor], Tensor]
    posterior: WeightPosterior
    batch_size: int | None = None

    def __call__(self, X: Tensor, y: Tensor | None = None) -> None:
        means, stds = (x.double().to(X.device) for x in (self.prior_means, self.prior_stds))
        weights = pyro.sample("weights", dist.Normal(means, stds).to_event(1))
        with pyro.plate("rows", len(X), subsample_size=self.batch_size) as rows:
            options = ForwardOptions(self.posterior.statistics)
            outputs = self.network(weights[None], self.encode(X[rows])[None], options)[0].double()
            pyro.sample("y", self._build_distribution(outputs), obs=None if y is None else y[rows])

    def guide(self, X: Tensor, y: Tensor | None = None) -> None:
        """The factorized Gaussian that Bayes by backprop fitted."""
        if self.posterior.stds is None:
            raise InputError("only a model with method='svi' has a guide")
        means, stds = (x[0].double().to(X.device) for x in (self.posterior.weights, self.posterior.stds))
        pyro.sample("weights", dist.Normal(means, stds).to_event(1))

    def _build_distribution(self, outputs: Tensor) -> dist.Normal | dist.Categorical:
        if isinstance(likelihood := self.likelihood, GaussianLikelihood):
            means, stds = likelihood.split_outputs(outputs)
            return dist.Normal(likelihood.center + likelihood.scale * means, likelihood.scale * stds)
        assert isinstance(likelihood, CategoricalLikelihood)
        return dist.Categorical(logits=likelihood.compute_log_probabilities(outputs))
