import shutil
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pytest
import scipy.stats
import torch
import torchvision
from pyro.infer import TraceMeanField_ELBO
from sklearn.datasets import load_digits, make_blobs, make_friedman1
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    TensorDataset,
)

from pai_torch import load_model, save_model
from pai_torch.core.errors import ConvergenceWarning, InputError, NonFiniteError
from pai_torch.core.scores import compute_coverage, compute_nll
from pai_torch.core.seeding import seed_global_generators
from pai_torch.inference import infer_posterior
from pai_torch.models import (
    BayesianLinearRegression,
    BayesianLogisticRegression,
    BayesianNeuralNetworkClassifier,
    BayesianNeuralNetworkRegressor,
    DeepEnsembleClassifier,
    DeepEnsembleRegressor,
    MCDropoutClassifier,
    MCDropoutRegressor,
)
from pai_torch.models.networks import bayesian
from pai_torch.nn.checkpoints import Checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::pai_torch.core.errors.ConvergenceWarning")

REGRESSORS = {"svi": BayesianNeuralNetworkRegressor, "dropout": MCDropoutRegressor, "ensemble": DeepEnsembleRegressor}
CLASSIFIERS = {
    "svi": partial(BayesianNeuralNetworkClassifier, kl_weight=0.01, num_samples=4),
    "laplace": partial(BayesianNeuralNetworkClassifier, method="laplace", num_samples=4),
    "sghmc": partial(BayesianNeuralNetworkClassifier, method="sghmc", num_chains=1, num_samples=8),
    "dropout": partial(MCDropoutClassifier, dropout_rate=0.1, num_samples=4),
    "ensemble": partial(DeepEnsembleClassifier, num_members=2),
}
GAP_AND_BEYOND = np.array([[0.0], [-4.5], [4.5]])


def get_noise_std(x):
    return np.where(x < 0, 0.1, 0.4)


def generate_gap_data(num_rows, seed=0):
    random = np.random.default_rng(seed)
    x = random.uniform(1, 3, num_rows) * random.choice([-1, 1], num_rows)
    return x[:, None], np.sin(2 * x) + get_noise_std(x) * random.normal(size=num_rows)


@cache
def fit_gap_model(family, num_rows):
    return REGRESSORS[family](random_state=0).fit(*generate_gap_data(num_rows))


def generate_linear_data():
    random = np.random.default_rng(0)
    X = random.normal(size=(64, 2)) * [1, 3]
    return X, X @ [1, -0.5] + 0.3 + 0.5 * random.normal(size=64)


def build_module(factory):
    with seed_global_generators(0):
        return factory()


def load_digit_images(num_rows):
    digits = load_digits(n_class=3)
    return torch.tensor(digits.images[:num_rows, None] / 16).float(), torch.tensor(digits.target[:num_rows])


@pytest.mark.parametrize(
    ("method", "batch_size"), [("svi", 16), ("svi", 64), ("laplace", 64), ("hmc", 64), ("sgld", 64), ("sghmc", 64)]
)
def test_no_hidden_layer_is_bayesian_linear_regression(method, batch_size):
    (X, y), rows = generate_linear_data(), np.array([[0.0, 0], [3, 0], [0, 9]])
    scales = {"prior_std": 0.2, "noise_std": 0.5}
    exact = BayesianLinearRegression(**scales, fit_intercept=False).fit(np.column_stack([X, np.ones(64)]), y)
    expected = exact.predict_distribution(np.column_stack([rows, np.ones(3)]))
    options = {"num_samples": 1600, "num_chains": 32, "batch_size": batch_size, "max_steps": 1500, "random_state": 0}
    model = BayesianNeuralNetworkRegressor(method=method, hidden_sizes=(), **scales, **options).fit(X, y)
    actual = model.predict_distribution(rows)
    assert model.converged_
    assert ((actual.mean - expected.mean).abs() < 0.15 * expected.epistemic_variance.sqrt()).all()
    np.testing.assert_allclose(actual.epistemic_variance, expected.epistemic_variance, rtol=0.15)
    np.testing.assert_allclose(actual.aleatoric_variance, 0.25)


def test_minibatch_langevin_matches_the_closed_form():
    random = np.random.default_rng(0)
    X = random.normal(size=(600, 1))
    y, scales = 2 * X[:, 0] + random.normal(size=600), {"prior_std": 1.0, "noise_std": 1.0}
    options = {"method": "sghmc", "num_samples": 800, "num_chains": 32, "max_steps": 600, "random_state": 0}
    actual = BayesianNeuralNetworkRegressor(hidden_sizes=(), **scales, **options).fit(X, y).predict_distribution([[3]])
    expected = BayesianLinearRegression(**scales).fit(X, y).predict_distribution([[3]])
    assert float(actual.mean) == pytest.approx(float(expected.mean), abs=0.03)
    assert float(actual.epistemic_variance) == pytest.approx(float(expected.epistemic_variance), rel=0.25)


@pytest.mark.filterwarnings("ignore:A column-vector y")
@pytest.mark.parametrize(("method", "shape"), [("svi", (3,)), ("svi", (3, 1)), ("laplace", (3, 1))])
def test_one_weight_has_its_closed_form(method, shape):
    network = build_module(lambda: nn.Linear(1, 1, bias=False))
    options = {"learning_rate": 0.03, "max_steps": 1500, "num_samples": 2000, "random_state": 0}
    model = BayesianNeuralNetworkRegressor(network=network, method=method, prior_std=1, noise_std=1, **options)
    distribution = model.fit([[1], [2], [3]], np.reshape([2, 4, 6], shape)).predict_distribution([[1]])
    assert float(distribution.mean) == pytest.approx(28 / 15, abs=0.05)
    assert float(distribution.epistemic_variance) == pytest.approx(1 / 15, rel=0.2)


def test_program_has_the_same_posterior_under_general_inference_and_the_guide_maximizes_its_elbo():
    X, y = map(torch.tensor, generate_linear_data())
    model = BayesianNeuralNetworkRegressor(hidden_sizes=(), prior_std=0.2, noise_std=0.5, random_state=0).fit(X, y)
    program, design = model.model_, torch.column_stack([X, torch.ones(64)])
    covariance = (design.T @ design / 0.25 + 25 * torch.eye(3)).inverse()
    samples = infer_posterior(replace(program, batch_size=16), (X, y), method="hmc", seed=0).samples["weights"]
    torch.testing.assert_close(samples.mean((0, 1)), covariance @ design.T @ y / 0.25, atol=0.01, rtol=0)
    torch.testing.assert_close(samples.std((0, 1)), covariance.diagonal().sqrt(), atol=0, rtol=0.1)
    evidence = scipy.stats.multivariate_normal(cov=0.04 * design @ design.T + 0.25 * torch.eye(64)).logpdf(y)
    with seed_global_generators(0), pyro.get_param_store().scope():
        assert -TraceMeanField_ELBO(300).loss(program, program.guide, X, y) == pytest.approx(evidence, abs=0.4)


def test_laplace_classifier_with_no_hidden_layer_is_logistic_regression():
    X, y = generate_linear_data()
    X, labels = X / 3, y > 0
    expected = BayesianLogisticRegression(prior_std=1.0, fit_intercept=False, method="laplace").fit(X, labels)
    network = build_module(lambda: nn.Linear(2, 1, bias=False))
    options = {
        "validation_fraction": 0,
        "learning_rate": 0.05,
        "max_steps": 500,
        "num_samples": 4000,
        "random_state": 0,
    }
    model = BayesianNeuralNetworkClassifier(network=network, method="laplace", prior_std=1.0, **options).fit(X, labels)
    actual, expected = model.predict_distribution(3 * X), expected.predict_distribution(3 * X)
    np.testing.assert_allclose(actual.mean, expected.mean, atol=0.01)
    np.testing.assert_allclose(actual.mutual_information, expected.mutual_information, atol=0.01)


@pytest.mark.parametrize("family", REGRESSORS)
def test_noise_profile_is_recovered_and_intervals_cover(family):
    model, (X, y) = fit_gap_model(family, 1500), generate_gap_data(4000, seed=1)
    distribution = model.predict_distribution(X)
    ratios = distribution.aleatoric_variance.sqrt().numpy() / get_noise_std(X[:, 0])
    assert [np.median(ratios[rows]) for rows in (X[:, 0] < 0, X[:, 0] > 0)] == pytest.approx([1, 1], abs=0.2)
    assert compute_coverage(distribution, y) == pytest.approx(0.9, abs=0.04)
    assert model.converged_


@pytest.mark.parametrize("family", REGRESSORS)
def test_epistemic_variance_grows_away_from_the_data_and_shrinks_with_more(family):
    few, many = (
        fit_gap_model(family, count).predict_distribution(generate_gap_data(500, seed=1)[0]).epistemic_variance.mean()
        for count in (40, 1500)
    )
    far = fit_gap_model(family, 1500).predict_distribution(GAP_AND_BEYOND)
    assert many < few
    assert far.epistemic_variance.min() > 50 * many
    assert ((far.mean - torch.tensor(2 * GAP_AND_BEYOND[:, 0]).sin()).abs() < 3 * far.std).all()


def test_intervals_cover_with_few_rows():
    coverages = []
    for seed in range(6):
        X, y = make_friedman1(220, 5, noise=1, random_state=seed)
        model = MCDropoutRegressor(random_state=seed).fit(X[:20], y[:20])
        coverages.append(compute_coverage(model.predict_distribution(X[20:]), y[20:]))
    assert np.mean(coverages) > 0.8


def test_uncalibrated_ensemble_is_the_mixture_of_its_members():
    (X, y), rows = generate_gap_data(50), torch.tensor(GAP_AND_BEYOND)
    model = DeepEnsembleRegressor(validation_fraction=0, max_steps=100, random_state=0).fit(X, y)
    densities = []
    for weights in model.model_.posterior.weights.double():
        trace = pyro.poutine.trace(pyro.condition(model.model_, {"weights": weights})).get_trace(rows, torch.zeros(3))
        densities.append(trace.nodes["y"]["fn"].log_prob(torch.zeros(3)).exp())
    distribution = model.predict_distribution(rows)
    torch.testing.assert_close(distribution.log_prob(0.0), torch.stack(densities).mean(0).log())
    assert distribution.epistemic_variance[1:].min() > 3 * model.predict_distribution(X).epistemic_variance.mean()


def test_classifier_is_uncertain_far_from_the_data_and_calibrated_on_noise():
    X, y = make_blobs(300, centers=[[0, 0], [4, 0], [0, 4]], random_state=0)
    model = DeepEnsembleClassifier(random_state=0).fit(X, y)
    near, far = model.predict_distribution([[5, 0]]), model.predict_distribution([[60, 0]])
    assert far.mutual_information > 0.1 > near.entropy
    random = np.random.default_rng(0)
    X, y = random.normal(size=(1300, 20)), random.integers(2, size=1300)
    assert compute_nll(model.fit(X[:300], y[:300]).predict_distribution(X[300:]), y[300:]) < np.log(2) + 0.04


@pytest.mark.parametrize("family", CLASSIFIERS)
def test_own_cnn_and_loader_work_and_a_row_does_not_depend_on_its_batch(family, tmp_path, monkeypatch):
    def build_cnn():
        block = torchvision.ops.Conv2dNormActivation(1, 4, stride=2)
        return nn.Sequential(block, nn.Flatten(), nn.Dropout(), nn.Linear(64, 3))

    monkeypatch.setattr(bayesian, "_MAX_NUM_STEPS", 8)
    (images, labels), network = load_digit_images(200), build_module(build_cnn)
    before = [x.clone() for x in network.state_dict().values()]
    loader = DataLoader(TensorDataset(images, labels), 16, sampler=SubsetRandomSampler(range(100)))
    model = CLASSIFIERS[family](network=network, max_steps=60, learning_rate=0.02, random_state=0).fit(loader)
    distribution = model.predict_distribution(DataLoader(TensorDataset(images[100:]), 7, shuffle=True))
    assert (distribution.mean.argmax(1) == labels[100:]).double().mean() > 0.85
    assert distribution.mutual_information.mean() > 1e-4
    np.testing.assert_allclose(model.predict_proba(images[105:106]), distribution.mean[5:6], atol=2e-3)
    assert all(map(torch.equal, before, network.state_dict().values()))
    save_model(model, path := tmp_path / "model.safetensors")
    np.testing.assert_allclose(load_model(path, network=build_cnn()).predict_proba(images[100:]), distribution.mean)
    with pytest.raises(InputError, match=r"load_model\(path, network="):
        load_model(path)
    with pytest.raises(InputError, match="must have the shapes"):
        load_model(path, network=nn.Linear(2, 2))


@pytest.mark.parametrize("family", ["svi", "laplace", "dropout", "ensemble"])
def test_torchvision_resnet_with_frozen_layers_is_saved_whole(family, tmp_path):
    def build_resnet():
        network = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1], num_classes=3)
        network.requires_grad_(False).fc.requires_grad_()
        return network

    images, labels = load_digit_images(12)
    images = images.expand(-1, 3, -1, -1)
    model = CLASSIFIERS[family](network=build_module(build_resnet), max_steps=2, random_state=0).fit(images, labels)
    save_model(model, path := tmp_path / "model.safetensors")
    np.testing.assert_allclose(
        load_model(path, network=build_resnet()).predict_proba(images), model.predict_proba(images)
    )
    assert model.predict_distribution(images).mutual_information.max() > 0


def test_rows_outside_a_sampler_are_never_read_and_any_loader_equals_its_arrays():
    class Stream(IterableDataset):
        def __iter__(self):
            return zip(X[:30], y[:30], strict=True)

    X, y = map(torch.tensor, generate_gap_data(40))
    y[30:] = torch.nan
    model = DeepEnsembleRegressor(max_steps=20, batch_size=8, random_state=0)
    expected = model.fit(X[:30], y[:30]).predict(X)
    for loader in (DataLoader(TensorDataset(X, y), 8, sampler=SubsetRandomSampler(range(30))), DataLoader(Stream(), 4)):
        np.testing.assert_array_equal(model.fit(loader).predict(X), expected)


def test_loader_is_read_once_for_a_prediction_and_its_rows_are_validated():
    class CountingDataset(TensorDataset):
        num_reads = 0

        def __getitem__(self, index):
            self.num_reads += 1
            return super().__getitem__(index)

    images, labels = load_digit_images(100)
    model = DeepEnsembleClassifier(num_members=1, max_steps=2, random_state=0).fit(images, labels)
    dataset = CountingDataset(images)
    np.testing.assert_array_equal(model.predict_proba(DataLoader(dataset, 7)), model.predict_proba(images))
    assert dataset.num_reads == 100
    with pytest.raises(InputError, match=r"rows of shape \(1, 4, 8\), but the model was fitted on \(1, 8, 8\)"):
        model.predict(TensorDataset(images[:, :, :4]))
    with pytest.raises(InputError, match="no rows"):
        model.predict(TensorDataset(images[:0]))
    images[70] = torch.nan
    with pytest.raises(InputError, match="NaN or infinity at row 70"):
        model.predict(dataset)


def test_column_named_batch_size_is_a_feature():
    (X, y), model = generate_linear_data(), DeepEnsembleRegressor(max_steps=10, random_state=0)
    frame = pd.DataFrame(X, columns=["batch_size", "learning_rate"])
    np.testing.assert_allclose(model.fit(frame, y).predict(frame), model.fit(X, y).predict(X), atol=1e-5)


class TokenNetwork(nn.Module):
    """Embeds (row, time) tokens, runs `core` with time first, and takes the last step."""

    def __init__(self, core):
        super().__init__()
        self.embedding, self.core, self.head = nn.Embedding(5, 4), core, nn.Linear(4, 1)

    def forward(self, x):
        outputs = self.core(self.embedding(x).transpose(0, 1))
        return self.head((outputs[0] if isinstance(outputs, tuple) else outputs)[-1])


@pytest.mark.parametrize(
    ("family", "build_core"),
    [
        (partial(BayesianNeuralNetworkRegressor, method="laplace"), lambda: nn.LSTM(4, 4)),
        (partial(MCDropoutRegressor, dropout_rate=0.1), lambda: nn.TransformerEncoderLayer(4, 1, 4)),
    ],
)
def test_sequences_of_tokens(family, build_core):
    X = np.random.default_rng(0).integers(5, size=(80, 3))
    network = build_module(lambda: TokenNetwork(build_core()))
    model = family(network=network, learning_rate=0.03, max_steps=100, num_samples=8, random_state=0).fit(X, X[:, -1])
    assert model.score(X, X[:, -1]) > 0.9
    assert model.predict_distribution(X).epistemic_variance.mean() < 1
    np.testing.assert_allclose(model.predict(X[3:4]), model.predict(X)[3:4], atol=0.01)


def test_shuffled_batch_sampler_and_data_set_predict_in_order():
    X = torch.linspace(-3, 3, 20)[:, None]
    model, dataset = fit_gap_model("ensemble", 40), TensorDataset(X)
    for rows in (dataset, DataLoader(dataset, batch_sampler=BatchSampler(RandomSampler(dataset), 8, drop_last=True))):
        np.testing.assert_allclose(model.predict(rows), model.predict(X))


def test_dropout_is_on_and_normalization_statistics_are_fixed_at_prediction():
    X, y = generate_linear_data()
    network = build_module(lambda: nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1)))
    options = {"dropout_rate": 0.2, "validation_fraction": 0, "max_steps": 20, "num_samples": 8, "random_state": 0}
    model = MCDropoutRegressor(network=network, **options).fit(X, y)
    statistics, alone = model.model_.posterior.statistics.clone(), model.predict_distribution(X[:1])
    in_shifted_batch = model.predict_distribution(np.vstack([X[:1], X + 100]))
    assert alone.epistemic_variance > 1e-3
    assert model.model_.posterior.statistics.equal(statistics)
    torch.testing.assert_close(in_shifted_batch.mean[:1], alone.mean, atol=1e-5, rtol=0)
    torch.testing.assert_close(in_shifted_batch.variance[:1], alone.variance, atol=1e-5, rtol=0)


class Interrupter:
    """Raises KeyboardInterrupt after a checkpoint has stored `count` states."""

    def __init__(self, monkeypatch, count):
        self.num_calls, store_stage = 0, Checkpoint.store_stage

        def store_and_interrupt(*arguments):
            store_stage(*arguments)
            self.num_calls += 1
            if self.num_calls == count:
                raise KeyboardInterrupt

        monkeypatch.setattr(Checkpoint, "store_stage", store_and_interrupt)


@pytest.mark.parametrize(("method", "count"), [("svi", 2), ("svi", 6), ("hmc", 34)])
def test_interrupted_fit_resumes_to_the_same_result(method, count, tmp_path, monkeypatch):
    monkeypatch.setattr(bayesian, "_MAX_NUM_STEPS", 8)
    (X, y), path = generate_gap_data(100), tmp_path / "checkpoint.safetensors"
    options = {"method": method, "hidden_sizes": (4,), "max_steps": 50, "num_samples": 8, "random_state": 0}
    model, counter = BayesianNeuralNetworkRegressor(**options, checkpoint_path=path), Interrupter(monkeypatch, 0)
    expected, total = model.fit(X, y).predict(X, return_std=True), counter.num_calls
    interrupter = Interrupter(monkeypatch, count)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, y)
    with pytest.raises(InputError, match="started with other data"):
        model.fit(X, -y)
    with pytest.raises(InputError, match="started with max_steps=50, not 51"):
        BayesianNeuralNetworkRegressor(**options | {"max_steps": 51}, checkpoint_path=path).fit(X, y)
    np.testing.assert_array_equal(model.fit(X, y).predict(X, return_std=True), expected)
    assert (interrupter.num_calls, path.exists()) == (total, False)


def test_fit_resumes_with_a_module_that_is_built_again(tmp_path, monkeypatch):
    def fit():
        return DeepEnsembleRegressor(network=nn.Linear(1, 1), max_steps=30, checkpoint_path=tmp_path / "run").fit(X, y)

    (X, y), interrupter = generate_gap_data(40), Interrupter(monkeypatch, 2)
    with pytest.raises(KeyboardInterrupt):
        fit()
    assert len(fit().history_) == 3
    assert interrupter.num_calls == 4


def test_checkpoint_refuses_a_loader_with_other_images(tmp_path, monkeypatch):
    images, labels = load_digit_images(20)
    model = DeepEnsembleClassifier(num_members=1, max_steps=2, checkpoint_path=tmp_path / "run")
    Interrupter(monkeypatch, 1)
    with pytest.raises(KeyboardInterrupt):
        model.fit(TensorDataset(images, labels))
    with pytest.raises(InputError, match="started with other data"):
        model.fit(TensorDataset(1 - images, labels))


def test_checkpoint_of_an_earlier_release_resumes(tmp_path):
    path = shutil.copy(Path(__file__).parents[1] / "data" / "network_checkpoint_v1.safetensors", tmp_path)
    X = np.arange(40.0)[:, None]
    model = DeepEnsembleRegressor(hidden_sizes=(4,), max_steps=200, checkpoint_path=path).fit(X, 2 * X[:, 0])
    assert model.history_[0] == [10, pytest.approx(-0.11061642)]
    assert model.score(X, 2 * X[:, 0]) > 0.9


def test_image_classifier_of_an_earlier_release_predicts_the_same():
    model = load_model(Path(__file__).parents[1] / "data" / "models" / "image_classifier_v1.safetensors")
    images = load_digits(n_class=2).images[40:42, None] / 16
    np.testing.assert_allclose(model.predict_proba(images)[:, 0], [0.035923, 0.769839], atol=1e-4)


class Fragile(nn.Linear):
    """Its output is NaN once a weight exceeds `limit`."""

    def __init__(self, limit):
        super().__init__(1, 1)
        self.limit = limit

    def forward(self, x):
        return super().forward(x) + 0 * (self.limit - self.weight.abs()).log()


def test_non_finite_loss_is_recovered_from_or_named():
    X, y = generate_linear_data()
    network = build_module(lambda: Fragile(2))
    model = DeepEnsembleRegressor(network=network, learning_rate=30, max_steps=300, random_state=0).fit(
        X[:, :1], X[:, 0] + y / 9
    )
    assert model.get_summary()["num_recoveries"] > 0
    assert model.score(X[:, :1], X[:, 0]) > 0.9
    with pytest.raises(NonFiniteError, match="not finite after step 0, even with learning_rate"):
        model.set_params(network=Fragile(-1)).fit(X[:, :1], y)
    with pytest.raises(ValueError, match="not fitted"):
        model.predict(X[:, :1])


def test_extreme_inputs_give_finite_predictions():
    distribution = fit_gap_model("ensemble", 40).predict_distribution([[1e130], [-1e30]])
    assert distribution.std.isfinite().all()
    assert distribution.std.min() > 1e3


def test_step_limit_is_not_called_convergence():
    with pytest.warns(ConvergenceWarning, match="max_steps=20"):
        assert not DeepEnsembleRegressor(max_steps=20).fit(*generate_gap_data(100)).converged_


@pytest.mark.parametrize(
    ("model", "shape", "message"),
    [
        (DeepEnsembleRegressor(num_members=0), (2,), "num_members must be an integer of at least 1"),
        (DeepEnsembleRegressor(hidden_sizes=8), (2,), "hidden_sizes must be a tuple"),
        (DeepEnsembleRegressor(validation_fraction=1), (2,), "validation_fraction"),
        (DeepEnsembleRegressor(noise_std=-1), (2,), "noise_std must be one positive number"),
        (DeepEnsembleRegressor(network=nn.Linear(3, 1)), (2,), "network fails on inputs of shape"),
        (DeepEnsembleClassifier(network=nn.Linear(2, 5)), (2,), "must have 2 or 1 outputs, but has 5"),
        (DeepEnsembleClassifier(network=nn.Sequential(nn.Linear(2, 1), nn.Sigmoid())), (2,), "ends in a sigmoid"),
        (DeepEnsembleClassifier(network=nn.LazyLinear(2)), (2,), "lazy layers"),
        (DeepEnsembleClassifier(), (8, 8, 3), "need a network"),
        (MCDropoutRegressor(dropout_rate=1), (2,), "dropout_rate must be between 0 and 1"),
        (MCDropoutRegressor(hidden_sizes=()), (2,), "needs a hidden layer"),
        (BayesianNeuralNetworkRegressor(method="nuts"), (2,), "method must be one of"),
    ],
)
def test_invalid_argument_is_named(model, shape, message):
    with pytest.raises(InputError, match=message):
        model.fit(np.ones((20, *shape)), np.arange(20) % 2)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("family", CLASSIFIERS)
def test_cuda_fits_images_and_the_model_predicts_the_same_on_the_cpu(family):
    images, labels = load_digit_images(200)
    model = CLASSIFIERS[family](device="cuda", max_steps=200, random_state=0).fit(images[::2], labels[::2])
    probabilities = model.predict_proba(images[1::2])
    assert (probabilities.argmax(1) == labels[1::2].numpy()).mean() > 0.9
    np.testing.assert_allclose(model.set_params(device="cpu").predict_proba(images[1::2]), probabilities, atol=0.05)


@pytest.mark.parametrize("noise_std", [None, 0.2])
def test_epistemic_band_covers_the_function_among_the_rows(noise_std):
    random, grid = np.random.default_rng(1), np.linspace(-2.9, 2.9, 200)[:, None]
    X = random.uniform(-3, 3, (300, 1))
    y = np.sin(2 * X[:, 0]) + random.normal(0, 0.2, 300)
    model = DeepEnsembleRegressor(noise_std=noise_std, random_state=0).fit(X, y)
    distribution = model.predict_distribution(grid)
    stds = distribution.epistemic_variance.sqrt().numpy()
    assert np.mean(abs(distribution.mean.numpy() - np.sin(2 * grid[:, 0])) < 1.645 * stds) > 0.75
    np.testing.assert_allclose(model.sample_function_values(grid, 4000).std(0), stds, rtol=0.06)
    if noise_std is None:
        del model.calibration_["min_epistemic_ratio"]
        np.testing.assert_allclose(model.predict_distribution(grid).log_prob(y[:200]), distribution.log_prob(y[:200]))
