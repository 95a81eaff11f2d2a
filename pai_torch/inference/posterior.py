"""The result of inference."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from pai_torch.core.validation import check_count
from pai_torch.inference.density import ProgramDensity, Sites
from pai_torch.inference.diagnostics import Diagnostics, compute_chain_statistics
from pai_torch.inference.predictive import sample_forward
from pai_torch.inference.site_samples import SiteSamples


@dataclass(frozen=True, repr=False)
class Posterior:
    """The samples and the diagnostics that `infer_posterior` returns. All tensors are on the CPU.

    Attributes:
        samples: A mapping from each latent and deterministic site to its (chain, sample, *site_shape) values.
            Laplace and SVI give one chain of independent samples.
        method: The method that ran, which is "nuts" where "hmc" could not vectorize the program.
        diagnostics: R-hat, effective sample sizes, Pareto k, and the `problems` that make `converged` false.
        is_divergent: Whether each transition diverged, of shape (chain, sample).
        density: The program with its arguments, and the structure of its sites.
    """

    samples: SiteSamples
    method: str
    diagnostics: Diagnostics
    is_divergent: Tensor
    density: ProgramDensity

    def __repr__(self) -> str:
        return f"Posterior({self.describe_convergence()})"

    @property
    def converged(self) -> bool:
        """Whether every diagnostic of the method passed."""
        return not self.diagnostics.problems

    @property
    def num_divergences(self) -> int:
        """The divergent transitions of all chains, after warm-up."""
        return self.diagnostics.num_divergences

    @property
    def observations(self) -> Sites:
        """The data of each observed site."""
        return {name: values.cpu() for name, values in self.density.structure.observations.items()}

    @property
    def latent_names(self) -> list[str]:
        """The names of the continuous latent sites, then those of the discrete ones."""
        return [*self.density.structure.latents, *self.density.structure.discrete_supports]

    def describe_convergence(self) -> str:
        """Return one line with the method, the sample count, and each convergence condition that failed."""
        verdict = "converged" if self.converged else f"NOT converged: {'; '.join(self.diagnostics.problems)}"
        return f"{self.method}, {len(self.is_divergent)} × {self.is_divergent.shape[1]:,} samples, {verdict}"

    def get_column_names(self) -> list[str]:
        """Return a label such as beta[0] for each column of `samples.stack_columns()`."""
        return [
            f"{name}{list(index) or ''}"
            for name in self.samples.summarized_names
            for index in itertools.product(*map(range, self.samples[name].shape[2:]))
        ]

    def compute_summary(self) -> pd.DataFrame:
        """Return one row for each value of the latent sites, and of the deterministic ones with up to 100 values.

        The columns are mean, std, 5%, 50%, 95%, ess_bulk, ess_tail and r_hat. With one chain, r_hat is NaN.
        """
        values = self.samples.stack_columns()
        flat = values.flatten(0, 1).numpy()
        quantiles = dict(zip(("5%", "50%", "95%"), np.quantile(flat, [0.05, 0.5, 0.95], axis=0), strict=True))
        columns = {"mean": flat.mean(0), "std": flat.std(0, ddof=1), **quantiles, **compute_chain_statistics(values)}
        return pd.DataFrame(columns, index=self.get_column_names())

    def sample_predictive(
        self,
        model_args: Sequence[Any] | None = None,
        model_kwargs: Mapping[str, Any] | None = None,
        *,
        num_samples: int | None = None,
        seed: int | None = None,
    ) -> Sites:
        """Run the program for each posterior sample, and return its other sites as (chain, sample, ...) values.

        Observed sites are sampled, and deterministic ones computed again. With no arguments, those of the inference
        apply. `num_samples` keeps only the first so many of each chain.
        """
        check_count(1 if num_samples is None else num_samples, "num_samples")
        program = self.density.program
        if model_args is not None or model_kwargs is not None:
            program = program.convert_arguments(
                args=() if model_args is None else model_args, kwargs=model_kwargs or {}
            )
        shape = self.is_divergent[:, :num_samples].shape
        latents = {name: self.samples[name][:, :num_samples].flatten(0, 1) for name in self.latent_names}
        return {
            name: x.unflatten(0, shape) for name, x in sample_forward(program, latents, shape.numel(), seed).items()
        }

    def convert_to_arviz(self) -> Any:
        """Return an `xarray.DataTree` with the groups posterior, sample_stats and observed_data."""
        import arviz_base

        groups: dict[str, Mapping[str, Tensor]] = {
            "posterior": self.samples,
            "sample_stats": {"diverging": self.is_divergent},
            "observed_data": self.observations,
        }
        return arviz_base.from_dict(
            {key: {name: x.numpy() for name, x in group.items()} for key, group in groups.items()}
        )
