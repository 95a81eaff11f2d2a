import json

import pytest
from matplotlib.figure import Figure

from pai_torch import load_model
from pai_torch.plotting.agents import plot_learning_curve
from pai_torch.rl import Episodes

OWN_ENVIRONMENT = """
import gymnasium

class Choice(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(3)

    def __init__(self, best):
        self.best = best

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, float(action == self.best), True, False, {}

gymnasium.register("Choice-v0", Choice)
"""


@pytest.mark.parametrize("algorithm", ["psrl", "q-learning", "dqn", "bootstrapped-dqn"])
def test_own_environment_is_learned_and_the_saved_agent_acts(run_main, tmp_path, algorithm):
    module = f"own_{algorithm.replace('-', '_')}"
    (tmp_path / f"{module}.py").write_text(OWN_ENVIRONMENT.replace("Choice-v0", f"{module}-v0"))
    command = f"train-agent {algorithm} {module}:{module}-v0 --environment-option best=2 --num-steps 400 --json"
    summary = json.loads(run_main(command)[1])
    assert (summary["mean_evaluation_return"], len(summary["training_returns"])) == (1, 400)
    assert load_model(summary["output"]).select_action(0, explore=False) == 2
    assert (tmp_path / summary["figure"]).exists()
    assert "--force" in run_main(command)[2]


def test_moving_mean_averages_the_available_episodes_at_each_end():
    axes = Figure().gca()
    plot_learning_curve(axes, Episodes(returns=list(range(40)), lengths=[2] * 40))
    assert axes.lines[1].get_xydata()[[0, 1, -1]].tolist() == [[2, 0.5], [4, 1], [80, 38.5]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("psrl Pendulum-v1", "does not support the action space Box"),
        ("pets Pendulm-v1", "Did you mean"),
        ("pets absent:Own-v0", "No module named"),
        ("dqn DeepSea --environment-option depth=3", "unexpected keyword argument 'depth'"),
        ("dqn DeepSea --agent-option gamma=0.9", "no option 'gamma'; it has batch_size"),
        ("dqn DeepSea --agent-option discount=high", "wrong type"),
        ("dqn DeepSea --agent-option discount", "NAME=VALUE"),
    ],
)
def test_mistake_is_named_before_training(run_main, tmp_path, arguments, message):
    status, _, error = run_main(f"train-agent {arguments}")
    assert (status, message in error, list(tmp_path.iterdir())) == (2, True, [])
