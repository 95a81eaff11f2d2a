"""The results of a run of `--command`, kept beside the table until the run ends with all of them in it."""

import json
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

from pai_torch.bayesopt.trials import Params
from pai_torch.cli.trial_table import TrialRow, TrialTable, update_table
from pai_torch.core.errors import InputError
from pai_torch.io.run_directory import write_json


class Journal:
    """It restores a result if the table could not be written, or if an editor saved an older copy over it."""

    def __init__(self, table_path: Path, read_table: Callable[[], TrialTable]) -> None:
        self.path, self._read_table = table_path.with_name(f"{table_path.name}.journal"), read_table
        self._entries: list[dict[str, Any]] = []

    def recover(self) -> None:
        """Move the results that an earlier run left into the table."""
        try:
            self._entries = json.loads(self.path.read_bytes()) if self.path.exists() else []
        except ValueError as error:
            raise InputError(f"{self.path} is damaged ({error}); copy its results to the table and delete it") from None
        if self._entries:
            click.echo(
                f"Restoring any of the {len(self._entries)} results in {self.path} that the table lacks.", err=True
            )
        self.close()

    def add_result(self, table: TrialTable, params: Params, cells: dict[str, Any]) -> None:
        """Record the outcome `cells` of a trial. `table` is from before it ran."""
        # A setting can be repeated, so an entry says which of its finished rows it is.
        repetition = sum(row.outcomes is not None for row in _find_rows(table, params))
        self._entries.append({"params": params, "cells": cells, "repetition": repetition})
        write_json(self.path, self._entries)

    def restore_results(self) -> TrialTable:
        """Write each result that the table lacks, and return the table."""
        try:
            table = self._read_table()
            for entry in self._entries:
                if not _has_result(table, entry):
                    update_table(self._read_table, partial(_write_result, entry))
                    table = self._read_table()
        except (InputError, OSError) as error:
            if not self._entries:
                raise
            message = f"{str(error).rstrip('.')}. The results are safe in {self.path}; correct this and run again."
            raise InputError(message) from None
        return table

    def close(self) -> None:
        """Move the results into the table, and delete the file."""
        if self._entries:
            self.restore_results()
        self.path.unlink(missing_ok=True)
        self._entries = []


def _find_rows(table: TrialTable, params: Params) -> list[TrialRow]:
    def is_same(value: Any, other: Any) -> bool:
        # A spreadsheet saves about 10 significant digits.
        return math.isclose(value, other, rel_tol=1e-8) if type(value) is type(other) is float else value == other

    return [row for row in table.rows if all(is_same(value, params.get(name)) for name, value in row.params.items())]


def _has_result(table: TrialTable, entry: dict[str, Any]) -> bool:
    return sum(row.outcomes is not None for row in _find_rows(table, entry["params"])) > entry["repetition"]


def _write_result(entry: dict[str, Any], table: TrialTable) -> None:
    if blank_rows := [row for row in _find_rows(table, entry["params"]) if row.is_blank]:
        table.fill_row(blank_rows[0], entry["cells"])
    else:
        table.append_rows([entry["params"] | entry["cells"]])
