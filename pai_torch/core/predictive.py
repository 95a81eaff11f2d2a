"""What a regression model predicts: one distribution for each row. All tensors are float64, on the CPU."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
import scipy  # It imports a subpackage at its first use.
import torch
from torch import Tensor

from pai_torch.core.devices import create_generator, sample_standard_normal
from pai_torch.core.errors import InputError
from pai_torch.core.seeding import draw_seed
from pai_torch.core.validation import TensorLike, check_count, check_probability, check_seed, convert_to_float64

_NUM_BISECTIONS = 60


class PredictiveDistribution(ABC):
    """The marginal distribution of a new observation at each row.

    Tensors are float64, on the CPU, in the units of y, and have shape (num_rows,) unless a method says otherwise.

    Attributes:
        mean: The predictive mean.
        epistemic_variance: The part of `variance` that more data would remove.
        aleatoric_variance: The observation noise.
    """

    mean: Tensor
    epistemic_variance: Tensor
    aleatoric_variance: Tensor

    def __len__(self) -> int:
        return len(self.mean)

    @property
    def variance(self) -> Tensor:
        """The sum of the epistemic and the aleatoric variance."""
        return self.epistemic_variance + self.aleatoric_variance

    @property
    def std(self) -> Tensor:
        """The square root of `variance`."""
        return self.variance.sqrt()

    def log_prob(self, y: TensorLike) -> Tensor:
        """Return the log density of one value for each row."""
        return self._compute_log_prob(self.convert_targets(y))

    def compute_cdf(self, y: TensorLike) -> Tensor:
        """Return the probability of an observation of at most `y`, for each row."""
        return self._compute_cdf(self.convert_targets(y))

    def compute_crps(self, y: TensorLike) -> Tensor:
        """Return the continuous ranked probability score of each row, in the units of y."""
        return self._compute_crps(self.convert_targets(y))

    def compute_quantile(self, probability: float) -> Tensor:
        """Return the value of each row at which the CDF reaches `probability`, which is in (0, 1)."""
        check_probability(probability, "probability")
        return self._compute_quantiles([probability])[0]

    def compute_interval(self, probability: float = 0.9) -> tuple[Tensor, Tensor]:
        """Return the lower and the upper bound of the central interval."""
        check_probability(probability, "probability")
        lower, upper = self._compute_quantiles([(1 - probability) / 2, (1 + probability) / 2])
        return lower, upper

    def sample(self, num_samples: int = 1, seed: int | None = None) -> Tensor:
        """Return (num_samples, num_rows) observations. Rows are independent, unlike in `sample_function_values`."""
        check_count(num_samples, "num_samples")
        check_seed(seed)
        return self._sample(num_samples, create_generator(seed, torch.device("cpu")))

    def convert_targets(self, y: TensorLike) -> Tensor:
        """Return `y` with shape (num_rows,). A column never broadcasts against the rows."""
        values = convert_to_float64(y, "y")
        if values.shape not in ((), (len(self),), (len(self), 1)):
            raise InputError(f"y must have one value for each of {len(self)} rows, got shape {tuple(values.shape)}")
        return values.flatten().expand(len(self))

    @abstractmethod
    def _compute_log_prob(self, y: Tensor) -> Tensor: ...

    @abstractmethod
    def _compute_cdf(self, y: Tensor) -> Tensor: ...

    @abstractmethod
    def _compute_crps(self, y: Tensor) -> Tensor: ...

    @abstractmethod
    def _compute_quantiles(self, probabilities: Sequence[float]) -> Tensor:
        """Return (probability, row) values."""

    @abstractmethod
    def _sample(self, num_samples: int, generator: torch.Generator) -> Tensor: ...


class GaussianMixturePredictive(PredictiveDistribution):
    """An equally weighted mixture of Gaussians. The arguments broadcast to (num_components, num_rows).

    Tensors of shape (num_rows,) give one Gaussian. The spread of the components' means is epistemic.
    """

    def __init__(self, means: Tensor, epistemic_variances: Tensor, aleatoric_variances: Tensor) -> None:
        self._means, epistemic, aleatoric = torch.broadcast_tensors(
            *(torch.atleast_2d(values.cpu().double()) for values in (means, epistemic_variances, aleatoric_variances))
        )
        self._stds = (epistemic + aleatoric).sqrt_().clamp_(min=1e-150)
        self.mean, self.aleatoric_variance = self._means.mean(0), aleatoric.mean(0)
        self.epistemic_variance = (epistemic + (self._means - self.mean).square_()).mean(0)

    def _compute_log_prob(self, y: Tensor) -> Tensor:
        log_densities = -0.5 * ((y - self._means) / self._stds).square() - self._stds.log()
        return log_densities.logsumexp(0) - math.log(len(self._means) * math.sqrt(2 * math.pi))

    def _compute_cdf(self, y: Tensor) -> Tensor:
        return torch.special.ndtr((y - self._means) / self._stds).mean(0)

    def _compute_crps(self, y: Tensor) -> Tensor:
        """E|x − y| − ½ E|x − x′|."""
        half_distance = torch.zeros_like(y)
        for mean, std in zip(self._means, self._stds, strict=True):
            half_distance += _compute_absolute_mean(self._means - mean, self._stds.hypot(std)).mean(0) / 2
        return _compute_absolute_mean(self._means - y, self._stds).mean(0) - half_distance / len(self._means)

    def _compute_quantiles(self, probabilities: Sequence[float]) -> Tensor:
        return torch.stack([self._bisect_quantile(probability) for probability in probabilities])

    def _bisect_quantile(self, probability: float) -> Tensor:
        standard_quantile = torch.special.ndtri(torch.tensor(probability, dtype=torch.float64))
        lower, upper = (self._means + standard_quantile * self._stds).aminmax(dim=0)
        for _ in range(_NUM_BISECTIONS if len(self._means) > 1 else 0):
            middle = lower.lerp(upper, 0.5)
            is_below = self._compute_cdf(middle) < probability
            lower, upper = middle.where(is_below, lower), upper.where(is_below, middle)
        return upper

    def _sample(self, num_samples: int, generator: torch.Generator) -> Tensor:
        shape = num_samples, len(self)
        components = torch.randint(len(self._means), shape, generator=generator)
        noise = sample_standard_normal(shape, generator)
        return self._means.gather(0, components) + self._stds.gather(0, components) * noise


class StudentPredictive(PredictiveDistribution):
    """Student's t with the given mean and variances, and more than two degrees of freedom."""

    def __init__(
        self, mean: Tensor, epistemic_variance: Tensor, aleatoric_variance: Tensor, degrees_of_freedom: float
    ) -> None:
        self.mean, self.epistemic_variance, self.aleatoric_variance = torch.broadcast_tensors(
            mean.cpu(), epistemic_variance.cpu(), aleatoric_variance.cpu()
        )
        self.degrees_of_freedom, self._standard = degrees_of_freedom, scipy.stats.t(degrees_of_freedom)
        self._scale = self.std * math.sqrt(1 - 2 / degrees_of_freedom)

    def _compute_log_prob(self, y: Tensor) -> Tensor:
        return torch.from_numpy(self._standard.logpdf(((y - self.mean) / self._scale).numpy())) - self._scale.log()

    def _compute_cdf(self, y: Tensor) -> Tensor:
        return torch.from_numpy(self._standard.cdf(((y - self.mean) / self._scale).numpy()))

    def _compute_crps(self, y: Tensor) -> Tensor:
        """The closed form of Jordan, Krüger and Lerch (2019)."""
        nu, z, beta = self.degrees_of_freedom, ((y - self.mean) / self._scale).numpy(), scipy.special.beta
        half_distance = 2 * math.sqrt(nu) * beta(0.5, nu - 0.5) / ((nu - 1) * beta(0.5, nu / 2) ** 2)
        error = z * (2 * self._standard.cdf(z) - 1) + 2 * self._standard.pdf(z) * (nu + z**2) / (nu - 1)
        return self._scale * torch.from_numpy(error - half_distance)

    def _compute_quantiles(self, probabilities: Sequence[float]) -> Tensor:
        return self.mean + self._scale * torch.from_numpy(self._standard.ppf(probabilities))[:, None]

    def _sample(self, num_samples: int, generator: torch.Generator) -> Tensor:
        random = np.random.default_rng(draw_seed(generator))
        return self.mean + self._scale * torch.from_numpy(self._standard.rvs((num_samples, len(self)), random))


class MergedPredictive(PredictiveDistribution):
    """Joins (row indices, distribution) pairs, whose indices together are a permutation of the rows."""

    def __init__(self, parts: Sequence[tuple[Tensor, PredictiveDistribution]]) -> None:
        self._parts = parts
        self._order = torch.cat([rows for rows, _ in parts]).argsort()
        self.mean = self._merge(lambda part, _: part.mean)
        self.epistemic_variance = self._merge(lambda part, _: part.epistemic_variance)
        self.aleatoric_variance = self._merge(lambda part, _: part.aleatoric_variance)

    def _merge(self, compute: Callable[[PredictiveDistribution, Tensor], Tensor]) -> Tensor:
        return torch.cat([compute(part, rows) for rows, part in self._parts], -1)[..., self._order]

    def _compute_log_prob(self, y: Tensor) -> Tensor:
        return self._merge(lambda part, rows: part._compute_log_prob(y[rows]))

    def _compute_cdf(self, y: Tensor) -> Tensor:
        return self._merge(lambda part, rows: part._compute_cdf(y[rows]))

    def _compute_crps(self, y: Tensor) -> Tensor:
        return self._merge(lambda part, rows: part._compute_crps(y[rows]))

    def _compute_quantiles(self, probabilities: Sequence[float]) -> Tensor:
        return self._merge(lambda part, _: part._compute_quantiles(probabilities))

    def _sample(self, num_samples: int, generator: torch.Generator) -> Tensor:
        return self._merge(lambda part, _: part._sample(num_samples, generator))


def _compute_absolute_mean(mean: Tensor, std: Tensor) -> Tensor:
    """Return E|x| for x ~ N(mean, std²)."""
    ratio = mean / (math.sqrt(2) * std)
    return mean * ratio.erf() + math.sqrt(2 / math.pi) * std * (-ratio.square()).exp()
