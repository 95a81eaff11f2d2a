"""The paths of a command's output files, and the check that it makes on them before the long computation."""

import os
from collections.abc import Sequence
from pathlib import Path

from pai_torch.core.errors import InputError
from pai_torch.io.atomic import check_writable_directory


def build_sibling_path(model_path: Path, suffix: str) -> Path:
    """Return the path of a saved model's figure or checkpoint."""
    return model_path.with_name(model_path.name.removesuffix(".safetensors") + suffix)


def check_output_files(paths: Sequence[Path | None], input_paths: Sequence[Path | None], *, force: bool) -> None:
    """Raise InputError if writing would fail, replace an input, or replace earlier output without `force`.

    An entry of None stands for an optional file that is absent.
    """
    outputs, inputs = [path for path in paths if path], [path for path in input_paths if path and path.exists()]
    if len(set(outputs)) < len(outputs):
        repeated_path = max(outputs, key=outputs.count)
        raise InputError(f"two outputs would be written to {repeated_path}; choose another output path")
    for path in outputs:
        check_writable_directory(path.parent)
        if path.is_dir():
            raise InputError(f"{path} is a directory; choose another output path")
        # A figure has the format of an input directory's images.
        candidates = [path, *path.resolve().parents] if path.suffix == ".png" else [path]
        if path.exists() and any(x.samefile(source) for x in candidates for source in inputs):
            raise InputError(f"the output would replace the input {path}; choose another output path")
    # This error is last, since its advice would not resolve the others.
    if not force and (existing_path := next(filter(os.path.lexists, outputs), None)):
        raise InputError(f"{existing_path} exists; pass --force to replace it, or another output path")
