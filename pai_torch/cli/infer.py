"""`pai-torch infer`."""

__lazy_modules__ = [
    "pandas",
    "pai_torch.cli.program_files",
    "pai_torch.inference",
    "pai_torch.io.tables",
    "pai_torch.plotting.files",
    "pai_torch.plotting.posterior",
]

import sys
import time
import warnings
from pathlib import Path
from typing import Any

import click
import pandas as pd

from pai_torch.cli.options import COUNT, EXISTING_FILE, PATH, add_common_options, add_seed_option
from pai_torch.cli.outputs import check_output_files
from pai_torch.cli.program_files import load_program, read_program_arguments
from pai_torch.cli.summaries import describe_written_directory, print_summary
from pai_torch.cli.table_options import METHOD_NAMES, get_program_path
from pai_torch.core.errors import ConvergenceWarning
from pai_torch.inference import Posterior, infer_posterior
from pai_torch.io.tables import write_table
from pai_torch.plotting.files import write_figure
from pai_torch.plotting.posterior import build_pair_figure, build_predictive_figure, build_trace_figure

_FILE_NAMES = ("samples.csv", "summary.csv", "trace.png", "pairs.png", "predictive.png")
_MAX_NUM_PRINTED_ROWS = 40


@click.command("infer")
@click.argument("reference", metavar="PROGRAM.py:NAME")
@click.argument("data_path", metavar="[DATA.json]", required=False, type=EXISTING_FILE)
@click.option(
    "--method",
    type=click.Choice(METHOD_NAMES, case_sensitive=False),
    default="hmc",
    show_default=True,
    help="The inference method.",
)
@click.option(
    "--guide",
    type=click.Choice(["auto", "full_rank", "mean_field"], case_sensitive=False),
    default="auto",
    show_default=True,
    help="The variational family of --method svi.",
)
@click.option("--num-chains", type=COUNT, help="Markov chains.  [default: 16 or 32; 4 for nuts]")
@click.option("--num-samples", type=COUNT, help="Posterior samples of each chain, at least.")
@click.option("--min-ess", default=1000, show_default=True, help="The effective sample size to reach.")
@click.option(
    "--output-directory", type=PATH, help="For the samples and the figures.  [default: outputs/<program>-infer]"
)
@add_seed_option
@add_common_options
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
    """Sample the posterior of a Pyro program.

    Its arguments are the members of the JSON object in DATA.json. The exit status is 1 if the run did not converge.
    """
    program_path = get_program_path(reference)
    directory = output_directory or Path("outputs", f"{(program_path or Path()).stem}-infer")
    paths = [directory / name for name in _FILE_NAMES]
    check_output_files(paths, [program_path, data_path], force=force)
    program = load_program(reference)
    arguments, start_time = read_program_arguments(data_path, program), time.perf_counter()
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        posterior = infer_posterior(program, model_kwargs=arguments, **options)
    seconds, statistics = round(time.perf_counter() - start_time, 2), posterior.compute_summary()
    write_table(paths[0], [_build_sample_table(posterior)])
    write_table(paths[1], [statistics.reset_index(names="name")])
    for path in paths[2:]:
        path.unlink(missing_ok=True)
    if plot:
        write_figure(build_trace_figure(posterior), paths[2])
        write_figure(build_pair_figure(posterior), paths[3])
        if posterior.observations:
            write_figure(build_predictive_figure(posterior, options["seed"]), paths[4])
    summary = {
        "method": posterior.method,
        "converged": posterior.converged,
        **vars(posterior.diagnostics),
        "summary": statistics.to_dict("index"),
        "seconds": seconds,
        "output_directory": directory,
    }
    lines = (
        _format_statistics(statistics),
        f"{posterior.describe_convergence()}.",
        describe_written_directory(summary, paths[2].name if plot else None),
    )
    print_summary(summary, lambda _: "\n".join(lines), as_json=print_json)
    if not posterior.converged:
        sys.exit(1)


def _format_statistics(statistics: pd.DataFrame) -> str:
    formatters = {"ess_bulk": "{:.0f}".format, "ess_tail": "{:.0f}".format, "r_hat": "{:.3f}".format}
    return statistics.to_string(max_rows=_MAX_NUM_PRINTED_ROWS, float_format="{:.4g}".format, formatters=formatters)


def _build_sample_table(posterior: Posterior) -> pd.DataFrame:
    index = pd.MultiIndex.from_product(list(map(range, posterior.is_divergent.shape)), names=["chain__", "sample__"])
    values = posterior.samples.stack_columns().flatten(0, 1).numpy()
    return pd.DataFrame(values, index, posterior.get_column_names()).reset_index()
