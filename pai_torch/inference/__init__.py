"""Inference for any Pyro program, with diagnostics that decide when to stop."""

from pai_torch.core.errors import ConvergenceWarning
from pai_torch.inference.methods import METHODS, infer_posterior
from pai_torch.inference.posterior import Posterior
from pai_torch.inference.predictive import sample_prior_predictive

__all__ = ["METHODS", "ConvergenceWarning", "Posterior", "infer_posterior", "sample_prior_predictive"]
