"""The paths of a command's output files, and the check that it makes on them before the long computation."""

import os
from collections.abc import Sequence
from pathlib import Path

from pai_torch.core.errors import InputError


def build_sibling_path(model_path: Path, suffix: str) -> Path:
    """Return the path of a saved model's figure or checkpoint."""
    return model_path.with_name(model_path.name.removesuffix(".safetensors") + suffix)


def check_output_files(paths: Sequence[Path], input_paths: Sequence[Path], *, force: bool) -> None:
    """Raise InputError if writing would fail, replace an input, or replace earlier output without `force`."""
    if len(set(paths)) < len(paths):
        raise InputError(f"two outputs would be written to {max(paths, key=paths.count)}; choose another output path")
    for path in paths:
        ancestor = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
        if not (ancestor.is_dir() and os.access(ancestor, os.W_OK | os.X_OK)):
            raise InputError(f"cannot write {path}: {ancestor} is not a writable directory")
        if path.is_dir():
            raise InputError(f"{path} is a directory; choose another output path")
        if path.exists() and any(source.exists() and path.samefile(source) for source in input_paths):
            raise InputError(f"the output would replace the input {path}; choose another output path")
        if path.exists() and not force:
            raise InputError(f"{path} exists; pass --force to replace it, or another output path")
