"""The choice of the next setting, among those that are not yet trials."""

__lazy_modules__ = ["pai_torch.bayesopt.acquisition", "pai_torch.bayesopt.search"]

from dataclasses import dataclass

import numpy as np
import torch

from pai_torch.bayesopt.acquisition import AcquisitionProblem, build_acquisition, select_by_thompson_sampling
from pai_torch.bayesopt.box import Array
from pai_torch.bayesopt.search import generate_candidates, rank_candidates
from pai_torch.bayesopt.space import SearchSpace
from pai_torch.bayesopt.trials import SpaceExhaustedError
from pai_torch.core.devices import create_generator

_MAX_NUM_ENUMERATED_ROWS, _MAX_NUM_SAMPLED_ROWS = 200_000, 10_000


@dataclass(frozen=True)
class Selector:
    """`tried_rows` include the pending trials. With `may_repeat`, an exhausted space gives one of them again."""

    space: SearchSpace
    tried_rows: Array
    may_repeat: bool
    generator: np.random.Generator

    def select_from_design(self, seed: int) -> Array:
        """Return the next point of a Sobol sequence, or a random row if that is tried or infeasible."""
        engine = torch.quasirandom.SobolEngine(len(self.space.parameters), scramble=True, seed=seed)
        coordinates = engine.draw(len(self.tried_rows) + 1, dtype=torch.float64)[-1:].numpy()
        row = self._find_untried(self.space.build_rows(coordinates, self.generator, spread=True))
        return self._sample_row()[0] if row is None else row

    def select_by_acquisition(self, problem: AcquisitionProblem, name: str, best_rows: Array) -> Array:
        rows = generate_candidates(self.space, best_rows, self.generator)
        device, is_untried = problem.points.device, True
        if self._find_untried(rows) is None:
            row, is_untried = self._sample_row()
            rows = np.vstack([rows, row])
        if name == "thompson" and is_untried:
            rows = rows[self.space.find_untried(rows, self.tried_rows)]
            generator = create_generator(int(self.generator.integers(2**63)), torch.device("cpu"))
            return rows[select_by_thompson_sampling(problem, self.space.compute_features(rows, device), generator)]
        # Expected improvement is zero at a tried setting, so UCB selects the one to repeat.
        acquisition = build_acquisition(problem, name if is_untried else "ucb")
        rows = rank_candidates(self.space, acquisition, rows, self.generator, device)
        untried_row = self._find_untried(rows)
        return rows[0] if untried_row is None else untried_row

    def _find_untried(self, rows: Array) -> Array | None:
        """Return the first of `rows` that is not a trial."""
        for start in range(0, len(rows), 32):
            block = rows[start : start + 32]
            if (is_untried := self.space.find_untried(block, self.tried_rows)).any():
                return block[is_untried.argmax()]
        return None

    def _sample_row(self) -> tuple[Array, bool]:
        """Return a random row, untried if possible, and whether it is."""
        is_enumerable = self.space.box.num_settings <= _MAX_NUM_ENUMERATED_ROWS
        for num_rows in (256, _MAX_NUM_ENUMERATED_ROWS if is_enumerable else _MAX_NUM_SAMPLED_ROWS):
            if (row := self._find_untried(rows := self.space.sample_rows(num_rows, self.generator))) is not None:
                return row, True
        if self.may_repeat and len(rows):
            return rows[0], False
        raise SpaceExhaustedError(
            f"the space is exhausted: no setting was found beyond the {len(self.tried_rows):,} that are tried or "
            "pending; pass noisy=True to repeat settings"
        )
