"""The results of the Kalman filter and smoother: float64 tensors with the observations' batch shape and device."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from pai_torch.core.predictive import GaussianMixturePredictive, PredictiveDistribution
from pai_torch.filtering.initial_state import InitialPosterior, infer_initial_state_by_step, project_moments
from pai_torch.filtering.system import Layout, Moments, Solution, System, predict_moments


@dataclass(frozen=True)
class Signal:
    """The (..., time, size) means and the covariances of H x, and the covariances that observation noise adds."""

    means: Tensor
    covariances: Tensor
    noise_covariances: Tensor

    def select_steps(self, steps: slice) -> Self:
        covariances = (x[..., steps, :, :].clone() for x in (self.covariances, self.noise_covariances))
        return type(self)(self.means[..., steps, :].clone(), *covariances)

    @property
    def distribution(self) -> PredictiveDistribution:
        """The distribution of a new observation, with one row for each entry of the flattened `means`."""
        variances = (x.diagonal(0, -2, -1).flatten() for x in (self.covariances, self.noise_covariances))
        return GaussianMixturePredictive(self.means.flatten(), *variances)


class KalmanFilterResult:
    """Means are (..., time, state), and covariances (..., time, state, state). Only `log_likelihood` has a gradient.

    A diffuse state that the observations do not yet determine has an infinite variance, and an arbitrary mean
    and covariances.
    """

    def __init__(
        self,
        log_likelihood: Tensor,
        system: System,
        solution: Solution,
        prior_root: Tensor | None,
        posterior: InitialPosterior | None,
        layout: Layout,
    ) -> None:
        self.log_likelihood, self._system, self._solution = log_likelihood, system, solution
        self._prior_root, self._posterior, self._layout = prior_root, posterior, layout

    @property
    def filtered_means(self) -> Tensor:
        return self._layout.restore(self._filtered.means[..., 0])

    @property
    def filtered_covariances(self) -> Tensor:
        return self._layout.restore(self._filtered.covariances)

    @property
    def predicted_means(self) -> Tensor:
        """The means given the observations before each step."""
        return self._layout.restore(self._predicted.means[..., 0])

    @property
    def predicted_covariances(self) -> Tensor:
        return self._layout.restore(self._predicted.covariances)

    @cached_property
    def predicted_signal(self) -> Signal:
        """The forecast of each observation from the earlier ones."""
        return self._build_signal(self._marginalize_by_step(self._predict(), 0, self._system.observation_matrix))

    @property
    def standardized_innovations(self) -> Tensor:
        """Each observation's forecast error over its standard deviation. It is NaN if missing, or with no forecast."""
        signal, system = self.predicted_signal, self._system
        y = self._layout.restore(system.observations.where(system.is_observed, torch.nan)[..., 0])
        stds = (signal.covariances + signal.noise_covariances).diagonal(0, -2, -1).sqrt()
        return ((y - signal.means) / stds).masked_fill(stds.isinf(), torch.nan)

    @cached_property
    def _filtered(self) -> Moments:
        assert self._solution.filtered is not None
        return self._marginalize_by_step(self._solution.filtered, 1)

    @cached_property
    def _predicted(self) -> Moments:
        return self._marginalize_by_step(self._predict(), 0)

    @cached_property
    def _posteriors(self) -> InitialPosterior | None:
        prior_root = self._prior_root
        return None if prior_root is None else infer_initial_state_by_step(self._solution.innovations, prior_root)

    def _marginalize_by_step(self, state: Moments, first_step: int, matrix: Tensor | None = None) -> Moments:
        if self._posteriors is None:
            return project_moments(state, matrix)
        steps = slice(first_step, first_step + state.means.shape[1])
        return InitialPosterior(*(x[:, steps] for x in self._posteriors)).marginalize(state, matrix)

    def _predict(self) -> Moments:
        assert self._solution.filtered is not None
        return predict_moments(self._system, self._solution.filtered)

    def _build_signal(self, moments: Moments) -> Signal:
        moments.covariances.diagonal(0, -2, -1).clamp_(min=0)
        noise = self._system.observation_covariance.expand_as(moments.covariances)
        return Signal(*map(self._layout.restore, (moments.means[..., 0], moments.covariances, noise)))


class KalmanSmootherResult(KalmanFilterResult):
    """The filter's results, and the moments of each state given all observations, in the same shapes."""

    @property
    def smoothed_means(self) -> Tensor:
        return self._layout.restore(self._smoothed.means[..., 0])

    @property
    def smoothed_covariances(self) -> Tensor:
        return self._layout.restore(self._smoothed.covariances)

    @cached_property
    def smoothed_signal(self) -> Signal:
        """H x at each step given all observations, which fills the gaps."""
        return self._build_signal(self.marginalize_smoothed(self._system.observation_matrix))

    @cached_property
    def _smoothed(self) -> Moments:
        return self.marginalize_smoothed()

    def marginalize_smoothed(self, matrix: Tensor | None = None) -> Moments:
        """Return the smoothed moments of `matrix` x, in the solvers' layout."""
        state = self._solution.smoothed
        assert state is not None
        return project_moments(state, matrix) if self._posterior is None else self._posterior.marginalize(state, matrix)
