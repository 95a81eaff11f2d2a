"""The user's table of trials: one row for each, with a column for each parameter and each outcome."""

__lazy_modules__ = ["pai_torch.io.tables.workbook_editing"]

import math
import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from pai_torch.bayesopt import BayesianOptimizer, CategoricalParameter
from pai_torch.bayesopt.trials import Params
from pai_torch.core.errors import InputError
from pai_torch.io.atomic import write_atomically
from pai_torch.io.tables import ColumnParser, TableOptions, find_column, open_table, write_table
from pai_torch.io.tables.cells import build_cell_error, format_cell
from pai_torch.io.tables.delimited import DelimitedReader
from pai_torch.io.tables.names import normalize_name
from pai_torch.io.tables.numbers import match_number
from pai_torch.io.tables.text_editing import TextEditor
from pai_torch.io.tables.totals import find_footer
from pai_torch.io.tables.workbook_editing import WorkbookEditor
from pai_torch.io.tables.workbooks import WorkbookReader

FAILURE_MARKERS = ("failed", "fail", "failure", "error", "timeout", "nan", "inf", "-inf")
_MAX_FILE_SIZE = 20_000_000
_MAX_NUM_ATTEMPTS = 5


class TableChangedError(InputError):
    """Another program saved the table between its reading and its replacement."""


@dataclass(frozen=True)
class TrialRow:
    """`outcomes` is None for a pending row, and NaN for a failed one. If `is_blank`, no outcome cell has text."""

    number: int
    params: Params
    outcomes: dict[str, float] | None
    is_blank: bool

    @property
    def is_completed(self) -> bool:
        return self.outcomes is not None and not any(map(math.isnan, self.outcomes.values()))


class TrialTable:
    """The content of the file at one time. An edit changes nothing but the cells that it fills."""

    def __init__(self, path: Path, options: TableOptions, optimizer: BayesianOptimizer) -> None:
        if path.stat().st_size > _MAX_FILE_SIZE:
            raise InputError(f"{path} exceeds the limit of {_MAX_FILE_SIZE // 10**6} MB for a table of trials")
        self._path, self._options, self._content = path, options, path.read_bytes()
        self._space, self._outcome_names = optimizer.space, optimizer.outcomes.names
        names = [*self._space.parameters, *self._outcome_names]
        self._table = open_table(path, options, expected_columns=names)
        self._columns = {name: find_column(self._table.columns, name) for name in names}
        if len(set(self._columns.values())) < len(names):
            raise InputError(f"two of the names {names} match one column of {path}; make them differ by more than case")
        self._parser, self.notes = ColumnParser(options, self._table.separator), self._table.notes
        self._frame = self._select_trials(self._table.read_with_totals())
        self.rows = self._parse_rows(self._frame)

    def append_rows(self, records: Sequence[dict[str, Any]]) -> None:
        editor = self._create_editor()
        editor.insert_rows(self.rows[-1].number if self.rows else None, list(map(self._locate_cells, records)))
        self._replace_content(editor)

    def fill_row(self, row: TrialRow, record: dict[str, Any]) -> None:
        editor = self._create_editor()
        editor.fill_cells(row.number, self._locate_cells(record))
        self._replace_content(editor)

    def _select_trials(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Drop totals, and rows with nothing in the columns of the space."""
        columns = list(self._columns.values())
        if (start := find_footer(frame)) < len(frame):
            # A trial can equal the sums of those above it by chance. Unlike a total, it is valid and has no label.
            is_total = "".join(map(format_cell, frame.drop(columns=columns).iloc[start])).strip()
            try:
                self._parse_rows(frame.iloc[: start + 1])
            except InputError:
                is_total = "invalid"
            if is_total:
                self.notes.append(f"Row {frame.index[start]} and any rows below it are skipped as totals.")
                frame = frame.iloc[:start]
        is_filled = [any(format_cell(cell).strip() for cell in cells) for cells in frame[columns].to_numpy()]
        return frame.loc[is_filled, columns]

    def _parse_rows(self, frame: pd.DataFrame) -> list[TrialRow]:
        cells = {name: frame[column] for name, column in self._columns.items()}
        self._parser.infer_kinds(frame[list(self._columns.values())])
        settings = zip(*(self._parse_parameter(name, cells[name]) for name in self._space.parameters), strict=True)
        texts = pd.DataFrame({x: [normalize_name(format_cell(cell)) for cell in cells[x]] for x in self._outcome_names})
        is_failed = texts.isin(FAILURE_MARKERS)
        values = [
            self._parser.parse_numbers(cells[x].mask(is_failed[x].to_numpy())).tolist() for x in self._outcome_names
        ]
        rows = []
        for number, setting, results, has_failed, is_blank in zip(
            frame.index,
            settings,
            zip(*values, strict=True),
            is_failed.any(axis=1),
            texts.eq("").all(axis=1),
            strict=True,
        ):
            try:
                row = self._space.encode(dict(zip(self._space.parameters, setting, strict=True)))
            except InputError as error:
                raise InputError(f"Row {number}: {error}.") from None
            is_pending = not has_failed and any(map(math.isnan, results))
            outcomes = None if is_pending else dict(zip(self._outcome_names, results, strict=True))
            rows.append(TrialRow(number, self._space.decode(row, snap=False), outcomes, is_blank))
        return rows

    def _parse_parameter(self, name: str, series: pd.Series) -> list[Any]:
        if isinstance(parameter := self._space.parameters[name], CategoricalParameter):
            values = [_match_choice(format_cell(cell), parameter.choices) for cell in series]
            if math.nan in values:
                raise build_cell_error(series, values.index(math.nan), f"is not one of {list(parameter.choices)}")
            return values
        values = self._parser.parse_numbers(series).tolist()
        for position, value in enumerate(values):
            if math.isnan(value):
                raise build_cell_error(series, position, "is not a number, and each trial needs all parameters")
        return values

    def _locate_cells(self, record: dict[str, Any]) -> dict[int, Any]:
        assert isinstance(self._table.reader, DelimitedReader | WorkbookReader)
        positions = {column: position for position, column in self._table.reader.header.names.items()}
        if unknown := record.keys() - self._columns.keys():
            raise InputError(f"a result has {min(unknown)!r}, which the space file does not define")
        return {positions[self._columns[name]]: value for name, value in record.items()}

    def _create_editor(self) -> TextEditor | WorkbookEditor:
        if isinstance(reader := self._table.reader, WorkbookReader):
            return WorkbookEditor(self._content, reader)
        assert isinstance(reader, DelimitedReader)
        has_point = any("." in format_cell(cell) for cell in self._frame.to_numpy().flat)
        # Semicolons go with decimal commas, unless the table shows otherwise.
        decimal = self._options.decimal or ("," if reader.separator == ";" and not has_point else self._parser.decimal)
        return TextEditor(self._content, reader, self._options.encoding, decimal)

    def _replace_content(self, editor: TextEditor | WorkbookEditor) -> None:
        try:
            content = editor.serialize()
        except UnicodeEncodeError as error:
            raise InputError(f"{self._path} cannot store a choice in its encoding: {error}") from None
        with write_atomically(self._path.resolve()) as temporary_path:
            with temporary_path.open("wb") as file:
                shutil.copymode(self._path, temporary_path)
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            if self._path.read_bytes() != self._content:
                raise TableChangedError(f"{self._path} keeps changing; close the program that writes it")


def create_table(path: Path, optimizer: BayesianOptimizer, options: TableOptions) -> None:
    """Write a header, unless the file has content."""
    if not (path.exists() and path.stat().st_size):
        frame = pd.DataFrame(columns=[*optimizer.space.parameters, *optimizer.outcomes.names])
        encoding, separator = options.encoding.removesuffix("-sig"), ";" if options.decimal == "," else None
        write_table(path.resolve(), [frame], separator=separator, encoding=encoding)


def update_table[T](read_table: Callable[[], TrialTable], edit: Callable[[TrialTable], T]) -> T:
    """Apply `edit` to the current table, and again if another program saves the table in the meantime."""
    for _ in range(_MAX_NUM_ATTEMPTS - 1):
        try:
            return edit(read_table())
        except TableChangedError:
            continue
    return edit(read_table())


def _match_choice(text: str, choices: Sequence[Any]) -> Any:
    """Return the choice that `text` spells, as typed or as a spreadsheet reformats it, or NaN."""
    number = match_number(text)
    tests: tuple[Callable[[Any], bool], ...] = (
        lambda choice: str(choice) == text,
        lambda choice: normalize_name(str(choice)).rstrip(".") == normalize_name(text).rstrip("."),
        lambda choice: number is not None and type(choice) in (int, float) and choice in number.values.values(),
    )
    return next((matches[0] for test in tests if len(matches := list(filter(test, choices))) == 1), math.nan)
