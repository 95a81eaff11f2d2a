"""The options whose device paths the default estimators of the contract test do not reach."""

from functools import partial

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from pai_torch import load_model, models, save_model
from pai_torch.core.seeding import seed_global_generators

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"),
    pytest.mark.filterwarnings("ignore::pai_torch.core.errors.ConvergenceWarning"),
]

X = np.random.default_rng(0).normal(size=(90, 2))
Y = X @ [2, -1] + 0.3 * np.random.default_rng(1).normal(size=90)
LABELS = np.digitize(Y, [-1, 1])
SmallBNN = partial(models.BayesianNeuralNetworkRegressor, hidden_sizes=(8,), max_steps=200, num_samples=8)


def compute_numpy_mean(features):
    return np.asarray(features) @ [2.0, -1.0]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, 8, batch_first=True), nn.Linear(8, 1)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


@pytest.mark.parametrize(
    "options",
    [
        {"method": "sparse", "num_inducing_points": 20},
        {"heteroscedastic": True, "nonstationary": True},
        {"noise_std": np.linspace(0.2, 0.4, 90)},
        {"mean_function": compute_numpy_mean},
        {"mean_function": gpytorch.means.LinearMean(2)},
        {"kernel": ScaleKernel(RBFKernel(active_dims=[0], lengthscale_prior=gpytorch.priors.GammaPrior(3.0, 1.0)))},
    ],
    ids=lambda options: next(iter(options)),
)
def test_cuda_gp_agrees_with_the_cpu(options):
    cpu, cuda = (models.GPRegressor(**options, random_state=0, device=x).fit(X, Y) for x in ("cpu", "cuda"))
    np.testing.assert_allclose(cuda.predict(X, return_std=True), cpu.predict(X, return_std=True), atol=0.05)
    np.testing.assert_allclose(cuda.sample_function_values(X[:5], 500).mean(0), cuda.predict(X[:5]), atol=0.1)


@pytest.mark.parametrize(
    "build_model",
    [
        models.GPClassifier,
        partial(models.BayesianLogisticRegression, method="laplace"),
        partial(models.BayesianLogisticRegression, method="hmc"),
    ],
    ids=["gp", "laplace", "hmc"],
)
def test_cuda_classifier_of_three_classes_agrees_with_the_cpu(build_model):
    cpu, cuda = (build_model(random_state=0, device=device).fit(X, LABELS) for device in ("cpu", "cuda"))
    np.testing.assert_allclose(cuda.predict_proba(X), cpu.predict_proba(X), atol=0.05)


@pytest.mark.parametrize("method", ["svi", "laplace", "hmc", "sgld", "sghmc"])
def test_cuda_network_fits_a_table_and_its_file_predicts_the_same_on_the_cpu(method, tmp_path):
    model = SmallBNN(method=method, random_state=0, device="cuda").fit(torch.tensor(X).cuda(), torch.tensor(Y).cuda())
    assert model.score(X, Y) > 0.9
    save_model(model, tmp_path / "model.safetensors")
    loaded = load_model(tmp_path / "model.safetensors").set_params(device="cpu")
    np.testing.assert_allclose(loaded.predict(X, return_std=True), model.predict(X, return_std=True), atol=1e-3)


@pytest.mark.parametrize(
    "build_model",
    [
        partial(models.DeepEnsembleRegressor, num_members=2),
        partial(models.MCDropoutRegressor, dropout_rate=0.05, num_samples=8),
        partial(models.BayesianNeuralNetworkRegressor, kl_weight=0.01, num_samples=8),
        partial(models.BayesianNeuralNetworkRegressor, method="laplace", num_samples=8),
    ],
    ids=["ensemble", "dropout", "svi", "laplace"],
)
def test_cuda_recurrent_network_trains_from_a_loader(build_model):
    with seed_global_generators(0):
        model = build_model(network=Recurrent(), max_steps=200, learning_rate=0.02, random_state=0, device="cuda")
    loader = DataLoader(TensorDataset(torch.tensor(X[..., None]), torch.tensor(Y)), 32)
    assert model.fit(loader).score(loader, Y) > 0.8
