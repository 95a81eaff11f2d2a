"""Bayesian logistic regression, binary and multinomial."""

__lazy_modules__ = ["pai_torch.inference", "pai_torch.models.posterior_fitting", "pai_torch.models.programs.logistic"]

import warnings
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from pai_torch.core.class_predictive import ClassPredictive
from pai_torch.core.devices import generate_stratified_normal
from pai_torch.core.errors import ConvergenceWarning, InputError
from pai_torch.core.validation import check_positive
from pai_torch.inference import METHODS
from pai_torch.models.base import Classifier, RandomState
from pai_torch.models.logistic_posterior import compute_probabilities, fit_logistic_posterior
from pai_torch.models.posterior_fitting import infer_from_rows, select_batch_size, thin_samples
from pai_torch.models.programs.logistic import LogisticRegressionProgram
from pai_torch.models.standardization import Standardization

_NUM_SAMPLES = 512
_INTERCEPT_STD = 5.0
_MAX_NUM_WEIGHTS = 5000
# With this many rows of the rarest class for each feature, the posterior is close to its Laplace approximation.
_MIN_NUM_LAPLACE_ROWS_PER_FEATURE = 100


class BayesianLogisticRegression(Classifier):
    """Logits that are linear in X, with a Gaussian prior on the weights.

    Args:
        prior_std: Of each weight, for the features as given. Default: the standardized features share the value that
            maximizes the evidence. The logit at the features' mean has the prior N(0, 5²).
        fit_intercept: If false, the intercept is 0.
        method: "laplace" and "variational" fit a Gaussian by Newton's method, and "auto" takes the first for many rows
            and the second otherwise. The other methods of `infer_posterior` run `model_`.
        random_state: Repeats a result, and leaves the global generators unchanged.
        device: "auto", "cpu" or "cuda". Fitted attributes and results are on the CPU.

    Attributes:
        coef_, intercept_, coef_std_: Posterior moments, in scikit-learn's shapes.
        method_, converged_: What the fit did. `posterior_` is the result of `infer_posterior`, if that ran.
        model_: The Pyro program, called as `model_(X, class_indices)`.
    """

    _SAVED_ATTRIBUTES = ("method_", "converged_", "weight_samples_", "prior_stds_", "feature_center_", "feature_scale_")

    def __init__(
        self,
        prior_std: float | None = None,
        fit_intercept: bool = True,
        method: str = "auto",
        random_state: RandomState = None,
        device: str | torch.device = "auto",
    ) -> None:
        self.prior_std = prior_std
        self.fit_intercept = fit_intercept
        self.method = method
        self.random_state = random_state
        self.device = device

    def fit(self, X: Any, y: Any) -> Self:
        """Fit to features `X` (row, feature) and labels `y` (row,) of any type."""
        features, labels = self._validate_training_data(X, y)
        is_newton = self.method in ("auto", "laplace", "variational")
        if not (is_newton or self.method in METHODS):
            raise InputError(f"method must be 'auto', 'variational' or one of {METHODS}, got {self.method!r}")
        units, device = Standardization.from_data(features), self._get_device()
        self.feature_center_, self.feature_scale_ = units.feature_center, units.feature_scale
        if not self.fit_intercept:
            self.feature_center_ = torch.zeros_like(units.feature_center)
            self.feature_scale_ = units.feature_scale.hypot(units.feature_center)
        design = features.new_empty(len(features), features.shape[1] + 1)
        torch.addcmul(
            -self.feature_center_ / self.feature_scale_, features, 1 / self.feature_scale_, out=design[:, :-1]
        )
        design[:, -1] = bool(self.fit_intercept)
        gaussian_method = self.method
        if gaussian_method not in ("laplace", "variational"):
            is_large = labels.bincount().min() >= _MIN_NUM_LAPLACE_ROWS_PER_FEATURE * design.shape[1]
            gaussian_method = "laplace" if is_large else "variational"
        gaussian = fit_logistic_posterior(
            design.to(device),
            labels.to(device),
            self._build_prior_stds().to(device),
            learn_prior=self.prior_std is None,
            is_variational=gaussian_method == "variational",
        )
        self.prior_stds_, self.method_ = gaussian.prior_stds.cpu(), gaussian_method if is_newton else self.method
        self.__dict__.pop("posterior_", None)
        if is_newton:
            noise = generate_stratified_normal(_NUM_SAMPLES // 2, gaussian.mean.numel())
            self.weight_samples_, self.converged_ = gaussian.sample(noise).cpu(), gaussian.converged
            if not self.converged_:
                warnings.warn("Newton's method did not converge", ConvergenceWarning, stacklevel=2)
        else:
            program = replace(self.model_, batch_size=select_batch_size(self.method, len(labels)))
            self.posterior_ = infer_from_rows(program, features, labels, self.method, self._create_generator(), device)
            self.weight_samples_ = thin_samples(self.posterior_, ["weights"], _NUM_SAMPLES)["weights"]
            self.converged_ = self.posterior_.converged
        self.weight_samples_[:, -1] *= bool(self.fit_intercept)
        return self

    def predict_distribution(self, X: Any) -> ClassPredictive:
        """Return the class probabilities at each row of `X`, with their epistemic uncertainty."""
        return self._predict_in_chunks(self._validate_features(X), self._predict_chunk)

    @property
    def coef_(self) -> NDArray[np.float64]:
        """The posterior mean of the weights: (1, feature) for two classes, and (class, feature) for more."""
        return self._get_coefficient_samples().mean(0).numpy()

    @property
    def coef_std_(self) -> NDArray[np.float64]:
        """The posterior standard deviation of each of `coef_`."""
        return self._get_coefficient_samples().std(0).numpy()

    @property
    def intercept_(self) -> NDArray[np.float64]:
        """The posterior mean of the intercepts, one for each row of `coef_`."""
        return -self.coef_ @ self.feature_center_.numpy() + self.weight_samples_[:, -1].mean(0).numpy()

    @property
    def model_(self) -> "LogisticRegressionProgram":
        check_is_fitted(self)
        return LogisticRegressionProgram(
            self.feature_center_, self.feature_scale_, self.prior_stds_, self.fit_intercept
        )

    def get_summary(self) -> dict[str, Any]:
        """Return the main facts of the fit as JSON values."""
        check_is_fitted(self)
        return {"description": f"Bayesian logistic regression ({self.method_})", "converged": self.converged_}

    def _get_coefficient_samples(self) -> Tensor:
        check_is_fitted(self)
        return self.weight_samples_[:, :-1].mT / self.feature_scale_

    def _build_prior_stds(self) -> Tensor:
        prior_std, num_logits = self.prior_std, 1 if len(self.classes_) == 2 else len(self.classes_)
        if prior_std is not None:
            check_positive(prior_std, "prior_std")
        if (num_weights := num_logits * (self.n_features_in_ + 1)) > _MAX_NUM_WEIGHTS:
            raise InputError(f"the model would have {num_weights:,} weights, above the limit of {_MAX_NUM_WEIGHTS:,}")
        stds = torch.ones_like(self.feature_scale_) if prior_std is None else prior_std * self.feature_scale_
        return torch.cat([stds, stds.new_tensor([_INTERCEPT_STD])])[:, None].repeat(1, num_logits)

    def _predict_chunk(self, features: Tensor) -> ClassPredictive:
        standardized, samples = (features - self.feature_center_) / self.feature_scale_, self.weight_samples_
        return ClassPredictive.from_samples(
            self.classes_, compute_probabilities(standardized @ samples[:, :-1] + samples[:, -1:])
        )
