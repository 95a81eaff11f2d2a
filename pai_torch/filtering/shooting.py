"""A nonlinear filter on a long series, with its blocks of steps run as one batch (multiple shooting).

Each sweep starts every block from the state in which the block before it ended in the last sweep. A filter forgets its
start, so after a few sweeps the blocks join, and then they equal the sequential run. Otherwise that run takes over at
the first block that does not join.
"""

import math
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from pai_torch.core.errors import InputError, NonFiniteError
from pai_torch.filtering.nonlinear import NonlinearSystem

# The (series, 1, state) mean and the root of the covariance, before a step's observation.
type State = tuple[Tensor, Tensor]
# Maps the state before some steps to the state after them, and to their (series, time, ...) records.
type StepRunner = Callable[[NonlinearSystem, range, State], tuple[State, list[Tensor]]]

_MIN_NUM_SWEEPS, _MAX_NUM_SWEEPS = 4, 8
# Up to these sizes of a batch, a step's time is mostly that of Python.
_MAX_NUM_LANES, _MAX_NUM_LANE_VALUES = 128, 2**12
# Relative to the standard deviations.
_TOLERANCE = 1e-8


def run_in_blocks(system: NonlinearSystem, run_steps: StepRunner) -> list[Tensor]:
    """Return the records of all steps."""
    state, parts, start = (system.initial_mean, system.initial_root), [], 0
    num_lanes = min(_MAX_NUM_LANES, _MAX_NUM_LANE_VALUES // system.model.state_size**2)
    num_blocks = min(math.isqrt(system.num_steps), num_lanes // len(system.initial_mean))
    # If the blocks never join, the sweeps add at most a quarter to the steps.
    if (num_sweeps := min(num_blocks // 4, _MAX_NUM_SWEEPS)) >= _MIN_NUM_SWEEPS:
        # A guessed state can be outside the functions' domain. A real error recurs in the sequential run.
        with suppress(InputError, NonFiniteError):
            state, records = _sweep_blocks(system, run_steps, num_blocks, num_sweeps)
            parts, start = [records], records[0].shape[1]
    parts.append(run_steps(system, range(start, system.num_steps), state)[1])
    return [torch.cat(x, 1) for x in zip(*parts, strict=True)]


def _sweep_blocks(
    system: NonlinearSystem, run_steps: StepRunner, num_blocks: int, num_sweeps: int
) -> tuple[State, list[Tensor]]:
    """Return the state after the blocks that join, and their records."""
    length = (system.num_steps - 1) // num_blocks
    blocks, first = system.split_steps(num_blocks, length), (system.initial_mean[:, None], system.initial_root[:, None])
    starts = [x.expand(-1, num_blocks, -1, -1) for x in first]
    for _ in range(num_sweeps):
        end, records = run_steps(blocks, range(length), (starts[0].flatten(0, 1), starts[1].flatten(0, 1)))
        ends = [x.unflatten(0, (-1, num_blocks)) for x in end]
        previous, starts = starts, [torch.cat([x, y[:, :-1]], 1) for x, y in zip(first, ends, strict=True)]
        if (count := _count_equal_blocks(previous, starts)) == num_blocks:
            break
    records = [x.unflatten(0, (-1, num_blocks))[:, :count].flatten(1, 2) for x in records]
    return (ends[0][:, count - 1], ends[1][:, count - 1]), records


def _count_equal_blocks(first: list[Tensor], second: list[Tensor]) -> int:
    covariances = [root @ root.mT for root in (first[1], second[1])]
    stds = covariances[1].diagonal(0, -2, -1).sqrt().unsqueeze(-2)
    is_equal = ((first[0] - second[0]).abs() <= _TOLERANCE * stds) & (
        (covariances[0] - covariances[1]).abs() <= _TOLERANCE * stds * stds.mT
    )
    return int(is_equal.all((0, 2, 3)).cumprod(0).sum())
