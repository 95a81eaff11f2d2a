"""`pai-torch train-agent`."""

__lazy_modules__ = [
    "pai_torch.loading",
    "pai_torch.plotting.agents",
    "pai_torch.plotting.files",
]

import dataclasses
import json
import re
import sys
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import click

from pai_torch.cli.options import COUNT, PATH, add_common_options, add_seed_option
from pai_torch.cli.outputs import build_sibling_path, check_output_files
from pai_torch.cli.summaries import describe_written_files, print_summary
from pai_torch.loading import save_model
from pai_torch.plotting.agents import build_learning_figure
from pai_torch.plotting.files import write_figure

# An algorithm's class in `pai_torch.rl`, its parameters, and its default step count.
_ALGORITHMS: dict[str, tuple[str, dict[str, Any], int]] = {
    "pets": ("PETSAgent", {}, 2000),
    "bootstrapped-dqn": ("BootstrappedDQNAgent", {}, 20_000),
    "dqn": ("BootstrappedDQNAgent", {"num_members": 1, "prior_scale": 0.0, "epsilon": 0.1}, 20_000),
    "psrl": ("PSRLAgent", {}, 20_000),
    "q-learning": ("QLearningAgent", {}, 100_000),
}


def _parse_assignments(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> dict[str, Any]:
    """A value is JSON, with True and False in any letter case, or else text."""
    values: dict[str, Any] = {}
    for text in texts:
        name, separator, value = (part.strip() for part in text.partition("="))
        if not separator:
            raise click.BadParameter(f"expected NAME=VALUE, got {text!r}")
        values[name := name.replace("-", "_")] = value
        with suppress(ValueError):
            values[name] = json.loads(value.lower() if value.isalpha() else value)
    return values


_ASSIGNMENTS: dict[str, Any] = {"multiple": True, "callback": _parse_assignments, "metavar": "NAME=VALUE"}


@click.command("train-agent")
@click.argument("algorithm", type=click.Choice(list(_ALGORITHMS), case_sensitive=False))
@click.argument("environment_name", metavar="ENVIRONMENT")
@click.option(
    "--num-steps", type=COUNT, help="Environment steps.  [default: 2000 for pets, 100000 for q-learning, else 20000]"
)
@click.option(
    "--num-evaluation-episodes",
    type=click.IntRange(min=2),
    default=10,
    show_default=True,
    help="Episodes that score the trained agent.",
)
@click.option("--agent-option", "agent_options", help="A parameter of the agent. Repeatable.", **_ASSIGNMENTS)
@click.option(
    "--environment-option", "environment_options", help="A parameter of the environment. Repeatable.", **_ASSIGNMENTS
)
@click.option("--output", type=PATH, help="The saved agent.  [default: models/<environment>-<algorithm>.safetensors]")
@add_seed_option
@add_common_options
def run_agent_training(
    *,
    algorithm: str,
    environment_name: str,
    num_steps: int | None,
    num_evaluation_episodes: int,
    agent_options: dict[str, Any],
    environment_options: dict[str, Any],
    output: Path | None,
    seed: int,
    device: str,
    plot: bool,
    print_json: bool,
    force: bool,
) -> None:
    """Train an agent, evaluate it, and save it.

    ENVIRONMENT is a Gymnasium id, RiverSwim, DeepSea, or MODULE:ID for one that your module registers.
    The same command resumes an interrupted run. The evaluation's episodes have new seeds.
    """
    output = output or Path("models", f"{re.sub(r'[^\w.-]', '_', environment_name)}-{algorithm}.safetensors")
    figure_path = build_sibling_path(output, ".png") if plot and output.name else None
    check_output_files([output, figure_path], [], force=force)

    from pai_torch import rl

    class_name, parameters, default_num_steps = _ALGORITHMS[algorithm]
    cls, num_steps = getattr(rl, class_name), num_steps or default_num_steps
    names = {field.name for field in dataclasses.fields(cls) if field.kw_only} - {"reward_function"}
    if unknown := sorted(agent_options.keys() - names):
        raise click.UsageError(f"{algorithm} has no option {unknown[0]!r}; it has {', '.join(sorted(names))}")
    parameters = parameters | {"seed": seed} | ({"device": device} if "device" in names else {}) | agent_options
    if ":" in environment_name:
        sys.path.append(str(Path.cwd()))
    with closing(rl.make_environment(environment_name, **environment_options)) as environment:
        try:
            agent = cls(environment.observation_space, environment.action_space, **parameters)
        except TypeError as error:
            raise click.UsageError(f"an --agent-option of {agent_options} has the wrong type: {error}") from error
        start_time, checkpoint_path = time.perf_counter(), build_sibling_path(output, ".checkpoint.safetensors")
        training = rl.train_agent(agent, environment, num_steps, seed=seed, checkpoint_path=checkpoint_path)
        seconds = round(time.perf_counter() - start_time, 2)
        save_model(agent, output)
        evaluation = rl.evaluate_agent(agent, environment, num_evaluation_episodes, seed=seed)
    if figure_path:
        write_figure(build_learning_figure(training, evaluation, f"{algorithm} on {environment_name}"), figure_path)
    summary = {
        "algorithm": algorithm,
        "environment": environment_name,
        "num_steps": num_steps,
        "seconds": seconds,
        "mean_evaluation_return": evaluation.mean_return,
        "standard_error": evaluation.standard_error,
        "evaluation_returns": evaluation.returns,
        "training_returns": training.returns,
        "episode_lengths": training.lengths,
        "output": output,
        "figure": figure_path,
    }
    print_summary(summary, _format_summary, as_json=print_json)


def _format_summary(summary: dict[str, Any]) -> str:
    return (
        f"Trained {summary['algorithm']} on {summary['environment']} for {summary['num_steps']:,} steps "
        f"({len(summary['training_returns']):,} episodes) in {summary['seconds']:.1f} s.\n"
        f"Mean return of {len(summary['evaluation_returns'])} new episodes: "
        f"{summary['mean_evaluation_return']:.4g} ± {summary['standard_error']:.2g} (standard error).\n"
        + describe_written_files(summary["output"], summary["figure"])
    )
