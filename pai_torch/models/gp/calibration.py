"""Corrections of a GP's predictions for hyperparameters that were fitted to the same rows, and for outliers."""

import math

import scipy
import torch

from pai_torch.models.gp.marginal_likelihood import Observations, compute_leave_one_out_scores
from pai_torch.models.gp.prior import GPPrior
from pai_torch.models.gp.profiles import LogScaleProfile

# Selected on scikit-learn's and statsmodels' data sets, for 90% coverage at 15 to 500 rows.
INFLATION_PER_HYPERPARAMETER, _PROFILE_WEIGHT = 1.5, 1.4
_DEGREES_OF_FREEDOM = (3, 4, 5, 7, 10, 15, 30)
_MIN_LOG_LIKELIHOOD_GAIN = 3.0
_BLOCK_SIZE, _MAX_NUM_BLOCKS = 1024, 8


def count_hyperparameters_per_row(prior: GPPrior, num_rows: int) -> float:
    """A profile's weight counts by the share that the rows, and not its prior, determine."""
    count = 0.0
    for name, parameter in prior.named_parameters():
        if isinstance(module := prior.get_submodule(name.rpartition(".")[0]), LogScaleProfile):
            information = num_rows * module.stds.square()
            count += _PROFILE_WEIGHT * float((information / (1 + information)).sum())
        elif parameter.requires_grad:
            count += parameter.numel()
    return min(1.0, count / num_rows)


def compute_variance_inflation(prior: GPPrior, num_rows: int) -> float:
    """Return the factor by which new errors exceed the fitted variance, as in Akaike's final prediction error."""
    return 1 + INFLATION_PER_HYPERPARAMETER * count_hyperparameters_per_row(prior, num_rows)


def fit_tails(prior: GPPrior, observations: Observations) -> tuple[float, float]:
    """Return the degrees of freedom of Student's t for the errors, and a factor for its variance.

    They are infinite unless the leave-one-out errors have outliers, or the noise is a fitted and so uncertain profile.
    """
    blocks = observations.split_into_neighborhoods(_BLOCK_SIZE)
    blocks = blocks[:: math.ceil(len(blocks) / _MAX_NUM_BLOCKS)]
    squares = torch.cat([compute_leave_one_out_scores(prior, block) for block in blocks]).square().cpu().numpy() + 1e-30

    def fit_scale(nu: float) -> tuple[float, float, float]:
        """Return the log-likelihood, `nu` and the relative variance, by expectation maximization."""
        variance = squares.mean()
        for _ in range(20):
            variance = ((nu + 1) * squares / (nu + squares / variance)).mean()
        log_likelihood = scipy.stats.t.logpdf(squares**0.5, nu, scale=variance**0.5).sum()
        return log_likelihood, nu, float(variance * nu / (nu - 2) / squares.mean())

    log_likelihood, nu, variance = max(map(fit_scale, _DEGREES_OF_FREEDOM))
    if log_likelihood + len(squares) * math.log(2 * math.pi * math.e * squares.mean()) / 2 < _MIN_LOG_LIKELIHOOD_GAIN:
        nu, variance = math.inf, 1.0
    if prior.noise_profile is not None:
        # Errors in a log variance with p of n degrees of freedom mix the scale as a t with n/p does.
        inverse = 1 / nu + count_hyperparameters_per_row(prior, len(observations))
        limited = max(min(nu, 4.0), 1 / inverse)
        nu, variance = limited, fit_scale(limited)[2]
    return float(nu), variance
