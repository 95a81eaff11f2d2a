"""The records that an optimizer returns, and the errors that are particular to it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from pai_torch.core.errors import InputError

type Params = dict[str, Any]


class SpaceExhaustedError(InputError):
    """Every setting of a finite space has been tried or is pending."""


class NoFeasibleTrialError(InputError):
    """No completed trial satisfies the outcome constraints."""


@dataclass(frozen=True)
class Trial:
    """One evaluation of the objective.

    Attributes:
        number: Its index in `BayesianOptimizer.trials`.
        params: The value of each parameter, by name.
        outcomes: The objectives and the constrained outcomes, by name. It is empty unless the trial is completed.
    """

    number: int
    params: Params
    status: Literal["pending", "completed", "failed"] = "pending"
    outcomes: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Recommendation:
    """The best trial, and the central interval of its noise-free objective.

    If `is_noisy`, `value` is the posterior's estimate. Otherwise it is the observation, and the interval allows for
    noise that the trials have not shown. With `noisy=False`, both bounds equal `value`.
    """

    trial: Trial
    value: float
    lower: float
    upper: float
    is_noisy: bool

    @property
    def params(self) -> Params:
        """The setting of `trial`."""
        return self.trial.params
