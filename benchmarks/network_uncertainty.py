"""Networks on scikit-learn's digits, with the classes 8 and 9 held out, and a figure of their uncertainty.

Target: each family has a lower NLL than a plain network, which has the ensemble's layers and is stopped early on the
same fraction of validation rows.
"""

import argparse
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.ndimage
import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split
from torch import nn

from pai_torch import models
from pai_torch.core.class_predictive import ClassPredictive
from pai_torch.core.errors import ConvergenceWarning
from pai_torch.core.scores import compute_scores
from pai_torch.plotting.files import write_figure
from pai_torch.plotting.networks import plot_families, plot_reliability, plot_shift

_FAMILIES = {
    "Bayes by backprop": ("BayesianNeuralNetwork", {}),
    "MCMC": ("BayesianNeuralNetwork", {"method": "hmc"}),
    "MC dropout": ("MCDropout", {}),
    "Ensemble": ("DeepEnsemble", {}),
}
_ANGLES = range(0, 91, 15)


def build_family(name, task, seed):
    prefix, options = _FAMILIES[name]
    return getattr(models, prefix + task)(**options, random_state=seed)


def fit_plain_network(X, y, seed):
    """Return the function that predicts with the weights of the epoch with the least validation loss."""
    torch.manual_seed(seed)
    X, held_X, y, held_y = train_test_split(
        torch.tensor(X / 16).float(), torch.tensor(y), test_size=0.15, random_state=seed
    )
    network = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8))
    optimizer, epochs = torch.optim.Adam(network.parameters(), 3e-3), []
    for _ in range(100):
        for rows in torch.randperm(len(y)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(X[rows]), y[rows]).backward()
            optimizer.step()
        state = {name: x.clone() for name, x in network.state_dict().items()}
        epochs.append((nn.functional.cross_entropy(network(held_X), held_y).item(), state))
    network.requires_grad_(False).load_state_dict(min(epochs, key=lambda epoch: epoch[0])[1])
    return lambda X: ClassPredictive.from_samples(
        np.arange(8), network(torch.tensor(X / 16).float())[None].double().softmax(-1)
    )


def draw_figure(predictors, X, y):
    figure = Figure(figsize=(13, 7), layout="constrained")
    top, bottom = figure.subfigures(2)
    random = np.random.default_rng(0)
    x = random.uniform(1, 3, (100, 1)) * random.choice([-1, 1], (100, 1))
    targets = np.sin(2 * x[:, 0]) + random.normal(0, 0.2 + 0.04 * x[:, 0])
    plot_families(
        top.subplots(1, 4), {name: build_family(name, "Regressor", 0).fit(x, targets) for name in _FAMILIES}, x, targets
    )
    rotate = partial(scipy.ndimage.rotate, X.reshape(-1, 8, 8), axes=(1, 2), reshape=False, order=1)
    series = {name: [predict(rotate(x).reshape(-1, 64)) for x in _ANGLES] for name, predict in predictors.items()}
    panels = bottom.subplots(1, 2)
    plot_reliability(panels[0], {name: x[1] for name, x in series.items()}, y)
    panels[0].set_title(f"Digits rotated by {_ANGLES[1]}°")
    plot_shift(panels[1], _ANGLES, series)
    panels[1].set_xlabel("Rotation of the digits (degrees)")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--num-splits", type=int, default=5)
    parser.add_argument("--figure", type=Path, default=Path("outputs/networks.png"))
    arguments, (X, y), records = parser.parse_args(), load_digits(return_X_y=True), []
    warnings.simplefilter("ignore", ConvergenceWarning)
    for seed in range(arguments.num_splits):
        train_X, test_X, train_y, test_y = train_test_split(X[y < 8], y[y < 8], test_size=0.3, random_state=seed)
        predictors = {
            name: build_family(name, "Classifier", seed).fit(train_X, train_y).predict_distribution
            for name in _FAMILIES
        }
        predictors["Plain network"] = fit_plain_network(train_X, train_y, seed)
        for name, predict in predictors.items():
            known, unknown = predict(test_X), predict(X[y >= 8])
            auroc = roc_auc_score([0] * len(known) + [1] * len(unknown), torch.cat([known.entropy, unknown.entropy]))
            records.append({"family": name, **compute_scores(known, test_y), "auroc": auroc})
    print(pd.DataFrame(records).groupby("family").agg(["mean", "sem"]).round(4).to_string(), flush=True)
    write_figure(draw_figure(predictors, test_X, test_y), arguments.figure)


if __name__ == "__main__":
    main()
