"""Every estimator has the same interface."""

import json
import random
from functools import partial

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import pai_torch
from pai_torch import models
from pai_torch.core.errors import InputError
from pai_torch.models.base import Estimator

ESTIMATORS = [
    models.BayesianLinearRegression(),
    models.BayesianLinearRegression(method="laplace"),
    models.BayesianLogisticRegression(),
    models.GPRegressor(),
    models.GPClassifier(),
    models.PyroRegressor(method="laplace", num_samples=50),
    *(
        getattr(models, family + task)(hidden_sizes=(16,), max_steps=60, learning_rate=0.05)
        for family in ("BayesianNeuralNetwork", "MCDropout", "DeepEnsemble")
        for task in ("Regressor", "Classifier")
    ),
]
pytestmark = pytest.mark.filterwarnings("ignore:the validation loss was still falling")
for_estimators = partial(pytest.mark.parametrize, "prototype", ids=repr)
REGRESSORS = list(filter(is_regressor, ESTIMATORS))


def fit(prototype, X, y):
    return clone(prototype).set_params(random_state=0).fit(X, y)


def generate_data(prototype, num_rows=40):
    generator = np.random.default_rng(0)
    X = generator.normal(size=(num_rows, 2))
    y = X @ [2, -1] + 0.3 * generator.normal(size=num_rows)
    return X, np.where(y > 0, "yes", "no") if is_classifier(prototype) else y


def get_moments(model, X):
    distribution = model.predict_distribution(X)
    return np.stack([distribution.mean, distribution.epistemic_variance, distribution.aleatoric_variance])


def test_every_public_estimator_is_covered():
    classes = {getattr(models, name) for name in models.__all__}
    assert {cls for cls in classes if issubclass(cls, Estimator)} == set(map(type, ESTIMATORS))


@pytest.mark.filterwarnings("ignore")
@for_estimators(ESTIMATORS)
def test_scikit_learn_checks(prototype):
    results = check_estimator(prototype, on_fail=None)
    assert {result["check_name"]: result["exception"] for result in results if result["status"] == "failed"} == {}


@for_estimators(ESTIMATORS)
def test_pipeline_and_cross_validation(prototype):
    assert cross_val_score(make_pipeline(StandardScaler(), prototype), *generate_data(prototype, 60), cv=2).mean() > 0.8


@for_estimators(ESTIMATORS)
def test_distribution_is_consistent_and_less_certain_far_from_the_data(prototype):
    X, y = generate_data(prototype)
    model = fit(prototype, X, y)
    distribution = model.predict_distribution(X)
    assert distribution.log_prob(y).shape == (40,)
    assert distribution.sample(3, seed=0).shape == (3, 40)
    torch.testing.assert_close(distribution.variance, distribution.epistemic_variance + distribution.aleatoric_variance)
    np.testing.assert_allclose((model.predict_proba if is_classifier(model) else model.predict)(X), distribution.mean)
    assert model.predict_distribution([[15, 30]]).epistemic_variance.min() > 2 * distribution.epistemic_variance.mean()
    assert callable(model.model_)
    assert json.loads(json.dumps(model.get_summary()))["description"]


@for_estimators(ESTIMATORS)
def test_arrays_tensors_and_frames_agree_and_columns_match_by_name(prototype):
    X, y = generate_data(prototype)
    expected, tensor, frame = (
        get_moments(fit(prototype, X, y), X),
        torch.tensor(X, requires_grad=True),
        pd.DataFrame(X, columns=["a", "b"]),
    )
    np.testing.assert_allclose(get_moments(fit(prototype, tensor, y), tensor), expected, atol=1e-6)
    np.testing.assert_allclose(get_moments(fit(prototype, frame, pd.Series(y)), frame[["b", "a"]]), expected, atol=1e-6)


@for_estimators(ESTIMATORS)
def test_seed_repeats_a_result_and_no_global_state_changes(prototype):
    def get_global_state():
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        return generators, torch.get_default_dtype(), torch.get_num_threads(), list(pyro.get_param_store())

    (X, y), before = generate_data(prototype), get_global_state()
    first = fit(prototype, X, y)
    expected = get_moments(first, X)
    np.testing.assert_array_equal(get_moments(fit(prototype, X, y), X), expected)
    fit(prototype, -X, y)
    X += 1
    np.testing.assert_allclose(get_moments(first, X - 1), expected, atol=1e-9)
    assert get_global_state() == before


@for_estimators(ESTIMATORS)
def test_saved_model_predicts_the_same_and_can_be_refitted(prototype, tmp_path):
    X, y = generate_data(prototype)
    frame = pd.DataFrame(X, columns=["a", "b"])
    model = fit(prototype, frame, y)
    pai_torch.save_model(model, tmp_path / "model.safetensors")
    loaded = pai_torch.load_model(tmp_path / "model.safetensors")
    assert (loaded.get_params(), loaded.get_summary()) == (model.get_params(), model.get_summary())
    assert {x for x in vars(loaded) if x.endswith("_")} == {x for x in vars(model) if x.endswith("_")} - {"posterior_"}
    np.testing.assert_allclose(get_moments(loaded, frame), get_moments(model, frame), atol=1e-12)
    np.testing.assert_allclose(get_moments(loaded.fit(frame, y), frame), get_moments(model, frame), atol=1e-9)


@for_estimators(ESTIMATORS)
def test_missing_value_is_named(prototype):
    X, y = generate_data(prototype)
    with pytest.raises(InputError, match=r"y contains NaN.* at row 3"):
        fit(prototype, X, np.where(np.arange(40) == 3, np.nan, np.arange(40) % 2))
    X[7, 1] = np.nan
    with pytest.raises(InputError, match="X contains NaN at row 7, column 'b'"):
        fit(prototype, pd.DataFrame(X, columns=["a", "b"]), y)


@pytest.mark.parametrize("target_scale", [1e-6, 1e6])
@for_estimators(REGRESSORS)
def test_units_do_not_matter(prototype, target_scale):
    X, y = generate_data(prototype)
    times = 1.7e9 + 86_400 * X
    actual = fit(prototype, times, target_scale * y).predict(times, return_std=True)
    np.testing.assert_allclose(np.array(actual) / target_scale, fit(prototype, X, y).predict(X, True), atol=0.01)


@pytest.mark.parametrize("case", ["constant column", "constant target", "one row"])
@for_estimators(REGRESSORS)
def test_degenerate_data_give_a_finite_fit(prototype, case):
    X, y = generate_data(prototype, 1 if case == "one row" else 20)
    X, y = np.column_stack([X, np.full(len(X), 0.1)]), np.full_like(y, 0.3) if case == "constant target" else y
    mean, std = fit(prototype, X, y).predict(X, return_std=True)
    assert np.isfinite(std).all()
    assert (np.abs(mean - y) <= 4 * std + 1e-9).all()


@for_estimators(REGRESSORS)
def test_function_samples_have_the_epistemic_variance(prototype):
    model, X = fit(prototype, *generate_data(prototype)), np.array([[0, 0], [3, 1], [3, 1]])
    samples, distribution = model.sample_function_values(X, 4000), model.predict_distribution(X)
    np.testing.assert_allclose(samples.var(0), distribution.epistemic_variance, rtol=0.15)
    np.testing.assert_allclose(
        samples.mean(0), distribution.mean, atol=0.1 * distribution.epistemic_variance.max() ** 0.5
    )
    np.testing.assert_allclose(samples[:, 1], samples[:, 2], atol=1e-3)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@for_estimators(ESTIMATORS)
def test_cuda_agrees_with_the_cpu(prototype):
    X, y = generate_data(prototype)
    cpu, cuda = (get_moments(fit(clone(prototype).set_params(device=device), X, y), X) for device in ("cpu", "cuda"))
    # The devices draw different random numbers, so models that sample differ as they do between seeds.
    tolerance = 0.15 if hasattr(prototype, "num_samples") else 0.01
    assert np.abs(cuda - cpu).mean() < tolerance
