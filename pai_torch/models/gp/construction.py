"""The prior that a GP estimator starts from, and the saved form of a fitted one."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from gpytorch.kernels import Kernel, MaternKernel, ScaleKernel
from gpytorch.means import ConstantMean, LinearMean, Mean
from torch import Tensor

from pai_torch.core.errors import InputError
from pai_torch.models.gp.prior import GPPrior
from pai_torch.models.gp.profiles import InputWarp, LogScaleProfile
from pai_torch.models.gp.structures import describe_structure, export_module, restore_module
from pai_torch.models.kernels import BrownianKernel, NonstationaryKernel
from pai_torch.models.standardization import Standardization, find_varying_columns

type MeanFunction = Callable[[Tensor], Tensor]

# With more features, they share one length scale.
_MAX_NUM_LENGTH_SCALES = 200


class RescaledMean(Mean):  # type: ignore[misc]
    """A function in the user's units, as a mean in the model's units."""

    def __init__(self, function: MeanFunction, standardization: Standardization) -> None:
        super().__init__()
        self.function, self.standardization = function, standardization

    def forward(self, x: Tensor) -> Tensor:
        units = self.standardization
        features = x * units.feature_scale.to(x) + units.feature_center.to(x)
        # A module moves with the prior. A plain function may use NumPy, or tensors of its own on the CPU.
        values = self.function(features if isinstance(self.function, torch.nn.Module) else features.cpu())
        return units.transform_targets(torch.as_tensor(values).to(x))


def build_kernel(kernel: Kernel | None, points: Tensor) -> Kernel:
    """Return a float64 copy of `kernel`. The default is Matérn 5/2 with a length scale for each feature."""
    if kernel is None:
        num_features = points.shape[1]
        matern = MaternKernel(ard_num_dims=num_features if num_features <= _MAX_NUM_LENGTH_SCALES else None).double()
        matern.lengthscale = 1.5 * math.sqrt(max(1, int(find_varying_columns(points).sum())))
        return ScaleKernel(matern).double()
    if not isinstance(kernel, Kernel) or kernel.batch_shape:
        raise InputError(f"kernel must be a gpytorch.kernels.Kernel with no batch shape, got {kernel!r}")
    kernel = copy.deepcopy(kernel).double().cpu()
    try:
        kernel(points[:2]).to_dense()
    except (RuntimeError, IndexError) as error:
        raise InputError(f"kernel does not accept X with {points.shape[1]} features: {error}") from error
    return kernel


def build_mean(function: MeanFunction | None, standardization: Standardization, is_fitted: bool) -> Mean:
    if function is None:
        return ConstantMean().double()
    if not callable(function):
        raise InputError(f"mean_function must be a gpytorch.means.Mean or a function of X, got {function!r}")
    if not isinstance(function, torch.nn.Module):
        return RescaledMean(function, standardization)
    module = copy.deepcopy(function).double().cpu()
    # Standardization maps each of these families onto itself, and conditions the search better.
    is_affine = type(module) is ConstantMean or (type(module) is LinearMean and module.bias is not None)
    if is_fitted and is_affine and describe_structure(module) and all(x.requires_grad for x in module.parameters()):
        for parameter in module.parameters():
            parameter.detach().zero_()
        return module
    return RescaledMean(module, standardization)


def should_standardize(standardize: bool | str, kernel: Kernel | None, fit_hyperparameters: bool) -> bool:
    """Resolve "auto": a kernel that states anything in the user's units applies to the data as given."""
    if (choice := parse_choice(standardize, "standardize")) is not None:
        return choice
    return kernel is None or (
        fit_hyperparameters
        and describe_structure(kernel) is not None
        and not any(isinstance(module, BrownianKernel) for module in kernel.modules())
        and not any(parameter.any() for parameter in kernel.parameters())
    )


def parse_choice(value: bool | str, name: str) -> bool | None:
    if value not in (True, False, "auto"):
        raise InputError(f"{name} must be True, False or 'auto', got {value!r}")
    return None if value == "auto" else bool(value)


@torch.no_grad()
def initialize_output_scales(kernel: Kernel, points: Tensor, variance: float) -> None:
    """Share `variance` among the scale kernels that have GPyTorch's initial value."""
    scales = [x for x in kernel.modules() if isinstance(x, ScaleKernel) and x.raw_outputscale.requires_grad]
    for scale in scales:
        if not scale.raw_outputscale.any() and describe_structure(scale):
            scale.outputscale *= variance / len(scales) / scale(points, diag=True).mean().clamp(min=1e-100)


def export_prior(prior: GPPrior) -> dict[str, Any]:
    kernel, mean = prior.kernel, prior.mean
    profiles: dict[str, torch.nn.Module | None] = {"noise": prior.noise_profile}
    if isinstance(kernel, NonstationaryKernel):
        profiles |= {"warp": kernel.warp, "amplitude": kernel.log_amplitude}
    return {
        "kernel": export_module(kernel.base_kernel if isinstance(kernel, NonstationaryKernel) else kernel),
        "mean": export_module(mean.function if isinstance(mean, RescaledMean) else mean),
        "mean_standardization": vars(mean.standardization) if isinstance(mean, RescaledMean) else None,
        "profiles": {name: dict(profile.state_dict()) for name, profile in profiles.items() if profile is not None},
        "log_noise_variance": float(prior.log_noise_variance.detach()),
        "min_noise_variance": prior.min_noise_variance,
    }


def restore_prior(saved: dict[str, Any], user_objects: Mapping[str, Any]) -> GPPrior:
    mean = restore_module(saved["mean"], user_objects, "mean_function")
    if saved["mean_standardization"] is not None:
        mean = RescaledMean(mean, Standardization(**saved["mean_standardization"]))
    prior = GPPrior(mean, restore_module(saved["kernel"], user_objects, "kernel"), saved["min_noise_variance"])
    prior.log_noise_variance.detach().fill_(saved["log_noise_variance"])

    def restore_profile(name: str) -> Any:
        state = saved["profiles"][name]
        buffers = {key: value for key, value in state.items() if key not in ("weights", "angles")}
        profile = (InputWarp if name == "warp" else LogScaleProfile)(**buffers)
        profile.load_state_dict(state)
        return profile

    if "noise" in saved["profiles"]:
        prior.noise_profile = restore_profile("noise")
    if "warp" in saved["profiles"]:
        prior.kernel = NonstationaryKernel(prior.kernel, restore_profile("warp"), restore_profile("amplitude"))
    return prior
