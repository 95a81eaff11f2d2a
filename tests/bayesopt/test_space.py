import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pai_torch.bayesopt import (
    BayesianOptimizer,
    CategoricalParameter,
    FloatParameter,
    IntParameter,
    LinearConstraint,
    OutcomeConstraint,
)
from pai_torch.core.errors import InputError

pytestmark = pytest.mark.filterwarnings("error")

PARAMETERS = st.one_of(
    st.builds(lambda low, span: FloatParameter(low, low + span), st.floats(-1e6, 1e6), st.floats(1e-3, 1e6)),
    st.builds(
        lambda low, ratio: FloatParameter(low, low * ratio, log=True), st.floats(1e-12, 1e3), st.floats(1.1, 1e9)
    ),
    st.builds(
        lambda low, step: FloatParameter(low / 10, low / 10 + 7, step=step),
        st.integers(-99, 99),
        st.sampled_from([0.1, 0.3, 2]),
    ),
    st.builds(
        lambda low, span, log: IntParameter(low, low + span, log),
        st.integers(1, 9),
        st.integers(1, 10**6),
        st.booleans(),
    ),
    st.builds(CategoricalParameter, st.lists(st.text(max_size=2), min_size=1, max_size=4, unique=True)),
)


@settings(max_examples=12)
@given(st.lists(PARAMETERS, min_size=1, max_size=4), st.integers(0, 99))
def test_suggestions_are_valid_and_distinct(parameters, seed):
    space = {"grid": IntParameter(0, 20, step=4), **{f"x{index}": x for index, x in enumerate(parameters)}}
    optimizer, generator = BayesianOptimizer(space, num_initial_trials=4, seed=seed), np.random.default_rng(seed)
    for _ in range(6):
        optimizer.tell(trial := optimizer.ask(), generator.normal())
        for parameter, value in zip(space.values(), trial.params.values(), strict=True):
            if isinstance(parameter, CategoricalParameter):
                assert value in parameter.choices
            else:
                assert parameter.low <= value <= parameter.high
                assert not parameter.step or abs(math.remainder(value - parameter.low, parameter.step)) < 1e-9
    assert len({tuple(trial.params.values()) for trial in optimizer.trials}) == 6


@settings(max_examples=12)
@given(st.integers(0, 10**6), st.integers(0, 2), st.integers(1, 3))
def test_suggestions_satisfy_random_linear_constraints(seed, num_equalities, num_inequalities):
    generator = np.random.default_rng(seed)
    space = {name: FloatParameter(0.01, 10, log=name == "a") for name in "abcde"} | {"n": IntParameter(0, 10)}
    matrix = generator.normal(size=(num_equalities + num_inequalities, 6))
    sums = matrix @ generator.integers(2, 9, 6)
    constraints = [
        LinearConstraint(dict(zip(space, row, strict=True)), **{"equals" if index < num_equalities else "upper": total})
        for index, (row, total) in enumerate(zip(matrix, sums, strict=True))
    ]
    optimizer = BayesianOptimizer(space, constraints=constraints, num_initial_trials=3, seed=seed)
    excesses = optimizer.run(lambda **x: x["b"] - x["n"], 4).to_frame()[list(space)].to_numpy() @ matrix.T - sums
    assert len(excesses) == 4
    assert excesses.max() < 1e-9
    assert np.abs(excesses[:, :num_equalities]).max(initial=0) < 1e-9


def test_fractions_on_a_grid_sum_to_one():
    space = {name: FloatParameter(0, 1, step=0.05) for name in "abcdefgh"}
    optimizer = BayesianOptimizer(space, constraints=[LinearConstraint(dict.fromkeys(space, 1), equals=1)], seed=0)
    points = optimizer.run(lambda **x: -x["a"] * x["b"], 16).to_frame()[list(space)].to_numpy()
    assert (np.round(points * 20).sum(1) == 20).all()
    assert (points == np.round(points, 2)).all()


def test_constrained_grid_is_enumerated():
    space = {name: IntParameter(0, 30) for name in "abc"}
    optimizer = BayesianOptimizer(space, constraints=[LinearConstraint(dict.fromkeys(space, 1), upper=2)], seed=0)
    expected = [row for row in itertools.product(range(3), repeat=3) if sum(row) <= 2]
    assert sorted(tuple(trial.params.values()) for trial in optimizer.ask_batch(20)) == expected


def test_a_measured_mixture_may_be_rounded_but_not_wrong():
    space = {name: FloatParameter(0, 1) for name in "abc"}
    optimizer = BayesianOptimizer(space, constraints=[LinearConstraint(dict.fromkeys(space, 1), equals=1)])
    optimizer.add_trial(dict.fromkeys(space, 0.33), 1)
    with pytest.raises(InputError, match=r"violates the linear constraint .* the sum is 1\.2"):
        optimizer.add_trial(dict.fromkeys(space, 0.4), 1)


@given(st.lists(st.tuples(*[st.integers(0, 4)] * 3), min_size=1, max_size=8))
def test_pareto_front_and_hypervolume_equal_brute_force(results):
    optimizer = BayesianOptimizer({"x": FloatParameter(0, 1)}, dict.fromkeys("abc", "maximize"))
    for result in results:
        optimizer.add_trial({"x": 0}, result)
    values = np.array(results)
    expected = [index for index, x in enumerate(values) if not ((values >= x).all(1) & (values > x).any(1)).any()]
    assert [trial.number for trial in optimizer.pareto_front] == expected
    num_cells = sum((values > cell).all(1).any() for cell in itertools.product(range(4), repeat=3))
    assert optimizer.compute_hypervolume((0, 0, 0)) == pytest.approx(num_cells)


@pytest.mark.parametrize(
    "parameter",
    [
        FloatParameter(1, 1),
        FloatParameter(0, math.inf),
        FloatParameter("0", 1),
        FloatParameter(0, 1, log=True),
        FloatParameter(0, 1, step=0),
        FloatParameter(0, 1, step=2),
        IntParameter(0, 2.5),
        CategoricalParameter([]),
        CategoricalParameter("abc"),
        CategoricalParameter(["a", "a"]),
        CategoricalParameter([[1]]),
        (0, 1),
    ],
)
def test_invalid_parameter_is_named(parameter):
    with pytest.raises(InputError, match="parameter 'width'"):
        BayesianOptimizer({"x": FloatParameter(0, 1), "width": parameter})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"direction": "min"}, "'minimize' or 'maximize'"),
        ({"direction": {"x": "minimize"}}, "'x' is the name of both"),
        ({"direction": dict.fromkeys("abcde", "minimize")}, "from 1 to 4 objectives"),
        ({"direction": dict.fromkeys("ab", "minimize"), "acquisition": "ucb"}, "acquisition must be"),
        ({"direction": dict.fromkeys("ab", "minimize"), "reference_point": [1]}, "reference_point"),
        ({"noisy": "yes"}, "noisy must be"),
        ({"constraints": [LinearConstraint({"z": 1}, upper=1)]}, "names 'z'"),
        ({"constraints": [LinearConstraint({"x": 1})]}, "needs a finite lower or upper"),
        ({"constraints": [LinearConstraint({"x": 1}, lower=2)]}, "no setting within the ranges"),
        ({"constraints": [OutcomeConstraint("c", lower=2, upper=1)]}, "constraint on 'c'"),
    ],
)
def test_invalid_option_is_named(options, message):
    with pytest.raises(InputError, match=message):
        BayesianOptimizer({"x": FloatParameter(0, 1)}, **options)
