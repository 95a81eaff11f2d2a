"""Saving of GPyTorch kernels and means. A file names classes only through the fixed table here."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from gpytorch import kernels, means
from torch.nn import Module

from pai_torch.core.errors import InputError
from pai_torch.models.kernels import BrownianKernel

_COLUMN_ARGUMENTS = ("ard_num_dims", "active_dims")
# A saved name, its class, and the attributes that are also arguments of its constructor.
_TYPES: dict[str, tuple[type[Module], tuple[str, ...]]] = {
    "brownian": (BrownianKernel, ("active_dims",)),
    "constant": (kernels.ConstantKernel, ("active_dims",)),
    "cosine": (kernels.CosineKernel, ("active_dims",)),
    "linear": (kernels.LinearKernel, _COLUMN_ARGUMENTS),
    "matern": (kernels.MaternKernel, ("nu", *_COLUMN_ARGUMENTS)),
    "periodic": (kernels.PeriodicKernel, _COLUMN_ARGUMENTS),
    "piecewise_polynomial": (kernels.PiecewisePolynomialKernel, ("q", *_COLUMN_ARGUMENTS)),
    "polynomial": (kernels.PolynomialKernel, ("power", "active_dims")),
    "rational_quadratic": (kernels.RQKernel, _COLUMN_ARGUMENTS),
    "rbf": (kernels.RBFKernel, _COLUMN_ARGUMENTS),
    "spectral_mixture": (kernels.SpectralMixtureKernel, ("num_mixtures", *_COLUMN_ARGUMENTS)),
    "scale": (kernels.ScaleKernel, ("active_dims",)),
    "sum": (kernels.AdditiveKernel, ()),
    "product": (kernels.ProductKernel, ()),
    "constant_mean": (means.ConstantMean, ()),
    "linear_mean": (means.LinearMean, ()),
    "zero_mean": (means.ZeroMean, ()),
}
_NAMES = {cls: name for name, (cls, _) in _TYPES.items()}


def describe_structure(module: Any) -> dict[str, Any] | None:
    """Return what rebuilds `module`, or None if it has a class, a prior or a constraint that the table lacks."""
    try:
        structure = _describe(module)
    except KeyError:
        return None

    def summarize(instance: Module) -> tuple[str, dict[str, torch.Size]]:
        return repr(instance), {name: value.shape for name, value in instance.state_dict().items()}

    return structure if summarize(_build(structure)) == summarize(module) else None


def export_module(module: Any) -> dict[str, Any] | None:
    """Save a kernel, a mean or a plain function."""
    if module is None:
        return None
    owner = module if isinstance(module, Module) else Module()
    return {
        "structure": describe_structure(module),
        "class": type(module).__name__,
        "state": dict(owner.state_dict()),
        "frozen": [name for name, parameter in owner.named_parameters() if not parameter.requires_grad],
    }


def restore_module(saved: dict[str, Any] | None, user_objects: Mapping[str, Any], argument_name: str) -> Any:
    if saved is None:
        return None
    if saved["structure"] is not None:
        module = _build(saved["structure"])
    elif type(user_objects.get(argument_name)).__name__ == saved["class"]:
        module = copy.deepcopy(user_objects[argument_name])
    else:
        raise InputError(
            f"the model was fitted with your own {saved['class']}: pass it as load_model(path, {argument_name}=...)"
        )
    if isinstance(module, Module):
        try:
            module.double().load_state_dict(saved["state"])
        except RuntimeError as error:
            raise InputError(f"{argument_name} does not match the saved one: {error}") from error
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(name not in saved["frozen"])
    return module


def _describe(module: Any) -> dict[str, Any]:
    name = _NAMES[type(module)]
    arguments = {key: getattr(module, key) for key in _TYPES[name][1]}
    arguments = {key: x.tolist() if isinstance(x, torch.Tensor) else x for key, x in arguments.items() if x is not None}
    if name == "linear_mean":
        arguments = {"input_size": len(module.weights), "bias": module.bias is not None}
    children = [module.base_kernel] if name == "scale" else getattr(module, "kernels", [])
    return {"type": name, "arguments": arguments, "children": [_describe(child) for child in children]}


def _build(structure: dict[str, Any]) -> Module:
    # LinearMean draws its weights from the global generator.
    with torch.random.fork_rng([]):
        return _TYPES[structure["type"]][0](*map(_build, structure["children"]), **structure["arguments"])
