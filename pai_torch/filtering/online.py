"""One Kalman step at a time, in square-root form. It uses NumPy, whose calls cost a fraction of torch's."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.linalg.blas import dtrsv
from scipy.linalg.lapack import dgeqrf

from pai_torch.core.errors import InputError, NonFiniteError
from pai_torch.filtering.arguments import convert_covariance, convert_matrix
from pai_torch.filtering.factors import compute_lower_root
from pai_torch.filtering.model import LinearGaussianStateSpaceModel, split_diffuse_part

type Array = NDArray[np.float64]

_MIN_RELATIVE_LOADING = 1e-10


class FilterState(NamedTuple):
    """The state is `mean` + ε `root` + δ `diffuse_root`, where ε is standard normal and δ has a flat prior.

    `log_likelihood` is that of all observations so far, and `step` counts the predictions.
    """

    mean: Array
    root: Array
    diffuse_root: Array
    log_likelihood: float
    step: int

    @property
    def covariance(self) -> Array:
        """The variance of a state that the observations do not yet determine is infinite."""
        norms = np.linalg.norm(self.diffuse_root, axis=0)
        return self.root.T @ self.root + np.diag(np.where(norms > _MIN_RELATIVE_LOADING * norms.max(), np.inf, 0))


class OnlineKalmanFilter:
    """Maps a state to the next one. `initial_state` is that of the first observation, so `update` comes first.

    A matrix that is passed to a step replaces the model's for that step.
    """

    def __init__(self, model: LinearGaussianStateSpaceModel) -> None:
        if model.batch_shape:
            raise InputError(f"model must describe one series, but has the batch shape {model.batch_shape}")
        self._matrices = {name: _prepare_matrices(name, x) for name, x in model.get_matrices().items()}
        self._state_size, self._observation_size = model.state_size, model.observation_size
        self._upper_mask = np.triu(np.ones((model.state_size, model.state_size)))
        covariance, is_diffuse = (x.detach().cpu() for x in split_diffuse_part(model.initial_covariance))
        diffuse_root = np.eye(model.state_size)[is_diffuse.numpy()]
        mean = model.initial_mean.numpy(force=True).copy()
        self.initial_state = FilterState(mean, compute_lower_root(covariance).numpy().T, diffuse_root, 0.0, 0)

    def predict(
        self,
        state: FilterState,
        control: ArrayLike | None = None,
        *,
        transition_matrix: ArrayLike | None = None,
        transition_covariance: ArrayLike | None = None,
    ) -> FilterState:
        """Advance by one step, which `control` drives if the model has a control matrix."""
        mean, root, diffuse_root, log_likelihood, step = state
        size = self._state_size
        transition = self._get_matrix("transition_matrix", step, transition_matrix, size, size)
        noise_root = self._get_matrix("transition_covariance", step, transition_covariance, size, size)
        mean = mean.dot(transition)
        if (control is None) == ("control_matrix" in self._matrices):
            raise InputError("control and the model's control_matrix must be given together")
        if control is not None:
            matrix = self._get_matrix("control_matrix", step, None, size, None)
            mean += _convert_vector(control, "control", len(matrix)).dot(matrix)
            if not math.isfinite(mean.sum()):
                raise InputError("control contains NaN or infinity")
        # The next update makes the root square again. Without one, it must not grow.
        if len(root) > size:
            root = dgeqrf(root)[0][:size] * self._upper_mask
        root = np.concatenate((root.dot(transition), noise_root))
        diffuse_root = diffuse_root.dot(transition) if len(diffuse_root) else diffuse_root
        return FilterState(mean, root, diffuse_root, log_likelihood, step + 1)

    def update(
        self,
        state: FilterState,
        observation: ArrayLike,
        *,
        observation_matrix: ArrayLike | None = None,
        observation_covariance: ArrayLike | None = None,
    ) -> FilterState:
        """Condition on the entries of `observation` that are not NaN."""
        mean, root, diffuse_root, log_likelihood, step = state
        design = self._get_matrix("observation_matrix", step, observation_matrix, None, self._state_size)
        size = design.shape[1]
        noise_root = self._get_matrix("observation_covariance", step, observation_covariance, size, size)
        if len(noise_root) != size:
            raise InputError(f"observation_matrix has {size} rows, so it needs an observation_covariance of that size")
        residual = _convert_vector(observation, "observation", size) - mean.dot(design)
        if not math.isfinite(sum(residual.tolist())):
            if np.isinf(residual).any():
                raise InputError("observation contains infinity; NaN marks a missing value")
            is_observed = residual == residual
            residual, design, noise_root = residual[is_observed], design[:, is_observed], noise_root[:, is_observed]
            size = len(residual)
        # A root of the joint covariance of the observation and the state.
        joint = np.zeros((len(root) + len(noise_root), size + len(mean)), order="F")
        joint[: len(root), :size], joint[: len(root), size:] = root.dot(design), root
        joint[len(root) :, :size] = noise_root
        if len(diffuse_root):
            mean, residual, joint, diffuse_root, log_scale = _resolve_diffuse(
                mean, residual, joint, diffuse_root, design
            )
            size, log_likelihood = len(residual), log_likelihood - log_scale
        factor = dgeqrf(joint, overwrite_a=1)[0]
        if size:
            whitened = dtrsv(factor[:size, :size], residual, 1, 0, 0, 1)
            squares = float(whitened.dot(whitened))
            if not math.isfinite(squares):
                raise NonFiniteError("the observation has no variance; make observation_covariance positive definite")
            log_scale = sum(map(math.log, map(abs, factor.diagonal()[:size].tolist())))
            log_likelihood -= log_scale + (squares + size * math.log(2 * math.pi)) / 2
            mean = mean + whitened.dot(factor[:size, size:])
        root = factor[size : size + len(mean), size:] * self._upper_mask
        return FilterState(mean, root, diffuse_root, log_likelihood, step)

    def _get_matrix(
        self, name: str, step: int, override: ArrayLike | None, num_rows: int | None, num_columns: int | None
    ) -> Array:
        if override is not None:
            is_covariance = name.endswith("covariance")
            matrix = (
                convert_covariance(override, name, num_rows)
                if is_covariance
                else convert_matrix(override, name, num_rows, num_columns)
            )
            if matrix.ndim > 2:
                raise InputError(f"{name} must be one matrix, got shape {tuple(matrix.shape)}")
            return _prepare_matrices(name, matrix)[0]
        matrices = self._matrices[name]
        if step >= len(matrices) > 1:
            raise InputError(f"the model's {name} has {len(matrices)} time steps, and none for step {step}")
        return matrices[step % len(matrices)]


def _prepare_matrices(name: str, matrices: Any) -> list[Array]:
    """Return the transposed matrix of each step, or the transposed root for a covariance."""
    matrices = matrices.detach().cpu().reshape(-1, *matrices.shape[-2:])
    return list((compute_lower_root(matrices) if name.endswith("covariance") else matrices).mT.contiguous().numpy())


def _convert_vector(values: ArrayLike, name: str, size: int) -> Array:
    try:
        return np.asarray(values, np.float64).reshape(size)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be {size} numbers, got {values!r}") from None


def _resolve_diffuse(
    mean: Array, residual: Array, joint: Array, diffuse_root: Array, design: Array
) -> tuple[Array, Array, Array, Array, float]:
    """Spend each observed entry that depends on δ on solving for one direction of δ, and drop that entry."""
    size, log_scale = len(residual), 0.0
    loadings = np.hstack([diffuse_root @ design, diffuse_root])
    tolerances = _MIN_RELATIVE_LOADING * np.linalg.norm(diffuse_root, axis=0) @ np.abs(design)
    shift, is_kept = np.concatenate([-residual, mean]), np.ones(joint.shape[1], bool)
    for index in range(size):
        if (norm := np.linalg.norm(loadings[:, index])) > tolerances[index]:
            rotated = np.linalg.qr(loadings[:, index, None], mode="complete").Q.T @ loadings
            gain, loadings = rotated[0] / rotated[0, index], rotated[1:]
            # What cancels to rounding error must not pass for a further unknown direction.
            loadings *= np.linalg.norm(loadings, axis=0) > _MIN_RELATIVE_LOADING * np.abs(rotated[0])
            shift, joint = shift - shift[index] * gain, joint - np.outer(joint[:, index], gain)
            is_kept[index], log_scale = False, log_scale + math.log(norm)
    return shift[size:], -shift[:size][is_kept[:size]], joint[:, is_kept], loadings[:, size:], log_scale
