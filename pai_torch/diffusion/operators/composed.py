"""Composition of operators."""

from torch import Tensor

from pai_torch.core.errors import InputError
from pai_torch.diffusion.operators.base import LinearOperator, OperatorLike


class ComposedOperator:
    """Applies `operators` from first to last: ComposedOperator(blur, mask) blurs, then masks.

    Each is a `LinearOperator`, or a function of a batch of signals. For a function, the sampler gets the adjoint from
    autograd, but `apply_adjoint` raises InputError.
    """

    def __init__(self, *operators: OperatorLike) -> None:
        if not operators:
            raise InputError("ComposedOperator needs at least one operator")
        self.operators: list[OperatorLike] = [
            part
            for operator in operators
            for part in (operator.operators if isinstance(operator, ComposedOperator) else [operator])
        ]

    def apply(self, signals: Tensor) -> Tensor:
        """Return A x for each signal along the first axis."""
        for operator in self.operators:
            signals = apply_operator(operator, signals)
        return signals

    def apply_adjoint(self, measurements: Tensor) -> Tensor:
        """Return Aᵀ y for each measurement along the first axis."""
        for operator in reversed(self.operators):
            if not isinstance(operator, LinearOperator):
                raise InputError(f"{operator!r} has no apply_adjoint method")
            measurements = operator.apply_adjoint(measurements)
        return measurements


def apply_operator(operator: OperatorLike, signals: Tensor) -> Tensor:
    """Return A x for a function, a torch.nn.Module (whose `apply` is unrelated) or an object with `apply`."""
    return operator(signals) if callable(operator) else operator.apply(signals)
