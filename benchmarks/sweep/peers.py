"""The peers' versions of the functions in `jobs`. Each has its defaults, where they define the same task."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.sweep.jobs import read_table


def prepare_linear_fit(size, class_name):
    from sklearn import linear_model

    return partial(getattr(linear_model, class_name)().fit, *read_table())


def build_gp(num_features, *, is_classification=False):
    from sklearn.gaussian_process import GaussianProcessClassifier, GaussianProcessRegressor, kernels

    kernel = kernels.ConstantKernel() * kernels.Matern(np.ones(num_features), nu=2.5)
    if is_classification:
        return GaussianProcessClassifier(kernel)
    return GaussianProcessRegressor(kernel + kernels.WhiteKernel(0.1), normalize_y=True)


def prepare_gp_fit(size, **options):
    X, y = read_table()
    return partial(build_gp(X.shape[1], **options).fit, X, y)


def prepare_prediction(size):
    X, y = read_table("training.csv")
    return partial(build_gp(X.shape[1]).fit(X, y).predict, read_table()[0], return_std=True)


def prepare_ensemble_fit(size):
    """Five point estimates, with no noise model."""
    from sklearn.ensemble import BaggingRegressor
    from sklearn.neural_network import MLPRegressor

    member = MLPRegressor(hidden_layer_sizes=(64, 64), early_stopping=True, max_iter=2000)
    return partial(BaggingRegressor(member, 5, bootstrap=False, random_state=0).fit, *read_table())


def prepare_inference(size):
    import jax
    import numpyro
    import numpyro.distributions as dist

    numpyro.set_host_device_count(4)

    def program(x, y):
        intercept, slope = (numpyro.sample(name, dist.Normal(0.0, 10.0)) for name in ("intercept", "slope"))
        scale, tail = numpyro.sample("scale", dist.HalfNormal(2.0)), numpyro.sample("tail", dist.Gamma(2.0, 0.1))
        numpyro.sample("y", dist.StudentT(2 + tail, intercept + slope * x, scale), obs=y)

    def sample():
        mcmc = numpyro.infer.MCMC(
            numpyro.infer.NUTS(program), num_warmup=500, num_samples=500, num_chains=4, progress_bar=False
        )
        mcmc.run(jax.random.key(0), *data)
        return jax.block_until_ready(mcmc.get_samples())

    data = list(map(np.array, json.loads(Path("data.json").read_text()).values()))
    return sample


def prepare_series_fit(size, has_season):
    from statsmodels.tsa.statespace.structural import UnobservedComponents

    y = read_table("series.csv")[1]
    options = {"level": "lltrend", "seasonal": 7} if has_season else {"level": "llevel"}
    return lambda: UnobservedComponents(y, use_exact_diffuse=True, **options).fit(disp=False).smoothed_state


def prepare_nonlinear_filter(size, is_unscented):
    from filterpy import kalman

    def propagate(x, _=None):
        return np.array([x[0] + 0.05 * x[1], 0.97 * x[1] - 0.1 * np.sin(x[0])])

    def observe(x):
        return np.sin(x[:1])

    def run_filter():
        if is_unscented:
            model = kalman.UnscentedKalmanFilter(2, 1, 1, observe, propagate, kalman.MerweScaledSigmaPoints(2, 1, 2, 0))
            arguments = ()
        else:
            # FilterPy needs Jacobians that are written by hand.
            model, arguments = kalman.ExtendedKalmanFilter(2, 1), (lambda x: np.array([[np.cos(x[0]), 0]]), observe)
            model.predict_x = lambda *_: setattr(model, "x", propagate(model.x))
        model.x, model.P, model.Q, model.R = (
            np.array([1.0, 0]),
            0.1 * np.eye(2),
            np.diag([1e-6, 0.0025]),
            np.eye(1) / 100,
        )
        results = []
        for reading in readings:
            if not is_unscented:
                model.F = np.array([[1, 0.05], [-0.1 * np.cos(model.x[0]), 0.97]])
            model.predict()
            model.update(reading, *arguments)
            results.append((model.x.copy(), model.P.copy(), model.log_likelihood))
        return results

    readings = np.load("readings.npy")[:, None]
    return run_filter


def prepare_suggestion(size):
    import optuna

    def suggest():
        study = optuna.create_study(sampler=optuna.samplers.GPSampler(seed=0))
        for params in frame.to_dict("records"):
            study.add_trial(optuna.trial.create_trial(value=params.pop("value"), params=params, distributions=space))
        return study.ask(space)

    frame = pd.read_csv("trials.csv").dropna()
    space = {name: optuna.distributions.FloatDistribution(-5, 5) for name in frame.columns[:-1]}
    return suggest


def prepare_dqn(size):
    """One update of 64 transitions in two steps, as ours makes."""
    from stable_baselines3 import DQN

    return lambda: DQN("MlpPolicy", "Acrobot-v1", train_freq=2, batch_size=64, learning_starts=200, seed=0).learn(size)
