"""Scores of a predictive distribution against observed targets. Lower is better, except for coverage."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pai_torch.core.class_predictive import ClassPredictive
from pai_torch.core.predictive import PredictiveDistribution
from pai_torch.core.validation import check_probability

type Predictive = PredictiveDistribution | ClassPredictive

_NUM_CALIBRATION_BINS = 10


def compute_nll(distribution: Predictive, y: ArrayLike) -> float:
    """Return the mean negative log-likelihood, in nats."""
    return -float(distribution.log_prob(y).mean())


def compute_rmse(distribution: PredictiveDistribution, y: ArrayLike) -> float:
    return float((distribution.mean - distribution.convert_targets(y)).square().mean().sqrt())


def compute_mean_crps(distribution: PredictiveDistribution, y: ArrayLike) -> float:
    return float(distribution.compute_crps(y).mean())


def compute_coverage(distribution: PredictiveDistribution, y: ArrayLike, probability: float = 0.9) -> float:
    """Return the fraction of the targets inside their central intervals."""
    check_probability(probability, "probability")
    return float(_compute_coverages(distribution, y, torch.tensor([probability], dtype=torch.float64)))


def compute_accuracy(distribution: ClassPredictive, y: ArrayLike) -> float:
    return float((distribution.mean.argmax(1) == distribution.convert_targets(y)).double().mean())


def compute_calibration_curve(distribution: Predictive, y: ArrayLike) -> tuple[Tensor, Tensor, Tensor]:
    """Return stated probabilities, observed frequencies, and weights that sum to 1.

    For regression they are those of the central intervals of 5%, 15%, ..., 95%. For classification they are those of
    the most probable label, in ten bins of equal width, without the empty ones.
    """
    if isinstance(distribution, PredictiveDistribution):
        stated = (torch.arange(_NUM_CALIBRATION_BINS, dtype=torch.float64) + 0.5) / _NUM_CALIBRATION_BINS
        return stated, _compute_coverages(distribution, y, stated), torch.full_like(stated, 1 / len(stated))
    confidences, labels = distribution.mean.max(1)
    bins = (confidences * _NUM_CALIBRATION_BINS).long().unique(return_inverse=True)[1]
    counts, is_correct = bins.bincount().double(), (labels == distribution.convert_targets(y)).double()
    return bins.bincount(confidences) / counts, bins.bincount(is_correct) / counts, counts / len(bins)


def compute_calibration_error(distribution: Predictive, y: ArrayLike) -> float:
    """Return the weighted mean absolute gap of `compute_calibration_curve`."""
    stated, observed, weights = compute_calibration_curve(distribution, y)
    return float((stated - observed).abs() @ weights)


def compute_scores(distribution: Predictive, y: ArrayLike) -> dict[str, float]:
    """Return every score that applies. Coverage is that of the 90% interval."""
    scores = {"nll": compute_nll(distribution, y)}
    if isinstance(distribution, ClassPredictive):
        scores["accuracy"] = compute_accuracy(distribution, y)
    else:
        scores["rmse"], scores["crps"] = compute_rmse(distribution, y), compute_mean_crps(distribution, y)
        scores["coverage"] = compute_coverage(distribution, y)
    return scores | {"calibration_error": compute_calibration_error(distribution, y)}


def _compute_coverages(distribution: PredictiveDistribution, y: ArrayLike, probabilities: Tensor) -> Tensor:
    """The CDF at each target, and just below it for a discrete distribution, replaces a search for each quantile."""
    targets = distribution.convert_targets(y)
    at_target, below_target = map(distribution.compute_cdf, (targets, targets.nextafter(torch.tensor(-torch.inf))))
    levels = probabilities[:, None]
    return ((at_target >= (1 - levels) / 2) & (below_target < (1 + levels) / 2)).double().mean(1)
