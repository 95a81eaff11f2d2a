"""Multiplication by a dense matrix."""

from torch import Tensor

from pai_torch.core.errors import InputError
from pai_torch.core.validation import TensorLike, convert_to_float64
from pai_torch.diffusion.operators.base import Operator


class MatrixOperator(Operator):
    """Multiplies a vector, or any signal flattened in row-major order, by `matrix`.

    `matrix` has shape (num_measured_values, signal_size). The adjoint returns vectors: (batch, signal_size).
    """

    def __init__(self, matrix: TensorLike) -> None:
        self.matrix = convert_to_float64(matrix, "matrix")
        if self.matrix.ndim != 2 or not self.matrix.numel():
            raise InputError(f"matrix must have two axes and not be empty, got shape {tuple(self.matrix.shape)}")

    def apply(self, signals: Tensor) -> Tensor:
        vectors = signals.flatten(1)
        if vectors.shape[1] != self.matrix.shape[1]:
            raise InputError(f"matrix has {self.matrix.shape[1]} columns, but the signal has {vectors.shape[1]} values")
        return vectors @ self.matrix.to(signals).T

    def apply_adjoint(self, measurements: Tensor) -> Tensor:
        return measurements @ self.matrix.to(measurements)
