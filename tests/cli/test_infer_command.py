import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from pai_torch.cli.table_options import METHOD_NAMES
from pai_torch.inference import METHODS

EXAMPLE_DIRECTORY = Path(__file__).parents[2] / "models"
PROGRAM = """
import pyro, pyro.distributions as dist

def model(x, y=None):
    pyro.sample("y", dist.Normal(x * pyro.sample("$w^$", dist.Normal(0.0, 1.0)), 1.0).to_event(1), obs=y)

def heavy():
    pyro.sample("y", dist.Cauchy(0.0, 1.0))
"""


@pytest.fixture(autouse=True)
def write_inputs(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "data.json").write_text('{"N": 3, "x": [1, 2, 3], "Y": [2, 4, 6]}', encoding="utf-8-sig")


def test_outputs_have_the_closed_form_posterior(run_main):
    status, output, errors = run_main("infer program.py:model data.json")
    assert (status, errors) == (0, "")
    assert all(word in output for word in ("r_hat", "converged"))
    samples = pd.read_csv("outputs/program-infer/samples.csv")["$w^$"]
    assert (samples.mean(), samples.var()) == pytest.approx((28 / 15, 1 / 15), rel=0.08)
    assert pd.read_csv("outputs/program-infer/summary.csv")["mean"][0] == pytest.approx(samples.mean())
    for name in ("trace", "pairs", "predictive"):
        assert np.array(Image.open(f"outputs/program-infer/{name}.png")).std() > 10
    assert "--force" in run_main("infer program.py:model data.json")[2]


def test_run_that_did_not_converge_exits_with_1(run_main):
    status, output, _ = run_main("infer program.py:heavy --method laplace --no-plot")
    assert status == 1
    assert "NOT converged" in output


@pytest.mark.parametrize(
    ("name", "site", "truth"), [("hierarchical", "slope", 2), ("robust", "slope", 2), ("count", "weights[0]", 0.6)]
)
def test_example_recovers_its_simulated_slope(run_main, name, site, truth):
    shutil.copy(EXAMPLE_DIRECTORY / f"{name}_regression.py", "example.py")
    shutil.copy(EXAMPLE_DIRECTORY / "example_data.json", "data.json")
    document = json.loads(run_main("infer example.py:program data.json --json --no-plot")[1])
    assert document["converged"]
    assert document["summary"][site]["5%"] < truth < document["summary"][site]["95%"]


@pytest.mark.parametrize(
    ("reference", "data", "message"),
    [
        ("program.py", "{}", "model.py:name"),
        ("program.py:other", "{}", "it has ['model', 'heavy']"),
        ("program.py:model", '{"x": [1], "why": [2]}', "lack the program's arguments ['y']"),
        ("program.py:model", '{"x": [1, "a"], "y": [1, 2]}', "'x' must be a rectangular array"),
        ("program.py:model", '{"x": [1, 2], "y": [1, null]}', "site 'y'"),
        ("program.py:model", "[1,", "not valid JSON"),
    ],
)
def test_mistake_exits_with_one_line(run_main, reference, data, message):
    Path("data.json").write_text(data)
    status, _, errors = run_main(f"infer {reference} data.json")
    assert (status, errors.count("\n")) == (2, 1)
    assert message in errors


def test_program_fits_and_predicts_a_table(run_main):
    shutil.copy(EXAMPLE_DIRECTORY / "count_regression.py", "example.py")
    x = np.linspace(-1, 1, 200)
    pd.DataFrame({"x": x, "visits": np.random.default_rng(0).poisson(np.exp(2 + x))}).to_csv("data.csv", index=False)
    assert run_main("fit data.csv --target visits --program example.py:program --output model")[0] == 0
    assert "--program" in run_main("predict model data.csv")[2]
    run_main("predict model data.csv --program example.py:program --output out.csv")
    np.testing.assert_allclose(pd.read_csv("out.csv").visits_mean, np.exp(2 + x), rtol=0.15)


def test_fit_never_replaces_its_program(run_main):
    Path("data.csv").write_text("x,y\n1,2\n2,4\n3,6\n")
    status, _, errors = run_main("fit data.csv --target y --program program.py:model --output program.py --force")
    assert (status, "would replace the input program.py" in errors) == (2, True)
    assert Path("program.py").read_text() == PROGRAM


def test_command_offers_every_method():
    assert METHOD_NAMES == METHODS
