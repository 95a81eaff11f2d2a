"""What the network estimators share, for any task and any family."""

__lazy_modules__ = ["pai_torch.models.programs.network"]

import math
import os
import warnings
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, ClassVar, Self

import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from pai_torch.core.errors import ConvergenceWarning, InputError, NonFiniteError
from pai_torch.core.seeding import draw_seed, seed_global_generators
from pai_torch.core.validation import check_count, check_positive
from pai_torch.models.base import Estimator, RandomState
from pai_torch.models.networks.architecture import Architecture, has_embedding
from pai_torch.models.networks.encoding import FeatureEncoding
from pai_torch.models.networks.fitting import NetworkFit
from pai_torch.models.networks.inputs import compute_digest, convert_array, scan_loader, stream_loader
from pai_torch.models.networks.likelihoods import Calibration, Likelihood
from pai_torch.models.networks.posterior import WeightPosterior
from pai_torch.models.networks.support import SupportResidual
from pai_torch.models.programs.network import NetworkProgram
from pai_torch.nn.checkpoints import Checkpoint
from pai_torch.nn.modules import ModuleNetwork
from pai_torch.nn.rows import LoaderInputs, Rows
from pai_torch.nn.training import TrainingSettings

_VALIDATION_FRACTION, _MIN_NUM_VALIDATION_ROWS, _MAX_NUM_VALIDATION_ROWS = 0.15, 10, 4096
_MAX_STEPS, _NUM_UNVALIDATED_STEPS = 20_000, 2000
# With fewer rows, nothing can tell a fit from noise. A few steps leave the prediction as wide as the targets are.
_MIN_NUM_ROWS, _NUM_MINIMAL_STEPS = 6, 10
_MAX_NUM_ENCODED_VALUES = 2**26


@dataclass(eq=False, repr=False, kw_only=True)
class NetworkEstimator(Estimator):
    """A network with a posterior over its weights, trained with early stopping and calibrated on held-out rows.

    Args:
        network: A `torch.nn.Module`, which is copied. Default: an MLP for a table, and a small CNN for images.
        pretrained: Keep the weights of `network` in every member, center the prior on them, and do not scale inputs.
        hidden_sizes: Of the default MLP. Default: (64, 64), or (32, 32) for a Bayesian neural network.
        validation_fraction: The rows held out for early stopping and calibration, and trained on last. Default: 0.15,
            from 10 to 4,096 rows. 0 turns both off.
        max_steps: Default: 20,000, or 2,000 with no validation.
        batch_size: Default: a loader's, or 64 to 512 by the row count.
        learning_rate: Default: 0.01 for the MLP, 0.002 for others, and 0.0002 if `pretrained`.
        checkpoint_path: Written every 10 seconds, resumed from if it exists, and deleted when `fit` ends.
        show_progress: Whether to show a progress bar on a terminal.
        random_state: Repeats a result, and leaves the global generators unchanged.
        device: "auto", "cpu" or "cuda". Fitted attributes and results are on the CPU.

    Attributes:
        converged_: False if early stopping did not end the training, or if chains disagree.
        calibration_: The corrections that the validation rows called for.
        history_: (step, validation loss) pairs.
        model_: The Pyro program, called as `model_(X, y)` with tensors.
    """

    network: nn.Module | None = None
    pretrained: bool = False
    hidden_sizes: Sequence[int] | None = None
    validation_fraction: float | None = None
    max_steps: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    checkpoint_path: str | os.PathLike[str] | None = None
    show_progress: bool = True
    random_state: RandomState = None
    device: str | torch.device = "auto"

    _SAVED_ATTRIBUTES = ("row_shape_", "converged_", "calibration_", "history_", "report_")
    _DEFAULT_HIDDEN_SIZES: ClassVar[tuple[int, ...]] = (64, 64)

    def fit(self, X: Any, y: Any = None) -> Self:
        """Train on `X`, which is a table, an array with more axes, or a `DataLoader` or `Dataset`.

        `y` has one target for each row. Without it, the loader or data set must yield (inputs, targets).
        """
        self._check_parameters()
        # A fit that fails leaves an unfitted model, never a mixture of two fits.
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)
        inputs, loader_digest, loader_batch_size = X, "", X.batch_size if isinstance(X, DataLoader) else None
        if isinstance(X, DataLoader | Dataset):
            scanned = scan_loader(X, needs_digest=bool(self.checkpoint_path))
            inputs, loader_digest, self.row_shape_ = scanned.inputs, scanned.digest, list(scanned.row_shape)
            y = scanned.targets if y is None else y
        if not isinstance(inputs, LoaderInputs):
            inputs = self._convert_inputs(inputs, reset=True)
            self.row_shape_ = list(inputs.shape[1:])
        targets = self._prepare_targets(y, inputs)
        checkpoint = self._open_checkpoint(inputs, targets, loader_digest)
        seed = checkpoint.load_stage("seed", lambda: draw_seed(self._create_generator()))
        with checkpoint.guard_run(), seed_global_generators(seed), torch.no_grad():
            fit = self._prepare_fit(inputs, targets, loader_batch_size, seed, checkpoint)
            posterior, self.calibration_ = self._fit_posterior(fit)
        self._posterior, self.history_ = posterior.move_to(torch.device("cpu")), fit.report.pop("history")
        self._residual: SupportResidual | None = None
        is_linear = self.network is None and not self._get_hidden_sizes()
        if isinstance(inputs, Tensor) and self._encoding and fit.validation_rows and not is_linear:
            self._residual = SupportResidual.from_features(inputs, self._encoding.standardize, self._predict_outputs)
        self.report_, self.converged_ = fit.report, not fit.report["problems"]
        if not self.converged_:
            warnings.warn("; ".join(self.report_["problems"]), ConvergenceWarning, stacklevel=2)
        return self

    def __getstate__(self) -> dict[str, Any]:
        if isinstance(network := getattr(self, "_network", None), ModuleNetwork):
            network.module.cpu()
        return super().__getstate__()

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "converged_")

    @property
    def model_(self) -> "NetworkProgram":
        check_is_fitted(self)
        return NetworkProgram(self._network, self._likelihood, *self._build_prior(), self._encode, self._posterior)

    def get_summary(self) -> dict[str, Any]:
        """Return the main facts of the fit as JSON values."""
        check_is_fitted(self)
        description = f"{self._describe_family()}, {self._network.size:,} weights"
        return {"description": description, "converged": self.converged_, **self.report_}

    def export_state(self) -> dict[str, Any]:
        state = super().export_state()
        path, sizes = self.checkpoint_path, self.hidden_sizes
        state["parameters"] |= {
            "network": None,
            "checkpoint_path": path and str(path),
            "hidden_sizes": sizes and list(sizes),
        }
        return state | {
            "architecture": asdict(self._architecture),
            "shapes": self._network.shapes,
            "fixed_state": self._network.get_fixed_state() if isinstance(self._network, ModuleNetwork) else {},
            "encoding": self._encoding and vars(self._encoding),
            "residual": self._residual and vars(self._residual),
            "likelihood": vars(self._likelihood),
            "weight_posterior": vars(self._posterior),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], user_objects: Mapping[str, Any]) -> Self:
        model = super().from_state(state, user_objects)
        model.hidden_sizes = None if model.hidden_sizes is None else tuple(model.hidden_sizes)
        model._architecture = Architecture(**state["architecture"])
        model.network = user_objects.get("network") if model._architecture.kind == "module" else None
        model._network = model._architecture.build_network(model.network, model.pretrained)
        if (shapes := list(map(list, model._network.shapes))) != state["shapes"]:
            raise InputError(f"network's trainable parameters must have the shapes {state['shapes']}, got {shapes}")
        if isinstance(model._network, ModuleNetwork):
            model._network.module.load_state_dict(state["fixed_state"], strict=False)
        model._encoding = state["encoding"] and FeatureEncoding(**state["encoding"])
        model._residual = state["residual"] and SupportResidual(**state["residual"])
        model._likelihood = model._restore_likelihood(state["likelihood"])
        model._posterior = WeightPosterior(**state["weight_posterior"])
        return model

    @abstractmethod
    def _fit_posterior(self, fit: NetworkFit) -> tuple[WeightPosterior, Calibration]: ...

    @abstractmethod
    def _describe_family(self) -> str: ...

    @abstractmethod
    def _prepare_targets(self, y: Any, inputs: Sized) -> Tensor:
        """Set `_likelihood`, and return the targets in its units."""

    @abstractmethod
    def _restore_likelihood(self, fields: dict[str, Any]) -> Likelihood: ...

    @abstractmethod
    def _get_output_sizes(self) -> tuple[int, ...]:
        """Return the output count of a default network, and then the other valid ones."""

    @property
    def _learns_noise(self) -> bool:
        return False

    @property
    def _has_stated_prior(self) -> bool:
        return False

    def _build_prior(self) -> tuple[Tensor, Tensor]:
        return self._network.build_prior()

    def _get_hidden_sizes(self) -> Sequence[int]:
        return self._DEFAULT_HIDDEN_SIZES if self.hidden_sizes is None else self.hidden_sizes

    def _check_parameters(self) -> None:
        if not isinstance(self.network, nn.Module | None):
            raise InputError(f"network must be a torch.nn.Module, got {type(self.network).__name__}")
        if not isinstance(self._get_hidden_sizes(), Sequence):
            raise InputError(f"hidden_sizes must be a tuple such as (64, 64), got {self.hidden_sizes!r}")
        for size in self._get_hidden_sizes():
            check_count(size, "each of hidden_sizes")
        for name, value in self.get_params().items():
            if value is not None and name.startswith(("num_", "max_", "batch_")):
                check_count(value, name)
            elif value is not None and name in ("learning_rate", "noise_std", "prior_std", "kl_weight"):
                check_positive(value, name)
        if not 0 <= (self.validation_fraction or 0) < 1:
            raise InputError(f"validation_fraction must be at least 0 and below 1, got {self.validation_fraction!r}")

    def _convert_inputs(self, X: Any, *, reset: bool = False) -> Tensor:
        inputs = convert_array(X) if getattr(X, "ndim", 0) > 2 else self._validate_features(X, reset=reset)
        if not reset and list(shape := inputs.shape[1:]) != self.row_shape_:
            raise InputError(
                f"X has rows of shape {tuple(shape)}, but the model was fitted on {tuple(self.row_shape_)}"
            )
        return inputs

    def _open_checkpoint(self, inputs: Tensor | LoaderInputs, targets: Tensor, loader_digest: str) -> Checkpoint:
        """The parameters and a digest of the data identify the run."""
        if not self.checkpoint_path:
            return Checkpoint()
        settings: dict[str, Any] = {
            name: x
            for name, x in self.get_params().items()
            if isinstance(x, str | int | float | None) and name not in ("checkpoint_path", "device", "show_progress")
        }
        # A module that is built again has other initial values, which a resumed run does not use.
        parameters = list(self.network.parameters()) if self.network else []
        data = [inputs, targets, *(x.detach() for x in parameters if not x.requires_grad)]
        settings |= {
            "estimator": type(self).__name__,
            "hidden_sizes": list(self._get_hidden_sizes()),
            "network_shapes": [list(x.shape) for x in parameters],
            "data_digest": loader_digest + "".join(compute_digest(x) for x in data if isinstance(x, Tensor)),
        }
        return Checkpoint(self.checkpoint_path, settings)

    def _encode(self, inputs: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        if self._architecture.takes_indices:
            return inputs.long()
        return (self._encoding(inputs) if self._encoding else inputs).to(dtype)

    def _get_chunk_size(self) -> int:
        return min(1024, max(16, 2**18 // math.prod(self.row_shape_)))

    def _build_rows(self, inputs: Tensor | LoaderInputs, targets: Tensor) -> Rows:
        """Inputs are encoded once and kept on the device, unless they are too many."""
        device, encode = self._get_device(), partial(self._encode, dtype=torch.float32)
        indices, targets = torch.arange(len(inputs), device=device), targets.to(device)
        size = self._encoding.size if self._encoding else math.prod(self.row_shape_)
        if isinstance(inputs, Tensor) and len(inputs) * size <= _MAX_NUM_ENCODED_VALUES:
            return Rows(encode(inputs).to(device), targets, indices, self._get_chunk_size())
        return Rows(inputs, targets, indices, self._get_chunk_size(), encode)

    def _select_architecture(self, inputs: Tensor | LoaderInputs, targets: Tensor) -> Architecture:
        sizes, hidden_sizes, shape = self._get_output_sizes(), self._get_hidden_sizes(), self.row_shape_
        if self.network is not None:
            first_rows = torch.arange(min(2, len(inputs)))
            example = next(Rows(inputs, targets, first_rows, encode=self._encoding).iterate_chunks())[0]
            return Architecture.from_module(self.network, example, sizes, self._learns_noise)
        if len(shape) == 1:
            # Without a hidden layer, the model is linear regression with one noise level.
            is_constant = self._learns_noise and not hidden_sizes
            num_inputs = self._encoding.size if self._encoding else shape[0]
            return Architecture("mlp", [num_inputs, *hidden_sizes, sizes[0] - is_constant], is_constant)
        if len(shape) == 3 and shape[0] <= min(shape[1:]):
            return Architecture("cnn", [shape[0], sizes[0]])
        raise InputError(
            f"rows of shape {tuple(shape)} need a network: the default one takes vectors or (channel, height, width)"
        )

    def _prepare_fit(
        self, inputs: Tensor | LoaderInputs, targets: Tensor, batch_size: int | None, seed: int, checkpoint: Checkpoint
    ) -> NetworkFit:
        is_table, hidden_sizes = len(self.row_shape_) == 1, self._get_hidden_sizes()
        self._encoding: FeatureEncoding | None = None
        is_unscaled = self.pretrained or self._has_stated_prior or has_embedding(self.network)
        if isinstance(inputs, Tensor) and is_table and not is_unscaled:
            self._encoding = FeatureEncoding.from_features(inputs, has_bins=self.network is None and bool(hidden_sizes))
        self._architecture = self._select_architecture(inputs, targets)
        self._network = self._architecture.build_network(self.network, self.pretrained, seed)
        rows = self._build_rows(inputs, targets)
        num_held_out, max_steps = self._count_validation_rows(len(rows)), self.max_steps
        if num_held_out and len(rows) < _MIN_NUM_ROWS:
            num_held_out, max_steps = 0, _NUM_MINIMAL_STEPS
        settings = TrainingSettings(
            max_steps or (_MAX_STEPS if num_held_out else _NUM_UNVALIDATED_STEPS),
            self.batch_size or _select_batch_size(len(rows), batch_size),
            self.learning_rate or (2e-4 if self.pretrained else 1e-2 if self._architecture.kind == "mlp" else 2e-3),
            seed,
            show_progress=self.show_progress,
        )
        order = _order_for_validation(targets, torch.Generator().manual_seed(seed))
        training, validation = rows.select_rows(order[num_held_out:]), rows.select_rows(order[:num_held_out])
        return NetworkFit(self._network, self._likelihood, rows, training, validation or None, settings, checkpoint)

    def _count_validation_rows(self, num_rows: int) -> int:
        if self.validation_fraction is not None:
            return min(math.ceil(self.validation_fraction * num_rows), max(1, num_rows - 1))
        if self._has_stated_prior and not self._learns_noise:
            return 0
        minimum = min(_MIN_NUM_VALIDATION_ROWS, math.ceil(num_rows / 3))
        return min(_MAX_NUM_VALIDATION_ROWS, max(minimum, round(_VALIDATION_FRACTION * num_rows)))

    def _predict_outputs(self, features: Tensor) -> Tensor:
        chunks = features.split(self._get_chunk_size())
        return self._likelihood.select_latent(torch.cat([x.mean(0) for _, x, _ in self._iterate_outputs(chunks)]))

    def _split_inputs(self, X: Any) -> Iterable[Tensor]:
        """Return the validated rows to predict, in chunks. A loader is read once, as the chunks are consumed."""
        check_is_fitted(self)
        if isinstance(X, DataLoader | Dataset):
            return map(self._convert_inputs, stream_loader(X, self._get_chunk_size()))
        return self._convert_inputs(X).split(self._get_chunk_size())

    def _iterate_outputs(self, chunks: Iterable[Tensor]) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield each chunk's row indices, outputs (sample, row, output) and residual deviations, on the CPU."""
        device, start = self._get_device(), 0
        posterior = self._posterior.move_to(device)
        with seed_global_generators(0), torch.no_grad():
            for chunk in chunks:
                inputs, indices = self._encode(chunk.to(device)), torch.arange(start, start + len(chunk))
                outputs = posterior.compute_outputs(self._network, inputs[None]).cpu()
                if not (is_finite := outputs.isfinite().all((0, 2))).all():
                    raise NonFiniteError(f"the network's output is not finite at row {int(indices[~is_finite][0])}")
                stds = torch.zeros_like(outputs[0, :, 0])
                if self._residual:
                    stds = self._residual.compute_stds(inputs[:, : self.row_shape_[0]].cpu())
                start += len(chunk)
                yield indices, outputs, stds


def _select_batch_size(num_rows: int, loader_batch_size: int | None) -> int:
    """A loader's default size of 1 is too small for batch normalization."""
    return max(8, loader_batch_size) if loader_batch_size else min(512, max(64, 32 * (math.isqrt(num_rows) // 22)))


def _order_for_validation(targets: Tensor, generator: torch.Generator) -> Tensor:
    """Return a permutation in which each prefix has the classes in proportion, and a class's only row comes last."""
    order = torch.randperm(len(targets), generator=generator)
    if targets.is_floating_point():
        return order
    order = order[targets[order].argsort(stable=True)]
    fractions = torch.cat([torch.arange(1, count + 1) / (count + 0.5) for count in targets.bincount().tolist()])
    return order[fractions.argsort(stable=True)]
