"""Inputs that are not a table: arrays with more axes, and data loaders."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from pai_torch.core.errors import InputError
from pai_torch.core.seeding import seed_global_generators
from pai_torch.core.validation import convert_to_tensor
from pai_torch.nn.rows import LoaderInputs, unpack_batch

_BATCH_SIZE = 64


@dataclass(frozen=True)
class ScannedLoader:
    """`digest` identifies the inputs, and is empty unless it was requested."""

    inputs: Tensor | LoaderInputs
    targets: np.ndarray | None
    row_shape: tuple[int, ...]
    digest: str


def compute_digest(tensor: Tensor) -> str:
    return hashlib.sha256(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy()).hexdigest()


def convert_array(X: Any) -> Tensor:
    inputs = convert_to_tensor(X, "X")
    if not inputs.numel():
        raise InputError(f"X is empty: it has shape {tuple(inputs.shape)}")
    _check_finite(inputs)
    return inputs


def scan_loader(data: DataLoader[Any] | Dataset[Any], *, needs_digest: bool) -> ScannedLoader:
    """Read every row once. Vectors stay in memory, as do the rows of a data set with no random access."""
    source, kept, targets, digest = _find_source(data), [], [], hashlib.sha256()
    with seed_global_generators(0):
        for inputs, *others in _read_batches(source):
            if needs_digest:
                digest.update(compute_digest(inputs).encode())
            if not isinstance(source, LoaderInputs) or inputs.ndim <= 2:
                kept.append(inputs)
            if others:
                targets.append(np.asarray(others[0].cpu() if isinstance(others[0], Tensor) else others[0]))
    return ScannedLoader(
        source if isinstance(source, LoaderInputs) and not kept else torch.cat(kept),
        np.concatenate(targets) if targets else None,
        tuple(inputs.shape[1:]),
        digest.hexdigest() if needs_digest else "",
    )


def stream_loader(data: DataLoader[Any] | Dataset[Any], chunk_size: int) -> Iterator[Tensor]:
    """Yield the inputs in order, `chunk_size` rows at a time whatever the loader's batch size."""
    rows = itertools.chain.from_iterable(batch[0] for batch in _read_batches(_find_source(data)))
    return map(torch.stack, itertools.batched(rows, chunk_size))


def _find_source(data: DataLoader[Any] | Dataset[Any]) -> LoaderInputs | DataLoader[Any]:
    """Return random access to the rows, or the loader itself if it is sequential or empty."""
    loader = data if isinstance(data, DataLoader) else DataLoader(data, batch_size=_BATCH_SIZE)
    is_sequential = isinstance(loader.dataset, IterableDataset) or not loader.batch_sampler
    return loader if is_sequential else LoaderInputs.from_loader(loader) or loader


def _read_batches(source: LoaderInputs | DataLoader[Any]) -> Iterator[Sequence[Any]]:
    """Yield at least one batch. All inputs are finite, and their rows have one shape."""
    batches: Iterable[Sequence[Any]] = (
        source.load_batches(torch.arange(len(source)).split(_BATCH_SIZE))
        if isinstance(source, LoaderInputs)
        else map(unpack_batch, source)
    )
    num_rows, shapes = 0, set()
    for batch in batches:
        _check_finite(inputs := batch[0], num_rows)
        num_rows += len(inputs)
        shapes.add(tuple(inputs.shape[1:]))
        if len(shapes) > 1:
            raise InputError(f"the DataLoader's rows must have one shape, got {sorted(shapes)}")
        yield batch
    if not num_rows:
        raise InputError("the DataLoader has no rows")


def _check_finite(inputs: Tensor, first_row: int = 0) -> None:
    if not (is_finite := inputs.isfinite().reshape(len(inputs), -1).all(1)).all():
        raise InputError(f"X contains NaN or infinity at row {first_row + int(is_finite.int().argmin())}")
