"""`pai-torch fit`."""

__lazy_modules__ = [
    "pai_torch.cli.training_table",
    "pai_torch.core.progress",
    "pai_torch.loading",
    "pai_torch.plotting.files",
    "pai_torch.plotting.tables",
]

import json
import time
from pathlib import Path
from typing import Any

import click

from pai_torch.cli.outputs import check_output_files
from pai_torch.cli.table_options import METHOD_NAMES, MODEL_TYPES, add_training_options
from pai_torch.cli.training_table import TrainingTable
from pai_torch.core.progress import show_activity
from pai_torch.loading import save_model
from pai_torch.plotting.files import write_figure
from pai_torch.plotting.tables import build_fit_figure


@click.command("fit")
@click.argument("table_path", metavar="TABLE", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--model-type", type=click.Choice(list(MODEL_TYPES), False), help="[default: gp, or pyro with --program]")
@click.option("--output", type=click.Path(path_type=Path), help="[default: models/<table>-<model type>.safetensors]")
@click.option("--noise-std", type=float, help="The known noise, in the target's units.  [default: learned]")
@click.option("--prior-std", type=float, help="Of a linear model's weights; inf is flat.  [default: learned]")
@click.option("--method", help=f"exact or sparse for a GP; otherwise one of {', '.join(METHOD_NAMES)}.")
@add_training_options
def fit_table(
    *,
    table_path: Path,
    model_type: str | None,
    output: Path | None,
    noise_std: float | None,
    prior_std: float | None,
    method: str | None,
    plot: bool,
    print_json: bool,
    force: bool,
    **options: Any,
) -> None:
    """Fit a model to a CSV, TSV, Excel or Parquet table, and save it."""
    model_type = model_type or ("pyro" if options["program"] else "gp")
    if options["program"] and model_type != "pyro":
        raise click.UsageError(f"--program does not apply to --model-type {model_type}")
    output = output or Path("models", f"{table_path.stem}-{model_type}.safetensors")
    figure_path = output.with_name(f"{output.name.removesuffix('.safetensors')}.png") if plot and output.name else None
    check_output_files([path for path in (output, figure_path) if path], [table_path], force=force)
    with show_activity("Fitting"):
        table = TrainingTable(table_path, **options)
        model = table.build_model(model_type, noise_std=noise_std, prior_std=prior_std, method=method)
        start_time = time.perf_counter()
        model.fit(table.frame, table.parser)
        seconds = round(time.perf_counter() - start_time, 2)
        save_model(model, output)
        if figure_path:
            write_figure(build_fit_figure(model, table.frame, table.parser), figure_path)
    summary = {"model_type": model_type, "task": table.task, "target": table.target, **model.estimator.get_summary()}
    summary |= {**model.report_, "notes": table.notes, "seconds": seconds, "output": output, "figure": figure_path}
    click.echo(json.dumps(summary, default=str) if print_json else _format_summary(summary))


def _format_summary(summary: dict[str, Any]) -> str:
    lines = [*summary["notes"], f"{summary['description']}, for {summary['target']!r} in {summary['seconds']:.1f} s."]
    lines.append(
        f"Rows: {summary['num_rows']:,}. Skipped for a missing target: {summary['num_skipped_rows']:,}. "
        f"Imputed cells: {summary['num_imputed_cells']:,}."
    )
    for kind in ("number", "date", "text"):
        if names := [repr(name) for name, value in summary["columns"].items() if value == kind]:
            lines.append(f"{kind.title()} columns: {', '.join(names[:12])}{f', … ({len(names)})' * (len(names) > 12)}.")
    lines += [f"Ignored {name!r}: {cause}." for name, cause in summary["ignored_columns"].items()]
    if "noise_std" in summary:
        lines.append(f"Noise standard deviation: {summary['noise_std']:.4g}.")
    if not summary.get("converged", True):
        lines.append("The fit did not converge, so its uncertainty may be wrong.")
    files = " and ".join(str(summary[key]) for key in ("output", "figure") if summary[key])
    return "\n".join([*lines, f"Wrote {files}. `pai-torch compare` scores it on held-out rows."])
