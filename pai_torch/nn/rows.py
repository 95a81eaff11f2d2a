"""The rows that a network trains on, in tensors or in the data set of a `DataLoader`."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from pai_torch.core.errors import InputError

type Batch = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class LoaderInputs:
    """Random access to the rows that a loader covers, with its transforms, collation and workers."""

    loader: DataLoader[Any]
    keys: Sequence[Any]

    @classmethod
    def from_loader(cls, loader: DataLoader[Any]) -> Self:
        """A random sampler's rows get the data set's order. Its weights would bias probabilities: none apply."""
        sampler = loader.batch_sampler.sampler if type(loader.batch_sampler) is BatchSampler else None
        if isinstance(sampler, SubsetRandomSampler):
            return cls(loader, sampler.indices)
        if isinstance(sampler, RandomSampler | WeightedRandomSampler):
            return cls(loader, range(len(loader.dataset)))  # type: ignore[arg-type]
        return cls(
            loader, list(itertools.chain.from_iterable(loader.batch_sampler or ()) if sampler is None else sampler)
        )

    def __len__(self) -> int:
        return len(self.keys)

    def load_batches(self, batches: Sequence[Tensor]) -> Iterator[Sequence[Any]]:
        """Yield the inputs of each batch of row indices, followed by its targets if the data set has them."""
        names = "num_workers", "collate_fn", "pin_memory", "worker_init_fn", "multiprocessing_context", "timeout"
        sampler = [[self.keys[index] for index in batch.tolist()] for batch in batches]
        options = {name: getattr(self.loader, name) for name in names}
        return map(unpack_batch, DataLoader(self.loader.dataset, batch_sampler=sampler, **options))


def unpack_batch(batch: Any) -> Sequence[Any]:
    items = batch if isinstance(batch, list | tuple) else [batch]
    if not isinstance(items[0], Tensor):
        raise InputError(f"a DataLoader must yield (inputs, targets) with a tensor of inputs, got {type(items[0])}")
    return items


@dataclass(frozen=True)
class Rows:
    """The rows at `indices`. A batch has inputs (1 or member, row, ...) and targets (1 or member, row, ...).

    `encode` maps each batch of inputs, on the device of `targets`.
    """

    inputs: Tensor | LoaderInputs
    targets: Tensor
    indices: Tensor
    chunk_size: int = 4096
    encode: Callable[[Tensor], Tensor] | None = None

    def __len__(self) -> int:
        return len(self.indices)

    def select_rows(self, indices: Tensor) -> Self:
        return replace(self, indices=self.indices[indices])

    def get_targets(self) -> Tensor:
        return self.targets[self.indices]

    def iterate_chunks(self) -> Iterator[Batch]:
        return self._load([chunk[None] for chunk in self.indices.split(self.chunk_size)])

    def sample_batches(
        self, num_batches: int, num_members: int, batch_size: int, generator: torch.Generator
    ) -> Iterator[Batch]:
        """Draw shuffled epochs, or a small part of one with replacement. Members share batches of images."""
        if batch_size >= len(self):
            return self._load([self.indices[None]] * num_batches)
        is_shared = not isinstance(self.inputs, Tensor) or self.inputs.ndim > 2
        num_streams, count = 1 if is_shared else num_members, num_batches * batch_size
        if 4 * count < len(self):
            positions = torch.randint(len(self), (num_streams, count), generator=generator, device=generator.device)
        else:
            shape = num_streams, math.ceil(count / len(self)), len(self)
            positions = torch.rand(shape, generator=generator, device=generator.device).argsort().flatten(1)[:, :count]
        return self._load(self.indices[positions].split(batch_size, 1))

    def _load(self, batches: Sequence[Tensor]) -> Iterator[Batch]:
        if isinstance(tensor := self.inputs, Tensor):
            loaded = (tensor.index_select(0, x.flatten().to(tensor.device)).unflatten(0, x.shape) for x in batches)
        else:
            loaded = (items[0][None] for items in tensor.load_batches([x[0] for x in batches]))
        for inputs, batch in zip(loaded, batches, strict=True):
            inputs = inputs.to(self.targets.device)
            yield self.encode(inputs) if self.encode else inputs, self.targets[batch]
