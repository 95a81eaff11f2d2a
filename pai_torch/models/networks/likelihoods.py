"""What a network's outputs mean, and the correction of their predictive distribution on held-out rows.

Outputs are (member or sample, row, output). A calibration is a dictionary of floats; an empty one changes nothing.
"""

__lazy_modules__ = ["scipy.optimize"]

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.optimize
import torch
from torch import Tensor
from torch.nn import functional

type Calibration = dict[str, float]

# Relative to the standard deviation of the targets.
_MIN_NOISE_STD = 1e-4
MIN_NUM_COMPONENTS = 32
_NUM_SUFFICIENT_ROWS = 40


class Likelihood(ABC):
    @abstractmethod
    def compute_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the negative log-likelihood (member, row), up to a constant."""

    @abstractmethod
    def score_outputs(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return a quick estimate of the mean loss that the members' mixture would have after calibration."""

    @abstractmethod
    def whiten_outputs(self, outputs: Tensor, anchor: Tensor) -> Tensor:
        """Map outputs (row, output) linearly, to values whose Fisher information at `anchor` is the identity."""

    @abstractmethod
    def select_latent(self, outputs: Tensor) -> Tensor:
        """Return the part of the outputs that is the modeled function: the mean, or the centered logits."""

    def fit_calibration(self, outputs: Tensor, targets: Tensor) -> tuple[Calibration, float]:
        """Return the most probable calibration under log-normal priors, and its mean loss."""
        priors = self._build_calibration_priors(outputs, targets)
        medians, log_stds = torch.tensor(list(priors.values()), dtype=torch.float64).T

        def evaluate(point: np.ndarray) -> tuple[float, np.ndarray]:
            scores = torch.tensor(point, requires_grad=True)
            values = dict(zip(priors, medians * (log_stds * scores).exp(), strict=True))
            loss = self._compute_calibrated_loss(outputs, targets, values) + scores.square().sum() / 2 / len(targets)
            return float(loss.detach()), torch.autograd.grad(loss, scores)[0].numpy()

        with torch.enable_grad():
            result = scipy.optimize.minimize(
                evaluate, np.zeros(len(priors)), jac=True, method="L-BFGS-B", bounds=[(-6, 6)] * len(priors), tol=1e-5
            )
        values = medians * (log_stds * torch.from_numpy(result.x)).exp()
        return dict(zip(priors, values.tolist(), strict=True)), float(result.fun)

    @abstractmethod
    def _build_calibration_priors(self, outputs: Tensor, targets: Tensor) -> dict[str, tuple[float, float]]:
        """Return the median of each value, and the standard deviation of its logarithm."""

    @abstractmethod
    def _compute_calibrated_loss(self, outputs: Tensor, targets: Tensor, calibration: Mapping[str, Any]) -> Tensor: ...


@dataclass(frozen=True)
class GaussianLikelihood(Likelihood):
    """(y − `center`)/`scale` has the mean `outputs[0]`, and the standard deviation softplus(`outputs[1]`).

    A known `noise_std`, in the same units, replaces the second output.
    """

    center: float
    scale: float
    noise_std: float | None

    def split_outputs(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        means, *others = outputs.unbind(-1)
        if self.noise_std is not None:
            return means, torch.full_like(means, self.noise_std)
        return means, functional.softplus(others[0]) + _MIN_NOISE_STD

    def compute_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        means, stds = self.split_outputs(outputs)
        errors = (means - targets) / stds
        return stds.log().addcmul(errors, errors, value=0.5)

    def score_outputs(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The loss of a Laplace distribution with the best scale, which a few outliers do not dominate."""
        means, stds = self.split_outputs(outputs)
        variances = stds.square().mean(0) + 2 * means.var(0, correction=0)
        stds = (variances + 0.15 * variances.median()).sqrt()
        return stds.log().mean() + ((means.mean(0) - targets).abs() / stds).mean().add(_MIN_NOISE_STD).log()

    def whiten_outputs(self, outputs: Tensor, anchor: Tensor) -> Tensor:
        return outputs[..., :1] / self.split_outputs(anchor)[1][..., None]

    def select_latent(self, outputs: Tensor) -> Tensor:
        return outputs[..., :1]

    def build_components(self, outputs: Tensor, calibration: Mapping[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the means, the epistemic and the aleatoric variances (component, row) of a Gaussian mixture.

        `spread` scales the epistemic standard deviation. Below 1 it moves the means together, and above 1 it widens
        each. A noise variance v becomes `noise_scale`·v + `noise_floor`, times a log-normal factor of mean 1 whose
        logarithm has the standard deviation `tail_weight`. The epistemic variance is at least `min_epistemic_ratio`
        times the noise variance. A learned noise supplies the difference, so the mixture stays the same.
        """
        means, stds = self.split_outputs(outputs)
        center, spread = means.mean(0), torch.as_tensor(calibration.get("spread", 1.0), dtype=torch.float64)
        widths = (spread.square() - 1).clamp(min=0) * (means - center).square().mean(0).expand_as(means)
        means, variances = center + spread.clamp(max=1) * (means - center), stds.square()
        variances = calibration.get("noise_scale", 1.0) * variances + calibration.get("noise_floor", 0.0)
        if ratio := calibration.get("min_epistemic_ratio"):
            deficit = (ratio - (widths + means.var(0, correction=0)) / variances.mean(0)).clamp(min=0)
            widths = widths + deficit * variances
            variances = variances * (1 - deficit) if self.noise_std is None else variances
        if "noise_scale" not in calibration:
            return means, widths, variances
        num_repeats = math.ceil(MIN_NUM_COMPONENTS / len(means))
        count = num_repeats * len(means)
        # A low-discrepancy order gives each chain or member factors from the whole range.
        ranks = (torch.arange(count, dtype=torch.float64) * (math.sqrt(5) - 1) / 2 % 1).argsort().argsort().double()
        factors = count * (calibration["tail_weight"] * torch.special.ndtri((ranks + 0.5) / count)).softmax(0)[:, None]
        means, widths, variances = (x.repeat_interleave(num_repeats, 0) for x in (means, widths, variances))
        return means, factors * widths, factors * variances

    def fit_calibration(self, outputs: Tensor, targets: Tensor) -> tuple[Calibration, float]:
        """Widen the result, since the same rows selected the training step and the calibration."""
        calibration, loss = super().fit_calibration(outputs, targets)
        inflation = 1 + 4 / len(targets)
        if self.noise_std is None:
            # A few rows cannot show where the predicted noise is too low, so every row gets a share of their error.
            share = max(0.0, 1 - len(targets) / _NUM_SUFFICIENT_ROWS) ** 2
            calibration["noise_floor"] += share * float((outputs[..., 0].mean(0) - targets).square().mean())
        powers = {"noise_scale": 1, "noise_floor": 1, "spread": 0.5}
        return {name: value * inflation ** powers.get(name, 0) for name, value in calibration.items()}, loss

    def _build_calibration_priors(self, outputs: Tensor, targets: Tensor) -> dict[str, tuple[float, float]]:
        if self.noise_std is not None:
            return {"spread": (1.2, 1.0)}
        typical_variance = float((outputs[..., 0].mean(0) - targets).square().quantile(0.68)) + _MIN_NOISE_STD**2
        noise_priors = {"noise_scale": (1.0, 1.5), "noise_floor": (0.1 * typical_variance, 1.5)}
        return {"spread": (1.2, 0.4), "tail_weight": (0.6, 0.5), **noise_priors}

    def _compute_calibrated_loss(self, outputs: Tensor, targets: Tensor, calibration: Mapping[str, Any]) -> Tensor:
        means, epistemic, aleatoric = self.build_components(outputs, calibration)
        variances = epistemic + aleatoric
        log_densities = -0.5 * ((targets - means).square() / variances + variances.log())
        return math.log(len(means)) - log_densities.logsumexp(0).mean()


@dataclass(frozen=True)
class CategoricalLikelihood(Likelihood):
    """The outputs are logits, or one log-odds for two classes."""

    def compute_log_probabilities(self, outputs: Tensor, calibration: Mapping[str, Any] | None = None) -> Tensor:
        """`spread` scales the differences between the samples' logits, and `temperature` divides the logits."""
        if calibration:
            center = outputs.mean(0)
            outputs = (center + calibration["spread"] * (outputs - center)) / calibration["temperature"]
        return (functional.pad(outputs, (1, 0)) if outputs.shape[-1] == 1 else outputs).log_softmax(-1)

    def compute_losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        indices = targets.expand(outputs.shape[:2])[..., None]
        return -self.compute_log_probabilities(outputs).gather(-1, indices)[..., 0]

    def score_outputs(self, outputs: Tensor, targets: Tensor) -> Tensor:
        calibrations = ({"spread": 1.0, "temperature": value} for value in (1.0, 1.4, 2.0))
        return torch.stack([self._compute_calibrated_loss(outputs, targets, x) for x in calibrations]).min()

    def whiten_outputs(self, outputs: Tensor, anchor: Tensor) -> Tensor:
        probabilities = self.compute_log_probabilities(anchor).exp()
        if outputs.shape[-1] == 1:
            return outputs * probabilities.prod(-1, keepdim=True).sqrt()
        return probabilities.sqrt() * (outputs - (probabilities * outputs).sum(-1, keepdim=True))

    def select_latent(self, outputs: Tensor) -> Tensor:
        return outputs - outputs.mean(-1, keepdim=True) * (outputs.shape[-1] > 1)

    def _build_calibration_priors(self, outputs: Tensor, targets: Tensor) -> dict[str, tuple[float, float]]:
        return {"spread": (1.0, 0.4), "temperature": (1.0, 0.4)}

    def _compute_calibrated_loss(self, outputs: Tensor, targets: Tensor, calibration: Mapping[str, Any]) -> Tensor:
        """A little label smoothing keeps rows with no error from implying certainty."""
        losses = math.log(len(outputs)) - self.compute_log_probabilities(outputs, calibration).logsumexp(0)
        return losses.gather(1, targets[:, None]).mean().lerp(losses.mean(), 0.2 / len(targets))
