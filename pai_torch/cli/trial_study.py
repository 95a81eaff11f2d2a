"""A space file and its table of trials, as `pai-torch optimize` works on them."""

import math
import os
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from pai_torch.bayesopt import BayesianOptimizer, FloatParameter, SpaceExhaustedError
from pai_torch.bayesopt.description import parse_arguments
from pai_torch.bayesopt.optimizer import MAX_NUM_TRIALS
from pai_torch.bayesopt.trials import Params
from pai_torch.cli.trial_journal import Journal
from pai_torch.cli.trial_process import TrialFailedError, build_arguments, run_trial
from pai_torch.cli.trial_summary import format_values
from pai_torch.cli.trial_table import FAILURE_MARKERS, TrialTable, update_table
from pai_torch.core.devices import resolve_device
from pai_torch.core.errors import InputError
from pai_torch.core.progress import track_progress
from pai_torch.io.tables import TableOptions

_MAX_NUM_INITIAL_FAILURES = 5


class Study:
    """The table is the only state: each step reads it again, so the user can edit it at any time."""

    def __init__(self, space_path: Path, table_path: Path, options: TableOptions, overrides: dict[str, Any]) -> None:
        resolve_device(overrides["device"])  # An unavailable device is not an error of the space file.
        try:
            arguments = parse_arguments(tomllib.loads(space_path.read_text(encoding="utf-8-sig")))
            self._arguments: dict[str, Any] = {"seed": 0} | arguments | overrides
            self.empty_optimizer = BayesianOptimizer(**self._arguments)
        except ValueError as error:
            raise InputError(f"{space_path} is not a valid space file: {error}") from None
        self.read_table: Callable[[], TrialTable] = lambda: TrialTable(table_path, options, self.empty_optimizer)
        self.journal, self.notes = Journal(table_path.resolve(), self.read_table), list[str]()
        if table_path.suffix.lower() not in (".csv", ".tsv", ".txt", ".xlsx"):
            raise InputError(f"cannot update {table_path}: its suffix must be .csv, .tsv, .txt or .xlsx")
        if table_path.exists() and not os.access(table_path, os.W_OK):
            raise InputError(f"cannot update {table_path}: it is read-only")

    def build_optimizer(self, table: TrialTable) -> BayesianOptimizer:
        """Return an optimizer whose trial numbers are the indices of `table.rows`."""
        if len(table.rows) > MAX_NUM_TRIALS:
            raise InputError(f"the table has {len(table.rows):,} trials, and the limit is {MAX_NUM_TRIALS:,}")
        optimizer = BayesianOptimizer(**self._arguments)
        for row in table.rows:
            if row.outcomes is None:
                optimizer.add_pending_trial(row.params)
            else:
                optimizer.add_trial(row.params, row.outcomes)
        return optimizer

    def add_suggestions(self, num_suggestions: int) -> list[Params]:
        """Append pending rows to the table. They are fewer than `num_suggestions` if the space is exhausted."""

        def append(table: TrialTable) -> list[Params]:
            optimizer = self.build_optimizer(table)
            settings = [_round_setting(optimizer, x.params) for x in optimizer.ask_batch(num_suggestions)]
            table.append_rows(settings)
            return settings

        try:
            settings = update_table(self.read_table, append)
        except SpaceExhaustedError:
            settings = []
        if len(settings) < num_suggestions:
            self.notes.append("The space is exhausted. To repeat settings, put noisy = true in the space file.")
        return settings

    def run_trials(self, words: Sequence[str], num_trials: int, timeout: float | None) -> None:
        """Run the rows with blank outcomes, and then new ones, until `num_trials` rows are finished."""
        outcomes, num_failures, table = self.empty_optimizer.outcomes, 0, self.read_table()
        with track_progress("Running trials", num_trials - _count_finished(table)) as advance:
            while (num_finished := _count_finished(table)) < num_trials:
                settings = [row.params for row in table.rows if row.is_blank] or self.add_suggestions(1)
                if not settings:
                    return
                params, cells = settings[0], dict[str, Any]()
                try:
                    cells = run_trial(build_arguments(words, params), outcomes, timeout)
                    report = format_values(cells)
                except TrialFailedError as error:
                    cells, report = dict.fromkeys(outcomes.names, FAILURE_MARKERS[0]), f"failed: {error}"
                    num_failures += 1
                self.journal.add_result(table, params, cells)
                table = self.journal.restore_results()
                click.echo(f"Trial {num_finished + 1} of {num_trials}: {format_values(params)}: {report}", err=True)
                advance(1)
                if num_failures >= _MAX_NUM_INITIAL_FAILURES and not any(row.is_completed for row in table.rows):
                    raise InputError(
                        f"{num_failures} trials failed and none succeeded; the last {report}. If --command is at "
                        "fault, correct it and clear the cells that say 'failed'. Otherwise run again to continue."
                    )


def _count_finished(table: TrialTable) -> int:
    return sum(row.outcomes is not None for row in table.rows)


def _round_setting(optimizer: BayesianOptimizer, params: Params) -> Params:
    """Round continuous values to about a millionth of their range, unless a constraint needs all digits."""
    constrained_names = {name for constraint in optimizer.space.constraints for name in constraint.coefficients}
    rounded = dict(params)
    for name, x in optimizer.space.parameters.items():
        if type(x) is FloatParameter and x.step is None and name not in constrained_names:
            scale = min(params[name], x.high - x.low) if x.log else x.high - x.low
            rounded[name] = x.decode(round(params[name], 6 - math.floor(math.log10(scale))))
    return rounded
