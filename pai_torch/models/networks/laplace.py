"""The Laplace approximation of a network that is linearized at its mode (Immer, Korzepa and Bauer, 2021)."""

import itertools
import math

import torch
from torch import Tensor

from pai_torch.core.devices import sample_standard_normal
from pai_torch.core.errors import InputError
from pai_torch.core.gaussians import compute_cholesky, solve_lower
from pai_torch.models.networks.fitting import NetworkFit
from pai_torch.models.networks.posterior import WeightPosterior
from pai_torch.nn.base import ForwardOptions
from pai_torch.nn.modules import map_first_axis
from pai_torch.nn.rows import Rows

# The last parameters with up to this many weights are uncertain. The last layer always is, up to the second limit.
_MAX_NUM_WEIGHTS, _MAX_NUM_LAST_LAYER_WEIGHTS = 4096, 12_000
# The Gauss-Newton matrix comes from a sample of the rows, if all would take more multiplications.
_MAX_NUM_MULTIPLICATIONS = 2e11
_NUM_JACOBIAN_VALUES = 2**23


def build_laplace_posterior(
    fit: NetworkFit, prior_stds: Tensor, num_samples: int, mode: Tensor, statistics: Tensor, rows: Rows
) -> WeightPosterior:
    """The precision is that of the prior plus Σ Jᵀ F J over the rows, where F is the outputs' Fisher information."""
    network, options = fit.network, ForwardOptions(statistics)
    totals = list(itertools.accumulate(reversed(network.sizes)))
    count = max(min(2, len(totals)), sum(total <= _MAX_NUM_WEIGHTS for total in totals))
    if (size := totals[count - 1]) > _MAX_NUM_LAST_LAYER_WEIGHTS:
        raise InputError(
            f"method='laplace' takes a last layer of up to {_MAX_NUM_LAST_LAYER_WEIGHTS:,} weights, got {size:,}"
        )
    parameters, stds = network.split_weights(mode), prior_stds[-size:]

    def compute_jacobian(row: Tensor) -> Tensor:
        def compute_whitened(tail: list[Tensor]) -> Tensor:
            outputs = network.apply_parameters([*parameters[:-count], *tail], row[None, None], options)[0, 0]
            return fit.likelihood.whiten_outputs(outputs, outputs.detach())

        # oneDNN's recurrent layers have no batched gradient.
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            return torch.cat([x.flatten(1) for x in torch.func.jacrev(compute_whitened)(parameters[-count:])], 1)

    num_outputs = network(mode, next(rows.iterate_chunks())[0][:, :1], options).shape[-1]
    limit = math.ceil(_MAX_NUM_MULTIPLICATIONS / (num_outputs * size**2))
    sample = rows.select_rows(torch.randperm(len(rows), generator=fit.create_generator("rows"))[:limit])
    # In units of the prior's standard deviations.
    precision = torch.eye(size, dtype=torch.float64, device=mode.device)
    for (inputs,), _ in sample.iterate_chunks():
        for chunk in inputs.split(max(1, _NUM_JACOBIAN_VALUES // (num_outputs * size))):
            jacobian = (map_first_axis(compute_jacobian, chunk).flatten(0, 1) * stds).double()
            precision.addmm_(jacobian.T, jacobian, alpha=len(rows) / len(sample))
    noise = sample_standard_normal((size, (num_samples + 1) // 2), fit.create_generator("samples")).to(precision)
    offsets = solve_lower(compute_cholesky(precision), noise, transpose=True).T.float() * stds
    return WeightPosterior(mode, statistics, num_samples, offsets=torch.cat([offsets, -offsets])[:num_samples])
