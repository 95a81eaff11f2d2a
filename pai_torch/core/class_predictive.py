"""What a classifier predicts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from pai_torch.core.devices import create_generator
from pai_torch.core.errors import InputError
from pai_torch.core.validation import check_count, check_seed


@dataclass(frozen=True)
class ClassPredictive:
    """The distribution of each row's label. Means and variances are those of the one-hot label: (row, class).

    `mutual_information` is the epistemic part of `entropy`, in nats.
    """

    classes: NDArray[Any]
    mean: Tensor
    epistemic_variance: Tensor
    mutual_information: Tensor

    @classmethod
    def from_samples(cls, classes: NDArray[Any], probabilities: Tensor, mean: Tensor | None = None) -> Self:
        """Summarize posterior samples (sample, row, class) of the probabilities. `mean` is their exact mean."""
        probabilities = probabilities.cpu().double()
        sample_mean = probabilities.mean(0)
        information = (torch.special.entr(sample_mean) - torch.special.entr(probabilities).mean(0)).sum(-1)
        # No probability rounds to 0 or to 1.
        mean = (sample_mean if mean is None else mean.cpu()) * (1 - 1e-15 * len(classes)) + 1e-15
        variance = (probabilities - sample_mean).square().mean(0).minimum(mean * (1 - mean))
        return cls(classes, mean, variance, information.clamp(min=0).minimum(torch.special.entr(mean).sum(-1)))

    @classmethod
    def from_parts(cls, parts: Sequence[tuple[Tensor, Self]]) -> Self:
        """Join (row indices, distribution) pairs, whose indices together are a permutation of the rows."""
        order = torch.cat([rows for rows, _ in parts]).argsort()
        names = "mean", "epistemic_variance", "mutual_information"
        return cls(parts[0][1].classes, *(torch.cat([getattr(x, name) for _, x in parts])[order] for name in names))

    def __len__(self) -> int:
        return len(self.mean)

    @property
    def probabilities(self) -> Tensor:
        """The (row, class) probabilities, with columns in the order of `classes`. They equal `mean`."""
        return self.mean

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.mean)

    @property
    def aleatoric_variance(self) -> Tensor:
        return self.variance - self.epistemic_variance

    @property
    def entropy(self) -> Tensor:
        """The entropy of each row's label, in nats."""
        entropy: Tensor = torch.special.entr(self.mean).sum(-1)
        return entropy

    def log_prob(self, y: ArrayLike) -> Tensor:
        """Return the log probability of one label for each row."""
        return self.mean.gather(1, self.convert_targets(y)[:, None])[:, 0].log()

    def sample(self, num_samples: int = 1, seed: int | None = None) -> NDArray[Any]:
        """Return (num_samples, num_rows) labels."""
        check_count(num_samples, "num_samples")
        check_seed(seed)
        generator = create_generator(seed, torch.device("cpu"))
        return self.classes[torch.multinomial(self.mean, num_samples, replacement=True, generator=generator).T.numpy()]

    def convert_targets(self, y: ArrayLike) -> Tensor:
        """Return the index in `classes` of each label."""
        labels = np.asarray(y)
        if labels.shape not in ((len(self),), (len(self), 1)):
            raise InputError(f"y must have one label for each of {len(self)} rows, got shape {labels.shape}")
        indices = {label: index for index, label in enumerate(self.classes.tolist())}
        try:
            return torch.tensor([indices[label] for label in labels.ravel().tolist()])
        except KeyError as error:
            raise InputError(f"y has the label {error}, which is not one of the classes {list(indices)}") from None
