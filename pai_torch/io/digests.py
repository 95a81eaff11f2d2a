"""SHA-256 digests that identify the inputs of a run."""

import hashlib
from collections.abc import Iterable
from pathlib import Path


def compute_file_digest(path: Path) -> str:
    """Return the hexadecimal SHA-256 digest of the file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def combine_digests(digests: Iterable[str]) -> str:
    """Return one digest that depends on the strings and on their order."""
    return hashlib.sha256(ascii(list(digests)).encode()).hexdigest()
