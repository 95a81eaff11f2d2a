import numpy as np
import pytest
import scipy.special
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression

from pai_torch.models import BayesianLogisticRegression


def generate_data(num_rows, weights=(1.0, -0.5)):
    random = np.random.default_rng(0)
    X = random.normal(size=(num_rows, len(weights)))
    return X, (X @ weights + random.logistic(size=num_rows) > 0).astype(int)


@pytest.mark.parametrize("method", ["auto", "laplace", "hmc", "svi", "sghmc"])
def test_posterior_matches_numerical_integration(method):
    X, y = generate_data(300)
    grid = np.stack(np.meshgrid(*2 * [np.linspace(-2, 2, 120)]), -1).reshape(-1, 2)
    weights = scipy.special.softmax(scipy.special.log_expit(grid @ X.T * (2 * y - 1)).sum(1) - (grid**2).sum(1) / 8)
    mean = weights @ grid
    model = BayesianLogisticRegression(2.0, fit_intercept=False, method=method, random_state=0).fit(X, y)
    np.testing.assert_allclose(model.coef_[0], mean, atol=0.025)
    np.testing.assert_allclose(model.coef_std_[0], np.sqrt(weights @ (grid - mean) ** 2), rtol=0.12)
    np.testing.assert_allclose(
        model.predict_proba(X[:9])[:, 1], weights @ scipy.special.expit(grid @ X[:9].T), atol=0.01
    )


@pytest.mark.parametrize("num_classes", [2, 3])
def test_laplace_mode_is_that_of_scikit_learn(num_classes):
    X, y = generate_data(6000)
    X, y = 3 * X + 5, y + (num_classes - 2) * (np.random.default_rng(1).uniform(size=6000) < 0.3)
    model = BayesianLogisticRegression(prior_std=0.05, method="laplace").fit(X, y)
    expected = LogisticRegression(alpha=0.05**-2, tol=1e-10, max_iter=1000).fit(X, y)
    np.testing.assert_allclose(model.coef_, expected.coef_, atol=1e-4)
    np.testing.assert_allclose(model.intercept_, expected.intercept_, atol=1e-3)


def test_default_agrees_with_hmc_on_nearly_separable_classes():
    X, y = load_iris(return_X_y=True)
    default, sampled = (BayesianLogisticRegression(method=x, random_state=0).fit(X, y) for x in ("auto", "hmc"))
    assert np.abs(default.predict_proba(X) - sampled.predict_proba(X)).max() < 0.05


@pytest.mark.parametrize("method", ["auto", "laplace", "hmc"])
def test_separable_data_with_text_labels(method):
    x = np.array([[-3.0], [-2], [-1], [1], [2], [3]])
    labels = np.where(x[:, 0] > 0, "spam", "ham")
    model = BayesianLogisticRegression(method=method, random_state=0).fit(x, labels)
    probabilities = model.predict_proba(np.vstack([x, 1e6 * x]))
    assert model.converged_
    assert np.isfinite(model.coef_).all()
    assert 0 < probabilities.min() < probabilities.max() < 1
    assert model.predict(x).tolist() == labels.tolist()


@pytest.mark.parametrize("scale", [0.3, 1.5])
def test_learned_prior_has_the_scale_of_the_weights(scale):
    weights = scale * np.random.default_rng(1).normal(size=30)
    model = BayesianLogisticRegression().fit(*generate_data(1000, weights))
    assert float(model.prior_stds_[0, 0]) == pytest.approx(np.sqrt(np.mean(weights**2)), rel=0.25)
