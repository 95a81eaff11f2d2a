"""Summed log densities. Those of the commonest likelihoods take a third of the passes over the data."""

import math
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor


def sum_log_density(distribution: Any, value: Tensor) -> Tensor:
    """Return `distribution.log_prob(value).sum()`."""
    base = distribution
    while type(base) is dist.Independent:
        base = base.base_dist
    if type(base) is dist.Normal and not any(base.scale.stride()) and base.scale.numel() > 1:
        residuals, scale = (value - base.loc).flatten(), base.scale[(0,) * base.scale.ndim]
        return -0.5 * residuals.square().sum() / scale**2 - len(residuals) * (math.sqrt(2 * math.pi) * scale).log()
    if type(base) is dist.Bernoulli and "logits" in vars(base):
        # The value is 0 or 1.
        return -torch.nn.functional.softplus((1 - 2 * value) * base.logits, threshold=40).sum()
    return distribution.log_prob(value).sum()
