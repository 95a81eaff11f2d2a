"""The maximization of an acquisition function, in few calls on large batches of candidates."""

from collections.abc import Callable

import numpy as np
import scipy.optimize
import torch

from pai_torch.bayesopt.acquisition import Acquisition
from pai_torch.bayesopt.box import Array
from pai_torch.bayesopt.space import SearchSpace

_NUM_RANDOM_CANDIDATES, _NUM_LOCAL_CANDIDATES = 512, 256
_NUM_ROUNDS, _NUM_PARENTS, _NUM_CHILDREN = 3, 8, 192
_NUM_GRADIENT_STEPS = 8
# In the unit cube.
_LOG_STEP_RANGE = (np.log(0.003), np.log(0.4))
_FIRST_STEP, _DIFFERENCE = 0.02, 1e-5


def generate_candidates(space: SearchSpace, best_rows: Array, generator: np.random.Generator) -> Array:
    """Return rows from the whole space, and rows near `best_rows`."""
    rows = space.sample_rows(_NUM_RANDOM_CANDIDATES, generator)
    if space.box.num_settings <= _NUM_RANDOM_CANDIDATES:
        return rows
    return np.vstack([rows, _mutate(space, best_rows, _NUM_LOCAL_CANDIDATES, generator)])


def rank_candidates(
    space: SearchSpace, acquisition: Acquisition, rows: Array, generator: np.random.Generator, device: torch.device
) -> Array:
    """Improve on `rows` by mutation and then by gradient steps, and return all evaluated rows, the best first."""

    # Inference mode would leave tensors in BoTorch's global cache of constants that break later backward passes.
    @torch.no_grad()
    def evaluate(candidates: Array) -> Array:
        if not len(candidates):
            return np.empty(0)
        values = acquisition(space.compute_features(candidates, device)[:, None])
        return values.nan_to_num(-1e100, neginf=-1e100).cpu().numpy()

    scores = evaluate(rows)
    if space.box.num_settings > _NUM_RANDOM_CANDIDATES:
        for index in range(_NUM_ROUNDS + 1):
            parents = _select_parents(space, rows[np.argsort(-scores)[:128]])
            if index < _NUM_ROUNDS:
                children = _mutate(space, parents, _NUM_CHILDREN, generator)
            else:
                children = _ascend_gradient(space, evaluate, parents[0], generator)
            rows, scores = np.vstack([rows, children]), np.concatenate([scores, evaluate(children)])
    return rows[np.argsort(-scores, kind="stable")]


def _select_parents(space: SearchSpace, ranked_rows: Array) -> Array:
    """Return the best rows that are apart from one another, so that several local maxima stay in the search."""
    coordinates, indices = space.box.convert_to_unit(ranked_rows), list[int]()
    is_available = np.ones(len(coordinates), dtype=bool)
    while is_available.any() and len(indices) < _NUM_PARENTS:
        indices.append(int(is_available.argmax()))
        is_available &= np.abs(coordinates - coordinates[indices[-1]]).max(1) > 0.1
    return ranked_rows[indices]


def _mutate(space: SearchSpace, parents: Array, num_children: int, generator: np.random.Generator) -> Array:
    """Change a random subset of each parent's parameters, by steps of many sizes. Better parents are preferred."""
    box, shape = space.box, (num_children, parents.shape[1])
    coordinates = box.convert_to_unit(parents)[(len(parents) * generator.random(num_children) ** 2).astype(int)]
    step_sizes = np.exp(generator.uniform(*_LOG_STEP_RANGE, (num_children, 1)))
    step_sizes = np.maximum(step_sizes, 0.5 * box.steps / (box.highs - box.lows + box.steps) * ~box.is_log)
    draws = generator.random(shape)
    is_changed = draws <= np.maximum(generator.random((num_children, 1)), draws.min(1, keepdims=True))
    moved = coordinates + step_sizes * generator.standard_normal(shape)
    if box.is_categorical.any():
        is_changed &= ~box.is_categorical | (generator.random(shape) < 0.5)
        moved = np.where(box.is_categorical, generator.random(shape), moved)
    return space.build_rows(np.where(is_changed, moved, coordinates), generator)


def _ascend_gradient(
    space: SearchSpace, evaluate: Callable[[Array], Array], row: Array, generator: np.random.Generator
) -> Array:
    """Return at most one row, with the continuous parameters of `row` moved toward a local maximum.

    One batch of central differences costs less than half of a backward pass.
    """
    box, polytope, origin = space.box, space.polytope, space.box.convert_to_unit(row)
    # A constraint is not linear in the coordinate of a log scale.
    is_free = ~box.is_discrete & ~(box.is_log & (polytope.matrix.any(0) if polytope else False))
    if not is_free.any():
        return np.empty((0, len(row)))
    directions = np.eye(len(row))[is_free]
    stencil = _DIFFERENCE * np.vstack([0 * origin, directions, -directions])

    def compute_loss(offsets: Array) -> tuple[float, Array]:
        coordinates = (origin + _FIRST_STEP * offsets @ directions + stencil).clip(0, 1)
        scores = evaluate(box.convert_from_unit(coordinates))
        widths = np.subtract(*np.split(coordinates[1:], 2)).sum(1)
        return -scores[0], -_FIRST_STEP * np.subtract(*np.split(scores[1:], 2)) / widths

    constraints, options = [], {"maxiter": _NUM_GRADIENT_STEPS + len(directions) // 2, "ftol": 1e-4}
    if polytope:
        matrix, sums = (polytope.matrix * (box.highs - box.lows))[:, is_free] * _FIRST_STEP, polytope.matrix @ row
        bounds = zip(matrix, polytope.lowers - sums, polytope.uppers - sums, strict=True)
        constraints = [scipy.optimize.LinearConstraint(*arguments) for arguments in bounds if arguments[0].any()]
    result = scipy.optimize.minimize(
        compute_loss,
        np.zeros(len(directions)),
        method="SLSQP" if constraints else "L-BFGS-B",
        jac=True,
        bounds=scipy.optimize.Bounds(-origin[is_free] / _FIRST_STEP, (1 - origin[is_free]) / _FIRST_STEP),
        constraints=constraints,
        options=options if constraints else options | {"maxfun": options["maxiter"]},
    )
    return space.build_rows((origin + _FIRST_STEP * np.nan_to_num(result.x) @ directions).round(12)[None], generator)
