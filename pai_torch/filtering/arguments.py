"""Conversion and validation of the arrays of a state-space model. Unlike those in `core`, these keep gradients."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from pai_torch.core.errors import InputError
from pai_torch.core.gaussians import compute_covariance_root
from pai_torch.core.validation import TensorLike, convert_to_tensor


def can_inspect_values() -> bool:
    """Return False inside `torch.vmap`, as in `infer_posterior`, where no branch may depend on a tensor's values."""
    return not torch._C._are_functorch_transforms_active()


def convert_array(values: TensorLike, name: str) -> Tensor:
    """Return a float64 copy. The masked entries of a masked array, and None or pandas' NA, become NaN."""
    if isinstance(values, Tensor) and not values.is_complex():
        return values.to("cpu" if values.is_mps else values.device, torch.float64, copy=True)
    try:
        if isinstance(values, np.ma.MaskedArray):
            values = values.astype(np.float64).filled(np.nan)
        elif hasattr(values, "to_numpy"):
            values = values.to_numpy(dtype=np.float64, na_value=np.nan)
        elif (values := np.asarray(values)).dtype == object:
            values = values.astype(np.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be one tensor, or a rectangular array of numbers") from error
    return convert_to_tensor(values, name).double()


def convert_matrix(values: TensorLike, name: str, num_rows: int | None, num_columns: int | None) -> Tensor:
    """Return finite (..., num_rows, num_columns) values. A number is a 1x1 matrix, and a vector is one row."""
    matrix = convert_array(values, name)
    matrix = matrix if matrix.ndim > 1 else matrix.reshape(1, -1)
    expected = num_rows or matrix.shape[-2], num_columns or matrix.shape[-1]
    if matrix.shape[-2:] != expected or not matrix.numel():
        raise InputError(f"{name} must have shape (..., {expected[0]}, {expected[1]}), got {tuple(matrix.shape)}")
    if can_inspect_values() and not np.isfinite(matrix.numpy(force=True)).all():
        raise InputError(f"{name} contains NaN or infinity")
    return matrix


def convert_covariance(values: TensorLike, name: str, size: int | None) -> Tensor:
    matrix = convert_matrix(values, name, size, size)
    if matrix.shape[-2] != matrix.shape[-1]:
        raise InputError(f"{name} must be square, got shape {tuple(matrix.shape)}")
    if can_inspect_values():
        array = matrix.numpy(force=True)
        # A symmetric matrix with a dominant diagonal needs no factorization.
        if (array == array.mT).all() and (2 * array.diagonal(0, -2, -1) >= np.abs(array).sum(-1)).all():
            return matrix
        if array.diagonal(0, -2, -1).min() < 0:
            raise InputError(f"{name} must be positive semi-definite, but has a negative variance")
        compute_covariance_root(matrix.detach(), name)
    return (matrix + matrix.mT) / 2


def convert_sequence(values: TensorLike, name: str, size: int | None, *, allow_missing: bool = False) -> Tensor:
    """Return (..., time, size) values. A vector is a sequence of numbers."""
    sequence = convert_array(values, name)
    shape = tuple(sequence.shape)
    sequence = sequence[:, None] if sequence.ndim == 1 else sequence
    if not (shape and sequence.numel()) or size not in (None, sequence.shape[-1]):
        raise InputError(f"{name} must have shape (..., time, {size or 'size'}) and not be empty, got {shape}")
    if can_inspect_values():
        array = sequence.numpy(force=True)
        if np.isinf(array).any() or not (allow_missing or np.isfinite(array).all()):
            raise InputError(
                f"{name} contains {'infinity; NaN marks a missing value' if allow_missing else 'NaN or infinity'}"
            )
    return sequence


def broadcast_batch_shapes(shapes: Mapping[str, tuple[int, ...]]) -> tuple[int, ...]:
    batch_shape: tuple[int, ...] = ()
    for name, shape in shapes.items():
        try:
            batch_shape = np.broadcast_shapes(batch_shape, shape) if shape else batch_shape
        except ValueError:
            raise InputError(f"{name} has the batch shape {tuple(shape)}, which does not match {batch_shape}") from None
    return batch_shape


def flatten_batch(values: Tensor, batch_shape: tuple[int, ...], num_event_axes: int) -> Tensor:
    """Return `values` with one leading axis for the series, of length 1 if all series share them."""
    event_shape = ((1,) * num_event_axes + values.shape)[-num_event_axes:]
    if values.numel() > math.prod(event_shape):
        values = values.expand(*batch_shape, *event_shape)
    return values.reshape(-1, *event_shape)


def align_steps(values: Tensor, name: str, num_steps: int) -> Tensor:
    """Return (series, 1 or num_steps, row, column) values. Those of a transition may omit the unused last step."""
    length, is_transition = values.shape[1], not name.startswith("observation")
    if length in (1, num_steps):
        return values
    if is_transition and length == num_steps - 1:
        return torch.cat([values, values[:, -1:]], 1)
    expected = f"{num_steps - 1} or {num_steps}" if is_transition else num_steps
    raise InputError(f"{name} has {length} time steps, but needs {expected}, or 1 if it is constant")
