"""Bayes by backprop (Blundell et al., 2015): a factorized Gaussian that maximizes the evidence lower bound."""

from dataclasses import replace

import torch
from torch import Tensor

from pai_torch.models.networks.fitting import NetworkFit
from pai_torch.models.networks.likelihoods import Calibration
from pai_torch.models.networks.posterior import WeightPosterior
from pai_torch.nn.base import ForwardOptions
from pai_torch.nn.rows import Rows
from pai_torch.nn.training import Objective

# A factorized Gaussian underfits a deep network, unless the KL divergence has less weight (Wenzel et al., 2020).
_CANDIDATE_KL_WEIGHTS = (1.0, 0.1, 0.01)
# log(variance / prior variance) starts here, and Adam changes it by about this much in a step, at any learning rate.
_INITIAL_LOG_RATIO, _LOG_RATIO_STEP = -7.0, 0.05
_MIN_NUM_STEPS = 150


def fit_variational(
    fit: NetworkFit, prior_means: Tensor, prior_stds: Tensor, kl_weight: float | None, num_samples: int
) -> tuple[WeightPosterior, Calibration]:
    """The loss is −ELBO over the row count: a batch's mean loss, plus the KL divergence over the count of all rows."""
    gain, prior_variances = _LOG_RATIO_STEP / fit.settings.learning_rate, prior_stds.square()

    def build_objective(kl_weights: Tensor, rows: Rows) -> Objective:
        def compute_loss(parameters: Tensor, inputs: Tensor, targets: Tensor, options: ForwardOptions) -> Tensor:
            means, log_ratios = parameters.chunk(2, 1)
            log_ratios = gain * log_ratios
            ratios, scores = log_ratios.exp(), (means - prior_means) / prior_stds
            doubled_divergence = (ratios - log_ratios).addcmul(scores, scores).sum(1) @ kl_weights
            loss = fit.compute_loss(means, inputs, targets, replace(options, variances=ratios * prior_variances))
            return loss.add(doubled_divergence, alpha=0.5 / len(rows))

        return compute_loss

    def build_posterior(parameters: Tensor, statistics: Tensor, _: float) -> WeightPosterior:
        means, log_ratios = parameters.chunk(2, 1)
        stds = prior_stds * (gain / 2 * log_ratios).exp()
        return WeightPosterior(means, statistics, num_samples, fit.settings.seed, stds)

    means = fit.initialize_weights(1)
    candidates = (kl_weight or 1.0,) if kl_weight or not fit.validation_rows else _CANDIDATE_KL_WEIGHTS
    # Before that step, the variances say more about their initial value than about the data.
    return replace(fit, settings=replace(fit.settings, min_steps=_MIN_NUM_STEPS)).select_hyperparameter(
        "kl_weight",
        candidates,
        build_objective,
        torch.cat([means, torch.full_like(means, _INITIAL_LOG_RATIO / gain)], 1),
        build_posterior,
    )
