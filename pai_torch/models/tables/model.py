"""An estimator together with the encoding of a table's columns."""

import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from sklearn.base import is_classifier
from sklearn.exceptions import NotFittedError

from pai_torch.core.class_predictive import ClassPredictive
from pai_torch.core.errors import InputError
from pai_torch.core.predictive import GaussianMixturePredictive, MergedPredictive
from pai_torch.core.scores import Predictive
from pai_torch.io.tables import ColumnParser, find_column
from pai_torch.models.base import Classifier, Regressor
from pai_torch.models.tables.columns import NUM_IMPUTATIONS, Array, ColumnEncoding, is_identifier

_MAX_NUM_FEATURE_VALUES = 500_000_000
_NUM_CHUNK_VALUES = 2**22
_MAX_NUM_REPORTED_LEVELS = 5
_MAX_NUM_MISSING_ROWS = 500


@dataclass
class PredictionReport:
    """Counts of cells by column, over all calls that it was passed to, and the first few unseen levels."""

    num_missing_cells: Counter[str] = field(default_factory=Counter)
    num_unseen_cells: Counter[str] = field(default_factory=Counter)
    unseen_levels: dict[str, list[str]] = field(default_factory=dict)


class TableModel:
    """Fits `estimator` to predict the column `target` of a data frame from the others, which are matched by name.

    Text is one-hot encoded, a date counts days, and a missing number gets the mean and an indicator. A cell of a kind
    that training did not have, such as an unseen level, is averaged over the training values, which widens the result.

    Args:
        estimator: Any regressor or classifier of `pai_torch.models`. `fit` fits it in place.
        ignored_columns: Not features. Empty columns and identifiers are left out too.
        text_columns: Categories, even if they hold numbers.

    Attributes:
        columns_: The encoding of each feature column.
        report_: What `fit` used, skipped and imputed.
    """

    def __init__(
        self,
        estimator: Regressor | Classifier,
        target: str,
        ignored_columns: Iterable[str] = (),
        text_columns: Iterable[str] = (),
    ) -> None:
        self.estimator, self.target = estimator, target
        self.ignored_columns, self.text_columns = (
            [names] if isinstance(names, str) else list(names) for names in (ignored_columns, text_columns)
        )

    @classmethod
    def from_estimator(cls, estimator: Regressor | Classifier) -> Self:
        """Wrap an estimator that was fitted on a data frame of numbers."""
        if not hasattr(estimator, "feature_names_in_"):
            raise InputError("the model was fitted on an array, so it has no column names; fit it on a data frame")
        model = cls(estimator, "prediction")
        model.columns_ = [ColumnEncoding(x, "number", [], None, np.empty(0)) for x in estimator.feature_names_in_]
        model.report_ = {}
        return model

    @property
    def feature_names_(self) -> list[str]:
        """The name of each feature that the estimator sees, such as "city = Oslo"."""
        return [name for column in self.columns_ for name in column.feature_names]

    def fit(self, frame: pd.DataFrame, parser: ColumnParser | None = None) -> Self:
        """Fit to the rows of `frame` that have a target. `parser` sets how text is read as numbers and dates."""
        parser = parser or ColumnParser()
        targets, has_target = self.parse_targets(frame, parser)
        columns, codes, ignored = self.fit_columns(frame[has_target], parser)
        self.columns_: list[ColumnEncoding] = columns
        if (num_values := len(targets) * len(self.feature_names_)) > _MAX_NUM_FEATURE_VALUES:
            raise InputError(f"the features have {num_values:,} values, above the limit of {_MAX_NUM_FEATURE_VALUES:,}")
        self.estimator.fit(features := self._expand(codes), targets)
        if not is_classifier(self.estimator):
            starts = itertools.accumulate((len(column.feature_names) for column in columns), initial=0)
            self.columns_ = [
                replace(column, missing_variance=self._estimate_missing_variance(column, start, features, targets))
                for column, start in zip(columns, starts, strict=False)
            ]
        counts = {x.name: int(_find_missing(x, values).sum()) for x, values in zip(columns, codes.T, strict=True)}
        self.report_: dict[str, Any] = {
            "num_rows": len(targets),
            "num_skipped_rows": len(frame) - len(targets),
            "num_imputed_cells": sum(counts.values()),
            "columns": {column.name: column.kind for column in columns},
            "ignored_columns": ignored,
        }
        return self

    def parse_targets(self, frame: pd.DataFrame, parser: ColumnParser) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """Return the targets that are present, and their rows.

        Labels that differ in case get one spelling. Labels of a Boolean or an integer-valued column keep their values.
        """
        (cells,) = _select_columns(frame, [self.target])
        if is_classifier(self.estimator):
            keys = parser.parse_levels(cells)
            is_number = parser.infer_kind(cells) == "number"
            has_target = ~np.isnan(parser.parse_numbers(cells)) if is_number else (keys != "").to_numpy()
            spellings = keys if is_number else cells.astype(str).str.strip().groupby(keys.to_numpy()).transform("first")
            targets = spellings.to_numpy(dtype=object)
        else:
            targets = parser.parse_numbers(cells)
            has_target = ~np.isnan(targets)
        if not has_target.any():
            raise InputError(f"no row has a value in the target column {self.target!r}")
        if is_classifier(self.estimator):
            values = cells[has_target].astype(object).infer_objects().to_numpy()
            if values.dtype.kind in "biu":
                return values, has_target
            # pandas stores integers as floats if one is missing.
            if values.dtype.kind == "f" and ((values % 1 == 0) & (np.abs(values) < 2**53)).all():
                return values.astype(np.int64), has_target
        return targets[has_target], has_target

    def encode(self, frame: pd.DataFrame, parser: ColumnParser | None = None) -> Array:
        """Return the estimator's features for rows with no unknown cell, such as the training rows."""
        return self._expand(self._parse(frame, parser or ColumnParser()))

    def predict_distribution(
        self, frame: pd.DataFrame, parser: ColumnParser | None = None, report: PredictionReport | None = None
    ) -> Predictive:
        """Return a distribution for every row, in order. Missing cells and unseen levels are counted in `report`."""
        parser = parser or ColumnParser()
        codes = self._parse(frame, parser)
        if not len(codes):
            raise InputError("the table has no data rows")
        is_unknown = np.column_stack([x.find_unknown(values) for x, values in zip(self.columns_, codes.T, strict=True)])
        for column, is_column_unknown in zip(self.columns_, is_unknown.T, strict=True):
            if is_column_unknown.any() and not len(column.imputations):
                raise InputError(f"row {frame.index[is_column_unknown][0]} has no value in column {column.name!r}")
        if report is not None:
            cells = _select_columns(frame, [column.name for column in self.columns_])
            for arguments in zip(self.columns_, cells, codes.T, strict=True):
                _update_report(report, *arguments)
        num_chunk_rows = max(NUM_IMPUTATIONS, _NUM_CHUNK_VALUES // len(self.feature_names_))
        # Complete rows are apart from the others, so that they keep the estimator's own distribution.
        groups = np.isnan(codes).any(1).astype(int) + is_unknown.any(1)
        *known_groups, unknown_rows = (torch.from_numpy(np.flatnonzero(groups == group)) for group in range(3))
        parts = [
            (x, self._predict(codes[x.numpy()])) for rows in known_groups for x in rows.split(num_chunk_rows) if len(x)
        ]
        for rows in filter(len, unknown_rows.split(num_chunk_rows // NUM_IMPUTATIONS)):
            parts.append((rows, self._predict_imputed(codes[rows.numpy()], is_unknown[rows.numpy()])))
        return merge_distributions(parts)

    def predict(self, frame: pd.DataFrame) -> NDArray[Any]:
        """Return the predictive mean, or the most probable label."""
        distribution = self.predict_distribution(frame)
        mean = distribution.mean.numpy()
        return distribution.classes[mean.argmax(1)] if isinstance(distribution, ClassPredictive) else mean

    def export_state(self) -> dict[str, Any]:
        parameters = {name: getattr(self, name) for name in ("target", "ignored_columns", "text_columns")}
        return {"parameters": parameters, "columns": list(map(asdict, self.columns_)), "report": self.report_}

    @classmethod
    def from_state(cls, state: dict[str, Any], estimator: Regressor | Classifier) -> Self:
        model = cls(estimator, **state["parameters"])
        model.columns_, model.report_ = [ColumnEncoding(**column) for column in state["columns"]], state["report"]
        return model

    def fit_columns(
        self, frame: pd.DataFrame, parser: ColumnParser
    ) -> tuple[list[ColumnEncoding], Array, dict[str, str]]:
        """Return the encodings, the codes (row, column), and why each other column is ignored."""
        names = [str(name) for name in frame.columns]
        target = find_column(names, self.target)
        ignored = {find_column(names, name): "on request" for name in self.ignored_columns}
        text_columns = {find_column(names, name) for name in self.text_columns}
        # Inferring every kind first tells the parser the table's decimal mark. Sorting makes the order irrelevant.
        names = [name for name in sorted(names, key=str.casefold) if name != target and name not in ignored]
        cells = dict(zip(names, _select_columns(frame, names), strict=True))
        kinds = {name: "text" if name in text_columns else parser.infer_kind(series) for name, series in cells.items()}
        encoded: list[tuple[ColumnEncoding, Array]] = []
        for name, kind in kinds.items():
            if kind == "empty":
                ignored[name] = "empty"
            elif name not in text_columns and is_identifier(cells[name], kind, parser):
                ignored[name] = "an identifier"
            else:
                encoded.append(ColumnEncoding.from_cells(cells[name], kind, parser, seed=len(encoded)))
        if not encoded:
            causes = "".join(f"; {name!r} is ignored ({cause})" for name, cause in ignored.items())
            raise InputError(f"the table has no feature column{causes}")
        return [column for column, _ in encoded], np.stack([codes for _, codes in encoded]).T, ignored

    def _parse(self, frame: pd.DataFrame, parser: ColumnParser) -> Array:
        if not hasattr(self, "columns_"):
            raise NotFittedError("the TableModel is not fitted")
        cells = _select_columns(frame, [column.name for column in self.columns_])
        return np.stack([x.parse_codes(series, parser) for x, series in zip(self.columns_, cells, strict=True)]).T

    def _expand(self, codes: Array) -> Array:
        parts = [column.expand_codes(values) for column, values in zip(self.columns_, codes.T, strict=True)]
        return np.concatenate(parts, axis=1, dtype=np.float64)

    def _estimate_missing_variance(self, column: ColumnEncoding, start: int, features: Array, targets: Array) -> float:
        """Return the squared error that the estimator does not expect where `column` is missing.

        Its value and its indicator are the features from index `start`. The variance that the column explains counts
        as two rows, which decides the result if few training rows are missing.
        """
        if column.fill_value is None:
            return 0.0
        rows = np.random.default_rng(0).permutation(np.flatnonzero(features[:, start + 1]))[:_MAX_NUM_MISSING_ROWS]
        imputed = np.tile(features[rows[:8]], (NUM_IMPUTATIONS, 1, 1))
        imputed[..., start], imputed[..., start + 1] = column.imputations[:, None], 0
        means = self.estimator.predict_distribution(np.concatenate(imputed)).mean.view(NUM_IMPUTATIONS, -1)
        fitted = self.estimator.predict_distribution(features[rows])
        excess = ((fitted.mean - torch.from_numpy(targets[rows])).square() - fitted.variance).sum()
        return float((excess + 2 * means.var(0, correction=0).mean()).clamp(min=0)) / (len(rows) + 1)

    def _predict(self, codes: Array) -> Predictive:
        features, names = self._expand(codes), getattr(self.estimator, "feature_names_in_", None)
        result = self.estimator.predict_distribution(
            features if names is None else pd.DataFrame(features, columns=names)
        )
        # Columns are often missing together, so their estimates overlap and do not add.
        added = torch.from_numpy((np.isnan(codes) * [column.missing_variance for column in self.columns_]).max(1))
        if isinstance(result, ClassPredictive) or not added.any():
            return result
        return GaussianMixturePredictive(result.mean, result.epistemic_variance, result.aleatoric_variance + added)

    def _predict_imputed(self, codes: Array, is_unknown: NDArray[np.bool_]) -> Predictive:
        """Average over the imputations, whose spread is epistemic."""
        imputations = np.column_stack([column.imputations for column in self.columns_])
        imputed = self._predict(np.where(is_unknown, imputations[:, None], codes).reshape(-1, codes.shape[1]))

        def average(values: torch.Tensor) -> torch.Tensor:
            return values.unflatten(0, (NUM_IMPUTATIONS, -1)).mean(0)

        means, variances = imputed.mean.unflatten(0, (NUM_IMPUTATIONS, -1)), average(imputed.epistemic_variance)
        if isinstance(imputed, ClassPredictive):
            spread = ClassPredictive.from_samples(imputed.classes, means)
            information = spread.mutual_information + average(imputed.mutual_information)
            return ClassPredictive(imputed.classes, spread.mean, spread.epistemic_variance + variances, information)
        inflations = np.where(is_unknown, [column.spread_inflation for column in self.columns_], 1.0).max(1)
        variances += torch.from_numpy(inflations) * means.var(0, correction=0)
        return GaussianMixturePredictive(means.mean(0), variances, average(imputed.aleatoric_variance))


def merge_distributions(parts: list[tuple[torch.Tensor, Any]]) -> Predictive:
    return ClassPredictive.from_parts(parts) if isinstance(parts[0][1], ClassPredictive) else MergedPredictive(parts)


def _select_columns(frame: pd.DataFrame, names: Iterable[str]) -> list[pd.Series]:
    """Return the cells of each of `names`. An exact name is found in constant time, for tables with many columns."""
    indices: dict[str, list[int]] = {}
    for index, column in enumerate(frame.columns):
        indices.setdefault(str(column), []).append(index)
    names = [name if name in indices else find_column(map(str, frame.columns), name) for name in names]
    if repeated := [name for name in names if len(indices[name]) > 1]:
        raise InputError(f"the table has several columns named {repeated[0]!r}")
    return [frame.iloc[:, indices[name][0]] for name in names]


def _find_missing(column: ColumnEncoding, codes: Array) -> NDArray[np.bool_]:
    if column.kind != "text":
        return np.isnan(codes)
    return np.equal(codes, column.levels.index("") if "" in column.levels else -1)


def _update_report(report: PredictionReport, column: ColumnEncoding, cells: pd.Series, codes: Array) -> None:
    num_missing = int(_find_missing(column, codes).sum())
    if column.kind == "text":
        unknown = cells[np.isnan(codes)].astype(str).fillna("").str.strip()
        unseen = unknown[unknown != ""]
        num_missing += len(unknown) - len(unseen)
        if len(unseen):
            report.num_unseen_cells[column.name] += len(unseen)
            levels = dict.fromkeys([*report.unseen_levels.get(column.name, []), *unseen.unique()])
            report.unseen_levels[column.name] = list(levels)[:_MAX_NUM_REPORTED_LEVELS]
    if num_missing:
        report.num_missing_cells[column.name] += num_missing
