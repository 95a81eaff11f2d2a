"""The steps of a fit that all families share: train with early stopping, calibrate, then train on all rows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from pai_torch.core.devices import create_generator
from pai_torch.core.seeding import derive_seed
from pai_torch.models.networks.likelihoods import Calibration, CategoricalLikelihood, GaussianLikelihood, Likelihood
from pai_torch.models.networks.posterior import WeightPosterior
from pai_torch.nn.base import ForwardOptions, Network
from pai_torch.nn.checkpoints import Checkpoint
from pai_torch.nn.rows import Rows
from pai_torch.nn.training import Objective, TrainingSettings, TrainingState, Validation, train_network

# The steps on all rows, relative to those before the best validation.
_REFIT_FRACTION = 0.3
_MAX_NUM_CALIBRATION_ROWS, _NUM_VALIDATION_SAMPLES = 2048, 4


@dataclass(frozen=True)
class NetworkFit:
    """`report` collects facts for the summary. Without `validation_rows`, `training_rows` are all `rows`."""

    network: Network
    likelihood: Likelihood
    rows: Rows
    training_rows: Rows
    validation_rows: Rows | None
    settings: TrainingSettings
    checkpoint: Checkpoint
    report: dict[str, Any] = field(default_factory=dict)

    def create_generator(self, purpose: str) -> torch.Generator:
        return create_generator(derive_seed(self.settings.seed, purpose), torch.device("cpu"))

    def initialize_weights(self, num_members: int) -> Tensor:
        return self.network.initialize_weights(num_members, self.create_generator("weights"))

    def compute_loss(self, weights: Tensor, inputs: Tensor, targets: Tensor, options: ForwardOptions) -> Tensor:
        """Return the sum over the members of the mean negative log-likelihood."""
        losses = self.likelihood.compute_losses(self.network(weights, inputs, options), targets)
        return losses.sum() / losses.shape[1]

    def score_posterior(self, posterior: WeightPosterior) -> Tensor:
        assert self.validation_rows is not None
        outputs = self.compute_outputs(posterior, self.validation_rows)
        return self.likelihood.score_outputs(outputs, self.validation_rows.get_targets())[None]

    def score_members(self, weights: Tensor, statistics: Tensor) -> Tensor:
        return self.score_posterior(WeightPosterior(weights, statistics))

    def compute_outputs(self, posterior: WeightPosterior, rows: Rows) -> Tensor:
        return torch.cat([posterior.compute_outputs(self.network, inputs) for inputs, _ in rows.iterate_chunks()], 1)

    def train(self, objective: Objective, weights: Tensor, validate: Validation) -> TrainingState:
        state = TrainingState.from_weights(weights, self.network.initialize_statistics(len(weights)))
        validation = validate if self.validation_rows else None
        state = train_network(objective, state, self.training_rows, self.settings, validation, self.checkpoint)
        self.report.update(
            num_steps=state.step,
            best_step=int(state.best_steps[state.best_losses.argmin()]),
            num_recoveries=state.num_recoveries,
            history=[list(entry) for entry in state.history],
            problems=[f"the validation loss was still falling at max_steps={state.step}"]
            if validation and not state.has_stalled(0)
            else [],
        )
        return state

    def refit(self, objective: Objective, state: TrainingState) -> TrainingState:
        """Continue from the best validation, on all rows."""
        if not self.validation_rows:
            return state
        state = state.rewind_to_best()
        settings = replace(self.settings, max_steps=math.ceil((1 + _REFIT_FRACTION) * state.step))
        return train_network(objective, state, self.rows, settings, None, self.checkpoint, "refit")

    def calibrate(self, posterior: WeightPosterior) -> tuple[Calibration, float]:
        """Return the calibration of a posterior from the training rows, and its validation loss."""
        if not self.validation_rows:
            return {}, 0.0
        rows = self.validation_rows.select_rows(torch.arange(len(self.validation_rows))[:_MAX_NUM_CALIBRATION_ROWS])
        outputs, targets = self.compute_outputs(posterior, rows).cpu(), rows.get_targets().cpu()
        calibration, loss = self.likelihood.fit_calibration(outputs, targets)
        if isinstance(self.likelihood, GaussianLikelihood):
            # Members fit the same noise, so their spread misses that error. It is at least that of √n parameters.
            calibration["min_epistemic_ratio"] = len(self.rows) ** -0.5
        if loss <= self.report.get("validation_loss", math.inf):
            self.report["validation_loss"] = loss
            if isinstance(self.likelihood, CategoricalLikelihood):
                labels = self.likelihood.compute_log_probabilities(outputs, calibration).logsumexp(0).argmax(1)
                self.report["validation_accuracy"] = float((labels == targets).double().mean())
        return calibration, loss

    def run_stages(
        self,
        build_objective: Callable[[Rows], Objective],
        weights: Tensor,
        build_posterior: Callable[[Tensor, Tensor, Rows], WeightPosterior],
    ) -> tuple[WeightPosterior, Calibration]:
        """`build_posterior` takes trained weights, their statistics, and the rows that they were trained on."""
        state = self.train(build_objective(self.training_rows), weights, self.score_members)
        posterior = build_posterior(state.best["average"], state.best["statistics"], self.training_rows)
        if not self.validation_rows:
            return posterior, {}
        calibration, state = self.calibrate(posterior)[0], self.refit(build_objective(self.rows), state)
        return build_posterior(state.best["average"], state.best["statistics"], self.rows), calibration

    def select_hyperparameter(
        self,
        name: str,
        candidates: Sequence[float],
        build_objective: Callable[[Tensor, Rows], Objective],
        weights: Tensor,
        build_posterior: Callable[[Tensor, Tensor, float], WeightPosterior],
    ) -> tuple[WeightPosterior, Calibration]:
        """Train one member for each candidate, and refit the one with the least validation loss after calibration."""

        def validate(weights: Tensor, statistics: Tensor) -> Tensor:
            posteriors = map(build_posterior, weights.split(1), statistics.split(1), candidates)
            return torch.cat(
                [self.score_posterior(replace(x, num_samples=_NUM_VALIDATION_SAMPLES)) for x in posteriors]
            )

        def build_best(state: TrainingState, index: int) -> WeightPosterior:
            return build_posterior(state.best["average"], state.best["statistics"], candidates[index])

        values = torch.tensor(candidates, dtype=torch.float32, device=self.rows.targets.device)
        state = self.train(build_objective(values, self.training_rows), weights.repeat(len(values), 1), validate)
        states = [state.rewind_to_best(slice(index, index + 1)) for index in range(len(values))]
        calibrations = [self.calibrate(build_best(x, index)) for index, x in enumerate(states)]
        best = min(range(len(values)), key=lambda index: calibrations[index][1])
        self.report.update({name: candidates[best], "best_step": states[best].step})
        state = self.refit(build_objective(values[best, None], self.rows), states[best])
        return build_best(state, best), calibrations[best][0]
