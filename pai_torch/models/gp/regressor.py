"""Gaussian process regression."""

import copy
import math
import warnings
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from gpytorch.kernels import Kernel
from gpytorch.models import GP
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from pai_torch.core.errors import ConvergenceWarning, InputError
from pai_torch.core.predictive import GaussianMixturePredictive, PredictiveDistribution, StudentPredictive
from pai_torch.core.validation import TensorLike, check_count, convert_to_float64
from pai_torch.models.base import RandomState, Regressor
from pai_torch.models.gp import construction
from pai_torch.models.gp.calibration import compute_variance_inflation, fit_tails
from pai_torch.models.gp.construction import MeanFunction, RescaledMean, parse_choice
from pai_torch.models.gp.fitting import fit_prior
from pai_torch.models.gp.gpytorch_models import ExactModel, VariationalModel
from pai_torch.models.gp.marginal_likelihood import Observations
from pai_torch.models.gp.posterior import (
    LatentPosterior,
    condition_exactly,
    condition_on_inducing_points,
    sample_functions,
    select_inducing_points,
)
from pai_torch.models.gp.prior import GPPrior
from pai_torch.models.gp.structures import export_module, restore_module
from pai_torch.models.kernels import NonstationaryKernel
from pai_torch.models.standardization import Standardization, compute_center_and_scale

_MAX_NUM_AUTO_EXACT_ROWS, _MAX_NUM_EXACT_ROWS = 10_000, 30_000
# As fractions of the variance of y.
_INITIAL_NOISE_FRACTION, _NEGLIGIBLE_NOISE_FRACTION, _MIN_NOISE_FRACTION = 0.1, 1e-3, 1e-8


class GPRegressor(Regressor):
    """y = f(x) + noise, with a Gaussian process prior on f.

    Args:
        kernel: Any GPyTorch kernel. Default: Matérn 5/2 with a length scale for each feature.
        mean_function: A GPyTorch mean, or a function from a float64 CPU tensor X to one value for each row, in the
            user's units. Default: a constant, which is 0 if it is neither fitted nor standardized.
        noise_std: The known noise, as one value or one for each training row. Default: learned.
        fit_hyperparameters: Whether to maximize the marginal likelihood, plus the log density of the kernel's priors.
        standardize: Whether the kernel applies to standardized X and y. "auto" is False for a kernel that states
            anything in the user's units: a value that was set, a prior, a class of their own, or `BrownianKernel`.
        heteroscedastic: Whether the learned noise varies with x. "auto" tests the leave-one-out errors.
        nonstationary: Whether the amplitude and the length scales vary with x. "auto" follows that test, for the
            default kernel alone.
        calibrate: Whether to widen predictions for the uncertainty of fitted hyperparameters, and to predict with
            Student's t where the learned noise has outliers or a profile.
        method: "exact", "sparse" (variational), or "auto", which is exact up to 10,000 rows.
        num_inducing_points: The most that the sparse GP uses.
        random_state: Repeats a result, and leaves the global generators unchanged.
        device: "auto", "cpu" or "cuda". Fitted attributes and results are on the CPU.

    Attributes:
        method_, converged_, variance_inflation_, degrees_of_freedom_: What the fit did.
        noise_std_: The root mean square of the noise over the training rows, in the units of y.
        log_marginal_likelihood_: In the user's units. For the sparse GP, a lower bound.
        kernel_, model_: The fitted kernel and the GPyTorch GP, both in the units of `standardization_`.
    """

    _SAVED_ATTRIBUTES = (
        "method_",
        "converged_",
        "variance_inflation_",
        "degrees_of_freedom_",
        "log_marginal_likelihood_",
        "noise_std_",
    )

    def __init__(
        self,
        kernel: Kernel | None = None,
        mean_function: MeanFunction | None = None,
        noise_std: TensorLike | None = None,
        fit_hyperparameters: bool = True,
        standardize: bool | str = "auto",
        heteroscedastic: bool | str = "auto",
        nonstationary: bool | str = "auto",
        calibrate: bool = True,
        method: str = "auto",
        num_inducing_points: int = 2048,
        random_state: RandomState = None,
        device: str | torch.device = "auto",
    ) -> None:
        self.kernel = kernel
        self.mean_function = mean_function
        self.noise_std = noise_std
        self.fit_hyperparameters = fit_hyperparameters
        self.standardize = standardize
        self.heteroscedastic = heteroscedastic
        self.nonstationary = nonstationary
        self.calibrate = calibrate
        self.method = method
        self.num_inducing_points = num_inducing_points
        self.random_state = random_state
        self.device = device

    def fit(self, X: Any, y: Any, noise_std: TensorLike | None = None) -> Self:
        """Fit to features `X` (row, feature) and targets `y` (row,).

        `noise_std` replaces the constructor's, and cross-validation splits it with the rows.
        """
        features, targets = self._validate_training_data(X, y)
        method, device, generator = self._select_method(len(features)), self._get_device(), self._create_generator()
        known_stds = _convert_noise_std(self.noise_std if noise_std is None else noise_std, len(features))
        if known_stds is not None:
            _check_noise_free_duplicates(features, targets, known_stds)
        choices = {name: parse_choice(getattr(self, name), name) for name in ("heteroscedastic", "nonstationary")}
        if choices["heteroscedastic"] and known_stds is not None:
            raise InputError("heteroscedastic=True learns the noise, so noise_std must be None")
        if any(choices.values()) and not self.fit_hyperparameters:
            raise InputError("heteroscedastic=True and nonstationary=True need fit_hyperparameters=True")
        is_standardized = construction.should_standardize(self.standardize, self.kernel, self.fit_hyperparameters)
        units = (
            Standardization.from_data(features, targets)
            if is_standardized
            else Standardization.build_identity(features)
        )
        points, targets = units.transform_features(features), units.transform_targets(targets)
        known_variances = None if known_stds is None else (known_stds / units.target_scale).square()
        observations = Observations(points, targets, known_variances).to(device)
        prior = self._build_prior(points, targets, units, is_standardized).to(device)

        self.converged_, self.variance_inflation_, self.degrees_of_freedom_ = True, 1.0, math.inf
        if self.fit_hyperparameters:
            if known_stds is not None:
                choices["heteroscedastic"] = False
                prior.log_noise_variance.requires_grad_(False)
            if self.kernel is not None and choices["nonstationary"] is None:
                choices["nonstationary"] = False
            self.converged_ = fit_prior(prior, observations, generator, is_standardized=is_standardized, **choices)
            if self.calibrate:
                self.variance_inflation_ = compute_variance_inflation(prior, len(observations))
            if self.calibrate and known_stds is None:
                self.degrees_of_freedom_, factor = fit_tails(prior, observations)
                self.variance_inflation_ *= factor
            if not self.converged_:
                warnings.warn("the hyperparameters did not converge", ConvergenceWarning, stacklevel=2)

        if method == "exact":
            posterior, log_evidence = condition_exactly(prior, observations)
        else:
            inducing_points = select_inducing_points(prior, observations.points, self.num_inducing_points, generator)
            posterior, log_evidence = condition_on_inducing_points(prior, observations, inducing_points)
        cpu = torch.device("cpu")
        self.method_, self.standardization_, self._is_noise_known = method, units, known_stds is not None
        self.log_marginal_likelihood_ = log_evidence - len(features) * math.log(units.target_scale)
        self.noise_std_ = units.target_scale * float(observations.compute_noise_variances(prior).detach().mean().sqrt())
        self._prior, self._posterior = prior.cpu(), posterior.to(cpu)
        self._observations = observations.to(cpu) if method == "exact" else None
        return self

    def predict_distribution(self, X: Any, noise_std: TensorLike | None = None) -> PredictiveDistribution:
        """Return the distribution of a new observation at each row of `X`, in the units of y.

        `noise_std` is the new rows' known noise. After a fit with known noise, the default is `noise_std_`.
        """
        points = self._validate_features(X)
        known_stds = _convert_noise_std(noise_std, len(points))
        prior, posterior, points = self._move_to_device(points)
        means, variances = posterior.compute_marginals(prior, points)
        scale = self.standardization_.target_scale**2 * self.variance_inflation_
        if known_stds is not None:
            noise_variances = known_stds.square()
        elif self._is_noise_known:
            noise_variances = means.new_tensor(self.noise_std_**2)
        else:
            with torch.no_grad():
                noise_variances = scale * torch.cat([prior.compute_noise_variance(x) for x in points.split(2**16)])
        variances = self.standardization_.target_scale**2 * self._epistemic_inflation * variances
        moments = self.standardization_.restore_targets(means), variances, noise_variances
        if math.isinf(self.degrees_of_freedom_):
            return GaussianMixturePredictive(*moments)
        return StudentPredictive(*moments, self.degrees_of_freedom_)

    def sample_prior_function_values(self, X: Any, num_samples: int = 20, *, seed: int | None = None) -> Tensor:
        """Return (num_samples, num_rows) values from the fitted prior or, before `fit`, from the stated one."""
        check_count(num_samples, "num_samples")
        generator = self._create_generator(seed)
        if hasattr(self, "method_"):
            prior, _, points = self._move_to_device(self._validate_features(X))
            return self.standardization_.restore_targets(sample_functions(prior, None, points, num_samples, generator))
        points = copy.copy(self)._validate_features(X, reset=True)
        mean = construction.build_mean(self.mean_function, Standardization.build_identity(points), is_fitted=False)
        prior = GPPrior(mean, construction.build_kernel(self.kernel, points))
        return sample_functions(prior, None, points, num_samples, generator)

    @property
    def kernel_(self) -> Kernel:
        check_is_fitted(self)
        return self._prior.kernel

    @property
    def model_(self) -> GP:
        check_is_fitted(self)
        if self._observations is None:
            return VariationalModel(self._prior, [self._posterior])
        return ExactModel(self._prior, self._observations)

    def get_summary(self) -> dict[str, Any]:
        """Return the main facts of the fit as JSON values."""
        check_is_fitted(self)
        phrases = {
            "Exact GP": self.method_ == "exact",
            f"Sparse variational GP on {len(self._posterior.points):,} inducing points": self.method_ == "sparse",
            "heteroscedastic": self._prior.noise_profile is not None,
            "nonstationary": isinstance(self.kernel_, NonstationaryKernel),
        }
        return {
            "description": ", ".join(phrase for phrase, applies in phrases.items() if applies),
            "method": self.method_,
            "converged": self.converged_,
            "noise_std": self.noise_std_,
            "log_marginal_likelihood": self.log_marginal_likelihood_,
        }

    def export_state(self) -> dict[str, Any]:
        state = super().export_state()
        state["parameters"] |= {name: export_module(getattr(self, name)) for name in ("kernel", "mean_function")}
        return state | {
            "standardization": vars(self.standardization_),
            "prior": construction.export_prior(self._prior),
            "is_noise_known": self._is_noise_known,
            # An exact GP's factor is quadratic in the row count, so it is computed again.
            "observations": self._observations and vars(self._observations),
            "posterior": None if self._observations else vars(self._posterior),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], user_objects: Mapping[str, Any]) -> Self:
        model = super().from_state(state, user_objects)
        for name in ("kernel", "mean_function"):
            setattr(model, name, restore_module(state["parameters"][name], user_objects, name))
        model.standardization_ = Standardization(**state["standardization"])
        model._prior = construction.restore_prior(state["prior"], user_objects)
        model._is_noise_known, model._observations = state["is_noise_known"], None
        if state["observations"] is None:
            model._posterior = LatentPosterior(**state["posterior"])
        else:
            model._observations = Observations(**state["observations"])
            model._posterior, _ = condition_exactly(model._prior, model._observations)
        return model

    @property
    def _epistemic_inflation(self) -> float:
        """On noise-free data, leave-one-out errors give inflations such as 1e-5, which do not extrapolate."""
        target_variance = self.standardization_.target_scale**2 * self._prior.min_noise_variance / _MIN_NOISE_FRACTION
        is_noise_free = self.noise_std_**2 < _NEGLIGIBLE_NOISE_FRACTION * target_variance
        return max(self.variance_inflation_, 1.0) if is_noise_free else self.variance_inflation_

    def _select_method(self, num_rows: int) -> str:
        check_count(self.num_inducing_points, "num_inducing_points")
        if self.method not in ("auto", "exact", "sparse"):
            raise InputError(f"method must be 'auto', 'exact' or 'sparse', got {self.method!r}")
        if self.method == "exact" and num_rows > _MAX_NUM_EXACT_ROWS:
            raise InputError(f"method='exact' takes at most {_MAX_NUM_EXACT_ROWS:,} rows, got {num_rows:,}")
        return self.method if self.method != "auto" else "exact" if num_rows <= _MAX_NUM_AUTO_EXACT_ROWS else "sparse"

    def _build_prior(self, points: Tensor, targets: Tensor, units: Standardization, is_standardized: bool) -> GPPrior:
        center, scale = map(float, compute_center_and_scale(targets))
        kernel = construction.build_kernel(self.kernel, points)
        mean = construction.build_mean(self.mean_function, units, self.fit_hyperparameters and is_standardized)
        if self.fit_hyperparameters:
            construction.initialize_output_scales(kernel, points, scale**2)
            if self.mean_function is None and not is_standardized:
                # The constant is searched in standard deviations from the mean of y.
                inverse = Standardization(units.feature_center, units.feature_scale, -center / scale, 1 / scale)
                mean = RescaledMean(mean, inverse)
        prior = GPPrior(mean, kernel, _MIN_NOISE_FRACTION * scale**2)
        prior.log_noise_variance.detach().fill_(math.log(_INITIAL_NOISE_FRACTION * scale**2))
        return prior

    def _move_to_device(self, features: Tensor) -> tuple[GPPrior, LatentPosterior, Tensor]:
        device = self._get_device()
        points = self.standardization_.transform_features(features).to(device)
        return self._prior.copy_to(device), self._posterior.to(device), points

    def _predict_mean(self, X: Any) -> Tensor:
        prior, posterior, points = self._move_to_device(self._validate_features(X))
        return self.standardization_.restore_targets(posterior.compute_mean(prior, points))

    def _sample_function_values(self, X: Any, num_samples: int, generator: torch.Generator) -> Tensor:
        prior, posterior, points = self._move_to_device(self._validate_features(X))
        samples = sample_functions(prior, posterior, points, num_samples, generator, self._epistemic_inflation)
        return self.standardization_.restore_targets(samples)


def _check_noise_free_duplicates(features: Tensor, targets: Tensor, noise_stds: Tensor) -> None:
    """Raise InputError if no function passes through the rows without noise."""
    rows = (noise_stds == 0).nonzero().flatten().numpy()
    _, first_indices, groups = np.unique(features.numpy()[rows], axis=0, return_index=True, return_inverse=True)
    first_rows = rows[first_indices[groups]]
    is_conflicting = (targets[rows] - targets[first_rows]).abs() > 1e-6 * compute_center_and_scale(targets)[1]
    if is_conflicting.any():
        index = int(is_conflicting.nonzero()[0])
        raise InputError(f"rows {first_rows[index]} and {rows[index]} have equal X and different y, but noise_std is 0")


def _convert_noise_std(noise_std: TensorLike | None, num_rows: int) -> Tensor | None:
    if noise_std is None:
        return None
    values = convert_to_float64(noise_std, "noise_std")
    if values.shape not in ((), (num_rows,), (num_rows, 1)):
        raise InputError(f"noise_std must be one value or {num_rows} values, got shape {tuple(values.shape)}")
    if values.min() < 0:
        raise InputError(f"noise_std must not be negative, got {float(values.min()):g}")
    return values.flatten().expand(num_rows)
