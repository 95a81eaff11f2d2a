import numpy as np
import pytest
import scipy.integrate
import scipy.stats
import sklearn.metrics
import torch
from hypothesis import given
from hypothesis import strategies as st

from pai_torch.core import scores
from pai_torch.core.class_predictive import ClassPredictive
from pai_torch.core.errors import InputError
from pai_torch.core.predictive import GaussianMixturePredictive, MergedPredictive, StudentPredictive
from pai_torch.core.sampled_predictive import SampledPredictive


def build_mixture(means, epistemic, aleatoric):
    return GaussianMixturePredictive(*(torch.tensor(x, dtype=torch.float64) for x in (means, epistemic, aleatoric)))


def test_variances_add_and_the_band_is_a_multiple_of_the_root_of_their_sum():
    distribution = build_mixture([1.0, -2.0], [9.0, 0.0], [16.0, 4.0])
    expected = scipy.stats.norm([1, -2], [5, 2])
    np.testing.assert_allclose(distribution.compute_interval(0.9), expected.interval(0.9))
    np.testing.assert_allclose(distribution.log_prob([[0.5], [7.0]]), expected.logpdf([0.5, 7]))


@given(st.integers(1, 4), st.floats(0.001, 0.999), st.integers(0, 1000))
def test_mixture_matches_numerical_integration(num_components, probability, seed):
    random = np.random.default_rng(seed)
    means, variances = random.normal(0, 3, (num_components, 1)), random.uniform(0.1, 2, (2, num_components, 1))
    distribution, y = build_mixture(means, *variances), random.normal(0, 3)
    components, grid = scipy.stats.norm(means, variances.sum(0) ** 0.5), np.linspace(-40, 40, 8001)
    density, cdf = components.pdf(y + grid).mean(0), components.cdf(y + grid).mean(0)
    assert components.cdf(distribution.compute_quantile(probability)).mean() == pytest.approx(probability)
    assert float(distribution.log_prob(y)) == pytest.approx(np.log(density[4000]))
    assert float(distribution.variance) == pytest.approx(np.trapezoid((y + grid - means.mean()) ** 2 * density, grid))
    crps = sum(scipy.integrate.simpson(x**2, dx=0.01) for x in (cdf[:4001], 1 - cdf[4000:]))
    assert float(distribution.compute_crps(y)) == pytest.approx(crps)


def test_samples_follow_the_mixture_and_repeat_with_a_seed():
    distribution = build_mixture([[-3.0], [4.0]], [[0.5], [0.1]], [[0.5], [3.9]])
    samples = distribution.sample(5000, seed=0)
    assert torch.equal(samples, distribution.sample(5000, seed=0))
    test = scipy.stats.kstest(samples[:, 0], lambda x: scipy.stats.norm([[-3], [4]], [[1], [2]]).cdf(x).mean(0))
    assert test.pvalue > 0.01


@pytest.mark.parametrize("nu", [3.0, 8.5])
def test_student_distribution_has_the_given_variance(nu):
    distribution = StudentPredictive(*torch.tensor([[1.0], [1.0], [3.0]], dtype=torch.float64), nu)
    expected = scipy.stats.t(nu, 1, 2 / scipy.stats.t(nu).std())
    assert float(distribution.log_prob(4)) == pytest.approx(expected.logpdf(4))
    assert expected.cdf(distribution.compute_quantile(0.9)) == pytest.approx(0.9)
    crps = scipy.integrate.quad(lambda x: expected.cdf(4 - x) ** 2 + expected.sf(4 + x) ** 2, 0, np.inf)[0]
    assert float(distribution.compute_crps(4)) == pytest.approx(crps)
    assert scipy.stats.kstest(distribution.sample(5000, seed=0)[:, 0], expected.cdf).pvalue > 0.01


def test_merged_distribution_restores_the_row_order():
    first, second = build_mixture([2.0, 0.0], [1.0, 1.0], [8.0, 0.0]), build_mixture([1.0], [1.0], [3.0])
    merged = MergedPredictive([(torch.tensor([2, 0]), first), (torch.tensor([1]), second)])
    expected, y = scipy.stats.norm([0, 1, 2], [1, 2, 3]), [0.3, -1, 5]
    np.testing.assert_allclose(merged.log_prob(y), expected.logpdf(y))
    np.testing.assert_allclose(merged.compute_cdf(y), expected.cdf(y))
    np.testing.assert_allclose(merged.compute_quantile(0.2), expected.ppf(0.2))
    np.testing.assert_allclose(merged.sample(20_000, seed=0).std(0), [1, 2, 3], rtol=0.03)


@pytest.mark.parametrize(("method", "argument"), [("log_prob", [1, 2, 3]), ("compute_interval", 90), ("sample", 0)])
def test_invalid_argument_is_refused(method, argument):
    with pytest.raises(InputError):
        getattr(build_mixture([0.0, 0.0], [1.0, 1.0], [1.0, 1.0]), method)(argument)


@pytest.mark.parametrize("true_std", [0.5, 1.0, 2.0])
def test_regression_scores_have_their_expected_values(true_std):
    y = true_std * scipy.stats.norm.ppf((np.arange(20_000) + 0.5) / 20_000)
    actual = scores.compute_scores(build_mixture(np.zeros(len(y)), [0.5], [0.5]), y)
    levels = np.arange(0.05, 1, 0.1)

    def compute_coverage(level):
        return 2 * scipy.stats.norm.cdf(scipy.stats.norm.ppf((1 + level) / 2) / true_std) - 1

    expected = {
        "nll": (np.log(2 * np.pi) + true_std**2) / 2,
        "rmse": true_std,
        "crps": np.sqrt(2 * (1 + true_std**2) / np.pi) - 1 / np.sqrt(np.pi),
        "coverage": compute_coverage(0.9),
        "calibration_error": np.abs(compute_coverage(levels) - levels).mean(),
    }
    assert actual == pytest.approx(expected, abs=1e-3)


def test_class_distribution_separates_the_two_uncertainties():
    samples = torch.tensor([[[1.0, 0.0], [0.5, 0.5]], [[0.0, 1.0], [0.5, 0.5]]])
    distribution = ClassPredictive.from_samples(np.array(["no", "yes"]), samples)
    np.testing.assert_allclose(distribution.entropy, [np.log(2)] * 2)
    np.testing.assert_allclose(distribution.mutual_information, [np.log(2), 0], atol=1e-12)
    np.testing.assert_allclose(distribution.aleatoric_variance, [[0, 0], [0.25, 0.25]], atol=1e-12)
    with pytest.raises(InputError, match="'maybe'"):
        distribution.log_prob(["no", "maybe"])


def test_classification_scores():
    probabilities, y = torch.tensor([[0.85, 0.15]] * 4 + [[0.35, 0.65]], dtype=torch.float64), list("aabbb")
    distribution = ClassPredictive.from_samples(np.array(["a", "b"]), probabilities[None])
    expected = {"nll": sklearn.metrics.log_loss(y, probabilities.numpy()), "accuracy": 0.6, "calibration_error": 0.35}
    assert scores.compute_scores(distribution, y) == pytest.approx(expected)
    assert (distribution.sample(4000, seed=0) == "a").mean(0) == pytest.approx([0.85] * 4 + [0.35], abs=0.03)


@pytest.mark.parametrize("kind", ["mixture", "student", "discrete"])
def test_coverage_is_the_fraction_inside_the_intervals(generator, kind):
    means = 1 + 3 * torch.rand(4, 300, generator=generator, dtype=torch.float64)
    distribution = {
        "mixture": GaussianMixturePredictive(means, 0.1 * means, means),
        "student": StudentPredictive(means[0], means[1], means[2], 4.0),
        "discrete": SampledPredictive([torch.distributions.Poisson(x) for x in means]),
    }[kind]
    y = torch.poisson(means[0], generator)
    for probability, observed in zip(*scores.compute_calibration_curve(distribution, y)[:2], strict=True):
        lower, upper = distribution.compute_interval(float(probability))
        expected = ((lower <= y) & (y <= upper)).double().mean()
        assert observed == scores.compute_coverage(distribution, y, float(probability)) == expected
