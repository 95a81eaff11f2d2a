import importlib
import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pai_torch.demo import TOPICS

COVERAGE = (0.85, 0.97)
# The bounds of each score, in order. The Nile's variance is that of Durbin and Koopman.
EXPECTED_BOUNDS = {
    "restoration": [(5, 30), (0.2, 10), (1, 10)],
    "linear": [(0.9, 1.1)] * 3 + [COVERAGE],
    "logistic": [(0.94, 1), (0.94, 1)],
    "kalman": [(1.2, 2), (0, 1.2), (15000, 15200)],
    "gp": [(0, 1e-9), COVERAGE],
    "networks": [COVERAGE] * 4,
    "optimization": [(0, 0.01)],
    "agents": [(2.5, 5), (0.9, 1), (-600, 0)],
}
# The slowest topics run at a smaller size.
REDUCED_ARGUMENTS = {"restoration": {"size": 32}, "agents": {"num_pets_steps": 400}}


@pytest.mark.parametrize("topic", TOPICS)
@pytest.mark.filterwarnings("error::pai_torch.core.errors.ConvergenceWarning")
def test_topic_draws_a_figure_and_has_the_expected_scores(run_main, monkeypatch, topic):
    module = importlib.import_module(f"pai_torch.demo.{topic}")
    monkeypatch.setattr(module, "run_demo", partial(module.run_demo, **REDUCED_ARGUMENTS.get(topic, {})))
    status, stdout, stderr = run_main(f"demo {topic} --json")
    assert status == 0, stderr
    summary = json.loads(stdout)[topic]
    for (name, score), (lower, upper) in zip(summary["scores"].items(), EXPECTED_BOUNDS[topic], strict=True):
        assert lower <= score <= upper, name
    assert np.array(Image.open(summary["figure"]).convert("L")).std() > 10
    assert "def run_demo" in Path(summary["source"]).read_text(encoding="utf-8")


def test_earlier_figure_stops_the_tour_before_it_starts(run_main):
    status, stdout, _ = run_main(f"demo Logistic --seed {2**64 - 1}")
    assert status == 0
    assert "Wrote outputs/demo/logistic.png" in stdout
    status, stdout, stderr = run_main("demo")
    assert (status, stdout) == (2, "")
    assert "logistic.png exists; pass --force" in stderr


def test_missing_extra_stops_the_tour_before_it_starts(run_main, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    status, stdout, stderr = run_main("demo")
    assert (status, stdout) == (2, "")
    assert "demo extra" in stderr
