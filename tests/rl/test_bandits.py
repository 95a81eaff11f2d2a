import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from pai_torch import load_model, save_model
from pai_torch.core.errors import InputError
from pai_torch.rl import BernoulliBandit, ContextualBandit, GaussianBandit


@given(st.lists(st.tuples(st.integers(0, 2), st.booleans()), max_size=30))
def test_bernoulli_posterior_is_beta(steps):
    bandit = BernoulliBandit(3, prior_successes=2, prior_failures=0.5)
    for action, reward in steps:
        bandit.update(action, reward)
    successes, failures = ([steps.count((arm, reward)) for arm in range(3)] for reward in (True, False))
    expected = scipy.stats.beta(np.add(successes, 2), np.add(failures, 0.5)).interval(0.8)
    np.testing.assert_allclose(bandit.compute_interval(0.8), expected)


def test_thompson_selects_an_arm_with_the_probability_that_it_is_best():
    bandit = BernoulliBandit(2, seed=0)
    bandit.update(0, 1)
    # Beta(2, 1) exceeds a uniform value with probability 2/3.
    assert np.mean([bandit.select_action() == 0 for _ in range(4000)]) == pytest.approx(2 / 3, abs=0.025)


def test_gaussian_posterior_with_known_noise():
    bandit = GaussianBandit(2, "ucb", noise_std=2.0)
    for reward in (1, 2, 6, 3):
        bandit.update(0, reward)
    lower, upper = bandit.compute_interval(0.9)
    np.testing.assert_allclose([lower, upper], [[3 - 1.644854, -np.inf], [3 + 1.644854, np.inf]], rtol=1e-6)
    assert bandit.select_action() == 1


@pytest.mark.parametrize(("cls", "context"), [(GaussianBandit, None), (ContextualBandit, [1.0])])
def test_equal_rewards_do_not_imply_certainty(cls, context):
    bandit = cls(2)
    for index in range(13):
        bandit.update(index % 2, 0.1, context)
    np.testing.assert_array_equal(bandit.compute_interval(0.9, context), [[-np.inf] * 2, [np.inf] * 2])


def test_contextual_posterior_is_that_of_linear_regression():
    random, bandit = np.random.default_rng(0), ContextualBandit(1, prior_std=2.0, noise_std=0.5)
    design, rewards = np.column_stack([random.normal(size=(6, 2)), np.ones(6)]), random.normal(size=6)
    for row, reward in zip(design, rewards, strict=True):
        bandit.update(0, reward, row[:2])
    covariance, row = np.linalg.inv(design.T @ design / 0.25 + np.diag([0.25, 0.25, 0])), np.array([1, 2, 1])
    expected = scipy.stats.norm(row @ covariance @ design.T @ rewards / 0.25, (row @ covariance @ row) ** 0.5)
    np.testing.assert_allclose(np.ravel(bandit.compute_interval(0.9, row[:2])), expected.interval(0.9))


@pytest.mark.parametrize("strategy", ["thompson", "ucb"])
@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_arm_whose_first_rewards_were_all_zero_is_tried_again(strategy, scale):
    random, bandit = np.random.default_rng(0), GaussianBandit(2, strategy, seed=0)
    for action, reward in [(0, 0), (0, 0), (0, 0), (1, 0), (1, scale)]:
        bandit.update(action, reward)
    for _ in range(1500):
        bandit.update(action := bandit.select_action(), scale * (random.random() < (0.6, 0.3)[action]))
    assert bandit.moments[0, 0] > 1000


@pytest.mark.parametrize("strategy", ["thompson", "ucb"])
def test_contextual_bandit_learns_the_best_arm_of_each_context(strategy):
    random, bandit, is_best = np.random.default_rng(0), ContextualBandit(2, strategy, seed=0), []
    for context in random.normal(size=(120, 2)):
        action = bandit.select_action(context)
        bandit.update(action, (2 * action - 1) * context[0] + 0.3 * random.normal(), context)
        is_best.append(action == (context[0] > 0))
    assert np.mean(is_best[60:]) > 0.85


@pytest.mark.parametrize("cls", [BernoulliBandit, GaussianBandit, ContextualBandit])
def test_loaded_bandit_continues_alike(cls, tmp_path):
    def play(bandit):
        actions = []
        for index in range(15):
            context = [index % 4] if cls is ContextualBandit else None
            actions.append(bandit.select_action(context))
            bandit.update(actions[-1], index % 3 == 0, context)
        return actions

    play(bandit := cls(3, seed=0))
    save_model(bandit, tmp_path / "bandit.safetensors")
    assert play(load_model(tmp_path / "bandit.safetensors")) == play(bandit)


@pytest.mark.parametrize(
    ("cls", "arguments", "message"),
    [
        (BernoulliBandit, (0, 0.5), "0 or 1"),
        (BernoulliBandit, (-1, 1), "action must be an integer from 0 to 1"),
        (GaussianBandit, (0, np.nan), "finite"),
        (GaussianBandit, (0, 1, [1]), "takes no context"),
        (ContextualBandit, (0, 1), "needs a context"),
        (ContextualBandit, (0, 1, [np.nan]), "context contains NaN"),
    ],
)
def test_invalid_update_changes_nothing(cls, arguments, message):
    bandit = cls(2)
    with pytest.raises(InputError, match=message):
        bandit.update(*arguments)
    assert not bandit.moments.any()
