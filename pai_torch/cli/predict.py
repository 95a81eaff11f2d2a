"""`pai-torch predict`."""

__lazy_modules__ = [
    "pandas",
    "pai_torch.cli.image_files",
    "pai_torch.cli.program_files",
    "pai_torch.core.class_predictive",
    "pai_torch.core.progress",
    "pai_torch.core.scores",
    "pai_torch.io.tables",
    "pai_torch.loading",
    "pai_torch.models.base",
    "pai_torch.models.tables.model",
    "pai_torch.plotting.files",
    "pai_torch.plotting.networks",
    "pai_torch.plotting.tables",
]

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import pandas as pd

from pai_torch.cli.image_files import read_images
from pai_torch.cli.options import EXISTING_FILE, EXISTING_PATH, PATH, add_common_options, add_probability_option
from pai_torch.cli.outputs import check_output_files
from pai_torch.cli.program_files import load_program
from pai_torch.cli.summaries import describe_written_files, print_summary
from pai_torch.cli.table_options import add_date_option, add_format_options, add_program_option
from pai_torch.core.class_predictive import ClassPredictive
from pai_torch.core.errors import InputError
from pai_torch.core.progress import show_activity
from pai_torch.core.scores import Predictive
from pai_torch.io.tables import ColumnParser, TableOptions, check_output_suffix, open_table, write_table
from pai_torch.loading import load_model
from pai_torch.models.base import Estimator
from pai_torch.models.tables.model import PredictionReport, TableModel
from pai_torch.plotting.files import write_figure
from pai_torch.plotting.networks import build_image_figure
from pai_torch.plotting.tables import build_prediction_figure

_NUM_PLOTTED_ROWS = 200


@click.command("predict")
@click.argument("model_path", metavar="MODEL", type=EXISTING_FILE)
@click.argument("table_path", metavar="TABLE_OR_DIRECTORY", type=EXISTING_PATH)
@click.option("--output", type=PATH, help="The table of predictions.  [default: outputs/<table>-predictions.csv]")
@add_probability_option
@add_program_option
@add_format_options
@add_date_option
@add_common_options
def predict_table(
    *,
    model_path: Path,
    table_path: Path,
    output: Path | None,
    probability: float,
    device: str,
    program: str | None,
    plot: bool,
    print_json: bool,
    force: bool,
    **file_options: Any,
) -> None:
    """Predict the rows of a table, or classify images.

    The output is a copy of the table, with each row's prediction and its uncertainty in new columns.
    """
    output = output or Path("outputs", f"{table_path.absolute().stem}-predictions.csv")
    check_output_suffix(output)
    figure_path = output.with_suffix(".png") if plot else None
    check_output_files([output, figure_path], [model_path, table_path], force=force)
    model = load_model(model_path, program=program and load_program(program))
    if table_path.is_dir():
        summary = _predict_images(model, table_path, output, figure_path, device)
        print_summary(summary, _format_summary, as_json=print_json)
        return
    if len(getattr(model, "row_shape_", ())) == 3:
        raise InputError(f"{model_path} was fitted on images, so it takes a directory of images, not {table_path}")
    if not isinstance(model, TableModel | Estimator):
        raise InputError(f"{model_path} holds a {type(model).__name__}, which does not predict the rows of a table")
    model = model if isinstance(model, TableModel) else TableModel.from_estimator(model)
    model.estimator.set_params(device=device)
    options = TableOptions(**file_options)
    table = open_table(table_path, options, expected_columns=[column.name for column in model.columns_])
    parser, report, num_rows = ColumnParser(options, table.separator), PredictionReport(), 0
    chunks = table.iterate_chunks()
    if (first_chunk := next(chunks)).empty:
        raise InputError(f"{table_path} has no data rows")
    parser.infer_kinds(first_chunk)

    def add_predictions() -> Iterator[pd.DataFrame]:
        nonlocal num_rows
        for chunk in itertools.chain([first_chunk], chunks):
            columns = _build_columns(model.predict_distribution(chunk, parser, report), probability)
            predictions = pd.DataFrame(columns, index=chunk.index).add_prefix(f"{model.target}_")
            num_rows += len(chunk)
            yield pd.concat([chunk, predictions], axis=1)

    with show_activity("Predicting"):
        write_table(output, add_predictions(), separator=table.separator, decimal=parser.decimal)
        if figure_path:
            distribution = model.predict_distribution(first_chunk.iloc[:_NUM_PLOTTED_ROWS], parser)
            write_figure(build_prediction_figure(distribution, model.target), figure_path)
    summary = {"num_rows": num_rows, **vars(report), "notes": table.notes, "output": output, "figure": figure_path}
    print_summary(summary, _format_summary, as_json=print_json)


def _predict_images(model: Any, directory: Path, output: Path, figure_path: Path | None, device: str) -> dict[str, Any]:
    if len(shape := getattr(model, "row_shape_", ())) != 3 or not hasattr(model, "classes_"):
        raise InputError(f"{directory} is a directory, but the model is not a classifier of images")
    names, pixels, notes = read_images(directory, shape)
    with show_activity("Predicting"):
        distribution = model.set_params(device=device).predict_distribution(pixels)
    columns = pd.DataFrame(_build_columns(distribution, 0.9)).add_prefix("class_")
    write_table(output, [pd.concat([pd.DataFrame({"file": names}), columns], axis=1)])
    if figure_path:
        write_figure(build_image_figure(distribution, pixels), figure_path)
    return {"num_rows": len(names), **vars(PredictionReport()), "notes": notes, "output": output, "figure": figure_path}


def _build_columns(distribution: Predictive, probability: float) -> dict[str, Any]:
    if isinstance(distribution, ClassPredictive):
        probabilities = distribution.mean.numpy()
        return {
            "predicted": distribution.classes[probabilities.argmax(1)],
            **{f"probability_{label}": x for label, x in zip(distribution.classes, probabilities.T, strict=True)},
            "mutual_information": distribution.mutual_information.numpy(),
        }
    values = distribution.mean, distribution.std, *distribution.compute_interval(probability)
    return {name: x.numpy() for name, x in zip(("mean", "std", "lower", "upper"), values, strict=True)}


def _format_summary(summary: dict[str, Any]) -> str:
    lines = [f"Missing cells in {name!r}: {count:,}." for name, count in summary["num_missing_cells"].items()]
    for name, count in summary["num_unseen_cells"].items():
        levels = ", ".join(map(repr, summary["unseen_levels"][name]))
        lines.append(
            f"Cells in {name!r} with a level that training did not have: {count:,} ({levels}). They are less certain."
        )
    lines += [f"Rows: {summary['num_rows']:,}.", describe_written_files(summary["output"], summary["figure"])]
    return "\n".join([*summary["notes"], *lines])
