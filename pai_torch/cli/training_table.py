"""A training table, and the models that the options describe for it."""

__lazy_modules__ = ["matplotlib.figure", "pai_torch.plotting.tables"]

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from pai_torch import models
from pai_torch.cli.program_files import load_program
from pai_torch.cli.table_options import MODEL_TYPES
from pai_torch.core.errors import InputError
from pai_torch.io.tables import ColumnParser, TableOptions, find_column, open_table
from pai_torch.models.tables.model import TableModel
from pai_torch.plotting.tables import build_fit_figure


def build_estimator(model_type: str, task: str, **parameters: Any) -> Any:
    """`parameters` are those of the estimator, and None leaves the default."""
    estimator = getattr(models, MODEL_TYPES[model_type][task])()
    stated = {name: value for name, value in parameters.items() if value is not None}
    for name in stated.keys() - estimator.get_params():
        raise InputError(f"--{name.replace('_', '-')} does not apply to {task} by --model-type {model_type}")
    return estimator.set_params(**stated)


class TrainingTable:
    def __init__(
        self,
        path: Path,
        *,
        target: str | None,
        task: str | None,
        ignored_columns: Sequence[str],
        text_columns: Sequence[str],
        program: str | None,
        seed: int,
        device: str,
        **file_options: Any,
    ) -> None:
        if target is None:
            raise InputError("Missing option '--target', the column to predict")
        self._program = program and load_program(program)
        options = TableOptions(**file_options)
        table = open_table(path, options, expected_columns=[target])
        self.target, self.parser = find_column(table.columns, target), ColumnParser(options, table.separator)
        self.frame, self.notes = table.read_all(), table.notes
        if self.frame.empty:
            raise InputError(f"{path} has no data rows")
        kinds = self.parser.infer_kinds(self.frame)
        self.task = task or ("regression" if program else self._infer_task(kinds[self.target]))
        self._columns, self._parameters = (ignored_columns, text_columns), {"random_state": seed, "device": device}

    def get_model_types(self) -> list[str]:
        return [name for name, classes in MODEL_TYPES.items() if self.task in classes]

    def build_model(self, model_type: str, **parameters: Any) -> TableModel:
        if model_type not in (supported := self.get_model_types()):
            raise InputError(f"--model-type {model_type} does no {self.task}; pass --task, or one of {supported}")
        parameters["program"] = self._program if model_type == "pyro" else None
        estimator = build_estimator(model_type, self.task, **self._parameters, **parameters)
        return TableModel(estimator, self.target, *self._columns)

    def fit_model(self, model: TableModel) -> dict[str, Any]:
        """Return the summary."""
        model.fit(self.frame, self.parser)
        return {
            "task": self.task,
            "target": self.target,
            **model.estimator.get_summary(),
            **model.report_,
            "notes": self.notes,
        }

    def build_figure(self, model: TableModel) -> Figure:
        return build_fit_figure(model, self.frame, self.parser)

    def _infer_task(self, kind: str) -> str:
        if kind == "date":
            raise InputError(f"the target {self.target!r} holds dates; convert it to a number, such as a count of days")
        if kind == "text":
            return "classification"
        values = self.parser.parse_numbers(self.frame[self.target])
        return "classification" if np.unique(values[~np.isnan(values)]).tolist() == [0, 1] else "regression"
