"""A predictive distribution with any likelihood, such as Poisson or Student's t."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import Distribution

from pai_torch.core.metrics import compute_crps
from pai_torch.core.predictive import PredictiveDistribution
from pai_torch.core.seeding import draw_seed, seed_global_generators

_NUM_MONTE_CARLO_SAMPLES = 4000


class SampledPredictive(PredictiveDistribution):
    """An equal mixture of distributions of shape (num_rows,), one for each posterior sample.

    The moments and `log_prob` are exact for the mixture. Quantiles, the CDF and the CRPS come from 4,000 fixed samples.
    """

    def __init__(self, components: Sequence[Distribution]) -> None:
        self._components = components
        means = torch.stack([component.mean for component in components]).double()
        self.epistemic_variance, self.mean = torch.var_mean(means, 0, correction=0)
        self.aleatoric_variance = torch.stack([component.variance for component in components]).double().mean(0)

    def _compute_log_prob(self, y: Tensor) -> Tensor:
        log_densities = torch.stack([component.log_prob(y) for component in self._components]).double()
        is_supported = self._components[0].support.check(y)  # type: ignore[union-attr]
        return (log_densities.logsumexp(0) - math.log(len(self._components))).where(is_supported, -math.inf)

    def _compute_cdf(self, y: Tensor) -> Tensor:
        return (self._sample_all(_NUM_MONTE_CARLO_SAMPLES, seed=0) <= y).double().mean(0)

    def _compute_crps(self, y: Tensor) -> Tensor:
        return compute_crps(self._sample_all(_NUM_MONTE_CARLO_SAMPLES, seed=0), y)

    def _compute_quantiles(self, probabilities: Sequence[float]) -> Tensor:
        samples = self._sample_all(_NUM_MONTE_CARLO_SAMPLES, seed=0).T.contiguous()
        return torch.stack([samples.kthvalue(math.ceil(x * samples.shape[1])).values for x in probabilities])

    def _sample(self, num_samples: int, generator: torch.Generator) -> Tensor:
        samples = self._sample_all(num_samples, draw_seed(generator))
        return samples[torch.randperm(len(samples), generator=generator)[:num_samples]]

    def _sample_all(self, min_num_samples: int, seed: int) -> Tensor:
        """Return equally many samples of each component."""
        shape = torch.Size([math.ceil(min_num_samples / len(self._components))])
        with seed_global_generators(seed):
            return torch.cat([component.sample(shape) for component in self._components]).double()
