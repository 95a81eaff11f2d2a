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
    """The mixture of networks that each predict a mean and a variance.

    `NetworkEstimator` describes the other parameters.

    Args:
        num_members: The networks, each from its own initial weights. They train as one batch.
        noise_std: The known noise, in the units of y. Default: a second output predicts it at each row, or it is a
            learned constant if `network` has one output.
    """


@dataclass(eq=False, repr=False, kw_only=True)
class DeepEnsembleClassifier(_DeepEnsemble, NetworkClassifier):
    """The mean class probabilities of several networks.

    `NetworkEstimator` describes the other parameters.

    Args:
        num_members: The networks, each from its own initial weights. They train as one batch.
    """
