"""Writes that leave either the old file or the complete new one."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pai_torch.core.errors import InputError


def check_writable_directory(directory: Path) -> None:
    """Raise `InputError` unless `directory` is writable or, if it does not exist, can be created."""
    absolute = directory.absolute()
    ancestor = next(path for path in (absolute, *absolute.parents) if os.path.lexists(path))
    if not (ancestor.is_dir() and os.access(ancestor, os.W_OK | os.X_OK)):
        raise InputError(f"cannot write to {directory}: {ancestor} is not a writable directory")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, and rename it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
