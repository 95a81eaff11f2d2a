"""Bayesian neural networks: one program, with a Gaussian prior on the weights, under five inference methods."""

__lazy_modules__ = ["pai_torch.models.networks.mcmc"]

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from pai_torch.core.errors import InputError
from pai_torch.models.networks.base import NetworkEstimator
from pai_torch.models.networks.density import NetworkDensity
from pai_torch.models.networks.fitting import NetworkFit
from pai_torch.models.networks.laplace import build_laplace_posterior
from pai_torch.models.networks.likelihoods import Calibration
from pai_torch.models.networks.mcmc import compute_output_r_hat, sample_chains
from pai_torch.models.networks.posterior import WeightPosterior
from pai_torch.models.networks.tasks import NetworkClassifier, NetworkRegressor
from pai_torch.models.networks.variational import fit_variational
from pai_torch.nn.rows import Rows
from pai_torch.nn.training import Objective

_METHOD_NAMES = {"svi": "Bayes by backprop", "hmc": "HMC", "sgld": "SGLD", "sghmc": "SGHMC", "laplace": "Laplace"}
_MAX_R_HAT = 1.2
# The prior standard deviation of the first layer's activations. At 1, it allows only very smooth functions.
_INPUT_GAIN = 3.0
_MAX_NUM_SAMPLE_VALUES = 2**30
# The gradients between two samples: as many as take this many multiplications in each chain, within a range.
_NUM_SAMPLE_MULTIPLICATIONS, _MIN_NUM_STEPS, _MAX_NUM_STEPS = 3e8, 8, 96


@dataclass(eq=False, repr=False, kw_only=True)
class _BayesianNeuralNetwork(NetworkEstimator):
    method: str = "svi"
    prior_std: float | None = None
    kl_weight: float | None = None
    num_samples: int = 64
    num_chains: int = 4

    _DEFAULT_HIDDEN_SIZES = (32, 32)

    @property
    def _has_stated_prior(self) -> bool:
        return self.prior_std is not None

    def _build_prior(self) -> tuple[Tensor, Tensor]:
        means, stds = self._network.build_prior()
        if self.prior_std is not None:
            start = int(self._network.has_constant_output)
            means[start:] *= self.pretrained
            stds[start:] = self.prior_std
        elif self._architecture.kind == "mlp" and self._get_hidden_sizes():
            stds[: sum(self._network.sizes[:2])] = _INPUT_GAIN
            stds[: self._network.sizes[0]] /= self.row_shape_[0] ** 0.5
        return means, stds

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if self.method not in _METHOD_NAMES:
            raise InputError(f"method must be one of {tuple(_METHOD_NAMES)}, got {self.method!r}")

    def _describe_family(self) -> str:
        return f"Bayesian neural network ({_METHOD_NAMES[self.method]})"

    def _fit_posterior(self, fit: NetworkFit) -> tuple[WeightPosterior, Calibration]:
        means, stds = (x.to(fit.rows.targets.device) for x in self._build_prior())
        if self.method == "svi":
            return fit_variational(fit, means, stds, self.kl_weight, self.num_samples)

        def build_objective(rows: Rows) -> Objective:
            return lambda weights, *batch: fit.compute_loss(weights, *batch).add(
                ((weights - means) / stds).square().sum(), alpha=0.5 / len(rows)
            )

        weights = fit.initialize_weights(1 if self.method == "laplace" else self.num_chains)
        if self._architecture.kind == "mlp" and not self._has_stated_prior:
            # From small weights, the prior can pull every unit to zero before the data shape it.
            weights = 0.4 * stds.cpu() * torch.randn(weights.shape, generator=fit.create_generator("prior")).float()
        if self.method == "laplace":
            build_posterior = partial(build_laplace_posterior, fit, stds, self.num_samples)
            return fit.run_stages(build_objective, weights, build_posterior)
        if self.num_samples * fit.network.size > _MAX_NUM_SAMPLE_VALUES:
            raise InputError(
                f"num_samples={self.num_samples} of {fit.network.size:,} weights "
                f"exceed {_MAX_NUM_SAMPLE_VALUES:,} values"
            )
        state = fit.train(build_objective(fit.training_rows), weights, fit.score_members)
        density = NetworkDensity(fit, means, stds, fit.training_rows, state.best["statistics"], torch.ones_like(stds))
        return self._run_chains(density, state.best["average"])

    def _run_chains(self, density: NetworkDensity, weights: Tensor) -> tuple[WeightPosterior, Calibration]:
        """The run on the training rows gives the calibration, and is a warm-up for the run on all rows."""
        fit, num_samples, calibration = density.fit, max(8, math.ceil(self.num_samples / self.num_chains)), {}
        num_batch_rows = len(fit.rows) if self.method == "hmc" else min(len(fit.rows), 256)
        num_pixels = math.prod(self.row_shape_[1:])
        affordable = _NUM_SAMPLE_MULTIPLICATIONS / (fit.network.size * num_batch_rows * max(1, num_pixels / 16))
        # A linear model's posterior needs no long trajectories, and many samples need no thinning.
        num_steps = max(
            _MIN_NUM_STEPS, round(min(affordable, _MAX_NUM_STEPS, fit.network.size * 4, 4000 / num_samples))
        )
        if fit.validation_rows:
            posterior = sample_chains(density, weights, self.method, num_samples, num_steps, "training chains")
            calibration, weights = fit.calibrate(posterior)[0], posterior.weights[-len(weights) :]
        density = replace(density, rows=fit.rows)
        for attempt in (1, 2):
            posterior = sample_chains(
                density, weights, self.method, num_samples, attempt * num_steps, f"chains {attempt}"
            )
            fit.report["r_hat"], weights = compute_output_r_hat(density, posterior), posterior.weights[-len(weights) :]
            if fit.report["r_hat"] < _MAX_R_HAT:
                break
        is_mixed = fit.report["r_hat"] < _MAX_R_HAT
        fit.report["problems"] = (
            [] if is_mixed else [f"the chains' outputs have a median R-hat of {fit.report['r_hat']:.2f}"]
        )
        return posterior, calibration


@dataclass(eq=False, repr=False, kw_only=True)
class BayesianNeuralNetworkRegressor(_BayesianNeuralNetwork, NetworkRegressor):
    """The mixture of a network's Gaussians over the posterior of its weights, which have a Gaussian prior.

    `NetworkEstimator` describes the other parameters.

    Args:
        method: "svi" (Bayes by backprop), "laplace", or `num_chains` chains of "hmc", "sgld" or "sghmc".
        prior_std: Of every weight and bias, for features and targets as given. With `noise_std` too, the model is fully
            stated, and no rows are held out by default. Default: √(2/fan-in), and wider in the first layer.
        kl_weight: For "svi". Default: the best of 1, 0.1 and 0.01 on the validation rows, and 1 without any.
        num_samples: The posterior samples that predictions use. Each chain gives at least 8.
        noise_std: The known noise, in the units of y. Default: a second output predicts it at each row, or it is a
            learned constant if `network` has one output.
    """


@dataclass(eq=False, repr=False, kw_only=True)
class BayesianNeuralNetworkClassifier(_BayesianNeuralNetwork, NetworkClassifier):
    """The mean class probabilities of a network over the posterior of its weights, which have a Gaussian prior.

    The parameters are those of `BayesianNeuralNetworkRegressor`, without `noise_std`. With a stated `prior_std`, no
    rows are held out by default.
    """
