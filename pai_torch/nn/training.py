"""The training loop of every network on rows: Adam, weight averaging, early stopping, recovery and checkpoints."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from pai_torch.core.devices import create_generator
from pai_torch.core.errors import NonFiniteError
from pai_torch.core.progress import track_progress
from pai_torch.core.seeding import derive_seed, seed_global_generators
from pai_torch.nn.adam import create_adam_state, step_adam
from pai_torch.nn.base import ForwardOptions
from pai_torch.nn.checkpoints import Checkpoint
from pai_torch.nn.rows import Rows

# From weights, inputs, targets and options, the sum of the members' mean losses.
type Objective = Callable[[Tensor, Tensor, Tensor, ForwardOptions], Tensor]
# From weights and statistics, the validation loss in nats: one for each member, or one for them all.
type Validation = Callable[[Tensor, Tensor], Tensor]

_NUM_WARMUP_STEPS = 20
# The average weights cover about this fraction of the steps so far.
_AVERAGED_FRACTION = 0.1
# An improvement of the validation loss counts from this many nats, and must be larger in a longer run.
_MIN_IMPROVEMENT, _MIN_IMPROVEMENT_PER_STEP = 0.01, 1e-5
_MIN_NUM_STALLED_STEPS, _NUM_STALLED_EPOCHS = 300, 25
_MAX_NUM_RECOVERIES = 6


@dataclass(frozen=True)
class TrainingSettings:
    max_steps: int
    batch_size: int
    learning_rate: float
    seed: int
    # Validation starts at this step.
    min_steps: int = 0
    show_progress: bool = False


@dataclass(frozen=True)
class TrainingState:
    """Each tensor has the members on its first axis. A checkpoint stores the fields under these names.

    Attributes:
        current, best: Adam's state, the `average` weights and the `statistics`, now and at the best validation.
        history: A step and the least validation loss at it, for each validation.
    """

    current: dict[str, Tensor]
    best: dict[str, Tensor]
    best_losses: Tensor
    best_steps: Tensor
    step: int = 0
    improvement_step: int = 0
    improved_loss: float = math.inf
    num_recoveries: int = 0
    history: tuple[tuple[int, float], ...] = ()

    @classmethod
    def from_weights(cls, weights: Tensor, statistics: Tensor) -> Self:
        tensors = create_adam_state(weights) | {"average": weights, "statistics": statistics}
        return cls(tensors, tensors, torch.full((len(weights),), math.inf), torch.zeros(len(weights), dtype=torch.long))

    def has_stalled(self, num_epoch_steps: int) -> bool:
        """Return whether the steps since the last improvement exceed half of those before it, and many epochs."""
        minimum = min(max(_MIN_NUM_STALLED_STEPS, _NUM_STALLED_EPOCHS * num_epoch_steps), 6 * _MIN_NUM_STALLED_STEPS)
        return self.step - self.improvement_step >= max(minimum, self.improvement_step // 2)

    def rewind_to_best(self, members: slice = slice(None)) -> Self:
        """Return the state from which `members` continue after their best validation."""
        best, steps = {name: x[members] for name, x in self.best.items()}, self.best_steps[members]
        return type(self)(
            best, best, self.best_losses[members], steps, int(steps.max()), num_recoveries=self.num_recoveries
        )


def train_network(
    objective: Objective,
    state: TrainingState,
    rows: Rows,
    settings: TrainingSettings,
    validate: Validation | None = None,
    checkpoint: Checkpoint | None = None,
    stage: str = "training",
) -> TrainingState:
    """Train until `validate` stalls, or to `max_steps`. The weights to use are `best["average"]` of the result.

    Random numbers depend on the seed and the step alone, so a resumed run ends as an uninterrupted one does.
    """
    checkpoint, device = checkpoint or Checkpoint(), rows.targets.device
    state = TrainingState(**_move(checkpoint.load_stage(stage, lambda: vars(state)), device))
    with track_progress("Training", settings.max_steps - state.step, enabled=settings.show_progress) as advance:
        while state.step < settings.max_steps and not (
            validate and state.has_stalled(len(rows) // settings.batch_size)
        ):
            num_steps = min(settings.max_steps - state.step, 10 + min(state.step // 10, 190))
            tensors, loss = _run_steps(objective, state, rows, settings, num_steps)
            losses = None
            if validate and state.step + num_steps >= min(settings.min_steps, settings.max_steps):
                with torch.no_grad():
                    losses = validate(tensors["average"], tensors["statistics"]).cpu().float()
            checked = loss, tensors["weights"], tensors["statistics"], *([] if losses is None else [losses])
            if all(x.isfinite().all() for x in checked):
                state = _record_progress(replace(state, current=tensors, step=state.step + num_steps), losses)
                advance(num_steps)
            elif state.num_recoveries < _MAX_NUM_RECOVERIES:
                state = replace(state, num_recoveries=state.num_recoveries + 1)
            else:
                raise NonFiniteError(
                    f"the loss or its gradient is not finite after step {state.step}, even with learning_rate="
                    f"{_get_learning_rate(state, settings):g}: check the inputs, and the network for a logarithm, "
                    "a root or a division of a value that can be 0"
                )
            checkpoint.store_stage(stage, vars(state))
    return state


def _get_learning_rate(state: TrainingState, settings: TrainingSettings) -> float:
    return settings.learning_rate / 4**state.num_recoveries


def _run_steps(
    objective: Objective, state: TrainingState, rows: Rows, settings: TrainingSettings, num_steps: int
) -> tuple[dict[str, Tensor], Tensor]:
    """Return new tensors and the last loss, with no host synchronization."""
    with torch.inference_mode(False), torch.enable_grad():
        tensors = {name: x.clone() for name, x in state.current.items()}
        weights, seed = tensors["weights"].detach().requires_grad_(), derive_seed(settings.seed, state.step)
        generator, learning_rate = create_generator(seed, weights.device), _get_learning_rate(state, settings)
        options = ForwardOptions(tensors["statistics"], is_training=True, generator=generator)
        # A user's layers and transforms take no generator.
        with seed_global_generators(seed // 2, weights.device):
            batches = rows.sample_batches(num_steps, len(weights), settings.batch_size, generator)
            for step, (inputs, targets) in enumerate(batches, state.step):
                loss = objective(weights, inputs, targets, options)
                (gradients,) = torch.autograd.grad(loss, weights)
                rate = learning_rate * min(1, (step + 1) / _NUM_WARMUP_STEPS)
                step_adam(tensors, gradients, step, rate)
                tensors["average"].lerp_(tensors["weights"], 1 / (1 + _AVERAGED_FRACTION * step))
    return tensors, loss.detach()


def _record_progress(state: TrainingState, losses: Tensor | None) -> TrainingState:
    if losses is None:
        return replace(state, best=state.current, best_steps=torch.full_like(state.best_steps, state.step))
    is_better, loss = losses < state.best_losses, float(losses.min())
    if loss < state.improved_loss - _MIN_IMPROVEMENT - _MIN_IMPROVEMENT_PER_STEP * state.step:
        state = replace(state, improved_loss=loss, improvement_step=state.step)
    return replace(
        state,
        best={name: x.where(is_better[:, None].to(x.device), state.best[name]) for name, x in state.current.items()},
        best_losses=losses.minimum(state.best_losses),
        best_steps=state.best_steps.masked_fill(is_better, state.step),
        history=(*state.history, (state.step, loss)),
    )


def _move(fields: dict[str, Any], device: torch.device) -> dict[str, Any]:
    return fields | {key: {name: x.to(device) for name, x in fields[key].items()} for key in ("current", "best")}
