"""Random models, and the dense joint Gaussian as their oracle."""

from types import SimpleNamespace

import numpy as np
import pytest
import scipy.linalg


def _sample_covariance(random, *shape, rank=None):
    root = random.normal(size=(*shape, rank or shape[-1] + 2)) / 2
    return root @ root.mT


@pytest.fixture(scope="session")
def sample_problem():
    """Return a function that returns a model's arguments, observations with gaps, and controls."""

    def sample(seed, num_steps, state_size, size, *, is_varying=False, has_controls=False, noise_rank=None):
        random, time = np.random.default_rng(seed), (num_steps,) * is_varying
        arguments = {
            "transition_matrix": 0.95 * np.linalg.qr(random.normal(size=(*time, state_size, state_size))).Q,
            "transition_covariance": _sample_covariance(random, *time, state_size, rank=noise_rank),
            "observation_matrix": random.normal(size=(*time, size, state_size)),
            "observation_covariance": _sample_covariance(random, *time, size),
            "initial_mean": random.normal(size=state_size),
            "initial_covariance": _sample_covariance(random, state_size),
            "control_matrix": random.normal(size=(*time, state_size, 2)) if has_controls else None,
        }
        y = 2 * random.normal(size=(num_steps, size))
        y[random.random(y.shape) < 0.25] = np.nan
        return arguments, y, random.normal(size=(num_steps, 2)) if has_controls else None

    return sample


@pytest.fixture(scope="session")
def condition_densely():
    """Return a function that conditions all states at once. Flat priors take generalized least squares."""

    def condition(arguments, y, controls=None):
        num_steps, size = len(y), len(arguments["initial_mean"])
        steps = {
            name: np.broadcast_to(x, (num_steps, *x.shape[-2:]))
            for name, x in arguments.items()
            if x is not None and not name.startswith("initial")
        }
        is_diffuse = np.isinf(arguments["initial_covariance"].diagonal())
        initial_covariance = np.where(is_diffuse | is_diffuse[:, None], 0, arguments["initial_covariance"])
        differences = np.eye(num_steps * size)
        differences[size:, :-size] -= scipy.linalg.block_diag(*steps["transition_matrix"])[:-size, :-size]
        mixing = np.linalg.inv(differences)
        inputs = np.zeros((num_steps, size)) if controls is None else np.matvec(steps["control_matrix"], controls)
        mean = mixing @ np.concatenate([arguments["initial_mean"], *inputs[:-1]])
        covariance = (
            mixing @ scipy.linalg.block_diag(initial_covariance, *steps["transition_covariance"][:-1]) @ mixing.T
        )
        is_observed = ~np.isnan(y.ravel())
        design = scipy.linalg.block_diag(*steps["observation_matrix"])[is_observed]
        noise = scipy.linalg.block_diag(*steps["observation_covariance"])[is_observed][:, is_observed]
        precision, residual = (
            np.linalg.inv(design @ covariance @ design.T + noise),
            y.ravel()[is_observed] - design @ mean,
        )
        flat = mixing[:, :size][:, is_diffuse]
        information = flat.T @ design.T @ precision @ design @ flat
        shift = flat @ np.linalg.solve(information, flat.T @ design.T @ precision @ residual)
        residual, gain = residual - design @ shift, covariance @ design.T @ precision
        spread = flat - gain @ design @ flat
        joint = covariance - gain @ design @ covariance + spread @ np.linalg.solve(information, spread.T)
        log_determinant = np.linalg.slogdet(information)[1] - np.linalg.slogdet(precision)[1]
        constant = (len(residual) - is_diffuse.sum()) * np.log(2 * np.pi)
        return SimpleNamespace(
            means=(mean + shift + gain @ residual).reshape(num_steps, size),
            covariances=np.einsum("titj->tij", joint.reshape(num_steps, size, num_steps, size)),
            joint_covariance=joint,
            log_likelihood=-(residual @ precision @ residual + log_determinant + constant) / 2,
        )

    return condition


@pytest.fixture(scope="session")
def nile():
    from statsmodels.datasets import nile

    return nile.load_pandas().data["volume"].to_numpy()
