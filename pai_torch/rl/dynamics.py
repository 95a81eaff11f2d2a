"""A probabilistic ensemble of the change in the state, the reward and termination."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from pai_torch.models.networks.likelihoods import GaussianLikelihood
from pai_torch.models.standardization import compute_center_and_scale
from pai_torch.nn.base import ForwardOptions
from pai_torch.nn.mlp import BatchedMLP
from pai_torch.nn.rows import Rows
from pai_torch.nn.training import TrainingSettings, TrainingState, train_network

_LIKELIHOOD = GaussianLikelihood(0.0, 1.0, None)


class DynamicsEnsemble:
    """An input is a state and an action. A target is the change in the state, and then the reward.

    `tensors` holds the `weights`, and the centers and scales of the inputs and the targets.
    """

    def __init__(self, state_size: int, action_size: int, hidden_sizes: Sequence[int]) -> None:
        self.network = BatchedMLP([state_size + action_size, *hidden_sizes, 2 * (state_size + 1) + 1], "silu")

    def fit(
        self, weights: Tensor, inputs: Tensor, targets: Tensor, terminations: Tensor, settings: TrainingSettings
    ) -> dict[str, Tensor]:
        """Continue training from `weights`, and return the new tensors."""
        input_center, input_scale = compute_center_and_scale(inputs)
        target_center, target_scale = compute_center_and_scale(targets)
        labels = torch.column_stack([(targets - target_center) / target_scale, terminations]).float()
        rows = Rows(
            ((inputs - input_center) / input_scale).float(), labels, torch.arange(len(labels), device=labels.device)
        )

        def compute_loss(weights: Tensor, inputs: Tensor, labels: Tensor, _: ForwardOptions) -> Tensor:
            outputs, logits = self._split_outputs(self.network(weights, inputs))
            # Weighting by the deviation (β-NLL; Seitzer et al., 2022) keeps a poor fit from passing as noise.
            stds = _LIKELIHOOD.split_outputs(outputs.detach())[1]
            losses = (stds * _LIKELIHOOD.compute_losses(outputs, labels[..., :-1])).sum(-1)
            return (losses + functional.softplus(logits * (1 - 2 * labels[..., -1]))).mean(1).sum()

        state = TrainingState.from_weights(weights, self.network.initialize_statistics(len(weights)))
        return {
            "weights": train_network(compute_loss, state, rows, settings).best["average"],
            "input_center": input_center,
            "input_scale": input_scale,
            "target_center": target_center,
            "target_scale": target_scale,
            "has_terminated": terminations.any(),
        }

    def predict(self, tensors: dict[str, Tensor], inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the targets' means and deviations (member, row, size), and the probabilities of termination."""
        scaled = ((inputs - tensors["input_center"]) / tensors["input_scale"]).float()
        outputs, logits = self._split_outputs(self.network(tensors["weights"], scaled))
        means, stds = _LIKELIHOOD.split_outputs(outputs)
        scale = tensors["target_scale"]
        return (
            tensors["target_center"].addcmul(means, scale),
            stds * scale,
            logits.sigmoid() * tensors["has_terminated"],
        )

    def _split_outputs(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        return outputs[..., :-1].unflatten(-1, (2, -1)).mT, outputs[..., -1]
