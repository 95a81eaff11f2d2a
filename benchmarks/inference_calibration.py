"""Simulation-based calibration of the default method (Talts et al., 2018), on a hierarchical regression.

For data simulated from the prior, the rank of each true value among its posterior samples must be uniform.
"""

import pyro
import pyro.distributions as dist
import scipy.stats
import torch

from pai_torch.inference import infer_posterior, sample_prior_predictive

_NUM_REPETITIONS = 100
_X, _GROUPS = torch.linspace(-1, 1, 12, dtype=torch.float64), torch.arange(12) % 3


def run_program(y: torch.Tensor | None = None) -> None:
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    group_std, noise_std = (pyro.sample(name, dist.LogNormal(-0.5, 0.5)) for name in ("group_std", "noise_std"))
    offsets = pyro.sample("offsets", dist.Normal(torch.zeros(3), 1.0).to_event(1))
    pyro.sample("y", dist.StudentT(5.0, slope * _X + group_std * offsets[_GROUPS], noise_std).to_event(1), obs=y)


def main() -> None:
    truths = sample_prior_predictive(run_program, num_samples=_NUM_REPETITIONS, seed=0)
    ranks, num_converged = [], 0
    for index, y in enumerate(truths["y"]):
        posterior = infer_posterior(run_program, (y,), seed=index)
        is_below = [
            (samples < truths[name][index]).double().mean((0, 1)) for name, samples in posterior.samples.items()
        ]
        ranks.append(torch.cat([fractions.flatten() for fractions in is_below]))
        num_converged += posterior.converged
    print(f"{num_converged} of {_NUM_REPETITIONS} runs converged. Kolmogorov-Smirnov p-values of the ranks:")
    for name, values in zip(posterior.get_column_names(), torch.stack(ranks).T, strict=True):
        print(f"{name}: {scipy.stats.kstest(values, 'uniform').pvalue:.2f}")


if __name__ == "__main__":
    main()
