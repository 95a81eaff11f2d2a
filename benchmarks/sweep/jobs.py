"""Each feature through the library. A function imports and reads what it needs, and returns the call to time."""

import json
import runpy
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

PROGRAM_PATH = Path(__file__).parents[2] / "models" / "robust_regression.py"


def read_table(path="table.csv"):
    frame = pd.read_csv(path)
    return frame.iloc[:, :-1].to_numpy(), frame.iloc[:, -1].to_numpy()


def prepare_restoration(size, **options):
    from pai_torch.diffusion import load_prior, restore_image

    return partial(restore_image, "image.png", prior=load_prior(), num_samples=0, seed=0, **options)


def prepare_prior_training(size):
    from pai_torch.diffusion.training import TrainingSettings, train_prior

    settings = TrainingSettings(num_steps=10, num_base_channels=16)
    return lambda: train_prior("images", tempfile.mkdtemp(dir="."), settings)


def prepare_evaluation(size):
    from pai_torch.diffusion.evaluation import EvaluationSettings, evaluate_restoration

    settings = EvaluationSettings(num_steps=2, num_samples=2)
    return lambda: evaluate_restoration("images", tempfile.mkdtemp(dir="."), settings)


def prepare_fit(size, class_name):
    from pai_torch import models

    return partial(getattr(models, class_name)(random_state=0).fit, *read_table())


def prepare_prediction(size):
    from pai_torch.models import GPRegressor

    model, X = GPRegressor(random_state=0).fit(*read_table("training.csv")), read_table()[0]
    return lambda: model.predict_distribution(X).compute_interval(0.9)


def prepare_inference(size):
    import torch

    from pai_torch.inference import infer_posterior

    data = tuple(map(torch.tensor, json.loads(Path("data.json").read_text()).values()))
    return partial(infer_posterior, runpy.run_path(str(PROGRAM_PATH))["program"], data, seed=0)


def prepare_series_fit(size, has_season):
    from pai_torch import filtering

    y, structure = read_table("series.csv")[1], filtering.build_local_level()
    if has_season:
        structure = filtering.build_local_linear_trend() + filtering.build_seasonal(7)
    return lambda: filtering.run_kalman_smoother(filtering.fit_state_space_model(structure, y).model, y).smoothed_means


def prepare_series_analysis(size):
    from pai_torch.filtering.series import analyze_series

    return partial(analyze_series, read_table("series.csv")[1], periods=[7])


def prepare_nonlinear_filter(size, function_name):
    import torch

    from pai_torch import filtering

    def propagate(x):
        return torch.stack([x[0] + 0.05 * x[1], 0.97 * x[1] - 0.1 * x[0].sin()])

    model = filtering.NonlinearStateSpaceModel(
        propagate, np.diag([1e-6, 0.0025]), lambda x: x[:1].sin(), 0.01, [1, 0], 0.1 * np.eye(2)
    )
    return partial(getattr(filtering, function_name), model, np.load("readings.npy"))


def prepare_suggestion(size):
    from pai_torch.bayesopt import BayesianOptimizer, FloatParameter

    def suggest():
        optimizer = BayesianOptimizer({name: FloatParameter(-5, 5) for name in frame.columns[:-1]}, seed=0)
        optimizer.add_trials(frame)
        return optimizer.ask()

    frame = pd.read_csv("trials.csv")
    return suggest


def prepare_agent(size, class_name, environment_name, **options):
    from pai_torch import rl

    environment = rl.make_environment(environment_name)
    build_agent = partial(getattr(rl, class_name), environment.observation_space, environment.action_space, seed=0)
    return lambda: rl.train_agent(build_agent(**options), environment, size)


def prepare_bandit(size):
    from pai_torch.rl import BernoulliBandit

    def play():
        bandit = BernoulliBandit(num_arms=10, seed=0)
        for uniform in np.random.default_rng(0).random(size):
            arm = bandit.select_action()
            bandit.update(arm, int(uniform < arm / 10))

    return play
