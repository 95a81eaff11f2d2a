"""The options that the commands on tables share."""

from pathlib import Path

import click

from pai_torch.cli.options import COUNT, add_seed_option, combine_options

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

MODEL_TYPE = click.Choice(list(MODEL_TYPES), case_sensitive=False)

add_program_option = click.option(
    "--program",
    metavar="PROGRAM.py:NAME",
    help="The Pyro program of the model type pyro.  [default: robust regression]",
)
add_format_options = combine_options(
    click.option("--sheet", help="The name or number of the Excel sheet."),
    click.option("--encoding", default="utf-8-sig", help="The encoding of a text file.  [default: UTF-8]"),
    click.option("--header-row", type=COUNT, help="The number of the row with the column names."),
    click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark, where 1,234 is ambiguous."),
)
add_date_option = click.option(
    "--date-order",
    type=click.Choice(["dmy", "mdy"], case_sensitive=False),
    help="The order of day and month, where 01/02/2024 is ambiguous.",
)
add_training_options = combine_options(
    click.option("--target", metavar="COLUMN", help="The column to predict.  [required for a table]"),
    click.option(
        "--task",
        type=click.Choice(["regression", "classification"], case_sensitive=False),
        help="The kind of prediction.  [default: classification for a target of text, or of 0 and 1]",
    ),
    click.option(
        "--ignore",
        "ignored_columns",
        multiple=True,
        metavar="COLUMN",
        help="A column that is not a feature. Repeatable.",
    ),
    click.option(
        "--text",
        "text_columns",
        multiple=True,
        metavar="COLUMN",
        help="A column whose numbers are categories. Repeatable.",
    ),
    add_program_option,
    add_format_options,
    add_date_option,
    add_seed_option,
)


def get_program_path(reference: str | None) -> Path | None:
    """Return the file of `PROGRAM.py:NAME`."""
    return Path(name) if (name := (reference or "").rpartition(":")[0]) else None
