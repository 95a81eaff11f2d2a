"""`pai-torch demo`."""

__lazy_modules__ = ["pai_torch.plotting.files"]

import importlib
import importlib.util
import json
import time
from pathlib import Path

import click

from pai_torch.cli.outputs import check_output_files
from pai_torch.demo import TOPICS
from pai_torch.plotting.files import write_figure


@click.command("demo")
@click.argument("topics", metavar="[TOPIC]...", nargs=-1, type=click.Choice(TOPICS, case_sensitive=False))
@click.option("--output-directory", type=click.Path(path_type=Path), default="outputs/demo", show_default=True)
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, show_default=True)
@click.option("--device", default="auto", show_default=True, metavar="[auto|cpu|cuda|mps]")
@click.option("--json", "print_json", is_flag=True, help="Print the summary as JSON.")
@click.option("--force", is_flag=True, help="Replace earlier output.")
def run_tour(
    *, topics: tuple[str, ...], output_directory: Path, seed: int, device: str, print_json: bool, force: bool
) -> None:
    """Run a short example of each TOPIC, by default of all, and draw its figure. All take about five minutes.

    The topics are restoration, linear, logistic, kalman, gp, networks, optimization and agents.
    """
    paths = {topic: output_directory / f"{topic}.png" for topic in topics or TOPICS}
    check_output_files(list(paths.values()), [], force=force)
    if "kalman" in paths and not importlib.util.find_spec("statsmodels"):
        raise click.UsageError("the kalman topic reads its data from statsmodels; install pai-torch[demo]")
    summary = {}
    for topic, path in paths.items():
        start_time, module = time.perf_counter(), importlib.import_module(f"pai_torch.demo.{topic}")
        if not print_json:
            click.echo(f"{topic}: {module.__doc__}")
        figure, scores = module.run_demo(seed, device)
        write_figure(figure, path)
        seconds = round(time.perf_counter() - start_time, 2)
        summary[topic] = {"scores": scores, "seconds": seconds, "figure": str(path), "source": module.__file__}
        if not print_json:
            click.echo("".join(f"  {name}: {value:.5g}\n" for name, value in scores.items()), nl=False)
            click.echo(f"  Wrote {path} in {seconds:.0f} s. The code is in {module.__file__}.\n")
    if print_json:
        click.echo(json.dumps(summary, default=float))
