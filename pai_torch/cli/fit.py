"""`pai-torch fit`."""

__lazy_modules__ = [
    "pai_torch.cli.training_images",
    "pai_torch.cli.training_table",
    "pai_torch.core.progress",
    "pai_torch.loading",
    "pai_torch.plotting.files",
]

import time
from pathlib import Path
from typing import Any

import click

from pai_torch.cli.options import COUNT, EXISTING_PATH, PATH, add_common_options
from pai_torch.cli.outputs import build_sibling_path, check_output_files
from pai_torch.cli.summaries import NOT_CONVERGED_WARNING, describe_written_files, print_summary
from pai_torch.cli.table_options import METHOD_NAMES, MODEL_TYPE, NETWORK_TYPES, add_training_options, get_program_path
from pai_torch.cli.training_images import TrainingImages
from pai_torch.cli.training_table import TrainingTable
from pai_torch.core.progress import show_activity
from pai_torch.loading import save_model
from pai_torch.plotting.files import write_figure

_ESTIMATOR_OPTIONS = "noise_std", "prior_std", "method", "hidden_sizes", "num_members", "max_steps"


def _parse_sizes(_: click.Context, __: click.Parameter, text: str | None) -> tuple[int, ...] | None:
    return None if text is None else tuple(COUNT(part) for part in text.replace(",", " ").split())


@click.command("fit")
@click.argument("data_path", metavar="TABLE_OR_DIRECTORY", type=EXISTING_PATH)
@click.option(
    "--model-type", type=MODEL_TYPE, help="The model.  [default: gp, pyro with --program, and ensemble for images]"
)
@click.option("--output", type=PATH, help="The saved model.  [default: models/<table>-<model type>.safetensors]")
@click.option("--noise-std", type=float, help="The known noise, in the target's units.  [default: learned]")
@click.option("--prior-std", type=float, help="The weights' prior; inf is flat in a linear model.  [default: learned]")
@click.option("--method", help=f"exact or sparse for a GP; otherwise one of {', '.join(METHOD_NAMES)}.")
@click.option("--hidden-sizes", callback=_parse_sizes, metavar="N,N", help="A network's hidden layers, for a table.")
@click.option("--num-members", type=COUNT, help="The networks in an ensemble.  [default: 5]")
@click.option("--max-steps", type=COUNT, help="The limit on a network's training steps.  [default: 20000]")
@click.option(
    "--image-size",
    type=click.IntRange(4, 512),
    default=32,
    show_default=True,
    help="Crop and resize each image to a square of this side.",
)
@add_training_options
@add_common_options
def fit_model(
    *,
    data_path: Path,
    model_type: str | None,
    output: Path | None,
    image_size: int,
    plot: bool,
    print_json: bool,
    force: bool,
    **options: Any,
) -> None:
    """Fit a model to a table or to images, and save it.

    The input is a CSV, TSV, Excel or Parquet table, or a directory with a subdirectory of images for each class.
    The same command resumes an interrupted fit of a network.
    """
    model_type = model_type or ("pyro" if options["program"] else "ensemble" if data_path.is_dir() else "gp")
    if options["program"] and model_type != "pyro":
        raise click.UsageError(f"--program does not apply to --model-type {model_type}")
    output = output or Path("models", f"{data_path.absolute().stem}-{model_type}.safetensors")
    figure_path = build_sibling_path(output, ".png") if plot and output.name else None
    check_output_files([output, figure_path], [data_path, get_program_path(options["program"])], force=force)
    parameters = {name: options.pop(name) for name in _ESTIMATOR_OPTIONS}
    if is_network := model_type in NETWORK_TYPES:
        parameters["checkpoint_path"] = build_sibling_path(output, ".checkpoint.safetensors")
    # A network shows its own progress.
    with show_activity("Fitting", enabled=not is_network):
        data = (
            TrainingImages(data_path, image_size, **options)
            if data_path.is_dir()
            else TrainingTable(data_path, **options)
        )
        model: Any = data.build_model(model_type, **parameters)
        start_time = time.perf_counter()
        summary = {"model_type": model_type, **data.fit_model(model)}
        summary |= {"seconds": round(time.perf_counter() - start_time, 2), "output": output, "figure": figure_path}
        if is_network:
            getattr(model, "estimator", model).set_params(checkpoint_path=None)
        save_model(model, output)
        if figure_path:
            write_figure(data.build_figure(model), figure_path)
    print_summary(summary, _format_summary, as_json=print_json)


def _format_summary(summary: dict[str, Any]) -> str:
    lines = [*summary["notes"], f"{summary['description']}, for {summary['target']!r} in {summary['seconds']:.1f} s."]
    lines += _describe_table(summary) if "columns" in summary else _describe_images(summary)
    if "noise_std" in summary:
        lines.append(f"Noise standard deviation: {summary['noise_std']:.4g}.")
    if not summary.get("converged", True):
        lines.append(NOT_CONVERGED_WARNING)
    hint = " `pai-torch compare` scores it on held-out rows." * ("columns" in summary)
    return "\n".join([*lines, describe_written_files(summary["output"], summary["figure"]) + hint])


def _describe_table(summary: dict[str, Any]) -> list[str]:
    lines = [
        f"Rows: {summary['num_rows']:,}. Skipped for a missing target: {summary['num_skipped_rows']:,}. "
        f"Imputed cells: {summary['num_imputed_cells']:,}."
    ]
    for kind in ("number", "date", "text"):
        if names := [repr(name) for name, value in summary["columns"].items() if value == kind]:
            lines.append(f"{kind.title()} columns: {', '.join(names[:12])}{f', … ({len(names)})' * (len(names) > 12)}.")
    return lines + [f"Ignored {name!r}: {cause}." for name, cause in summary["ignored_columns"].items()]


def _describe_images(summary: dict[str, Any]) -> list[str]:
    line = f"Images: {summary['num_rows']:,}, of {len(summary['classes'])} classes."
    if "validation_accuracy" in summary:
        line += f" Accuracy on held-out images: {summary['validation_accuracy']:.1%}."
    return [line]
