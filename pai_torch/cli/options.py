"""The options that commands of different topics share, each defined once."""

import math
import re
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

import click

type Decorator = Callable[[Callable[..., None]], Callable[..., None]]

PATH = click.Path(path_type=Path)
EXISTING_PATH = click.Path(exists=True, path_type=Path)
EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
EXISTING_DIRECTORY = click.Path(exists=True, file_okay=False, path_type=Path)
COUNT = click.IntRange(min=1)
SEED = click.IntRange(0, 2**64 - 1)


class StrictFloatRange(click.FloatRange):
    """`click.FloatRange` accepts NaN, which is neither below nor above a bound."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail("nan is not a number.", param, ctx)
        return number


def combine_options(*options: Decorator) -> Decorator:
    """Return one decorator that adds `options` in this order."""
    return lambda function: reduce(lambda command, option: option(command), reversed(options), function)


def _check_device(_: click.Context, __: click.Parameter, name: str) -> str:
    """Check the spelling only. Whether the device is available is known after torch is imported."""
    if not re.fullmatch(r"auto|(cpu|cuda|mps)(:\d+)?", name):
        raise click.BadParameter(f"{name!r} is not auto, cpu, cuda, cuda:N or mps.")
    return name


add_seed_option = click.option(
    "--seed", type=SEED, default=0, show_default=True, help="The same seed repeats a result."
)
add_device_option = click.option(
    "--device",
    default="auto",
    show_default=True,
    metavar="[auto|cpu|cuda|mps]",
    callback=_check_device,
    help="auto is the fastest available one. cuda:N selects a GPU.",
)
add_probability_option = click.option(
    "--probability",
    type=StrictFloatRange(0, 1, min_open=True, max_open=True),
    default=0.9,
    show_default=True,
    help="The probability of the central interval.",
)
add_plot_option = click.option("--plot/--no-plot", default=True, show_default=True, help="Draw the result as PNG.")
add_json_option = click.option("--json", "print_json", is_flag=True, help="Print the summary as one line of JSON.")
add_force_option = click.option("--force", is_flag=True, help="Replace earlier output.")
add_common_options = combine_options(add_device_option, add_plot_option, add_json_option, add_force_option)
