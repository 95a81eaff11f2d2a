import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import pai_torch
from pai_torch.bayesopt import (
    BayesianOptimizer,
    CategoricalParameter,
    FloatParameter,
    IntParameter,
    LinearConstraint,
    NoFeasibleTrialError,
    OutcomeConstraint,
    SpaceExhaustedError,
    maximize,
    minimize,
)
from pai_torch.core.errors import InputError

pytestmark = pytest.mark.filterwarnings("error")

LINE = {"x": FloatParameter(0, 1)}
SQUARE = {"x": FloatParameter(0, 1), "y": FloatParameter(0, 1)}
GRID = {"a": IntParameter(1, 3), "b": IntParameter(1, 3)}
MIXED = {
    "rate": FloatParameter(1e-5, 1e-1, log=True),
    "layers": IntParameter(1, 6),
    "activation": CategoricalParameter(["relu", "tanh", None]),
}


def evaluate_bowl(x, y):
    return (x - 0.3) ** 2 + 2 * (y - 0.6) ** 2


def evaluate_mixed(rate, layers, activation):
    return (math.log10(rate) + 3.5) ** 2 + 0.3 * (layers - 4) ** 2 + (activation != "tanh")


def get_points(optimizer):
    return optimizer.to_frame()[list(optimizer.space.parameters)].to_numpy()


@pytest.mark.parametrize("acquisition", ["log_ei", "log_nei", "ucb", "pi", "thompson"])
def test_each_acquisition_finds_the_minimum(acquisition):
    # Random search comes this close in 18 trials with probability 0.04.
    assert minimize(evaluate_bowl, SQUARE, 18, acquisition=acquisition, seed=0).best_value < 1e-3


def test_maximize_over_a_mixed_space():
    optimizer = maximize(lambda **params: -evaluate_mixed(**params), MIXED, 28, seed=0)
    assert optimizer.best_params == {"rate": pytest.approx(10**-3.5, rel=0.2), "layers": 4, "activation": "tanh"}
    assert type(optimizer.best_params["layers"]) is int
    assert optimizer.best_value == optimizer.to_frame().value.max()


def test_converged_search_turns_to_other_choices():
    optimizer = BayesianOptimizer(LINE | {"kind": CategoricalParameter(["a", "b"])}, noisy=False, seed=0)
    optimizer.add_trials({"x": x, "kind": "a", "value": (x - 0.2) ** 2} for x in (0, 0.17, 0.19, 0.22, 0.5, 0.7, 1))
    optimizer.add_trials({"x": x, "kind": "b", "value": 0.5 - x / 5} for x in (0, 0.2, 0.4))
    assert [trial.params["kind"] for trial in optimizer.ask_batch(3)] == ["b", "b", "a"]


def test_failing_region_is_avoided():
    # Half of the space fails, and the objective decreases toward it.
    optimizer = minimize(lambda x, y: math.nan if x > 0.5 else (x - 0.45) ** 2 + (y - 0.5) ** 2, SQUARE, 30, seed=0)
    assert 1 <= [trial.status for trial in optimizer.trials].count("failed") <= 8
    assert optimizer.best_value < 1e-3


def test_run_continues_when_every_trial_fails():
    optimizer = minimize(lambda x: 1 / 0, LINE, 12, catch=ZeroDivisionError, seed=0)
    assert len(np.unique(get_points(optimizer))) == 12
    with pytest.raises(NoFeasibleTrialError, match="no trial is completed"):
        optimizer.recommend()


def test_exception_carries_the_results_so_far():
    values = iter([3, 1])
    with pytest.raises(StopIteration) as error_info:
        minimize(lambda x: next(values), LINE, 5)
    assert error_info.value.optimizer.best_value == 1


@pytest.mark.parametrize("acquisition", ["auto", "thompson"])
def test_grid_gives_nine_distinct_points_and_is_then_exhausted(acquisition):
    with pytest.warns(UserWarning, match="exhausted"):
        optimizer = minimize(lambda a, b: (a - 2) ** 2 + b, GRID, 12, acquisition=acquisition, seed=0)
    assert len(optimizer.trials) == len(np.unique(get_points(optimizer), axis=0)) == 9
    with pytest.raises(SpaceExhaustedError, match="exhausted"):
        optimizer.ask()


def test_noisy_grid_repeats_its_best_settings():
    generator = np.random.default_rng(0)
    optimizer = minimize(lambda a, b: (a - 2) ** 2 + b + 0.2 * generator.normal(), GRID, 18, noisy=True, seed=0)
    assert optimizer.best_params == {"a": 2, "b": 1}
    assert (get_points(optimizer) == [2, 1]).all(1).sum() >= 4


def test_three_asks_before_any_tell_differ():
    optimizer = BayesianOptimizer(SQUARE, num_initial_trials=1, seed=0)
    assert len({tuple(optimizer.ask().params.values()) for _ in range(3)}) == 3


@pytest.mark.parametrize("acquisition", ["auto", "ucb", "pi", "thompson"])
def test_batch_is_spread_out(acquisition):
    optimizer = minimize(lambda x, y: np.sin(9 * x) * np.cos(7 * y), SQUARE, 8, acquisition=acquisition, seed=0)
    points = torch.tensor([list(trial.params.values()) for trial in optimizer.ask_batch(4)])
    assert torch.pdist(points).min() > 0.005


def test_changed_params_replace_the_suggestion():
    optimizer = BayesianOptimizer({"temperature": FloatParameter(20, 80)}, seed=0)
    optimizer.tell(optimizer.add_pending_trial({"temperature": 63.27}), 1.5, params={"temperature": 63})
    assert [(x.params, x.status) for x in optimizer.trials] == [({"temperature": 63}, "completed")]


def test_step_restricts_suggestions_but_not_observations():
    space = {"x": FloatParameter(20, 80, step=0.5), "y": FloatParameter(0, 1, step=0.1)}
    optimizer = minimize(lambda x, y: (x - 63.27) ** 2 + y, space, 14, seed=0)
    assert all(x % 0.5 == 0 and y == round(y, 1) for x, y in get_points(optimizer).tolist())
    assert optimizer.add_trial({"x": 63.27, "y": 0}, 0).params["x"] == 63.27


def test_eight_fractions_sum_to_one():
    space, target = {f"x{index}": FloatParameter(0, 1) for index in range(8)}, np.arange(8) / 28
    constraint = LinearConstraint(dict.fromkeys(space, 1), equals=1)
    optimizer = minimize(
        lambda **x: ((list(x.values()) - target) ** 2).sum(), space, 35, constraints=[constraint], seed=0
    )
    points = get_points(optimizer)
    assert np.abs(points.sum(1) - 1).max() < 1e-9
    assert points.min() >= 0
    assert optimizer.best_value < 0.2 * optimizer.to_frame().value[:12].min()


def test_best_value_is_feasible():
    optimizer = BayesianOptimizer(LINE, constraints=[OutcomeConstraint("c", upper=0)], seed=0)
    optimizer.add_trial({"x": 0.1}, (1, 2))
    with pytest.raises(NoFeasibleTrialError, match="no trial is feasible"):
        _ = optimizer.best_value
    optimizer.add_trials([{"x": 0.5, "value": 3, "c": 0}, {"x": 0.9, "value": 5, "c": -1}])
    assert (optimizer.best_value, optimizer.best_params) == (3, {"x": 0.5})


@pytest.mark.parametrize("acquisition", ["auto", "ucb", "pi", "thompson"])
def test_search_reaches_a_small_feasible_region(acquisition):
    def evaluate(x, y):
        return {"value": x + y, "distance": (x - 0.8) ** 2 + (y - 0.7) ** 2}

    constraints = [OutcomeConstraint("distance", upper=0.01)]
    optimizer = minimize(evaluate, SQUARE, 22, constraints=constraints, acquisition=acquisition, seed=0)
    assert optimizer.best_value == pytest.approx(1.5 - 0.1 * 2**0.5, abs=0.05)


def test_pareto_front_and_hypervolume():
    optimizer = BayesianOptimizer(LINE, {"cost": "minimize", "yield": "maximize"})
    for index, result in enumerate([(1, 2), (2, 4), (3, 3), (4, 5)]):
        optimizer.add_trial({"x": index / 4}, result)
    assert [tuple(trial.outcomes.values()) for trial in optimizer.pareto_front] == [(1, 2), (2, 4), (4, 5)]
    assert optimizer.compute_hypervolume((5, 0)) == optimizer.compute_hypervolume({"yield": 0, "cost": 5}) == 15
    with pytest.raises(InputError, match="pareto_front"):
        _ = optimizer.best_params


@pytest.mark.parametrize("constraints", [[], [OutcomeConstraint("a", lower=0.5)]])
def test_batches_cover_the_pareto_front(constraints):
    optimizer = BayesianOptimizer(SQUARE, {"a": "minimize", "b": "maximize"}, constraints=constraints, seed=0)
    for _ in range(7):
        for trial in optimizer.ask_batch(3):
            x, y = trial.params.values()
            optimizer.tell(trial, (x, x - 4 * (y - 0.3) ** 2))
    # The front is a = b, and its hypervolume from (1, 0) is 0.5, or 0.375 for a ≥ 0.5.
    assert optimizer.compute_hypervolume((1, 0)) > (0.34 if constraints else 0.44)


def test_constant_objective_explores():
    optimizer = minimize(lambda x, y: 7.0, SQUARE, 14, seed=0)
    assert optimizer.best_value == 7
    assert torch.pdist(torch.tensor(get_points(optimizer))).min() > 0.02


@pytest.mark.parametrize(("scale", "offset"), [(1e9, 1e9), (1e-9, 0)])
def test_search_is_the_same_in_other_units(scale, offset):
    expected = get_points(minimize(evaluate_bowl, SQUARE, 13, seed=0))
    actual = get_points(minimize(lambda x, y: offset + scale * evaluate_bowl(x, y), SQUARE, 13, seed=0))
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_noisy_recommendation_is_calibrated_and_not_the_luckiest():
    records = []
    for seed in range(30):
        generator, optimizer = np.random.default_rng(seed), BayesianOptimizer(LINE, seed=0)
        optimizer.add_trials(
            {"x": x, "value": 4 * (x - 0.4) ** 2 + 0.2 * generator.normal()} for x in generator.random(40)
        )
        best, frame = optimizer.recommend(0.9), optimizer.to_frame()
        truth, lucky_truth = (4 * (x - 0.4) ** 2 for x in (best.params["x"], frame.x[frame.value.idxmin()]))
        records.append((best.is_noisy, best.lower <= truth <= best.upper, truth, lucky_truth, best.value - truth))
    detection_rate, coverage, regret, lucky_regret, bias = np.mean(records, 0)
    assert detection_rate > 0.9
    # Two standard errors below 0.9. The luckiest observation is biased by about -0.35.
    assert coverage > 0.79
    assert regret < 0.6 * lucky_regret
    assert abs(bias) < 0.06


def test_interval_allows_for_undetected_noise():
    def compute_width(num_trials, noisy):
        best = minimize(evaluate_bowl, SQUARE, num_trials, noisy=noisy, seed=0).recommend()
        assert not best.is_noisy
        return best.upper - best.lower

    assert compute_width(6, None) > 5 * compute_width(18, None) > compute_width(6, False) == 0


def test_differing_repetitions_are_noise():
    optimizer = BayesianOptimizer(LINE)
    optimizer.add_trials([{"x": 0.2, "value": 1}, {"x": 0.2, "value": 3}, {"x": 0.9, "value": 8}])
    best = optimizer.recommend()
    assert best.lower < 2 < best.upper
    assert best.value > 1.3


def test_earlier_data_replace_the_initial_design():
    frame = pd.DataFrame(np.random.default_rng(0).random((25, 2)), columns=["x", "y"]).assign(note="text")
    optimizer = BayesianOptimizer(SQUARE, seed=0)
    optimizer.add_trials(frame.assign(value=evaluate_bowl(frame.x, frame.y)))
    assert evaluate_bowl(**optimizer.ask().params) < 2e-3


def test_frame_round_trips():
    optimizer, other = minimize(evaluate_mixed, MIXED, 6, seed=0), BayesianOptimizer(MIXED)
    optimizer.tell(optimizer.ask_batch(2)[0], None)
    other.add_trials(optimizer.to_frame())
    assert other.trials == optimizer.trials


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda x: x.tell(0, 2.0), "trial 0 already has a result"),
        (lambda x: x.tell(7, 2.0), "no trial 7"),
        (lambda x: x.tell(1, "good"), "trial 1: the result must be numbers"),
        (lambda x: x.tell(1, (1, 2)), "one value for each"),
        (lambda x: x.tell(1, {"loss": 1}), "lacks the outcome 'value'"),
        (lambda x: x.tell(1, 2.0, params={"rate": 0.5}), "trial 1: parameter 'rate': 0.5 is outside"),
        (lambda x: x.tell(1, 2.0, params={"layers": 2.5}), "'layers': 2.5 is not an integer"),
        (lambda x: x.tell(1, 2.0, params={"activation": "elu"}), "'activation': 'elu' is not one of"),
        (lambda x: x.tell(1, 2.0, params={"depth": 2}), "'depth' is not in the space"),
        (lambda x: x.tell(BayesianOptimizer(MIXED, seed=1).ask_batch(2)[1], 2.0), "pass changes as params="),
        (lambda x: x.add_trial({"rate": 0.01}, 2.0), "is missing"),
        (lambda x: x.add_trials(x.to_frame().assign(layers=[1, 9])), "row 1: parameter 'layers'"),
        (lambda x: x.ask_batch(5000), "the limit is 3,000"),
    ],
)
def test_invalid_call_leaves_the_history_unchanged(action, message):
    optimizer = BayesianOptimizer(MIXED, seed=0)
    optimizer.tell(optimizer.ask_batch(2)[0], 1.0)
    expected = optimizer.trials
    with pytest.raises(InputError, match=message):
        action(optimizer)
    assert optimizer.trials == expected


def test_reading_results_and_saving_do_not_change_the_search(tmp_path):
    options = {"constraints": [LinearConstraint({"layers": 1, "rate": 10}, upper=5.5)], "seed": 3}
    expected, optimizer = minimize(evaluate_mixed, MIXED, 14, **options), BayesianOptimizer(MIXED, **options)
    for _ in range(14):
        trial = optimizer.ask()
        pai_torch.save_model(optimizer, tmp_path / "optimizer.safetensors")
        optimizer = pai_torch.load_model(tmp_path / "optimizer.safetensors")
        optimizer.tell(trial, evaluate_mixed(**trial.params))
        optimizer.recommend()
    assert optimizer.trials == expected.trials


def test_version_1_file_loads():
    optimizer = pai_torch.load_model(Path(__file__).parents[1] / "data/bayesopt/bayesian_optimizer_v1.safetensors")
    assert [trial.status for trial in optimizer.trials] == ["completed"] * 3 + ["failed", "pending"]
    assert optimizer.best_params == {"rate": 0.001, "share": 0.25, "layers": 2, "activation": None}
    assert (optimizer.best_value, optimizer.trials[2].outcomes) == (0.75, {"score": 0.9, "seconds": 80})
    params = optimizer.ask().params
    assert params["share"] + params["layers"] <= 4


def test_global_state_is_unchanged():
    program = """
import gpytorch, linear_operator, numpy, torch
def read_state():
    settings = [*vars(gpytorch.settings).values(), *vars(linear_operator.settings).values()]
    values = [(getattr(x, "_default", None), getattr(x, "_global_value", None)) for x in settings]
    return values, torch.get_rng_state().tolist(), numpy.random.get_state()[1].tolist(), torch.get_default_dtype()
expected = read_state()
from pai_torch.bayesopt import FloatParameter, minimize
for acquisition in ("log_nei", "thompson"):
    minimize(lambda x: x, {"x": FloatParameter(0, 1)}, 8, acquisition=acquisition)
assert read_state() == expected
from botorch.acquisition.analytic import _log_ei_helper
_log_ei_helper(torch.tensor(-2.0, dtype=torch.float64, requires_grad=True)).backward()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
def test_initial_design_imports_no_gp_library():
    program = """
import sys
from pai_torch.bayesopt import FloatParameter, minimize
minimize(lambda x: x, {"x": FloatParameter(0, 1)}, 5)
assert not {"botorch", "gpytorch", "pandas", "scipy.stats", "sklearn"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_ask_works_where_gradients_are_disabled():
    expected = minimize(evaluate_bowl, SQUARE, 9, seed=0).trials
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            assert minimize(evaluate_bowl, SQUARE, 9, seed=0).trials == expected


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize(
    "options", [{}, {"noisy": True}, {"acquisition": "thompson"}, {"direction": {"value": "minimize", "c": "maximize"}}]
)
def test_cuda_agrees_with_the_cpu(options):
    def evaluate(x, y):
        return None if x > 0.85 else {"value": evaluate_bowl(x, y), "c": x - y}

    options = options | {"constraints": [OutcomeConstraint("c", upper=0.2)], "seed": 0}
    frame = BayesianOptimizer(SQUARE, device="cuda", **options).run(evaluate, 14).to_frame()
    optimizers = [BayesianOptimizer(SQUARE, device=device, **options) for device in ("cpu", "cuda")]
    for optimizer in optimizers:
        optimizer.add_trials(frame[:8])
        assert len(optimizer.ask_batch(2)) == 2
    pd.testing.assert_frame_equal(*(x.predict(frame[["x", "y"]]) for x in optimizers), rtol=1e-2, atol=1e-3)
