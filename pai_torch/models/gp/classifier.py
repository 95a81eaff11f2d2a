"""Gaussian process classification."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import scipy.optimize
import torch
from gpytorch.kernels import ConstantKernel, Kernel
from gpytorch.means import ZeroMean
from gpytorch.models import GP
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from pai_torch.core.class_predictive import ClassPredictive
from pai_torch.core.devices import generate_stratified_normal
from pai_torch.core.errors import ConvergenceWarning
from pai_torch.core.gaussians import compute_cholesky
from pai_torch.core.validation import check_count
from pai_torch.models.base import Classifier, RandomState
from pai_torch.models.gp import construction
from pai_torch.models.gp.expectation_propagation import Sites, compute_kernel_sensitivity, propagate_expectations
from pai_torch.models.gp.fitting import describe_hyperparameter
from pai_torch.models.gp.gpytorch_models import VariationalModel
from pai_torch.models.gp.optimization import HyperparameterSearch
from pai_torch.models.gp.posterior import LatentPosterior, build_inducing_basis, select_inducing_points
from pai_torch.models.gp.prior import GPPrior
from pai_torch.models.gp.structures import export_module, restore_module
from pai_torch.models.standardization import Standardization

# The hyperparameters are fitted on random blocks of this many rows, and on this many pairs of a block and a class.
_BLOCK_SIZE, _MAX_NUM_PROBLEMS = 400, 8
_INITIAL_VARIANCE = 10.0
_LOG_SHARPNESS_STD = 0.3
_NUM_PROBABILITY_SAMPLES = 256


class GPClassifier(Classifier):
    """P(class) = Φ(f(x)) with a Gaussian process prior on f, by expectation propagation.

    With more than two classes, each has its own f against the rest, and the probabilities are proportional to
    Φ(f) to the power `sharpness_`, which maximizes the leave-one-out likelihood.

    Args:
        kernel: Any GPyTorch kernel, which the classes share. Default: a constant plus `GPRegressor`'s default.
        fit_hyperparameters, standardize: As in `GPRegressor`.
        num_inducing_points: With more distinct rows than this, the GP is sparse.
        random_state: Repeats a result, and leaves the global generators unchanged.
        device: "auto", "cpu" or "cuda". Fitted attributes and results are on the CPU.

    Attributes:
        classes_, converged_, log_marginal_likelihood_: The last is summed over the functions.
        kernel_, model_: The fitted kernel and the GPyTorch GP of f, both in the units of `standardization_`.
    """

    _SAVED_ATTRIBUTES = ("converged_", "log_marginal_likelihood_", "sharpness_")

    def __init__(
        self,
        kernel: Kernel | None = None,
        fit_hyperparameters: bool = True,
        standardize: bool | str = "auto",
        num_inducing_points: int = 512,
        random_state: RandomState = None,
        device: str | torch.device = "auto",
    ) -> None:
        self.kernel = kernel
        self.fit_hyperparameters = fit_hyperparameters
        self.standardize = standardize
        self.num_inducing_points = num_inducing_points
        self.random_state = random_state
        self.device = device

    def fit(self, X: Any, y: Any) -> Self:
        """Fit to features `X` (row, feature) and labels `y` (row,) of any type."""
        features, labels = self._validate_training_data(X, y)
        check_count(self.num_inducing_points, "num_inducing_points")
        device, generator = self._get_device(), self._create_generator()
        is_standardized = construction.should_standardize(self.standardize, self.kernel, self.fit_hyperparameters)
        units = Standardization.from_data(features) if is_standardized else Standardization.build_identity(features)
        points = units.transform_features(features)
        kernel = construction.build_kernel(self.kernel, points)
        if self.kernel is None:
            construction.initialize_output_scales(kernel, points, _INITIAL_VARIANCE)
            kernel += ConstantKernel().double()
        prior, points = GPPrior(ZeroMean(), kernel).to(device), points.to(device)
        prior.log_noise_variance.requires_grad_(False)
        positive_classes = torch.arange(len(self.classes_) == 2, len(self.classes_))
        signs = (2.0 * (labels == positive_classes[:, None]) - 1).to(points)
        converged = not self.fit_hyperparameters or _fit_kernel(prior, points, signs, generator, is_standardized)

        basis = build_inducing_basis(prior, select_inducing_points(prior, points, self.num_inducing_points, generator))
        features = points.new_empty(len(basis.points), len(points))
        for rows in basis.split_rows(len(points)):
            features[:, rows] = basis.compute_features(prior, points[rows])
        residuals = (prior.compute_variance(points).detach() - features.norm(dim=0).square()).clamp(min=0)
        results = [propagate_expectations(features, residuals, row, None, tolerance=1e-3) for row in signs]
        self.converged_ = converged and all(result.converged for result in results)
        if not self.converged_:
            warnings.warn("expectation propagation did not converge", ConvergenceWarning, stacklevel=2)
        self.log_marginal_likelihood_ = sum(result.log_evidence for result in results)
        margins = torch.stack([result.margins.cpu() for result in results], 1)
        self.sharpness_ = _fit_sharpness(margins, labels) if len(results) > 1 else 1.0
        self.standardization_, self._prior, basis = units, prior.cpu(), basis.to(torch.device("cpu"))
        self._posteriors = [
            replace(basis, weights=x.weights.cpu(), precision_factor=x.precision_factor.cpu()) for x in results
        ]
        return self

    def predict_distribution(self, X: Any) -> ClassPredictive:
        """Return the class probabilities at each row of `X`, with their epistemic uncertainty."""
        features, device = self._validate_features(X), self._get_device()
        points = self.standardization_.transform_features(features).to(device)
        posteriors = [posterior.to(device) for posterior in self._posteriors]
        return self._predict_in_chunks(points, partial(self._predict_chunk, self._prior.copy_to(device), posteriors))

    @property
    def kernel_(self) -> Kernel:
        check_is_fitted(self)
        return self._prior.kernel

    @property
    def model_(self) -> GP:
        check_is_fitted(self)
        return VariationalModel(self._prior, self._posteriors)

    def get_summary(self) -> dict[str, Any]:
        """Return the main facts of the fit as JSON values."""
        check_is_fitted(self)
        return {
            "description": f"GP classifier on {len(self._posteriors[0].points):,} inducing points",
            "converged": self.converged_,
            "log_marginal_likelihood": self.log_marginal_likelihood_,
        }

    def export_state(self) -> dict[str, Any]:
        state = super().export_state()
        state["parameters"]["kernel"] = export_module(self.kernel)
        return state | {
            "standardization": vars(self.standardization_),
            "prior": construction.export_prior(self._prior),
            "basis": {"points": self._posteriors[0].points, "factor": self._posteriors[0].factor},
            "posteriors": [{"weights": x.weights, "precision_factor": x.precision_factor} for x in self._posteriors],
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], user_objects: Mapping[str, Any]) -> Self:
        model = super().from_state(state, user_objects)
        model.kernel = restore_module(state["parameters"]["kernel"], user_objects, "kernel")
        model.standardization_ = Standardization(**state["standardization"])
        model._prior = construction.restore_prior(state["prior"], user_objects)
        model._posteriors = [LatentPosterior(**state["basis"], **posterior) for posterior in state["posteriors"]]
        return model

    def _predict_chunk(self, prior: GPPrior, posteriors: Sequence[LatentPosterior], points: Tensor) -> ClassPredictive:
        marginals = [posterior.compute_marginals(prior, points) for posterior in posteriors]
        means, variances = (torch.stack(values, 1) for values in zip(*marginals, strict=True))
        noise = generate_stratified_normal(_NUM_PROBABILITY_SAMPLES, means.shape[1]).to(means)

        def compute_probabilities(margins: Tensor) -> Tensor:
            margins = margins if margins.shape[-1] > 1 else torch.cat([-margins, margins], -1)
            return torch.softmax(self.sharpness_ * torch.special.log_ndtr(margins), -1)

        samples = compute_probabilities(means + variances.sqrt() * noise[:, None])
        return ClassPredictive.from_samples(
            self.classes_, samples, compute_probabilities(means / (1 + variances).sqrt())
        )


def _fit_sharpness(margins: Tensor, labels: Tensor) -> float:
    """Independent functions ignore that exactly one class is true, so their normalized probabilities are too flat."""
    log_probabilities = torch.special.log_ndtr(margins)

    def compute_loss(log_sharpness: float) -> float:
        loss = torch.nn.functional.cross_entropy(math.exp(log_sharpness) * log_probabilities, labels, reduction="sum")
        return float(loss) + (log_sharpness / _LOG_SHARPNESS_STD) ** 2 / 2

    return math.exp(scipy.optimize.minimize_scalar(compute_loss, bounds=(-1, 2)).x)


def _fit_kernel(
    prior: GPPrior, points: Tensor, signs: Tensor, generator: torch.Generator, has_hyperprior: bool
) -> bool:
    """Maximize the evidence, and return whether the search converged. The hyperprior applies at any size."""
    signs = signs[signs.sum(1).argsort(descending=True, stable=True)[:_MAX_NUM_PROBLEMS]]
    rows = torch.randperm(len(points), generator=generator)[: _BLOCK_SIZE * (_MAX_NUM_PROBLEMS // len(signs))]
    blocks = [block.sort().values for block in rows.tensor_split(-(-len(rows) // _BLOCK_SIZE))]
    sites: dict[tuple[int, int], Sites] = {}

    def compute_loss() -> tuple[float, Tensor]:
        loss, terms = 0.0, []
        for block_index, block in enumerate(blocks):
            covariance = prior.compute_covariance(points[block], points[block])
            features, sensitivity = compute_cholesky(covariance.detach()).T, torch.zeros_like(covariance)
            for index, row in enumerate(signs[:, block]):
                result = propagate_expectations(
                    features, torch.zeros_like(row), row, sites.get((block_index, index)), 0.01
                )
                sites[block_index, index], loss = result.sites, loss - result.log_evidence
                sensitivity += compute_kernel_sensitivity(features, result)
            terms.append((covariance * sensitivity).sum())
        return loss, torch.stack(terms).sum()

    describe = partial(describe_hyperparameter, prior=prior, num_rows=len(rows) // 8, has_hyperprior=has_hyperprior)
    search = HyperparameterSearch(prior, describe, max_distance=12)
    search.minimize(compute_loss, tolerance=0.3)
    return search.converged
