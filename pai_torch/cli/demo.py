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
    """Run a short example of each topic, and draw its figure."""
