"""The choice of a Kalman solver for the shape of a system."""

import math

import torch

from pai_torch.filtering.arguments import can_inspect_values
from pai_torch.filtering.solvers.blocked import solve_in_blocks
from pai_torch.filtering.solvers.repair import repair_variances
from pai_torch.filtering.solvers.sharing import can_merge_series, merge_series, split_series
from pai_torch.filtering.solvers.stepwise import solve_stepwise
from pai_torch.filtering.system import Output, Solution, System

_MAX_NUM_STEPWISE_STEPS, _MAX_NUM_STEPWISE_SERIES = 1000, 16
# From this size of state plus observation, one step's LAPACK calls outweigh the Python around them.
_MIN_STEPWISE_SIZE = 28
_MIN_NUM_BLOCKS = 4
_MAX_NUM_CPU_LANES, _NUM_CACHED_VALUES = 4096, 2**17


def solve_system(system: System, output: Output) -> Solution:
    if can_merge_series(system):
        return split_series(solve_system(merge_series(system), output), len(system.observations))
    return repair_variances(system, _run_fastest_solver(system, output))


def _run_fastest_solver(system: System, output: Output) -> Solution:
    num_series, num_steps, observation_size, _ = system.observations.shape
    state_size, is_cpu = system.transition_matrix.shape[-1], system.observations.is_cpu
    is_short = num_series * num_steps <= _MAX_NUM_STEPWISE_STEPS and num_series <= _MAX_NUM_STEPWISE_SERIES
    is_stepwise = is_cpu and (is_short or state_size + observation_size >= _MIN_STEPWISE_SIZE)
    if is_stepwise and can_inspect_values() and not requires_gradient(system):
        solution = solve_stepwise(system, output)
        if solution is not None:
            return solution
    # On a CPU, one step of all blocks should fit in the cache.
    num_lanes = min(_MAX_NUM_CPU_LANES, _NUM_CACHED_VALUES // state_size**2) if is_cpu else 2**23 // state_size**2
    min_length = min(max(math.isqrt(num_steps) // 3, 4), 16)
    num_blocks = min(num_steps // min_length, num_lanes // num_series)
    if num_blocks >= _MIN_NUM_BLOCKS:
        solution = solve_in_blocks(system, -(-num_steps // num_blocks), output)
        if solution is not None:
            return solution
    solution = solve_in_blocks(system, num_steps, output)
    assert solution is not None
    return solution


def requires_gradient(system: System) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in system)
