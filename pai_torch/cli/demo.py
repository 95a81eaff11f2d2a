"""`pai-torch demo`."""

__lazy_modules__ = ["pai_torch.plotting.files"]

import importlib
import importlib.util
import time
from pathlib import Path
from typing import Any

import click

from pai_torch.cli.options import PATH, add_device_option, add_force_option, add_json_option, add_seed_option
from pai_torch.cli.outputs import check_output_files
from pai_torch.cli.summaries import print_summary
from pai_torch.demo import TOPICS
from pai_torch.plotting.files import write_figure


@click.command("demo")
@click.argument("topics", metavar="[TOPIC]...", nargs=-1, type=click.Choice(TOPICS, case_sensitive=False))
@click.option("--output-directory", type=PATH, default="outputs/demo", show_default=True, help="For <topic>.png.")
@add_seed_option
@add_device_option
@add_json_option
@add_force_option
def run_tour(
    *, topics: tuple[str, ...], output_directory: Path, seed: int, device: str, print_json: bool, force: bool
) -> None:
    """Run a short example of each topic, and draw its figure.

    A TOPIC is restoration, linear, logistic, kalman, gp, networks, optimization or agents. The default is all of them,
    which takes a few minutes.
    """
    paths = {topic: output_directory / f"{topic}.png" for topic in topics or TOPICS}
    check_output_files(list(paths.values()), [], force=force)
    if "kalman" in paths and not importlib.util.find_spec("statsmodels"):
        raise click.UsageError("the kalman topic needs the data in statsmodels; install it, or pai-torch's demo extra")
    summaries = {}
    for topic, path in paths.items():
        start_time, module = time.perf_counter(), importlib.import_module(f"pai_torch.demo.{topic}")
        if not print_json:
            click.echo(f"{topic}: {module.__doc__}")
        # scikit-learn takes seeds of 32 bits.
        figure, scores = module.run_demo(seed % 2**32, device)
        write_figure(figure, path)
        summaries[topic] = {
            "scores": {name: float(value) for name, value in scores.items()},
            "seconds": round(time.perf_counter() - start_time, 2),
            "figure": path,
            "source": module.__file__,
        }
        if not print_json:
            click.echo(_format_summary(summaries[topic]))
    if print_json:
        print_summary(summaries, str, as_json=True)


def _format_summary(summary: dict[str, Any]) -> str:
    lines = [f"{name}: {value:.5g}" for name, value in summary["scores"].items()]
    lines += [f"Wrote {click.format_filename(summary['figure'])} in {summary['seconds']:.0f} s."]
    lines += [f"The code is in {click.format_filename(summary['source'])}."]
    return "".join(f"  {line}\n" for line in lines)
