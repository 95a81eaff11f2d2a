"""`pai-torch optimize`."""

__lazy_modules__ = [
    "filelock",
    "pai_torch.cli.trial_process",
    "pai_torch.cli.trial_study",
    "pai_torch.cli.trial_summary",
    "pai_torch.cli.trial_table",
    "pai_torch.core.progress",
    "pai_torch.io.tables",
    "pai_torch.plotting.files",
    "pai_torch.plotting.optimization",
]

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import click
import filelock

from pai_torch.cli.options import (
    EXISTING_FILE,
    SEED,
    StrictFloatRange,
    add_device_option,
    add_json_option,
    add_plot_option,
)
from pai_torch.cli.outputs import check_output_files
from pai_torch.cli.summaries import print_summary
from pai_torch.cli.table_options import add_format_options
from pai_torch.cli.trial_process import parse_command
from pai_torch.cli.trial_study import Study
from pai_torch.cli.trial_summary import format_summary, summarize_trials
from pai_torch.cli.trial_table import create_table
from pai_torch.core.errors import InputError
from pai_torch.core.progress import show_activity
from pai_torch.io.tables import TableOptions
from pai_torch.plotting.files import write_figure
from pai_torch.plotting.optimization import build_optimization_figure

_DEFAULT_NUM_TRIALS = 30


@click.command("optimize")
@click.argument("space_path", metavar="SPACE", type=EXISTING_FILE)
@click.argument("table_path", metavar="TABLE", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--num-suggestions", type=click.IntRange(0, 100), help="The rows to add; 0 only reports.  [default: 1]")
@click.option("--command", help="Run each trial as COMMAND --name=value ..., whose last output line is the result.")
@click.option(
    "--num-trials",
    type=click.IntRange(1, 3000),
    help=f"With --command: stop when the table has this many finished rows.  [default: {_DEFAULT_NUM_TRIALS}]",
)
@click.option("--timeout", type=StrictFloatRange(0, 1e9, min_open=True), help="With --command: seconds for each trial.")
@add_format_options
@click.option("--seed", type=SEED, help="The same seed repeats a result.  [default: that of SPACE, or 0]")
@add_device_option
@add_plot_option
@add_json_option
def optimize_trials(
    *,
    space_path: Path,
    table_path: Path,
    num_suggestions: int | None,
    command: str | None,
    num_trials: int | None,
    timeout: float | None,
    seed: int | None,
    device: str,
    plot: bool,
    print_json: bool,
    **file_options: Any,
) -> None:
    """Add the next settings to try to a table of trials.

    SPACE is a TOML file with the parameters and the objectives. TABLE (.csv, .tsv or .xlsx) is updated in place, and
    is created if it does not exist. Enter each result in its row, or the word "failed", and run this again.
    Each run redraws <table>-optimization.png beside TABLE.
    """
    if command is None and (num_trials or timeout):
        raise InputError("--num-trials and --timeout need --command; to add rows, pass --num-suggestions")
    if command is not None and num_suggestions is not None:
        raise InputError("--num-suggestions does not apply to --command; pass --num-trials")
    words = None if command is None else parse_command(command)
    options, figure_path = TableOptions(**file_options), table_path.with_name(f"{table_path.stem}-optimization.png")
    # The figure shows the table's present state, so both are updated without --force.
    check_output_files([table_path.resolve(), figure_path if plot else None], [space_path], force=True)
    study = Study(space_path, table_path, options, {"device": device} | ({} if seed is None else {"seed": seed}))
    with _lock_table(table_path.resolve()):
        create_table(table_path, study.empty_optimizer, options)
        study.journal.recover()
        suggestions = []
        if words:
            with closing(study.journal):
                study.run_trials(words, num_trials or _DEFAULT_NUM_TRIALS, timeout)
        elif num_suggestions != 0:
            with show_activity("Suggesting"):
                suggestions = study.add_suggestions(num_suggestions or 1)
        table = study.read_table()
    optimizer = study.build_optimizer(table)
    summary = summarize_trials(optimizer, table) | {"suggestions": suggestions, "notes": table.notes + study.notes}
    summary |= {"table": table_path, "figure": figure_path if plot and summary["num_completed"] else None}
    if summary["figure"]:
        write_figure(build_optimization_figure(optimizer), figure_path)
    print_summary(summary, format_summary, as_json=print_json)


@contextmanager
def _lock_table(path: Path) -> Iterator[None]:
    """The operating system releases the lock of a process that is killed."""
    lock_path = path.with_name(f".{path.name}.lock")
    try:
        with filelock.FileLock(lock_path, blocking=False):
            try:
                yield
            finally:
                # filelock rejects a lock on a deleted file, so deletion is safe while the lock is held. On Windows,
                # an open file cannot be deleted, and filelock deletes it on release.
                with suppress(OSError):
                    lock_path.unlink()
    except filelock.Timeout:
        raise InputError(f"another run of pai-torch optimize is updating {path}; wait until it ends") from None
