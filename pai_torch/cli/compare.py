"""`pai-torch compare`."""

__lazy_modules__ = [
    "pandas",
    "pai_torch.cli.training_table",
    "pai_torch.core.progress",
    "pai_torch.io.tables",
    "pai_torch.models.tables.comparison",
    "pai_torch.plotting.files",
    "pai_torch.plotting.tables",
]

import json
from pathlib import Path
from typing import Any

import click
import pandas as pd

from pai_torch.cli.outputs import check_output_files
from pai_torch.cli.table_options import MODEL_TYPES, NETWORK_TYPES, add_training_options
from pai_torch.cli.training_table import TrainingTable
from pai_torch.core.progress import track_progress
from pai_torch.io.tables import check_output_suffix, write_table
from pai_torch.models.tables.comparison import cross_validate_table
from pai_torch.plotting.files import write_figure
from pai_torch.plotting.tables import build_comparison_figure

_MODEL_TYPE = click.Choice(list(MODEL_TYPES), case_sensitive=False)


@click.command("compare")
@click.argument("table_path", metavar="TABLE", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--model-type", "model_types", type=_MODEL_TYPE, multiple=True, help="Repeatable.  [default: all]")
@click.option("--num-folds", type=click.IntRange(min=2), default=5, show_default=True)
@click.option("--output", type=click.Path(path_type=Path), help="[default: outputs/<table>-comparison.csv]")
@add_training_options
def compare_models(
    *,
    table_path: Path,
    model_types: tuple[str, ...],
    num_folds: int,
    output: Path | None,
    plot: bool,
    print_json: bool,
    force: bool,
    **options: Any,
) -> None:
    """Cross-validate every model type on a table."""
    output = output or Path("outputs", f"{table_path.stem}-comparison.csv")
    check_output_suffix(output)
    figure_path = output.with_suffix(".png") if plot else None
    paths = [path for path in (output, figure_path) if path]
    check_output_files(paths, [table_path], force=force)
    table = TrainingTable(table_path, **options)
    models = {
        name: table.build_model(name, show_progress=False if name in NETWORK_TYPES else None)
        for name in model_types or table.get_model_types()
    }
    with track_progress("Cross-validating", len(models) * num_folds) as advance:
        results = {
            name: cross_validate_table(model, table.frame, table.parser, num_folds, options["seed"], lambda: advance(1))
            for name, model in models.items()
        }
    scores = pd.DataFrame([{"model_type": name, **x.scores} for name, x in results.items()]).sort_values("nll")
    write_table(output, [scores])
    if figure_path:
        write_figure(build_comparison_figure(results, table.target), figure_path)
    if print_json:
        summary = {"task": table.task, "scores": scores.to_dict("records"), "notes": table.notes}
        summary["converged"] = {name: x.converged for name, x in results.items()}
        click.echo(json.dumps(summary | {"output": output, "figure": figure_path}, default=str))
    else:
        legend = "Coverage is of the 90% interval. " * (table.task == "regression") + "Seconds are for one fold."
        lines = [scores.to_string(index=False, float_format="{:.4g}".format), legend]
        lines += [f"{name} did not converge in every fold." for name, x in results.items() if not x.converged]
        click.echo("\n".join([*table.notes, *lines, f"Wrote {' and '.join(map(str, paths))}."]))
