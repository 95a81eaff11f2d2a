"""`pai-torch smooth`."""

__lazy_modules__ = [
    "numpy",
    "pandas",
    "pai_torch.cli.series_table",
    "pai_torch.core.progress",
    "pai_torch.filtering.series",
    "pai_torch.io.tables",
    "pai_torch.loading",
    "pai_torch.plotting.files",
    "pai_torch.plotting.filtering",
]

import warnings
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd

from pai_torch.cli.options import (
    COUNT,
    EXISTING_FILE,
    PATH,
    StrictFloatRange,
    add_common_options,
    add_probability_option,
)
from pai_torch.cli.outputs import check_output_files
from pai_torch.cli.series_table import SeriesTable
from pai_torch.cli.summaries import NOT_CONVERGED_WARNING, describe_written_files, print_summary
from pai_torch.cli.table_options import add_date_option, add_format_options
from pai_torch.core.errors import ConvergenceWarning, InputError
from pai_torch.core.progress import show_activity
from pai_torch.filtering.series import SeriesAnalysis, analyze_series
from pai_torch.io.tables import TableOptions, check_output_suffix, write_table
from pai_torch.loading import save_model
from pai_torch.plotting.files import write_figure
from pai_torch.plotting.filtering import build_series_figure

_COLUMN_SUFFIXES = "mean", "signal_std", "std", "lower", "upper", "innovation", "is_outlier", "source"
_NUM_LISTED_OUTLIERS = 10


@click.command("smooth")
@click.argument("table_path", metavar="TABLE", type=EXISTING_FILE)
@click.option("--column", required=True, metavar="COLUMN", help="The column to smooth.")
@click.option("--forecast", type=click.IntRange(0, 10**6), default=0, metavar="N", help="Add N steps at the end.")
@click.option(
    "--time-column",
    metavar="COLUMN",
    help="The column of times.  [default: the column of dates, or one with a name such as time or year]",
)
@click.option("--row-order", is_flag=True, help="Take the rows as consecutive steps, whatever their times.")
@click.option(
    "--trend",
    type=click.Choice(["level", "linear"], case_sensitive=False),
    help="A local level, or a level with a slope.  [default: the one that forecasts better]",
)
@click.option(
    "--period",
    "periods",
    type=StrictFloatRange(0, 1e9),
    multiple=True,
    help="A season's length in steps; 0 for none. Repeatable.  [default: day, week and year, where they help]",
)
@click.option("--num-harmonics", type=COUNT, help="Harmonics of each season.  [default: 4, or all to period 12]")
@click.option("--ar-order", type=click.IntRange(0, 50), help="The autoregressive order.  [default: 0 or 1]")
@click.option(
    "--outlier-threshold",
    type=StrictFloatRange(0, min_open=True),
    help="Flag values this many standard deviations from their forecast.  [default: 1% of series get a false alarm]",
)
@add_probability_option
@click.option("--output", type=PATH, help="The smoothed table.  [default: outputs/<table>-smoothed.csv]")
@click.option("--model-directory", type=PATH, help="Also save the model there, as <table>-state-space.safetensors.")
@add_format_options
@add_date_option
@add_common_options
def smooth_series(
    *,
    table_path: Path,
    column: str,
    forecast: int,
    time_column: str | None,
    row_order: bool,
    trend: str | None,
    periods: tuple[float, ...],
    num_harmonics: int | None,
    ar_order: int | None,
    outlier_threshold: float | None,
    probability: float,
    output: Path | None,
    model_directory: Path | None,
    device: str,
    plot: bool,
    print_json: bool,
    force: bool,
    **file_options: Any,
) -> None:
    """Smooth and forecast a time series.

    The output is a copy of the table with estimates in new columns, its gaps filled and its outliers flagged.
    """
    if row_order and time_column:
        raise click.UsageError("--row-order and --time-column exclude each other")
    if not all(period == 0 or period >= 2 for period in periods):
        raise click.UsageError(f"--period must be 0, or at least 2 steps; got {list(periods)}")
    output = output or Path("outputs", f"{table_path.stem}-smoothed.csv")
    check_output_suffix(output)
    figure_path = output.with_suffix(".png") if plot else None
    model_path = model_directory and model_directory / f"{table_path.stem}-state-space.safetensors"
    check_output_files([output, figure_path, model_path], [table_path], force=force)
    with show_activity("Smoothing"), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        table = SeriesTable(table_path, column, time_column, row_order, forecast, TableOptions(**file_options))
        names = [f"{table.column}_{suffix}" for suffix in _COLUMN_SUFFIXES]
        if existing := set(names).intersection(table.frame.columns):
            raise InputError(f"{table_path} already has the output's column {min(existing)!r}; rename it")
        analysis = analyze_series(
            table.values,
            table.positions,
            has_slope=None if trend is None else trend == "linear",
            periods=sorted(set(periods) - {0}),
            candidate_periods=() if periods else table.axis.candidate_periods,
            num_harmonics=num_harmonics,
            autoregressive_order=ar_order,
            outlier_threshold=outlier_threshold,
            device=device,
        )
        columns = dict(zip(names, [*_build_columns(analysis, probability), table.sources], strict=True))
        frame = pd.concat([table.frame, pd.DataFrame(columns, index=table.frame.index)], axis=1)
        write_table(output, [frame], separator=table.separator, decimal=table.parser.decimal)
        if model_path:
            save_model(analysis.model, model_path)
        if figure_path:
            labels = table.time_column or "Row", table.column
            write_figure(
                build_series_figure(table.times, table.values, analysis, forecast, labels, probability), figure_path
            )
    summary = _build_summary(table, analysis) | {"output": output, "figure": figure_path, "model_path": model_path}
    print_summary(summary, _format_summary, as_json=print_json)


def _build_columns(analysis: SeriesAnalysis, probability: float) -> list[Any]:
    """A time that the data say nothing about, such as in a season that is never observed, has empty cells."""
    distribution = analysis.distribution
    moments = distribution.mean, distribution.epistemic_variance.sqrt(), distribution.std
    bounds, is_known = distribution.compute_interval(probability), distribution.std.isfinite()
    estimates = [x.where(is_known, np.nan) for x in (*moments, *bounds)]
    return [x.numpy() for x in (*estimates, analysis.innovations, analysis.is_outlier)]


def _build_summary(table: SeriesTable, analysis: SeriesAnalysis) -> dict[str, Any]:
    times = table.frame[table.time_column].to_numpy() if table.time_column else table.times
    return {
        "column": table.column,
        "time_column": table.time_column,
        "step": table.axis.step_description,
        "is_evenly_spaced": bool(table.axis.is_grid),
        "model": analysis.description,
        "parameters": analysis.model.parameters,
        "converged": analysis.converged,
        "num_fit_rows": analysis.num_fit_rows,
        "has_parameter_uncertainty": analysis.is_averaged,
        **{f"num_{source}": int((table.sources == source).sum()) for source in ("observed", "filled", "forecast")},
        "num_undetermined": int(analysis.distribution.std.isinf().sum()),
        "outlier_threshold": analysis.outlier_threshold,
        "outliers": times[analysis.is_outlier.numpy()].tolist(),
        "notes": table.notes,
    }


def _format_summary(summary: dict[str, Any]) -> str:
    lines = [*summary["notes"], "Time: the order of the rows. --time-column names a column of times."]
    if summary["time_column"]:
        spacing = "steps" if summary["is_evenly_spaced"] else "uneven, with a typical step"
        lines[-1] = f"Time: {summary['time_column']!r}, {spacing} of {summary['step']}."
    values = (
        f"{name} {' '.join(f'{x:.4g}' for x in np.ravel(value))}" for name, value in summary["parameters"].items()
    )
    lines += [f"Model of {summary['column']!r}: {summary['model']}.", f"Parameters, per step: {', '.join(values)}."]
    if summary["num_fit_rows"] < summary["num_observed"]:
        lines.append(f"They are estimated from the last {summary['num_fit_rows']:,} values.")
    if not summary["converged"]:
        lines.append(NOT_CONVERGED_WARNING)
    lines.append("Observed: {num_observed:,}. Filled: {num_filled:,}. Forecast: {num_forecast:,}.".format(**summary))
    if summary["num_undetermined"]:
        lines.append(f"Rows left empty, since their season is never observed: {summary['num_undetermined']:,}.")
    outliers = [str(time).removesuffix(".0") for time in summary["outliers"]]
    listed = ", ".join(outliers[:_NUM_LISTED_OUTLIERS] + ["…"] * (len(outliers) > _NUM_LISTED_OUTLIERS))
    count = f"{len(outliers):,} ({listed})" if outliers else "none"
    lines.append(f"Outliers, over {summary['outlier_threshold']:.1f} standard deviations from their forecast: {count}.")
    lines += ["They stay in the fit. To leave one out, empty its cell."] * bool(outliers)
    return "\n".join([*lines, describe_written_files(summary["output"], summary["figure"], summary["model_path"])])
