"""Scores of a predictive distribution against observed targets. Lower is better, except for coverage."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pai_torch.core.class_predictive import ClassPredictive
from pai_torch.core.predictive import PredictiveDistribution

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
    (lower, upper), targets = distribution.compute_interval(probability), distribution.convert_targets(y)
    return float(((lower <= targets) & (targets <= upper)).double().mean())


def compute_accuracy(distribution: ClassPredictive, y: ArrayLike) -> float:
    return float((distribution.mean.argmax(1) == distribution.convert_targets(y)).double().mean())


def compute_calibration_curve(distribution: Predictive, y: ArrayLike) -> tuple[Tensor, Tensor, Tensor]:
    """Return stated probabilities, observed frequencies, and weights that sum to 1.

    For regression they are those of the central intervals of 5%, 15%, ..., 95%. For classification they are those of
    the most probable label, in ten bins of equal width, without the empty ones.
    """
    if isinstance(distribution, PredictiveDistribution):
        stated = (torch.arange(_NUM_CALIBRATION_BINS, dtype=torch.float64) + 0.5) / _NUM_CALIBRATION_BINS
        observed = stated.new_tensor([compute_coverage(distribution, y, level) for level in stated.tolist()])
        return stated, observed, torch.full_like(stated, 1 / len(stated))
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
