"""The interface that all estimators share, on top of scikit-learn's."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sized
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d, validate_data
from torch import Tensor

from pai_torch.core.class_predictive import ClassPredictive
from pai_torch.core.devices import create_generator, get_float64_device, resolve_device
from pai_torch.core.errors import InputError
from pai_torch.core.predictive import PredictiveDistribution
from pai_torch.core.validation import check_count, check_seed

type RandomState = int | np.random.RandomState | None

# Squares and their sums must not overflow.
_MAX_MAGNITUDE = 1e140
_MAX_NUM_CLASSES = 200
_NUM_CLASSIFIER_CHUNK_VALUES = 2**14
_SCIKIT_LEARN_ATTRIBUTES = "n_features_in_", "feature_names_in_", "classes_"


class Estimator(BaseEstimator, ABC):  # type: ignore[misc]
    """Fitted attributes are on the CPU, so a model that was fitted on a GPU pickles and loads anywhere."""

    # The fitted attributes that a saved file holds. Their names are part of the file format.
    _SAVED_ATTRIBUTES: ClassVar[tuple[str, ...]] = ()

    device: str | torch.device
    random_state: RandomState

    @abstractmethod
    def get_summary(self) -> dict[str, Any]:
        """Return the main facts of the fit as JSON values, with a one-line "description"."""

    def export_state(self) -> dict[str, Any]:
        """Return what `write_model_file` stores."""
        check_is_fitted(self)
        parameters = self.get_params(deep=False)
        if isinstance(self.random_state, np.random.RandomState):
            parameters["random_state"] = None
        names = _SCIKIT_LEARN_ATTRIBUTES + self._SAVED_ATTRIBUTES
        return {"parameters": parameters, "fitted": {name: vars(self)[name] for name in names if name in vars(self)}}

    @classmethod
    def from_state(cls, state: dict[str, Any], user_objects: Mapping[str, Any]) -> Self:
        """Invert `export_state`. `user_objects` are the keyword arguments of `load_model`."""
        estimator = cls(**state["parameters"])
        estimator.device = "cpu" if estimator.device == "cpu" else "auto"
        for name in state["fitted"].keys() & (_SCIKIT_LEARN_ATTRIBUTES + cls._SAVED_ATTRIBUTES):
            setattr(estimator, name, state["fitted"][name])
        return estimator

    def __getstate__(self) -> dict[str, Any]:
        # A posterior holds the training rows and the recorded program, and predictions do not need it.
        return {name: value for name, value in super().__getstate__().items() if name != "posterior_"}

    def _get_device(self) -> torch.device:
        return get_float64_device(resolve_device(self.device))

    def _create_generator(self, seed: int | None = None) -> torch.Generator:
        """Return a CPU generator from `seed`, or else from `random_state`."""
        if seed is None and isinstance(self.random_state, np.random.RandomState):
            seed = int(self.random_state.randint(2**31))
        elif seed is None:
            seed = self.random_state  # type: ignore[assignment]
        check_seed(seed)
        return create_generator(seed, torch.device("cpu"))

    def _validate_features(self, X: Any, *, reset: bool = False) -> Tensor:
        """Return float64 (row, feature) values on the CPU. They may share memory with `X`."""
        if not reset:
            check_is_fitted(self)
            names = list(getattr(self, "feature_names_in_", ()))
            if names and sorted(map(str, getattr(X, "columns", ()))) == sorted(names):
                X = X[names]
        array = validate_data(self, _detach(X), reset=reset, dtype=np.float64, ensure_all_finite=False)
        return _convert_finite(array, "X", getattr(self, "feature_names_in_", None))

    def _validate_targets(self, y: Any, features: Sized) -> NDArray[Any]:
        if y is None:
            raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None")
        targets: NDArray[Any] = column_or_1d(_detach(y), warn=True)
        check_consistent_length(features, targets)
        return targets


class Regressor(RegressorMixin, Estimator):  # type: ignore[misc]
    """An estimator of one real target. `X` is an array, a tensor or a data frame, of shape (row, feature)."""

    @abstractmethod
    def predict_distribution(self, X: Any) -> PredictiveDistribution:
        """Return the distribution of a new observation at each row of `X`, in the units of y."""

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Return the predictive mean and, with `return_std`, the standard deviation of a new observation."""
        if not return_std:
            return self._predict_mean(X).numpy()
        distribution = self.predict_distribution(X)
        return distribution.mean.numpy(), distribution.std.numpy()

    def sample_function_values(self, X: Any, num_samples: int = 20, *, seed: int | None = None) -> Tensor:
        """Return (num_samples, num_rows) values of functions from the posterior, without observation noise."""
        check_count(num_samples, "num_samples")
        return self._sample_function_values(X, num_samples, self._create_generator(seed))

    @abstractmethod
    def _sample_function_values(self, X: Any, num_samples: int, generator: torch.Generator) -> Tensor: ...

    def _predict_mean(self, X: Any) -> Tensor:
        return self.predict_distribution(X).mean

    def _validate_training_data(self, X: Any, y: Any, *, reset: bool = True) -> tuple[Tensor, Tensor]:
        features = self._validate_features(X, reset=reset)
        return features, self._convert_targets(y, features)

    def _convert_targets(self, y: Any, features: Sized) -> Tensor:
        return _convert_finite(self._validate_targets(y, features).astype(np.float64), "y")


class Classifier(ClassifierMixin, Estimator):  # type: ignore[misc]
    """An estimator of one label, of any type. `X` is an array, a tensor or a data frame, of shape (row, feature)."""

    classes_: NDArray[Any]

    @abstractmethod
    def predict_distribution(self, X: Any) -> ClassPredictive:
        """Return the class probabilities at each row of `X`, with their epistemic uncertainty."""

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """Return the posterior mean of the probabilities (row, class), in the order of `classes_`."""
        return self.predict_distribution(X).mean.numpy()

    def predict(self, X: Any) -> NDArray[Any]:
        """Return the most probable label of each row."""
        indices: NDArray[np.intp] = self.predict_proba(X).argmax(1)
        return self.classes_[indices]

    def _predict_in_chunks(self, features: Tensor, predict: Callable[[Tensor], ClassPredictive]) -> ClassPredictive:
        """Bound the memory of `predict`, which holds (sample, row, class) probabilities."""
        chunks = torch.arange(len(features)).split(max(64, _NUM_CLASSIFIER_CHUNK_VALUES // len(self.classes_)))
        return ClassPredictive.from_parts([(rows, predict(features[rows])) for rows in chunks])

    def _validate_training_data(self, X: Any, y: Any) -> tuple[Tensor, Tensor]:
        """Set `classes_`, and return the features and the index of each row's class."""
        features = self._validate_features(X, reset=True)
        return features, self._convert_targets(y, features)

    def _convert_targets(self, y: Any, features: Sized) -> Tensor:
        labels = self._validate_targets(y, features)
        if (is_missing := ~np.isfinite(labels) if labels.dtype.kind == "f" else pd.isna(labels)).any():
            raise InputError(f"y contains NaN, infinity or None at row {is_missing.argmax()}")
        check_classification_targets(labels)
        classes, indices = np.unique(labels, return_inverse=True)
        if not 2 <= len(classes) <= _MAX_NUM_CLASSES:
            raise InputError(f"y must have 2 to {_MAX_NUM_CLASSES} classes, but has {len(classes)} class labels")
        self.classes_ = classes
        return torch.from_numpy(indices)


def _detach(values: Any) -> Any:
    if not isinstance(values, Tensor):
        return values
    values = values.detach().cpu()
    return (values.double() if values.is_floating_point() else values).numpy()


def _convert_finite(array: NDArray[np.float64], name: str, column_names: Any = None) -> Tensor:
    is_shareable = array.flags.writeable and min(array.strides) >= 0
    values = torch.from_numpy(array if is_shareable else array.copy())
    if not -_MAX_MAGNITUDE < array.min() <= array.max() < _MAX_MAGNITUDE:
        row, *columns = position = np.argwhere(~(np.abs(array) < _MAX_MAGNITUDE))[0].tolist()
        value = array[*position]
        cause = "NaN" if np.isnan(value) else "infinity" if np.isinf(value) else f"{value:g}, which is too large,"
        column = "".join(f", column {x if column_names is None else repr(column_names[x])}" for x in columns)
        raise InputError(f"{name} contains {cause} at row {row}{column}")
    return values
