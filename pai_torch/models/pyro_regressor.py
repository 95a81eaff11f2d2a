"""An estimator from a user's Pyro program."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor
from torch.distributions import Distribution, Independent, Normal

from pai_torch.core.errors import InputError
from pai_torch.core.predictive import GaussianMixturePredictive, MergedPredictive, PredictiveDistribution
from pai_torch.core.sampled_predictive import SampledPredictive
from pai_torch.core.seeding import seed_global_generators
from pai_torch.core.validation import check_count
from pai_torch.inference.predictive import set_latent_site
from pai_torch.inference.program import BoundProgram, SiteHandler, report_program_errors
from pai_torch.inference.structure import is_deterministic, is_factor
from pai_torch.models.base import RandomState, Regressor
from pai_torch.models.posterior_fitting import infer_from_rows, thin_samples
from pai_torch.models.programs.robust import RobustRegressionProgram
from pai_torch.models.standardization import Standardization

_NUM_CHUNK_ROWS = 4096


class PyroRegressor(Regressor):
    """Fits `program(X, y)`, which observes `y` at one site, and predicts from that site's distribution at `(X, None)`.

    Args:
        program: It gets float64 tensors as given, and must treat the rows of X independently. A latent site in a
            plate of that site belongs to a row, so new rows sample it from its prior. Default: robust linear
            regression, with Student's t errors.
        method: A method of `infer_posterior`.
        num_samples: The posterior samples that predictions use.
        random_state: Repeats a result, and leaves the global generators unchanged.
        device: Where inference runs. "auto" is the CPU, where a program's own tensors usually are.

    Attributes:
        posterior_: The result of `infer_posterior`. A saved file has `samples_` and `converged_` of it.
        model_: The program.
    """

    _SAVED_ATTRIBUTES = ("samples_", "site_name_", "method_", "converged_", "dtype_name_")

    def __init__(
        self,
        program: Callable[..., Any] | None = None,
        method: str = "hmc",
        num_samples: int = 250,
        random_state: RandomState = None,
        device: str | torch.device = "auto",
    ) -> None:
        self.program = program
        self.method = method
        self.num_samples = num_samples
        self.random_state = random_state
        self.device = device

    def fit(self, X: Any, y: Any) -> Self:
        """Fit to features `X` (row, feature) and targets `y` (row,)."""
        features, targets = self._validate_training_data(X, y)
        check_count(self.num_samples, "num_samples", minimum=2)
        if not (self.program is None or callable(self.program)):
            raise InputError(f"program must be a function of X and y, got {self.program!r}")
        self._units = Standardization.from_data(features, targets)
        program = self.program or RobustRegressionProgram(self._units)
        # A program's own tensors are usually on the CPU.
        device = torch.device("cpu") if self.device == "auto" else self._get_device()
        posterior = infer_from_rows(program, features, targets, self.method, self._create_generator(), device)
        structure = posterior.density.structure
        names = [
            name
            for name, values in posterior.observations.items()
            if values.numel() == len(targets) and torch.allclose(values.flatten().double(), targets)
        ]
        if len(names) != 1:
            raise InputError(
                f"the program must observe y, unchanged, at one site; it observes {list(posterior.observations)}"
            )
        self.site_name_, self.method_, self.converged_ = names[0], posterior.method, posterior.converged
        shared_names = [x for x in posterior.latent_names if not structure.plates[x] & structure.plates[names[0]]]
        self.posterior_, self.samples_ = posterior, thin_samples(posterior, shared_names, self.num_samples)
        self.dtype_name_ = str(posterior.density.program.dtype).removeprefix("torch.")
        return self

    def predict_distribution(self, X: Any) -> PredictiveDistribution:
        """Return the observed site's distribution at each row of `X`, as a mixture over the posterior samples."""
        features = self._validate_features(X)
        chunks = torch.arange(len(features)).split(_NUM_CHUNK_ROWS)
        return MergedPredictive([(rows, self._predict_chunk(features[rows])) for rows in chunks])

    @property
    def model_(self) -> Callable[..., Any]:
        check_is_fitted(self)
        return self.program or RobustRegressionProgram(self._units)

    def get_summary(self) -> dict[str, Any]:
        """Return the main facts of the fit as JSON values."""
        check_is_fitted(self)
        subject = "Robust linear regression" if self.program is None else f"The program {_get_name(self.program)}"
        return {"description": f"{subject} ({self.method_})", "converged": self.converged_}

    def export_state(self) -> dict[str, Any]:
        state = super().export_state()
        state["parameters"]["program"] = self.program and _get_name(self.program)
        return state | {"standardization": vars(self._units)}

    @classmethod
    def from_state(cls, state: dict[str, Any], user_objects: Mapping[str, Any]) -> Self:
        model = super().from_state(state, user_objects)
        model._units = Standardization(**state["standardization"])
        if (name := state["parameters"]["program"]) is not None:
            if not callable(user_objects.get("program")):
                raise InputError(
                    f"the model was fitted with your program {name}: "
                    "pass it as load_model(path, program=...), or as --program"
                )
            model.program = user_objects["program"]
        return model

    def _predict_chunk(self, features: Tensor) -> PredictiveDistribution:
        components = self._build_components(features)
        if not all(isinstance(component, Normal) for component in components):
            return SampledPredictive(components)
        means, variances = torch.stack([x.mean for x in components]), torch.stack([x.variance for x in components])
        return GaussianMixturePredictive(means, means.new_zeros(()), variances)

    def _predict_mean(self, X: Any) -> Tensor:
        return torch.cat([self._predict_chunk(x).mean for x in self._validate_features(X).split(_NUM_CHUNK_ROWS)])

    def _sample_function_values(self, X: Any, num_samples: int, generator: torch.Generator) -> Tensor:
        means = torch.stack([x.mean for x in self._build_components(self._validate_features(X))]).double()
        order = torch.randperm(len(means), generator=generator)
        return means[order[torch.arange(num_samples) % len(means)]]

    def _build_components(self, features: Tensor) -> list[Distribution]:
        """Return the observed site's distribution under each posterior sample."""
        dtype = torch.float32 if self.dtype_name_ == "float32" else torch.float64
        program = BoundProgram(self.model_, (features.to(dtype), None), {}, torch.device("cpu"), dtype)
        components: list[Distribution] = []
        used_names: set[str] = set()

        def visit(site: Any) -> None:
            if (values := self.samples_.get(site["name"])) is not None:
                set_latent_site(site, values[num_runs % len(values)])
                used_names.add(site["name"])
            elif site["name"] == self.site_name_ and not (is_factor(site) or is_deterministic(site)):
                components.append(_convert_to_rows(site["fn"], len(features)))
                site["value"] = features.new_zeros(site["fn"].shape())

        with torch.no_grad(), seed_global_generators(0), report_program_errors(handler := SiteHandler(visit)):
            for _ in range(self.num_samples):
                num_runs = len(components)
                program.run(handler)
        if len(components) != self.num_samples or used_names != self.samples_.keys():
            raise InputError(f"the program must have the sites {[*self.samples_, self.site_name_]}, as in the fit")
        return components


def _convert_to_rows(distribution: Distribution, num_rows: int) -> Distribution:
    while isinstance(distribution, Independent):
        distribution = distribution.base_dist
    if distribution.batch_shape == (num_rows, 1):
        distribution = copy.copy(distribution)
        vars(distribution).update(
            {name: x[:, 0] for name, x in vars(distribution).items() if isinstance(x, Tensor) and x.ndim == 2}
        )
        distribution._batch_shape = torch.Size([num_rows])
    return distribution.expand(torch.Size([num_rows]))


def _get_name(program: Callable[..., Any]) -> str:
    return getattr(program, "__name__", type(program).__name__)
