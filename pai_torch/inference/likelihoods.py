"""Summed log densities. Those of the commonest likelihoods evaluate a shared parameter once, not for each row."""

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
    if type(base) is dist.StudentT and (degrees := _get_shared_value(base.df)) is not None:
        scale = base.scale if (shared_scale := _get_shared_value(base.scale)) is None else shared_scale
        terms = ((value - base.loc) * (scale * degrees.sqrt()).reciprocal()).square().log1p()
        constant = ((degrees + 1) / 2).lgamma() - (degrees / 2).lgamma() - (math.pi * degrees).log() / 2
        return terms.numel() * (constant - scale.log().mean()) - (degrees + 1) / 2 * terms.sum()
    if type(base) is dist.Normal and (scale := _get_shared_value(base.scale)) is not None:
        residuals = (value - base.loc).flatten()
        return -0.5 * residuals.square().sum() / scale**2 - len(residuals) * (math.sqrt(2 * math.pi) * scale).log()
    if type(base) is dist.Bernoulli and "logits" in vars(base):
        # The value is 0 or 1.
        return -torch.nn.functional.softplus((1 - 2 * value) * base.logits, threshold=40).sum()
    return distribution.log_prob(value).sum()


def _get_shared_value(parameter: Tensor) -> Tensor | None:
    """Return the one value from which `parameter` was broadcast, if there is one."""
    return parameter[(0,) * parameter.ndim] if parameter.numel() > 1 and not any(parameter.stride()) else None
