"""The one import of BoTorch. It restores the global GPyTorch settings that importing BoTorch overwrites."""

from gpytorch import settings as gpytorch_settings
from linear_operator import settings

_SAVED_SETTINGS = [
    (setting, attribute, getattr(setting, attribute))
    for setting, attribute in (
        (settings._fast_covar_root_decomposition, "_default"),
        (settings._fast_log_prob, "_default"),
        (settings._fast_solves, "_default"),
        (settings.cholesky_max_tries, "_global_value"),
        (settings.max_cholesky_size, "_global_value"),
        (gpytorch_settings.max_eager_kernel_size, "_global_value"),
    )
]
try:
    from botorch.acquisition import analytic
    from botorch.acquisition.multi_objective.analytic import ExpectedHypervolumeImprovement
    from botorch.acquisition.objective import GenericMCObjective
    from botorch.generation.sampling import MaxPosteriorSampling
    from botorch.models.model import Model
    from botorch.posteriors import Posterior
    from botorch.utils.multi_objective.box_decompositions import DominatedPartitioning, FastNondominatedPartitioning
    from botorch.utils.multi_objective.pareto import is_non_dominated
finally:
    for _setting, _attribute, _value in _SAVED_SETTINGS:
        setattr(_setting, _attribute, _value)

__all__ = [
    "DominatedPartitioning",
    "ExpectedHypervolumeImprovement",
    "FastNondominatedPartitioning",
    "GenericMCObjective",
    "MaxPosteriorSampling",
    "Model",
    "Posterior",
    "analytic",
    "is_non_dominated",
]
