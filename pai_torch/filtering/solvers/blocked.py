"""The solver for long series, batches, GPUs and gradients. It cuts time into blocks, and steps all blocks at once.

1. Filter each block given the state before it. That yields the block's element of Särkkä and García-Fernández (2021).
2. Scan the elements, for the filtered state before each block and the likelihood's derivatives after it.
3. Filter each block from that state, and smooth it by the Bryson–Frazier recursion, which inverts no matrix.

A lane is one block of one series. Observations are decorrelated first, so that every update is a scalar one.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from pai_torch.filtering.arguments import can_inspect_values
from pai_torch.filtering.backward import Elements, scan_backward, scan_elements
from pai_torch.filtering.solvers.decorrelation import decorrelate_observations
from pai_torch.filtering.solvers.lanes import MIN_MATMUL_SIZE, allocate_like, multiply, transpose
from pai_torch.filtering.system import Moments, Output, Solution, System, pad_columns


class _Update(NamedTuple):
    """One scalar observation. `precision` is that of `residual`, and zero if the observation is missing."""

    design: Tensor
    gain: Tensor
    residual: Tensor
    precision: Tensor


def solve_in_blocks(system: System, block_length: int, output: Output) -> Solution | None:
    """Return None if the blocks do not join, as when an observation has no variance given the preceding state."""
    blocks = _Blocks(system, block_length, is_differentiable=output == Output.INNOVATIONS)
    size, num_columns = system.initial_means.shape[-2:]
    means = system.initial_means.expand(blocks.num_series, -1, -1, -1)
    start = Moments(means, means.new_zeros(blocks.num_series, 1, size, size))
    if blocks.num_blocks > 1:
        elements = blocks.reduce_to_elements(num_columns)
        prior = torch.zeros_like(start.covariances), *start, torch.zeros_like(means), start.covariances
        shifted = [torch.cat([first, x[:, :-1]], 1) for first, x in zip(prior, elements, strict=True)]
        start = Moments(*scan_elements(_combine_elements, shifted)[1:3])

    history: list[list[_Update]] = []
    filtered = blocks.allocate_moments(num_columns) if output >= Output.FILTERED else None

    def record_step(updates: list[_Update], state: Moments) -> None:
        if filtered is not None:
            _store_moments(filtered, len(history), state)
        history.append(updates)

    end = blocks.filter(Moments(*map(_convert_to_lanes, start)), record_step)
    if blocks.num_blocks > 1 and can_inspect_values() and not blocks.check_joins(start, end):
        return None
    residuals = blocks.collect([update.residual for updates in history for update in updates])
    precisions = blocks.collect([update.precision for updates in history for update in updates])
    precisions = precisions.where(system.is_observed, 1.0)
    solution = Solution(residuals * (precisions.sqrt() * system.is_observed), -precisions.log().sum((1, 2, 3)))
    if filtered is not None:
        solution = solution._replace(filtered=blocks.join_moments(filtered))
    if filtered is not None and output >= Output.SMOOTHED:
        later = Moments(*map(torch.zeros_like, start))
        if blocks.num_blocks > 1:
            identity = torch.eye(size).to(means).expand_as(start.covariances)
            closed_loop, _, _, *terms = _combine_elements((identity, *start, *later), elements)
            later = Moments(*(torch.cat([x[:, 1:], 0 * x[:, :1]], 1) for x in scan_backward(closed_loop.mT, *terms)))
        result = blocks.allocate_moments(num_columns)
        store = _store_moments if output == Output.ADJOINTS else partial(_store_smoothed_moments, filtered)
        blocks.propagate_adjoints(history, Moments(*map(_convert_to_lanes, later)), partial(store, result))
        result = blocks.join_moments(result)
        return solution._replace(adjoints=result) if output == Output.ADJOINTS else solution._replace(smoothed=result)
    return solution


class _Blocks:
    """The state passed between steps lacks the transition noise, which is added on entering the next step."""

    def __init__(self, system: System, block_length: int, *, is_differentiable: bool) -> None:
        # Updating in place saves allocations, and with them page faults and cache misses.
        self._add_product = torch.addcmul if is_differentiable else Tensor.addcmul_
        self.num_series, self._num_steps = system.observations.shape[:2]
        self.num_blocks, self._length = -(-self._num_steps // block_length), block_length
        self._size, self._example = system.transition_matrix.shape[-1], system.observations
        self._transitions = self._split(system.transition_matrix)
        self._offsets = None if system.offsets is None else self._split(system.offsets)
        noise = system.transition_covariance.expand(self.num_series, self._num_steps, -1, -1)
        first = system.initial_covariance.expand(self.num_series, -1, -1, -1)
        self._entry_noise = torch.cat([first, noise[:, block_length - 1 : -1 : block_length]], 1)
        self._noises = [_convert_to_lanes(self._entry_noise), *self._split(system.transition_covariance)[:-1]]
        design, variances, y = decorrelate_observations(system)
        # A missing or padded observation needs a positive variance, to keep its zero precision from being 0 / 0.
        rows = [self._split(design), self._split(variances.where(system.is_observed, 1.0), padding=1.0), self._split(y)]
        rows.append(self._split(system.is_observed.to(y.dtype)))
        self._rows = [list(zip(*(x.split(1) for x in step), strict=True)) for step in zip(*rows, strict=True)]

    def filter(self, state: Moments, record_step: Callable[[list[_Update], Moments], None]) -> Moments:
        means, covariance = state
        for index, transition in enumerate(self._transitions):
            covariance, updates = covariance + self._noises[index], []
            for design, variance, y, is_observed in self._rows[index]:
                cross, column = multiply(design, covariance), transpose(design)
                precision = is_observed / (multiply(cross, column) + variance)
                gain = transpose(cross) * precision
                residual = pad_columns(y, means.shape[1], -2) - multiply(design, means)
                means = torch.addcmul(means, gain, residual)
                # Joseph's form: the second update is zero but for the rounding error of the first.
                covariance = self._add_product(covariance, gain, cross, value=-1)
                error = torch.addcmul(multiply(covariance, column), gain, variance, value=-1)
                covariance = self._add_product(covariance, error, transpose(gain), value=-1)
                updates.append(_Update(design, gain, residual, precision))
            record_step(updates, Moments(means, covariance))
            means = multiply(transition, means)
            if self._offsets is not None:
                means = means + pad_columns(self._offsets[index], means.shape[1], -2)
            covariance = multiply(multiply(transition, covariance), transpose(transition))
        return Moments(means, covariance)

    def propagate_adjoints(
        self, history: list[list[_Update]], later: Moments, record_step: Callable[[int, Moments], None]
    ) -> None:
        """`score` and −`information` are the gradient and the Hessian of the later observations' log-likelihood."""
        score, information = later
        for index in reversed(range(self._length)):
            transition = self._transitions[index]
            score = multiply(transpose(transition), score)
            information = multiply(multiply(transpose(transition), information), transition)
            record_step(index, Moments(score, information))
            for design, gain, residual, precision in reversed(history[index]):
                column, gain_row = transpose(design), transpose(gain)
                score = torch.addcmul(score, column, residual * precision - multiply(gain_row, score))
                information.addcmul_(multiply(information, gain), design, value=-1)
                information.addcmul_(column, precision * design - multiply(gain_row, information))

    def reduce_to_elements(self, num_columns: int) -> Elements:
        """Return (A, b, C, η, J): from z, a block ends at N(A z + b, C), with log-likelihood ηᵀz − zᵀJz / 2."""
        size, num_lanes = self._size, self.num_series * self.num_blocks
        means = torch.eye(num_columns + size).to(self._example)[num_columns:, :, None].expand(-1, -1, num_lanes)
        products = means.new_zeros(means.shape)

        def accumulate(updates: list[_Update], _: Moments) -> None:
            nonlocal products
            for update in updates:
                weighted = transpose(update.residual[:, num_columns:]) * update.precision
                products = self._add_product(products, weighted, update.residual)

        end = self.filter(Moments(means, means.new_zeros(size, size, 1)), accumulate)
        means, covariance, products = map(self._convert_from_lanes, (*end, products))
        (offset, matrix), (negative_score, information) = (x.split([num_columns, size], -1) for x in (means, products))
        return matrix, offset, covariance, -negative_score, information

    def check_joins(self, start: Moments, end: Moments) -> bool:
        """Return whether each block ends in the state from which the scan starts the next one."""
        means, covariances = (self._convert_from_lanes(x.detach())[:, :-1] for x in end)
        variances = (covariances + self._entry_noise[:, 1:].detach()).diagonal(0, -2, -1)[..., None]
        stds = (variances.abs() + 1e-6 * variances.amax(-2, keepdim=True)).sqrt()
        mean_tolerance = 1e-6 * stds + 1e-11 * start.means.detach().abs().amax((1, 2), keepdim=True)
        is_close = (means - start.means[:, 1:]).abs() <= mean_tolerance
        return bool(is_close.all() and ((covariances - start.covariances[:, 1:]).abs() <= 1e-7 * stds * stds.mT).all())

    def allocate_moments(self, num_columns: int) -> Moments:
        """Return (lane, step, row, column) tensors. With one block, time need not be the inner axis in memory."""
        shape = self.num_series * self.num_blocks, self._length
        if self.num_blocks > 1:
            return Moments(*(allocate_like(self._example, (*shape, self._size, x)) for x in (num_columns, self._size)))
        arrays = (allocate_like(self._example, (*shape[::-1], self._size, x)) for x in (num_columns, self._size))
        return Moments(*(x.transpose(0, 1) for x in arrays))

    def join_moments(self, moments: Moments) -> Moments:
        return Moments(*(x.view(self.num_series, -1, *x.shape[2:])[:, : self._num_steps] for x in moments))

    def collect(self, rows: Sequence[Tensor]) -> Tensor:
        """Return the rows of all scalar updates as (series, time, row, column)."""
        values = torch.cat(list(rows)).permute(2, 0, 1)
        return values.reshape(self.num_series, self.num_blocks * self._length, -1, values.shape[-1])[
            :, : self._num_steps
        ]

    def _split(self, values: Tensor, padding: float = 0.0) -> Sequence[Tensor]:
        """Return the lanes of (series, time, row, column) values, for each step of a block."""
        if values.shape[1] == 1:
            values = values if len(values) == 1 else values.expand(-1, self.num_blocks, -1, -1)
            return [_convert_to_lanes(values)] * self._length
        widths = 0, 0, 0, 0, 0, -self._num_steps % self._length
        values = torch.nn.functional.pad(values, widths, value=padding).expand(self.num_series, -1, -1, -1)
        return values.reshape(-1, self._length, *values.shape[2:]).permute(1, 2, 3, 0).contiguous().unbind()

    def _convert_from_lanes(self, values: Tensor) -> Tensor:
        return values.permute(2, 0, 1).contiguous().unflatten(0, (self.num_series, self.num_blocks))


def _convert_to_lanes(values: Tensor) -> Tensor:
    return values.flatten(0, 1).permute(1, 2, 0).contiguous()


def _store_moments(destination: Moments, index: int, state: Moments) -> None:
    destination.means[:, index] = state.means.permute(2, 0, 1)
    destination.covariances[:, index] = (state.covariances + transpose(state.covariances)).mul_(0.5).permute(2, 0, 1)


def _store_smoothed_moments(filtered: Moments, destination: Moments, index: int, adjoints: Moments) -> None:
    """Store m + P r and P − P N P."""
    score, information = adjoints
    means, covariance = (x[:, index] for x in filtered)
    if len(score) < MIN_MATMUL_SIZE:
        means, covariance = means.permute(1, 2, 0), covariance.permute(1, 2, 0).contiguous()
        reduction = multiply(multiply(covariance, information), covariance)
        _store_moments(destination, index, Moments(multiply(covariance, score) + means, covariance - reduction))
        return
    covariance, score, information = (
        x.contiguous() for x in (covariance, score.permute(2, 0, 1), information.permute(2, 0, 1))
    )
    torch.add(means, covariance @ score, out=destination.means[:, index])
    half = torch.baddbmm(covariance, covariance @ information.mT, covariance.mT, beta=0.5, alpha=-0.5)
    torch.add(half, half.mT, out=destination.covariances[:, index])


def _combine_elements(first: Elements, second: Elements) -> Elements:
    (a1, b1, c1, eta1, j1), (a2, b2, c2, eta2, j2) = first, second
    inverse = torch.linalg.inv_ex(torch.eye(a1.shape[-1], dtype=a1.dtype, device=a1.device) + c1 @ j2).inverse
    left, right = a2 @ inverse, (inverse @ a1).mT
    left_covariance, right_information = left @ c1, right @ j2
    return (
        left @ a1,
        left @ b1 + left_covariance @ eta2 + b2,
        left_covariance @ a2.mT + c2,
        right @ eta2 - right_information @ b1 + eta1,
        right_information @ a1 + j1,
    )
