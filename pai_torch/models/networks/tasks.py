"""Regression and classification by a network of any family."""

import math
from collections.abc import Iterator, Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pai_torch.core.class_predictive import ClassPredictive
from pai_torch.core.devices import generate_stratified_normal, sample_standard_normal
from pai_torch.core.predictive import GaussianMixturePredictive, MergedPredictive, PredictiveDistribution
from pai_torch.models.base import Classifier, Regressor
from pai_torch.models.networks.base import NetworkEstimator
from pai_torch.models.networks.likelihoods import MIN_NUM_COMPONENTS, CategoricalLikelihood, GaussianLikelihood
from pai_torch.models.standardization import compute_center_and_scale


@dataclass(eq=False, repr=False, kw_only=True)
class NetworkRegressor(NetworkEstimator, Regressor):
    """`noise_std` is the known noise. By default a second output predicts it, or it is constant if there is none."""

    noise_std: float | None = None

    def predict_distribution(self, X: Any) -> PredictiveDistribution:
        """Return the mixture of the posterior samples' Gaussians."""
        return MergedPredictive(list(self._iterate_mixtures(X)))

    def _iterate_mixtures(self, X: Any) -> Iterator[tuple[Tensor, PredictiveDistribution]]:
        for rows, outputs, residual_stds in self._iterate_outputs(self._split_inputs(X)):
            center, scale = self._likelihood.center, self._likelihood.scale
            means, epistemic, aleatoric = self._likelihood.build_components(outputs, self.calibration_)
            variances = scale**2 * (epistemic + residual_stds.square()), scale**2 * aleatoric
            yield rows, GaussianMixturePredictive(center + scale * means, *variances)

    def _predict_mean(self, X: Any) -> Tensor:
        return torch.cat([mixture.mean for _, mixture in self._iterate_mixtures(X)])

    def _sample_function_values(self, X: Any, num_samples: int, generator: torch.Generator) -> Tensor:
        """Add to a posterior sample the combination of all samples that a `spread` above 1 adds, and a residual."""
        parts = []
        for _, outputs, stds in self._iterate_outputs(self._split_inputs(X)):
            means, epistemic, _ = self._likelihood.build_components(outputs, self.calibration_)
            parts.append((outputs[..., 0], means.var(0, correction=0) + epistemic.mean(0) + stds.square()))
        means, variances = (torch.cat(x, -1) for x in zip(*parts, strict=True))
        center, spread = means.mean(0), self.calibration_.get("spread", 1.0)
        coefficients = sample_standard_normal((num_samples, len(means)), generator)
        coefficients *= (max(0.0, spread**2 - 1) / len(means)) ** 0.5
        selected = torch.randperm(len(means), generator=generator)[torch.arange(num_samples) % len(means)]
        coefficients[torch.arange(num_samples), selected] += min(spread, 1.0)
        residual_stds = (variances - spread**2 * means.var(0, correction=0)).clamp(min=0).sqrt()
        residuals = sample_standard_normal((num_samples, 1), generator) * residual_stds
        return self._likelihood.center + self._likelihood.scale * (center + coefficients @ (means - center) + residuals)

    @property
    def _learns_noise(self) -> bool:
        return self.noise_std is None

    def _get_output_sizes(self) -> tuple[int, ...]:
        return (2, 1) if self._learns_noise else (1,)

    def _prepare_targets(self, y: Any, inputs: Sized) -> Tensor:
        targets = self._convert_targets(y, inputs)
        center, scale = (0.0, 1.0) if self._has_stated_prior else map(float, compute_center_and_scale(targets))
        self._likelihood: GaussianLikelihood = GaussianLikelihood(
            center, scale, self.noise_std and self.noise_std / scale
        )
        return ((targets - center) / scale).float()

    def _restore_likelihood(self, fields: dict[str, Any]) -> GaussianLikelihood:
        return GaussianLikelihood(**fields)


class NetworkClassifier(NetworkEstimator, Classifier):
    def predict_distribution(self, X: Any) -> ClassPredictive:
        """Return the mean of the posterior samples' probabilities, with their spread."""
        parts = []
        for rows, outputs, residual_stds in self._iterate_outputs(self._split_inputs(X)):
            logits = self._likelihood.compute_log_probabilities(outputs, self.calibration_)
            logits = logits.repeat_interleave(math.ceil(MIN_NUM_COMPONENTS / len(logits)), 0)
            noise = generate_stratified_normal(len(logits), logits.shape[-1])[:, None]
            probabilities = (logits + noise * residual_stds[:, None]).softmax(-1)
            parts.append((rows, ClassPredictive.from_samples(self.classes_, probabilities)))
        return ClassPredictive.from_parts(parts)

    def _get_output_sizes(self) -> tuple[int, ...]:
        return (2, 1) if len(self.classes_) == 2 else (len(self.classes_),)

    def _prepare_targets(self, y: Any, inputs: Sized) -> Tensor:
        self._likelihood: CategoricalLikelihood = CategoricalLikelihood()
        return self._convert_targets(y, inputs)

    def _restore_likelihood(self, fields: dict[str, Any]) -> CategoricalLikelihood:
        return CategoricalLikelihood()
