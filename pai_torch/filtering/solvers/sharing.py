"""Series with one model and one pattern of gaps have the same covariances, so they can be columns of one series."""

from torch import Tensor

from pai_torch.filtering.arguments import can_inspect_values
from pai_torch.filtering.model import MATRIX_NAMES
from pai_torch.filtering.system import Moments, Solution, System, pad_columns


def can_merge_series(system: System) -> bool:
    if len(system.observations) == 1 or any(len(getattr(system, x)) > 1 for x in (*MATRIX_NAMES, "initial_covariance")):
        return False
    return can_inspect_values() and bool((system.is_observed == system.is_observed[:1]).all())


def merge_series(system: System) -> System:
    def merge(values: Tensor) -> Tensor:
        values = pad_columns(values, system.initial_means.shape[-1]).expand(len(system.observations), -1, -1, -1)
        return values.permute(1, 2, 0, 3).flatten(2)[None]

    return system._replace(
        initial_means=merge(system.initial_means),
        observations=merge(system.observations),
        is_observed=system.is_observed[:1],
        offsets=None if system.offsets is None else merge(system.offsets),
    )


def split_series(solution: Solution, num_series: int) -> Solution:
    """The covariances of all series are views of one tensor."""

    def split(values: Tensor) -> Tensor:
        return values[0].unflatten(-1, (num_series, -1)).permute(2, 0, 1, 3)

    moments = (
        x and Moments(split(x.means), x.covariances.expand(num_series, -1, -1, -1))
        for x in (solution.filtered, solution.smoothed, solution.adjoints)
    )
    return Solution(split(solution.innovations), solution.log_determinant.expand(num_series), *moments)
