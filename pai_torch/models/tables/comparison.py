"""Cross-validation of a table model."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from sklearn.base import clone, is_classifier
from sklearn.model_selection import KFold, StratifiedKFold

from pai_torch.core.errors import InputError
from pai_torch.core.scores import Predictive, compute_scores
from pai_torch.io.tables import ColumnParser
from pai_torch.models.tables.model import TableModel, merge_distributions


@dataclass(frozen=True)
class CrossValidation:
    """`distribution` predicts each of `targets` from the other folds. `scores` include the seconds for one fold."""

    distribution: Predictive
    targets: NDArray[Any]
    scores: dict[str, float]
    converged: bool


def cross_validate_table(
    model: TableModel, frame: pd.DataFrame, parser: ColumnParser, num_folds: int, seed: int, on_fold: Callable[[], None]
) -> CrossValidation:
    targets, has_target = model.parse_targets(frame, parser)
    frame, splitter = frame[has_target], KFold
    if len(frame) < num_folds:
        raise InputError(f"{num_folds} folds need as many rows with a target, but there are {len(frame)}")
    if is_classifier(model.estimator):
        counts, splitter = pd.Series(targets).astype(str).value_counts(), StratifiedKFold
        if counts.iloc[-1] < num_folds:
            raise InputError(
                f"{num_folds} folds need as many rows of the class {counts.index[-1]!r}, which has {counts.iloc[-1]}"
            )
        # Every fold spells a label alike.
        frame = frame.assign(**{model.target: targets})
    # A fold alone may leave the order of a date's fields, or a decimal mark, ambiguous.
    model.fit_columns(frame, parser)
    parts, converged, start_time = [], True, time.perf_counter()
    for training_rows, test_rows in splitter(num_folds, shuffle=True, random_state=seed).split(targets, targets):
        fold_model = copy.copy(model)
        fold_model.estimator = clone(model.estimator)
        fold_model.fit(frame.iloc[training_rows], parser)
        parts.append(
            (torch.from_numpy(np.array(test_rows)), fold_model.predict_distribution(frame.iloc[test_rows], parser))
        )
        converged &= bool(fold_model.estimator.get_summary().get("converged", True))
        on_fold()
    seconds, distribution = (time.perf_counter() - start_time) / num_folds, merge_distributions(parts)
    losses = -distribution.log_prob(targets)
    scores = {"nll_standard_error": float(losses.std()) / len(losses) ** 0.5, "seconds": seconds}
    return CrossValidation(distribution, targets, compute_scores(distribution, targets) | scores, converged)
