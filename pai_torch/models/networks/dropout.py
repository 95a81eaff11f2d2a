"""MC dropout (Gal and Ghahramani, 2016)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from pai_torch.core.errors import InputError
from pai_torch.core.validation import check_probability
from pai_torch.models.networks.base import NetworkEstimator
from pai_torch.models.networks.fitting import NetworkFit
from pai_torch.models.networks.likelihoods import Calibration
from pai_torch.models.networks.posterior import WeightPosterior
from pai_torch.models.networks.tasks import NetworkClassifier, NetworkRegressor
from pai_torch.nn.rows import Rows
from pai_torch.nn.training import Objective

_REGRESSION_RATES, _CLASSIFICATION_RATES = (0.01, 0.05, 0.2), (0.1, 0.25, 0.4)


@dataclass(eq=False, repr=False, kw_only=True)
class _MCDropout(NetworkEstimator):
    dropout_rate: float | None = None
    num_samples: int = 64

    @property
    def dropout_rate_(self) -> float:
        """The rate that predictions use: `dropout_rate`, or the selected one."""
        return self.report_["dropout_rate"]

    def _fit_posterior(self, fit: NetworkFit) -> tuple[WeightPosterior, Calibration]:
        candidates = _CLASSIFICATION_RATES if isinstance(self, NetworkClassifier) else _REGRESSION_RATES
        rates: Sequence[float] = candidates if fit.validation_rows else candidates[1:2]
        if self.dropout_rate is not None:
            check_probability(self.dropout_rate, "dropout_rate")
            rates = (self.dropout_rate,)

        def build_objective(rates: Tensor, _: Rows) -> Objective:
            return lambda weights, x, y, options: fit.compute_loss(weights, x, y, replace(options, dropout_rates=rates))

        def build_posterior(weights: Tensor, statistics: Tensor, rate: float) -> WeightPosterior:
            return WeightPosterior(weights, statistics, self.num_samples, fit.settings.seed, dropout_rate=rate)

        return fit.select_hyperparameter(
            "dropout_rate", rates, build_objective, fit.initialize_weights(1), build_posterior
        )

    def _get_hidden_sizes(self) -> Sequence[int]:
        if self.network is None and self.hidden_sizes in ((), []):
            raise InputError("MC dropout needs a hidden layer, but hidden_sizes is empty")
        return super()._get_hidden_sizes()

    def _describe_family(self) -> str:
        return f"MC dropout at a rate of {self.dropout_rate_:g}"


@dataclass(eq=False, repr=False, kw_only=True)
class MCDropoutRegressor(_MCDropout, NetworkRegressor):
    """The mixture of one network's Gaussians under dropout masks.

    `NetworkEstimator` describes the other parameters.

    Args:
        dropout_rate: The probability that a unit is dropped. Default: the best of 0.01, 0.05 and 0.2 on the validation
            rows, and 0.05 without any.
        num_samples: The dropout masks. Each applies to all rows, and is the same in every prediction.
        noise_std: The known noise, in the units of y. Default: a second output predicts it at each row, or it is a
            learned constant if `network` has one output.
    """


@dataclass(eq=False, repr=False, kw_only=True)
class MCDropoutClassifier(_MCDropout, NetworkClassifier):
    """The mean class probabilities of one network under dropout masks.

    `NetworkEstimator` describes the other parameters.

    Args:
        dropout_rate: The probability that a unit is dropped. Default: the best of 0.1, 0.25 and 0.4 on the validation
            rows, and 0.25 without any.
        num_samples: The dropout masks. Each applies to all rows, and is the same in every prediction.
    """
