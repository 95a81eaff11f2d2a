"""Probabilistic AI on PyTorch: every answer comes with its uncertainty."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pai_torch.loading import load_model, save_model

__all__ = ["load_model", "save_model"]


def __getattr__(name: str) -> Any:
    # The commands' --help imports this module, and must not import torch.
    if name not in __all__:
        raise AttributeError(f"module 'pai_torch' has no attribute {name!r}")
    from pai_torch import loading

    return getattr(loading, name)
