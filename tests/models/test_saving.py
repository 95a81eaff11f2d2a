"""Users keep saved models: never regenerate a file in tests/data/models. A new type or format adds a file."""

import json
import subprocess
import sys
from pathlib import Path

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch import kernels
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from sklearn.pipeline import make_pipeline

from pai_torch import load_model, loading, save_model
from pai_torch.core.errors import InputError
from pai_torch.io.model_files import read_model_file
from pai_torch.models import BayesianLinearRegression, GPRegressor
from pai_torch.models.kernels import BrownianKernel

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "data" / "models"
# For each file: rows to predict, and what the release that wrote it predicted.
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_bytes())
X = np.random.default_rng(0).uniform(size=(12, 2))
Y = np.sin(4 * X[:, 0]) + X[:, 1]


class CubicKernel(kernels.Kernel):
    has_lengthscale = True

    def forward(self, x1, x2, diag=False, **params):
        x1, x2 = x1 / self.lengthscale, x2 / self.lengthscale
        return (1 + ((x1 * x2).sum(-1) if diag else x1 @ x2.mT)) ** 3


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("name", EXPECTED)
def test_file_of_an_earlier_release_predicts_the_same(name):
    distribution = load_model(FIXTURE_DIRECTORY / name).predict_distribution(pd.DataFrame(EXPECTED[name]["rows"]))
    for key in ("mean", "epistemic_variance", "aleatoric_variance"):
        np.testing.assert_allclose(getattr(distribution, key), EXPECTED[name][key], rtol=1e-5)


def test_every_type_has_a_fixture():
    paths = FIXTURE_DIRECTORY.parent.glob("*/*.safetensors")
    assert {read_model_file(path)["type"] for path in paths} == loading._CLASS_NAMES.keys()


def test_fresh_process_predicts_the_same(path):
    model = GPRegressor().fit(X, Y)
    save_model(model, path)
    program = "import pai_torch, sys; print(pai_torch.load_model(sys.argv[1]).predict([[0.3, 2]])[0])"
    output = subprocess.check_output([sys.executable, "-c", program, path])
    assert float(output) == pytest.approx(model.predict([[0.3, 2]])[0])


def test_loaded_linear_model_continues_with_partial_fit(path):
    save_model(BayesianLinearRegression(prior_mean=np.ones(2), prior_std=np.inf).fit(X[:5], Y[:5]), path)
    expected = np.linalg.lstsq(np.column_stack([X, np.ones(12)]), Y)[0]
    np.testing.assert_allclose(load_model(path).partial_fit(X[5:], Y[5:]).coef_, expected[:2])


@pytest.mark.parametrize(
    "kernel",
    [
        kernels.ScaleKernel(kernels.RBFKernel(ard_num_dims=2) * kernels.PeriodicKernel(active_dims=[1])),
        kernels.MaternKernel(0.5) + kernels.LinearKernel() + kernels.ConstantKernel() + kernels.RQKernel(),
        kernels.ScaleKernel(BrownianKernel(active_dims=[0])) + kernels.PolynomialKernel(2),
        kernels.CosineKernel(active_dims=[0]) + kernels.PiecewisePolynomialKernel(1),
        kernels.SpectralMixtureKernel(2, ard_num_dims=2),
    ],
)
def test_standard_kernels_and_means_load_with_no_arguments(kernel, path):
    model = GPRegressor(kernel, gpytorch.means.LinearMean(2, bias=False), noise_std=0.1).fit(X, Y)
    save_model(model, path)
    np.testing.assert_allclose(load_model(path).predict(X + 0.1, True), model.predict(X + 0.1, True), rtol=1e-6)


@pytest.mark.parametrize(
    "user_objects",
    [
        {"kernel": kernels.ScaleKernel(CubicKernel())},
        {"kernel": kernels.RBFKernel(lengthscale_prior=gpytorch.priors.GammaPrior(3.0, 6.0))},
        {"kernel": kernels.RBFKernel(lengthscale_constraint=gpytorch.constraints.Interval(0.1, 2))},
        {"mean_function": lambda x: x[:, 1]},
    ],
)
def test_own_object_must_be_passed(user_objects, path):
    model = GPRegressor(**user_objects, noise_std=0.1).fit(X, Y)
    save_model(model, path)
    with pytest.raises(InputError, match=f"pass it as load_model\\(path, {next(iter(user_objects))}="):
        load_model(path)
    np.testing.assert_allclose(
        load_model(path, **user_objects).predict(X + 0.1, True), model.predict(X + 0.1, True), 1e-6
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("pai-torch-model", "other", "not written by"),
        ('"linear_regression"', '"os.system"', "damaged, or is from a later release"),
        ('"statistics"', '"', "damaged"),
    ],
)
def test_foreign_file_is_refused(old, new, message, path):
    source = FIXTURE_DIRECTORY / "linear_regression_v1.safetensors"
    with safe_open(source, "pt") as file:
        save_file(load_file(source), path, {key: text.replace(old, new) for key, text in file.metadata().items()})
    with pytest.raises(InputError, match=message):
        load_model(path)


def test_later_version_and_pickle_are_refused(path):
    save_file({}, path, {"format": "pai-torch-model", "format_version": "99"})
    with pytest.raises(InputError, match=r"version 99.*upgrade"):
        load_model(path)
    torch.save({"weights": torch.zeros(1)}, path)
    with pytest.raises(InputError, match="not a saved model"):
        load_model(path)


def test_failed_save_keeps_the_earlier_file(path):
    path.write_text("earlier")
    with pytest.raises(InputError, match="got Pipeline"):
        save_model(make_pipeline(GPRegressor()), path)
    assert path.read_text() == "earlier"
