"""Probabilistic ensembles (Lakshminarayanan, Pritzel and Blundell, 2017)."""

from dataclasses import dataclass

from pai_torch.models.networks.base import NetworkEstimator
from pai_torch.models.networks.fitting import NetworkFit
from pai_torch.models.networks.likelihoods import Calibration
from pai_torch.models.networks.posterior import WeightPosterior
from pai_torch.models.networks.tasks import NetworkClassifier, NetworkRegressor


@dataclass(eq=False, repr=False, kw_only=True)
class _DeepEnsemble(NetworkEstimator):
    num_members: int = 5

    def _fit_posterior(self, fit: NetworkFit) -> tuple[WeightPosterior, Calibration]:
        return fit.run_stages(
            lambda _: fit.compute_loss,
            fit.initialize_weights(self.num_members),
            lambda weights, statistics, _: WeightPosterior(weights, statistics),
        )

    def _describe_family(self) -> str:
        return f"Ensemble of {len(self._posterior.weights)} networks"


@dataclass(eq=False, repr=False, kw_only=True)
class DeepEnsembleRegressor(_DeepEnsemble, NetworkRegressor):
    """The mixture of `num_members` networks that each predict a mean and a variance, and train as one batch.

    `NetworkEstimator` and `NetworkRegressor` describe the other parameters.
    """


@dataclass(eq=False, repr=False, kw_only=True)
class DeepEnsembleClassifier(_DeepEnsemble, NetworkClassifier):
    """The mean probabilities of `num_members` networks. `NetworkEstimator` describes the other parameters."""
