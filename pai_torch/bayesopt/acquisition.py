"""BoTorch's acquisition functions on the surrogates. All values here are targets, for which more is better."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from pai_torch.bayesopt import botorch_imports as botorch
from pai_torch.bayesopt.botorch_models import Fantasies, FantasyModel, JointModel
from pai_torch.bayesopt.surrogate import Surrogate
from pai_torch.core.devices import generate_stratified_normal

type Acquisition = Callable[[Tensor], Tensor]

_NUM_FANTASIES, _NUM_CONTENDERS = 16, 12
# UCB adds √β posterior standard deviations. An improvement for PI exceeds this margin.
_UCB_BETA, _PI_MARGIN = 4.0, 0.01
# With this many trials so near the best one in the unit cube, only one trial in each period refines it.
_NUM_NEIGHBORS, _NEIGHBOR_DISTANCE, _REFINEMENT_PERIOD = 3, 0.05, 3
_OTHER_CHOICE_MARGIN, _SAME_CHOICE_PENALTY = 0.1, 1000.0


@dataclass(frozen=True)
class AcquisitionProblem:
    """`bounds` (constraint, 2) are the feasible targets of `constraints`. `points` are those of completed trials.

    `is_indicator` marks the features of categorical parameters.
    """

    objectives: list[Surrogate]
    constraints: list[Surrogate]
    bounds: Tensor
    points: Tensor
    pending_points: Tensor
    reference_point: Tensor | None
    is_indicator: Tensor

    @property
    def surrogates(self) -> list[Surrogate]:
        return self.objectives + self.constraints

    def compute_violations(self, values: Tensor) -> Tensor:
        """Map (..., output) values to their total distance from the bounds."""
        constrained = values[..., len(self.objectives) :]
        return (constrained - constrained.clamp(*self.bounds.T)).abs().sum(-1)

    def compute_ranking(self, values: Tensor) -> Tensor:
        """Map (..., output) values to the first objective, lowered such that any feasible value is greater."""
        violations = self.compute_violations(values)
        return values[..., 0].where(violations == 0, -1e6 - violations)

    def estimate_values(self) -> Tensor:
        """Return the (point, output) values of the completed trials: posterior means where there is noise."""
        columns = [
            x.posterior.compute_mean(x.prior, self.points) if x.is_noisy else x.observations.targets[: len(self.points)]
            for x in self.surrogates
        ]
        return torch.stack(columns, -1)


def build_acquisition(problem: AcquisitionProblem, name: str) -> Acquisition:
    """Return a function from (point, 1, feature) to a score for each point."""
    if name != "auto" or len(problem.objectives) > 1:
        return _build_score(problem, name)
    if any(surrogate.is_noisy for surrogate in problem.surrogates):
        return _build_score(problem, "log_nei")
    return _build_other_choice_score(problem) or _build_score(problem, "log_ei")


def _build_score(
    problem: AcquisitionProblem, name: str, margin: float = 0.0, is_baseline: Tensor | None = None
) -> Acquisition:
    """An improvement is over `margin` plus the best feasible value, of all trials or of those in `is_baseline`.

    Noisy expected improvement (Letham et al., 2019) is the mean of the expected improvement over fantasies: samples
    of the noise-free values at the best trials. The values of pending trials are sampled with them.
    """
    num_objectives, values, points = len(problem.objectives), problem.estimate_values(), problem.pending_points
    if name == "log_nei":
        order = problem.compute_ranking(values).argsort(descending=True)
        points, values = torch.cat([points, problem.points[order[:_NUM_CONTENDERS]]]), values[order[_NUM_CONTENDERS:]]
    shape = len(problem.surrogates), len(points)
    # The box decomposition is for one front, so several objectives have one fantasy: the posterior mean.
    normals = points.new_zeros(*shape, 1)
    if len(points) and num_objectives == 1:
        normals = generate_stratified_normal(_NUM_FANTASIES, math.prod(shape)).T.reshape(*shape, -1).to(points)
    outputs = [Fantasies(x, points, part) for x, part in zip(problem.surrogates, normals, strict=True)]
    values = torch.cat(
        [values[:, None].expand(-1, normals.shape[-1], -1), torch.stack([x.values for x in outputs], -1)]
    )
    is_feasible, analytic = problem.compute_violations(values) == 0, botorch.analytic
    model, objective_model = FantasyModel(outputs), FantasyModel(outputs[:num_objectives])
    constraints = {
        index: tuple(bound if math.isfinite(bound) else None for bound in bounds)
        for index, bounds in enumerate(problem.bounds.cpu().numpy(), num_objectives)
    }
    if is_baseline is not None:
        is_feasible &= is_baseline[:, None]
    # With no feasible trial, any feasible value is an improvement.
    best = values[..., 0].where(is_feasible, values[..., 0].min() - 3).amax(0) + margin

    score: Acquisition
    if num_objectives > 1:
        score = _build_log_hypervolume_improvement(problem, objective_model, values[:, 0], is_feasible[:, 0])
    elif name == "pi":
        score = analytic.LogProbabilityOfImprovement(objective_model, best[:, None] + _PI_MARGIN)
    elif name == "ucb":
        bound = analytic.UpperConfidenceBound(objective_model, _UCB_BETA)
        score = (lambda X: torch.nn.functional.softplus(bound(X) - best.mean(), 5).log()) if constraints else bound
    elif constraints:
        return analytic.LogConstrainedExpectedImprovement(model, best, 0, constraints)
    else:
        score = analytic.LogExpectedImprovement(model, best[:, None])
    if not constraints:
        return score
    log_feasibility = analytic.LogProbabilityOfFeasibility(model, constraints)
    return lambda X: score(X) + log_feasibility(X)


def select_by_thompson_sampling(problem: AcquisitionProblem, points: Tensor, generator: torch.Generator) -> int:
    """Return the index of the best feasible point under one sample of all outputs."""
    objective = botorch.GenericMCObjective(lambda samples, X: problem.compute_ranking(samples))
    point = botorch.MaxPosteriorSampling(JointModel(problem.surrogates, generator), objective)(points)
    return int((points == point).all(1).int().argmax())


def _build_other_choice_score(problem: AcquisitionProblem) -> Acquisition | None:
    """Return the improvement over the best trial with other categorical choices, which can have their own optimum.

    It applies to most trials once several surround the best one, where more of them would gain only digits.
    """
    if not problem.is_indicator.any():
        return None
    best_point = problem.points[problem.compute_ranking(problem.estimate_values()).argmax()]

    def has_other_choices(points: Tensor) -> Tensor:
        return (points != best_point)[:, problem.is_indicator].any(1)

    is_baseline = has_other_choices(torch.cat([problem.points, problem.pending_points]))
    num_neighbors = int(((problem.points - best_point).abs().amax(1) < _NEIGHBOR_DISTANCE).sum())
    if num_neighbors < _NUM_NEIGHBORS or len(is_baseline) % _REFINEMENT_PERIOD == 0 or not is_baseline.any():
        return None
    score = _build_score(problem, "log_ei", _OTHER_CHOICE_MARGIN, is_baseline)
    return lambda X: score(X) - _SAME_CHOICE_PENALTY * ~has_other_choices(X[:, 0])


def _build_log_hypervolume_improvement(
    problem: AcquisitionProblem, model: FantasyModel, values: Tensor, is_feasible: Tensor
) -> Acquisition:
    values, reference_point = values[:, : model.num_outputs], problem.reference_point
    front = values[is_feasible][botorch.is_non_dominated(values[is_feasible])]
    if reference_point is None:
        lowest, highest = (front if len(front) else values).aminmax(dim=0)
        reference_point = lowest - 0.1 * (highest - lowest).clamp(min=1)
    partitioning = botorch.FastNondominatedPartitioning(reference_point, front[(front > reference_point).all(1)])
    improvement = botorch.ExpectedHypervolumeImprovement(model, reference_point.tolist(), partitioning)
    # The function's memory is proportional to the points times the cells.
    num_points = max(1, 2**15 // len(improvement.cell_lower_bounds))
    return lambda X: torch.cat([improvement(part) for part in X.split(num_points)]).clamp(min=1e-300).log()
