"""The values of a program's sites at sampled positions."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from pai_torch.inference.density import ProgramDensity, Sites

_NUM_CHUNK_VALUES = 2**23
# A larger deterministic site is computed when it is read, and is left out of summaries.
_MAX_SMALL_SITE_SIZE = 100


class SiteSamples(Mapping[str, Tensor]):
    """Maps a site's name to (chain, sample, ...) values on the CPU. Discrete sites use the global generator."""

    def __init__(self, density: ProgramDensity, positions: Tensor, cost: int, *, is_vectorized: bool) -> None:
        structure, self._batch_shape = density.structure, positions.shape[:2]
        self._density, self._positions, self._is_vectorized = density, positions.flatten(0, 1), is_vectorized
        self._chunk_size = max(1, _NUM_CHUNK_VALUES // cost)
        self._discrete = (
            [density.sample_discrete_sites(x) for x in self._positions] if structure.discrete_supports else []
        )
        self._values = {
            name: self._unflatten(torch.stack([x[name] for x in self._discrete]))
            for name in structure.discrete_supports
        }
        shapes = structure.deterministic_shapes
        small_names = [name for name, shape in shapes.items() if shape.numel() <= _MAX_SMALL_SITE_SIZE]
        self._values = self._compute([*structure.latents, *small_names]) | self._values
        self.summarized_names = list(self._values)
        self._names = [*self._values, *(name for name in shapes if name not in small_names)]

    def __getitem__(self, name: str) -> Tensor:
        if name in self._names and name not in self._values:
            self._values |= self._compute([name])
        return self._values[name]

    def __contains__(self, name: object) -> bool:
        # Mapping's implementation reads the value, which would compute a large deterministic site.
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def stack_columns(self) -> Tensor:
        """Return (chain, sample, column) values of the summarized sites."""
        return torch.cat([self[name].reshape(*self._batch_shape, -1).double() for name in self.summarized_names], 2)

    def _compute(self, names: Sequence[str]) -> Sites:
        def compute(position: Tensor, discrete_values: Sites | None = None) -> Sites:
            sites = self._density.compute_sites(position, discrete_values)
            return {name: sites[name] for name in names}

        if self._is_vectorized:
            values = torch.vmap(compute, chunk_size=self._chunk_size)(self._positions)
        else:
            values = stack_sites(
                lambda index: compute(self._positions[index], self._discrete[index] if self._discrete else None),
                len(self._positions),
            )
        return {name: self._unflatten(value) for name, value in values.items()}

    def _unflatten(self, values: Tensor) -> Tensor:
        return values.detach().cpu().unflatten(0, self._batch_shape)


def stack_sites(compute: Callable[[int], Sites], num_runs: int) -> Sites:
    """Stack the sites that every run has."""
    runs = [compute(index) for index in range(num_runs)]
    return {name: torch.stack([run[name] for run in runs]) for name in runs[0] if all(name in run for run in runs)}
