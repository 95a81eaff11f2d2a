"""`pai-torch infer`."""

__lazy_modules__ = [
    "pandas",
    "pai_torch.cli.program_files",
    "pai_torch.inference",
    "pai_torch.io.tables",
    "pai_torch.plotting.files",
    "pai_torch.plotting.posterior",
]

import json
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import click
import pandas as pd

from pai_torch.cli.outputs import check_output_files
from pai_torch.cli.program_files import load_program, read_program_arguments
from pai_torch.cli.table_options import METHOD_NAMES
from pai_torch.core.errors import ConvergenceWarning
from pai_torch.inference import Posterior, infer_posterior
from pai_torch.io.tables import write_table
from pai_torch.plotting.files import write_figure
from pai_torch.plotting.posterior import build_pair_figure, build_predictive_figure, build_trace_figure

_FILE_NAMES = ("samples.csv", "summary.csv", "trace.png", "pairs.png", "predictive.png")
_MAX_NUM_PRINTED_ROWS = 40


@click.command("infer")
@click.argument("reference", metavar="PROGRAM.py:NAME")
@click.argument(
    "data_path", metavar="[DATA.json]", required=False, type=click.Path(True, dir_okay=False, path_type=Path)
)
@click.option("--method", type=click.Choice(METHOD_NAMES, False), default="hmc", show_default=True)
@click.option("--guide", type=click.Choice(["auto", "full_rank", "mean_field"]), default="auto", help="For svi.")
@click.option("--num-chains", type=int)
@click.option("--num-samples", type=int, help="For each chain, at least.")
@click.option("--min-ess", default=1000, show_default=True, help="The effective sample size to reach.")
@click.option("--seed", type=click.IntRange(min=0), default=0, show_default=True)
@click.option("--device", default="auto", show_default=True, metavar="[auto|cpu|cuda]")
@click.option("--output-directory", type=click.Path(path_type=Path), help="[default: outputs/<program>-infer]")
@click.option("--plot/--no-plot", default=True, help="Draw traces, pairs and a predictive check.")
@click.option("--json", "print_json", is_flag=True, help="Print the summary as JSON.")
@click.option("--force", is_flag=True, help="Replace earlier output.")
def infer_program(
    *,
    reference: str,
    data_path: Path | None,
    output_directory: Path | None,
    plot: bool,
    print_json: bool,
    force: bool,
    **options: Any,
) -> None:
    """Sample the posterior of a Pyro program, whose arguments are the members of a JSON object.

    The exit status is 1 if the run did not converge.
    """
    program_path = Path(reference.rpartition(":")[0])
    directory = output_directory or Path("outputs", f"{program_path.stem}-infer")
    paths = [directory / name for name in _FILE_NAMES]
    check_output_files(paths, [path for path in (program_path, data_path) if path], force=force)
    program = load_program(reference)
    arguments, start_time = read_program_arguments(data_path, program), time.perf_counter()
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        posterior = infer_posterior(program, model_kwargs=arguments, **options)
    seconds, summary = round(time.perf_counter() - start_time, 2), posterior.compute_summary()
    write_table(paths[0], [_build_sample_table(posterior)])
    write_table(paths[1], [summary.reset_index(names="name")])
    for path in paths[2:]:
        path.unlink(missing_ok=True)
    if plot:
        write_figure(build_trace_figure(posterior), paths[2])
        write_figure(build_pair_figure(posterior), paths[3])
        if posterior.observations:
            write_figure(build_predictive_figure(posterior, options["seed"]), paths[4])
    if print_json:
        document = {"method": posterior.method, "converged": posterior.converged, **vars(posterior.diagnostics)}
        document |= {"summary": json.loads(summary.to_json(orient="index", double_precision=15)), "seconds": seconds}
        click.echo(json.dumps(document | {"output_directory": directory}, default=str))
    else:
        formatters = {"ess_bulk": "{:.0f}".format, "ess_tail": "{:.0f}".format, "r_hat": "{:.3f}".format}
        click.echo(
            summary.to_string(max_rows=_MAX_NUM_PRINTED_ROWS, float_format="{:.4g}".format, formatters=formatters)
        )
        click.echo(f"{posterior.describe_convergence()}.\nWrote {directory} in {seconds:.1f} s.")
    if not posterior.converged:
        sys.exit(1)


def _build_sample_table(posterior: "Posterior") -> "pd.DataFrame":
    index = pd.MultiIndex.from_product(list(map(range, posterior.is_divergent.shape)), names=["chain__", "sample__"])
    values = posterior.samples.stack_columns().flatten(0, 1).numpy()
    return pd.DataFrame(values, index, posterior.get_column_names()).reset_index()
