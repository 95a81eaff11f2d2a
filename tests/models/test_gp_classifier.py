import gpytorch
import numpy as np
import pytest
import scipy.special
import scipy.stats
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel

from pai_torch.core.scores import compute_calibration_error, compute_nll
from pai_torch.models import GPClassifier
from pai_torch.models.gp.expectation_propagation import compute_kernel_sensitivity, propagate_expectations


def test_posterior_matches_orthant_probabilities():
    """With a probit likelihood, p(y) is the probability that N(0, K + I) has the signs of y."""
    x, signs = np.array([[-1.0], [-0.2], [0.3], [0.6], [0.1]]), np.array([-1, -1, 1, 1, 1])
    kernel = ScaleKernel(RBFKernel()).double()
    kernel.outputscale, kernel.base_kernel.lengthscale = 4.0, 1.0
    covariance = (4 * np.exp(-((x - x.T) ** 2) / 2) + np.eye(5)) * np.outer(signs, signs)
    evidence, joint = (
        scipy.stats.multivariate_normal(cov=covariance[:size, :size], seed=0).cdf(np.zeros(size)) for size in (4, 5)
    )
    model = GPClassifier(kernel, fit_hyperparameters=False).fit(x[:4], signs[:4])
    assert model.log_marginal_likelihood_ == pytest.approx(np.log(evidence), abs=0.01)
    assert model.predict_proba(x[4:])[0, 1] == pytest.approx(joint / evidence, abs=0.003)
    with torch.no_grad():
        expected = gpytorch.likelihoods.BernoulliLikelihood()(model.model_(torch.from_numpy(x))).mean
    np.testing.assert_allclose(model.predict_proba(x)[:, 1], expected, atol=1e-6)


def test_evidence_gradient_matches_finite_differences(generator):
    x = torch.randn(20, generator=generator, dtype=torch.float64)

    def propagate(length_scale):
        covariance = 3 * (-(x - x[:, None]).abs() / length_scale).exp()
        features = torch.linalg.cholesky(covariance).T
        return covariance, features, propagate_expectations(features, 0 * x, x.sin().sign(), None, 1e-10)

    (lower, _, low), (_, features, result), (upper, _, high) = map(propagate, (0.999, 1.0, 1.001))
    change = (compute_kernel_sensitivity(features, result) * (upper - lower)).sum()
    assert float(change) == pytest.approx(low.log_evidence - high.log_evidence, rel=1e-4)


@pytest.mark.parametrize("num_classes", [2, 3])
def test_probabilities_approach_the_true_ones(num_classes):
    random = np.random.default_rng(0)
    X = random.uniform(-2, 2, (3600, 2))
    logits = 2 * np.column_stack([np.sin(2 * X[:, 0]), X[:, 1], -X[:, 1]])[:, :num_classes]
    indices = (logits + random.gumbel(size=logits.shape)).argmax(1)
    y = np.array(["ant", "bee", "cat"])[indices]
    model = GPClassifier(num_inducing_points=64, random_state=0).fit(X[3000:], y[3000:])
    distribution = model.predict_distribution(X[:3000])
    best_nll = -scipy.special.log_softmax(logits, 1)[np.arange(3000), indices[:3000]].mean()
    assert compute_nll(distribution, y[:3000]) < best_nll + 0.04
    assert compute_calibration_error(distribution, y[:3000]) < 0.04
    assert model.predict_distribution([[40, 40]]).mutual_information > 3 * distribution.mutual_information.mean()


def test_separable_classes_keep_finite_probabilities():
    x = np.linspace(-1, 1, 40)[:, None]
    model = GPClassifier().fit(x, x[:, 0] > 0)
    assert np.array_equal(model.predict(x), x[:, 0] > 0)
    assert 0 < model.predict_proba(x).min() < 0.01
