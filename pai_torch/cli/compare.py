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

from pathlib import Path
from typing import Any

import click
import pandas as pd

from pai_torch.cli.options import EXISTING_FILE, PATH, add_common_options
from pai_torch.cli.outputs import check_output_files
from pai_torch.cli.summaries import describe_written_files, print_summary
from pai_torch.cli.table_options import MODEL_TYPE, NETWORK_TYPES, add_training_options
from pai_torch.cli.training_table import TrainingTable
from pai_torch.core.progress import track_progress
from pai_torch.io.tables import check_output_suffix, write_table
from pai_torch.models.tables.comparison import cross_validate_table
from pai_torch.plotting.files import write_figure
from pai_torch.plotting.tables import build_comparison_figure


@click.command("compare")
@click.argument("table_path", metavar="TABLE", type=EXISTING_FILE)
@click.option(
    "--model-type", "model_types", type=MODEL_TYPE, multiple=True, help="A model to score. Repeatable.  [default: all]"
)
@click.option("--num-folds", type=click.IntRange(min=2), default=5, show_default=True, help="Cross-validation folds.")
@click.option("--output", type=PATH, help="The table of scores.  [default: outputs/<table>-comparison.csv]")
@add_training_options
@add_common_options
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
    check_output_files([output, figure_path], [table_path], force=force)
    table = TrainingTable(table_path, **options)
    models = {
        name: table.build_model(name, show_progress=False if name in NETWORK_TYPES else None)
        for name in model_types or table.get_model_types()
    }
    fold_seed = options["seed"] % 2**32  # scikit-learn takes 32 bits.
    with track_progress("Cross-validating", len(models) * num_folds) as advance:
        results = {
            name: cross_validate_table(model, table.frame, table.parser, num_folds, fold_seed, lambda: advance(1))
            for name, model in models.items()
        }
    scores = pd.DataFrame([{"model_type": name, **x.scores} for name, x in results.items()]).sort_values("nll")
    write_table(output, [scores])
    if figure_path:
        write_figure(build_comparison_figure(results, table.target), figure_path)
    summary = {
        "task": table.task,
        "scores": scores.to_dict("records"),
        "notes": table.notes,
        "converged": {name: x.converged for name, x in results.items()},
        "output": output,
        "figure": figure_path,
    }
    print_summary(summary, _format_summary, as_json=print_json)


def _format_summary(summary: dict[str, Any]) -> str:
    legend = "Coverage is of the 90% interval. " * (summary["task"] == "regression") + "Seconds are for one fold."
    lines = [pd.DataFrame(summary["scores"]).to_string(index=False, float_format="{:.4g}".format), legend]
    lines += [f"{name} did not converge in every fold." for name, value in summary["converged"].items() if not value]
    return "\n".join([*summary["notes"], *lines, describe_written_files(summary["output"], summary["figure"])])
