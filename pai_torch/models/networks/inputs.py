"""Inputs that are not a table: arrays with more axes, and data loaders."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from pai_torch.core.errors import InputError
from pai_torch.core.seeding import seed_global_generators
from pai_torch.core.validation import convert_to_tensor
from pai_torch.nn.rows import LoaderInputs, unpack_batch

_SCAN_BATCH_SIZE = 64


@dataclass(frozen=True)
class ScannedLoader:
    inputs: Tensor | LoaderInputs
    targets: np.ndarray | None
    row_shape: tuple[int, ...]
    digest: str


def compute_digest(tensor: Tensor) -> str:
    return hashlib.sha256(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy()).hexdigest()


def check_finite_inputs(inputs: Tensor, first_row: int = 0) -> None:
    if not (is_finite := inputs.isfinite().reshape(len(inputs), -1).all(1)).all():
        raise InputError(f"X contains NaN or infinity at row {first_row + int(is_finite.int().argmin())}")


def convert_array(X: Any) -> Tensor:
    inputs = convert_to_tensor(X, "X")
    if not inputs.numel():
        raise InputError(f"X is empty: it has shape {tuple(inputs.shape)}")
    check_finite_inputs(inputs)
    return inputs


def scan_loader(loader: DataLoader[Any]) -> ScannedLoader:
    """Read every row once. Vectors stay in memory, as do the rows of a data set with no random access."""
    source = (
        None
        if isinstance(loader.dataset, IterableDataset) or not loader.batch_sampler
        else LoaderInputs.from_loader(loader)
    )
    kept, targets, digests, num_rows, shapes = [], [], hashlib.sha256(), 0, set()
    with seed_global_generators(0):
        batches: Iterable[Sequence[Any]] = (
            source.load_batches(torch.arange(len(source)).split(_SCAN_BATCH_SIZE))
            if source
            else map(unpack_batch, loader)
        )
        for inputs, *others in batches:
            check_finite_inputs(inputs, num_rows)
            num_rows += len(inputs)
            shapes.add(tuple(inputs.shape[1:]))
            digests.update(compute_digest(inputs).encode())
            kept += [inputs] * (source is None or inputs.ndim <= 2)
            targets += [np.asarray(x.cpu() if isinstance(x, Tensor) else x) for x in others[:1]]
    if len(shapes) != 1:
        raise InputError(f"the DataLoader's rows must have one shape, got {sorted(shapes)[:3] or 'no rows'}")
    all_targets = np.concatenate(targets) if targets else None
    return ScannedLoader(
        torch.cat(kept) if kept or not source else source, all_targets, shapes.pop(), digests.hexdigest()
    )
