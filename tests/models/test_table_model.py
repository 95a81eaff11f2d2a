import math

import numpy as np
import pandas as pd
import pytest

from pai_torch import load_model, save_model
from pai_torch.core.errors import InputError
from pai_torch.io.tables import ColumnParser
from pai_torch.models import BayesianLinearRegression, GPClassifier, GPRegressor, TableModel
from pai_torch.models.tables.model import PredictionReport
from pai_torch.plotting.tables import build_fit_figure


def fit_flat(columns, **options):
    return TableModel(BayesianLinearRegression(prior_std=math.inf), "y", **options).fit(pd.DataFrame(columns))


@pytest.mark.parametrize("estimator", [BayesianLinearRegression(prior_std=math.inf), GPRegressor()], ids=repr)
def test_unseen_level_is_wider_and_reported(estimator):
    model = TableModel(estimator, "y").fit(pd.DataFrame({"group": list("aabb"), "y": [1, 3, 11, 13]}))
    report = PredictionReport()
    distribution = model.predict_distribution(pd.DataFrame({"Group": ["c", "a", " B", None]}), report=report)
    assert distribution.mean.tolist() == pytest.approx(
        [7, 2, 12, 7], abs=0.3 if isinstance(estimator, GPRegressor) else 1e-9
    )
    assert distribution.std[0] > 3 * distribution.std[1]
    assert vars(report) == {
        "num_missing_cells": {"group": 1},
        "num_unseen_cells": {"group": 1},
        "unseen_levels": {"group": ["c"]},
    }


def test_dates_count_days():
    model = fit_flat({"day": ["2024-02-28", "2024-02-29", "2024-03-01"], "y": [10, 12, 14]})
    assert model.predict(pd.DataFrame({"day": pd.to_datetime(["2024-03-11"])})) == pytest.approx([34])


def test_missing_targets_are_skipped_and_missing_cells_get_an_indicator():
    model = fit_flat({"x": ["1", "2", "3", "", "NA", "9"], "y": ["2", "4", "6", "50", "52", ""]})
    assert (model.report_["num_skipped_rows"], model.report_["num_imputed_cells"]) == (1, 2)
    assert model.predict(pd.DataFrame({"x": [np.nan, 5]})) == pytest.approx([51, 10])


def test_cell_missing_only_at_prediction_has_the_variance_that_its_column_explained():
    random = np.random.default_rng(0)
    x, z = random.uniform(size=(2, 2000))
    model = fit_flat({"x": x, "z": z, "y": 12 * x + z + 0.1 * random.normal(size=2000)})
    distribution = model.predict_distribution(pd.DataFrame({"z": [1.0, 1.0], "x": [None, 0.5]}))
    assert distribution.mean.tolist() == pytest.approx([7, 7], abs=0.2)
    assert distribution.variance.tolist() == pytest.approx([12, 0.01], rel=0.1)


@pytest.mark.parametrize("num_missing", [1, 100])
def test_missing_cell_has_the_variance_of_its_column_however_often_training_had_it(num_missing):
    random = np.random.default_rng(0)
    x = random.uniform(size=1000)
    model = fit_flat(
        {"x": np.where(np.arange(1000) < num_missing, np.nan, x), "y": 12 * x + random.normal(0, 0.1, 1000)}
    )
    assert float(model.predict_distribution(pd.DataFrame({"x": [None]})).variance) == pytest.approx(12, rel=0.2)


def test_missing_cell_that_determines_the_target_stays_certain():
    x = np.random.default_rng(0).uniform(size=1000)
    model = fit_flat({"x": np.where(x < 0.5, np.nan, x), "y": np.where(x < 0.5, 0, 12 * x)})
    assert float(model.predict_distribution(pd.DataFrame({"x": [None]})).variance) < 0.02


def test_identifiers_and_empty_columns_are_left_out():
    columns = {
        "code": ["007", "008", "009"],
        "Row_ID": [3, 1, 2],
        "note": [""] * 3,
        "zip": [10, 20, 10],
        "y": [1, 2, 1],
    }
    model = fit_flat(columns | {"paid": [4, 5, 7], "age": [1, 2, 4]}, ignored_columns=["AGE"], text_columns=["zip"])
    assert model.feature_names_ == ["paid", "zip = 10", "zip = 20"]
    assert model.report_["ignored_columns"].keys() == {"code", "Row_ID", "note", "age"}


def test_rare_levels_share_a_feature():
    levels = [f"level {index}" for index in range(150) for _ in range(3 if index < 100 else 2)]
    model = fit_flat({"level": levels, "y": [float(x.split()[1]) for x in levels]})
    assert len(model.feature_names_) == 101
    assert model.predict(pd.DataFrame({"level": ["level 42", "level 101"]})) == pytest.approx([42, 124.5])


def test_labels_keep_one_spelling_and_an_unseen_level_mixes_the_classes():
    frame = pd.DataFrame({"kind": list("ab") * 10 + ["a"], "y": ["Yes", "No"] + ["yes ", "NO"] * 9 + [""]})
    model = TableModel(GPClassifier(), "y").fit(frame)
    assert model.predict(frame.iloc[:2]).tolist() == ["Yes", "No"]
    distribution = model.predict_distribution(pd.DataFrame({"kind": ["a", "c"]}))
    assert distribution.mean[1].tolist() == pytest.approx([0.5, 0.5], abs=0.01)
    assert distribution.mutual_information[1] > 0.3 > distribution.mutual_information[0]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"x": [1, 2], "y": ["", ""]}, "no row has a value in the target"),
        ({"name": ["a", "b"], "y": [1, 2]}, "no feature column; 'name' is ignored"),
        ({"x": ["1", "2", "about 3"], "y": [1, 2, 3]}, "about 3"),
        ({"x": [1, 2], "z": [1, 2]}, "no column 'y'"),
    ],
)
def test_unusable_table_is_refused(columns, message):
    with pytest.raises(InputError, match=message):
        fit_flat(columns)


@pytest.mark.parametrize("labels", [[2, 10, 2], [False, True, False], [2, 10, np.nan], [False, True, None]], ids=str)
def test_integer_and_boolean_labels_keep_their_values(labels, tmp_path):
    frame = pd.DataFrame({"x": [0, 1, 0] * 8, "y": labels * 8})
    save_model(TableModel(GPClassifier(), "y").fit(frame), tmp_path / "model.safetensors")
    model = load_model(tmp_path / "model.safetensors")
    assert model.predict(frame[:2]).tolist() == labels[:2]
    assert model.predict_distribution(frame[:2]).log_prob(frame.y[:2]).exp().min() > 0.8


def test_repeated_column_name_is_refused_only_if_the_model_uses_it():
    model = fit_flat({"x": [1, 2, 3], "y": [2, 4, 6]})
    assert model.predict(pd.DataFrame([[0, 5, 0]], columns=["note", "X", "note"])) == pytest.approx([10])
    with pytest.raises(InputError, match="several columns named 'x'"):
        model.predict(pd.DataFrame([[1, 2]], columns=["x", "x"]))


def test_string_is_one_column_name():
    columns = {"age": [1, 2, 4], "zip": [10, 20, 10], "y": [1, 2, 1]}
    assert fit_flat(columns, ignored_columns="age", text_columns="zip").feature_names_ == ["zip = 10", "zip = 20"]


def test_wrapped_estimator_is_saved(tmp_path):
    frame = pd.DataFrame({"x": [1.0, 2.0, 3.0]})
    model = TableModel.from_estimator(BayesianLinearRegression().fit(frame, [2, 4, 6]))
    save_model(model, tmp_path / "model.safetensors")
    assert load_model(tmp_path / "model.safetensors").predict(frame) == pytest.approx([2, 4, 6])


def test_figure_shows_the_effect_of_a_level_relative_to_the_mean():
    frame = pd.DataFrame({"group": list("aabb") * 25, "y": [1, 3, 11, 13] * 25})
    model = TableModel(BayesianLinearRegression(), "y").fit(frame)
    (bars,) = build_fit_figure(model, frame, ColumnParser()).axes[2].collections
    intervals = sorted(segment[:, 0].tolist() for segment in bars.get_segments())
    np.testing.assert_allclose(intervals, [[-5.166, -4.834], [4.834, 5.166]], atol=0.01)


def test_figure_labels_a_date_axis_of_the_decision_boundary_with_dates():
    frame = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=20), "x": [0, 1] * 10, "y": sorted("ab" * 10)})
    figure = build_fit_figure(TableModel(GPClassifier(), "y").fit(frame), frame, ColumnParser())
    assert "2024" in figure.axes[2].get_xticklabels()[-1].get_text()
