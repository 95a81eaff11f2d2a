"""Bayesian linear regression in weight space."""

__lazy_modules__ = ["pai_torch.inference", "pai_torch.models.posterior_fitting", "pai_torch.models.programs.linear"]

import copy
import math
import numbers
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from pai_torch.core.devices import sample_standard_normal
from pai_torch.core.errors import InputError
from pai_torch.core.gaussians import compute_covariance_root
from pai_torch.core.predictive import GaussianMixturePredictive, PredictiveDistribution
from pai_torch.core.validation import TensorLike, check_positive, convert_to_float64
from pai_torch.inference import METHODS
from pai_torch.models.base import RandomState, Regressor
from pai_torch.models.least_squares import LeastSquaresStatistics
from pai_torch.models.posterior_fitting import infer_from_rows, select_batch_size
from pai_torch.models.programs.linear import LinearRegressionProgram
from pai_torch.models.standardization import MIN_RELATIVE_STD
from pai_torch.models.weight_posterior import solve_whitened_regression

_NUM_CHUNK_VALUES = 2**18


class BayesianLinearRegression(Regressor):
    """y = intercept + X w + N(0, noise_std²), with a Gaussian prior on w and a flat prior on the intercept.

    Args:
        prior_mean: One value, or one for each feature. Default: 0.
        prior_std: One value, or one for each feature. `math.inf` is a flat prior. With neither this nor
            `prior_covariance`, the standardized features share the value that maximizes the marginal likelihood.
        prior_covariance: A positive semi-definite matrix. A stated prior applies to the features as given.
        noise_std: Default: the value that maximizes the marginal likelihood.
        fit_intercept: If false, the intercept is 0.
        method: "exact" is the closed form. A method of `infer_posterior` samples `model_`, with the same scales, and
            predicts from the samples' mean and covariance.
        random_state: Repeats a result, and leaves the global generators unchanged.
        device: "auto", "cpu" or "cuda". Fitted attributes and results are on the CPU.

    Attributes:
        coef_, intercept_, coef_std_, coef_covariance_: The posterior of the weights.
        noise_std_, log_marginal_likelihood_: A flat prior counts with density 1.
        converged_, posterior_: For a method that samples. A saved file has no `posterior_`.
        model_: The Pyro program, called as `model_(X, y)` with float64 tensors.
    """

    _SAVED_ATTRIBUTES = ("coef_", "intercept_", "converged_", "sampled_root_")

    def __init__(
        self,
        prior_mean: TensorLike | None = None,
        prior_std: TensorLike | None = None,
        prior_covariance: TensorLike | None = None,
        noise_std: float | None = None,
        fit_intercept: bool = True,
        method: str = "exact",
        random_state: RandomState = None,
        device: str | torch.device = "auto",
    ) -> None:
        self.prior_mean = prior_mean
        self.prior_std = prior_std
        self.prior_covariance = prior_covariance
        self.noise_std = noise_std
        self.fit_intercept = fit_intercept
        self.method = method
        self.random_state = random_state
        self.device = device

    def fit(self, X: Any, y: Any) -> Self:
        """Fit to features `X` (row, feature) and targets `y` (row,)."""
        features, targets = self._validate_training_data(X, y)
        self._solve(LeastSquaresStatistics.from_rows(features, targets, self._get_device()))
        if self.method != "exact":
            self._sample_weights(features, targets)
        elif self._is_flat:
            self._refine(features, targets)
        return self

    @available_if(lambda self: self.method == "exact")  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any) -> Self:
        """Add rows. The result equals `fit` on all rows so far, and the cost does not grow with their count."""
        is_first = not hasattr(self, "coef_")
        features, targets = self._validate_training_data(X, y, reset=is_first)
        statistics = LeastSquaresStatistics.from_rows(features, targets, self._get_device())
        self._solve(statistics if is_first else self._statistics.merge(statistics))
        return self

    def predict_distribution(self, X: Any) -> PredictiveDistribution:
        """Return the distribution of a new observation at each row of `X`, in the units of y."""
        features = self._validate_features(X)
        chunks = features.split(max(1, _NUM_CHUNK_VALUES // features.shape[1]))
        variances = torch.cat([self._compute_function_root(x).square().sum(1) for x in chunks])
        noise_variance = features.new_tensor(self._posterior.noise_variance)
        return GaussianMixturePredictive(self._compute_mean(features), variances, noise_variance)

    @property
    def coef_covariance_(self) -> NDArray[np.float64]:
        """The posterior covariance of the weights, (feature, feature)."""
        check_is_fitted(self)
        root = self._apply_posterior_root(torch.eye(len(self.coef_), dtype=torch.float64))
        return (root @ root.T).numpy()

    @property
    def coef_std_(self) -> NDArray[np.float64]:
        """The posterior standard deviation of each weight, (feature,)."""
        check_is_fitted(self)
        chunks = torch.arange(len(self.coef_)).split(256)
        unit_rows = (torch.nn.functional.one_hot(rows, len(self.coef_)).double() for rows in chunks)
        return torch.cat([self._apply_posterior_root(rows).norm(dim=1) for rows in unit_rows]).numpy()

    @property
    def model_(self) -> "LinearRegressionProgram":
        check_is_fitted(self)
        root = self._prior_root * math.sqrt(self._posterior.prior_variance)
        center = self._center[:-1], float(self._center[-1])
        return LinearRegressionProgram(
            self._prior_mean, root, self._is_flat, self.noise_std_, self.fit_intercept, *center
        )

    def compute_contrast_stds(self, contrasts: TensorLike) -> NDArray[np.float64]:
        """Return the posterior standard deviation of `contrasts` @ w, for `contrasts` of shape (row, feature)."""
        check_is_fitted(self)
        return self._apply_posterior_root(convert_to_float64(contrasts, "contrasts")).norm(dim=1).numpy()

    def build_exact_model(self) -> Self:
        """Return the closed-form fit to the same rows, to compare an approximate one with."""
        check_is_fitted(self)
        model = copy.copy(self).set_params(method="exact")
        model._solve(self._statistics)
        return model

    def get_summary(self) -> dict[str, Any]:
        """Return the main facts of the fit as JSON values."""
        check_is_fitted(self)
        return {
            "description": f"Bayesian linear regression ({self.method})",
            "converged": self.converged_,
            "noise_std": self.noise_std_,
            "log_marginal_likelihood": self.log_marginal_likelihood_,
        }

    def export_state(self) -> dict[str, Any]:
        return super().export_state() | {"statistics": asdict(self._statistics)}

    @classmethod
    def from_state(cls, state: dict[str, Any], user_objects: Mapping[str, Any]) -> Self:
        model = super().from_state(state, user_objects)
        saved = {name: vars(model)[name] for name in cls._SAVED_ATTRIBUTES}
        model._solve(LeastSquaresStatistics(**state["statistics"]))
        model.__dict__.update(saved)
        return model

    def _solve(self, statistics: LeastSquaresStatistics) -> None:
        if self.method != "exact" and self.method not in METHODS:
            raise InputError(f"method must be 'exact' or one of {METHODS}, got {self.method!r}")
        self.converged_ = True
        self.sampled_root_: Tensor | None = None
        self.__dict__.pop("posterior_", None)
        if self.noise_std is not None:
            check_positive(self.noise_std, "noise_std")
        num_rows = statistics.num_rows
        factor = statistics.factor if self.fit_intercept else statistics.compute_uncentered_factor()
        design, targets = factor[:, :-1], factor[:, -1]
        scales = design.norm(dim=0) / math.sqrt(num_rows)
        is_varying = scales > MIN_RELATIVE_STD * statistics.means[:-1].abs()
        design = design * is_varying
        self._prior_mean, self._prior_root, prior_variance = self._build_prior(scales.where(is_varying, 1.0))
        self._posterior = posterior = solve_whitened_regression(
            self._apply_prior_root(design),
            targets - design @ self._prior_mean,
            num_rows - bool(self.fit_intercept),
            prior_variance,
            None if self.noise_std is None else float(self.noise_std) ** 2,
            default_variance=float(statistics.means[-1]) ** 2 or 1.0,
        )
        self._statistics, self._is_flat = statistics, prior_variance == math.inf
        self._center = statistics.means * bool(self.fit_intercept)
        self._level_variance = posterior.noise_variance / num_rows * bool(self.fit_intercept)
        coef = self._prior_mean + self._apply_prior_root(posterior.mean, transpose=True)
        self.coef_, self.intercept_ = coef.numpy(), float(self._center[-1] - self._center[:-1] @ coef)
        self.noise_std_ = math.sqrt(posterior.noise_variance)
        self.log_marginal_likelihood_ = posterior.log_marginal_likelihood - self.fit_intercept * math.log(num_rows) / 2
        if self._is_flat:
            self.log_marginal_likelihood_ += float(self._prior_root.log().sum())

    def _build_prior(self, feature_scales: Tensor) -> tuple[Tensor, Tensor, float | None]:
        """Return (m, S, s²) for w = m + S z with z ~ N(0, s² I). A diagonal S is a vector."""
        size = len(feature_scales)

        def convert_vector(values: TensorLike, name: str) -> Tensor:
            vector = convert_to_float64(values, name)
            if vector.shape not in ((), (size,)):
                raise InputError(f"{name} must be one value or {size} values, got shape {tuple(vector.shape)}")
            return vector.expand(size)

        mean = convert_vector(0 if self.prior_mean is None else self.prior_mean, "prior_mean")
        if self.prior_covariance is not None:
            if self.prior_std is not None:
                raise InputError("pass prior_std or prior_covariance, not both")
            covariance = convert_to_float64(self.prior_covariance, "prior_covariance")
            if covariance.shape != (size, size):
                raise InputError(f"prior_covariance must have shape {(size, size)}, got {tuple(covariance.shape)}")
            return mean, compute_covariance_root(covariance, "prior_covariance"), 1.0
        if self.prior_std is None:
            return mean, 1 / feature_scales, None
        if isinstance(self.prior_std, numbers.Real) and self.prior_std == math.inf:
            return mean, 1 / feature_scales, math.inf
        if (stds := convert_vector(self.prior_std, "prior_std")).min() <= 0:
            raise InputError(f"prior_std must be positive, got {self.prior_std!r}")
        return mean, stds, 1.0

    def _sample_weights(self, features: Tensor, targets: Tensor) -> None:
        program = replace(self.model_, batch_size=select_batch_size(self.method, len(targets)))
        posterior = infer_from_rows(
            program, features, targets, self.method, self._create_generator(), self._get_device()
        )
        coef = posterior.samples["coef"].flatten(0, 1)
        intercept = posterior.samples["intercept"].flatten() if self.fit_intercept else coef.new_zeros(len(coef))
        self.coef_, self.intercept_ = coef.mean(0).numpy(), float(intercept.mean())
        # The last column is the function's value at the center.
        samples = torch.column_stack([coef, intercept + coef @ self._center[:-1]])
        self.sampled_root_ = torch.linalg.qr(samples - samples.mean(0), mode="r").R.T / math.sqrt(len(samples) - 1)
        self.posterior_, self.converged_ = posterior, posterior.converged

    def _refine(self, features: Tensor, targets: Tensor) -> None:
        """Correct least squares by one Newton step, with the residuals in extended precision."""
        coef, center = self.coef_.astype(np.longdouble), self._center.numpy()
        gradient, residual_sum = np.zeros_like(coef), np.longdouble(0)
        num_chunk_rows = max(1, _NUM_CHUNK_VALUES // len(coef))
        for rows, values in zip(features.split(num_chunk_rows), targets.split(num_chunk_rows), strict=True):
            centered = rows.numpy().astype(np.longdouble) - center[:-1]
            residuals = values.numpy().astype(np.longdouble) - center[-1] - centered @ coef
            gradient, residual_sum = gradient + residuals @ centered, residual_sum + residuals.sum()
        posterior = self._posterior
        projections = self._apply_prior_root(torch.from_numpy(gradient.astype(np.float64))) @ posterior.basis
        step = posterior.basis @ (projections * posterior.variances / posterior.noise_variance)
        coef += self._apply_prior_root(step, transpose=True).numpy()
        self.coef_ = coef.astype(np.float64)
        if self.fit_intercept:
            self.intercept_ = float(center[-1] + residual_sum / len(targets) - center[:-1] @ coef)

    def _apply_prior_root(self, rows: Tensor, *, transpose: bool = False) -> Tensor:
        root = self._prior_root
        return rows * root if root.ndim == 1 else rows @ (root.T if transpose else root)

    def _apply_posterior_root(self, rows: Tensor) -> Tensor:
        """Return `rows` times a root of the covariance of w."""
        if self.sampled_root_ is not None:
            return rows @ self.sampled_root_[:-1]
        whitened, posterior = self._apply_prior_root(rows), self._posterior
        projections = whitened @ posterior.basis
        determined = projections * posterior.variances.sqrt()
        if projections.shape == whitened.shape:
            return determined
        undetermined = (whitened - projections @ posterior.basis.T) * math.sqrt(posterior.prior_variance)
        return torch.cat([determined, undetermined], 1)

    def _compute_mean(self, features: Tensor) -> Tensor:
        return features @ torch.tensor(self.coef_) + self.intercept_

    def _predict_mean(self, X: Any) -> Tensor:
        return self._compute_mean(self._validate_features(X))

    def _sample_function_values(self, X: Any, num_samples: int, generator: torch.Generator) -> Tensor:
        features = self._validate_features(X)
        root = self._compute_function_root(features)
        return self._compute_mean(features) + sample_standard_normal((num_samples, root.shape[1]), generator) @ root.T

    def _compute_function_root(self, features: Tensor) -> Tensor:
        """Return a root of the covariance of the function's values."""
        root = self._apply_posterior_root(features - self._center[:-1])
        if self.sampled_root_ is not None:
            return root + self.sampled_root_[-1]
        return torch.nn.functional.pad(root, (0, 1), value=math.sqrt(self._level_variance))
