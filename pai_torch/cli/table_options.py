"""The options that the commands on tables share."""

from collections.abc import Callable, Sequence
from functools import reduce

import click

type Command = Callable[..., None]

# A model type, and the names in `pai_torch.models` of its regressor and its classifier.
MODEL_TYPES: dict[str, dict[str, str]] = {
    "linear": {"regression": "BayesianLinearRegression"},
    "logistic": {"classification": "BayesianLogisticRegression"},
    "pyro": {"regression": "PyroRegressor"},
    "gp": {"regression": "GPRegressor", "classification": "GPClassifier"},
    "bnn": {"regression": "BayesianNeuralNetworkRegressor", "classification": "BayesianNeuralNetworkClassifier"},
    "dropout": {"regression": "MCDropoutRegressor", "classification": "MCDropoutClassifier"},
    "ensemble": {"regression": "DeepEnsembleRegressor", "classification": "DeepEnsembleClassifier"},
}

NETWORK_TYPES = ("bnn", "dropout", "ensemble")

METHOD_NAMES = ("hmc", "nuts", "laplace", "svi", "sgld", "sghmc")

_PROGRAM_OPTION = click.option(
    "--program", metavar="FILE.py:NAME", help="For --model-type pyro.  [default: robust regression]"
)
_FORMAT_OPTIONS = (
    click.option("--sheet", help="The name or number of the Excel sheet."),
    click.option("--encoding", default="utf-8-sig", help="The encoding of a text file.  [default: UTF-8]"),
    click.option("--header-row", type=click.IntRange(min=1), help="The number of the row with the column names."),
    click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark, where 1,234 is ambiguous."),
)
_FILE_OPTIONS = (
    click.option("--date-order", type=click.Choice(["dmy", "mdy"], False), help="Where 01/02/2024 is ambiguous."),
    click.option("--plot/--no-plot", default=True, help="Draw the result in a PNG file beside the output."),
    click.option("--json", "print_json", is_flag=True, help="Print the summary as JSON."),
    click.option("--force", is_flag=True, help="Replace earlier output."),
)
_TRAINING_OPTIONS = (
    click.option("--target", help="The column to predict.  [required for a table]"),
    click.option(
        "--task",
        type=click.Choice(["regression", "classification"], False),
        help="[default: classification for a target of text, or of 0 and 1]",
    ),
    click.option("--ignore", "ignored_columns", multiple=True, metavar="COLUMN", help="Not a feature. Repeatable."),
    click.option("--text", "text_columns", multiple=True, metavar="COLUMN", help="Numbers that are categories."),
    click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, show_default=True),
    click.option("--device", default="auto", show_default=True, metavar="[auto|cpu|cuda|mps]"),
)


def _add_options(options: Sequence[Callable[[Command], Command]], function: Command) -> Command:
    return reduce(lambda command, option: option(command), reversed(options), function)


def add_format_options(function: Command) -> Command:
    return _add_options(_FORMAT_OPTIONS, function)


def add_input_output_options(function: Command) -> Command:
    return add_format_options(_add_options(_FILE_OPTIONS, function))


def add_file_options(function: Command) -> Command:
    return _PROGRAM_OPTION(add_input_output_options(function))


def add_training_options(function: Command) -> Command:
    return _add_options(_TRAINING_OPTIONS, add_file_options(function))
