import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import statsmodels.api as sm
from PIL import Image
from scipy import stats
from sklearn.model_selection import KFold

import pai_torch
from pai_torch.io.tables import Table
from pai_torch.models import BayesianLinearRegression

SCRIPTS_DIRECTORY = Path(__file__).parents[2] / "scripts"
FIT = "fit data.csv --target price --model-type linear --prior-std inf --output model.safetensors"


@pytest.fixture
def frame():
    random = np.random.default_rng(0)
    area, city, days = (
        random.uniform(30, 200, 40).round(1),
        random.choice(["Bern", "Zürich"], 40),
        random.integers(0, 300, 40),
    )
    price = (3 * area + 80 * (city == "Bern") + 0.2 * days + random.normal(0, 5, 40)).round(2)
    dates = pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")
    return pd.DataFrame(
        {"id": [f"{x:03}" for x in range(40)], "area": area, "city": city, "sold": dates, "price": price}
    )


@pytest.fixture
def run_command(run_main, frame):
    frame.to_csv("data.csv", index=False)
    return run_main


def build_design(frame):
    return np.column_stack([np.ones(len(frame)), frame.area, frame.city == "Bern", frame.sold.dt.day_of_year])


@pytest.mark.parametrize("name", ["data.csv", "data.tsv", "data.xlsx", "data.parquet", "german.csv"])
def test_every_format_gives_the_least_squares_prediction(run_command, frame, name):
    frame.to_csv("data.tsv", sep="\t", index=False)
    frame.to_excel("data.xlsx", index=False)
    frame.to_parquet("data.parquet")
    text = frame.rename(columns=str.upper).to_csv(sep=";", decimal=",", date_format="%d.%m.%Y", index=False)
    Path("german.csv").write_text(f"Sales report\n\n{text};;;;\n", encoding="utf-8-sig")
    assert run_command(f"{FIT.replace('data.csv', name)} --no-plot")[0] == 0
    assert run_command(f"predict model.safetensors {name} --output out.parquet --no-plot")[0] == 0
    actual = pd.read_parquet("out.parquet").rename(columns=str.lower)
    expected = sm.OLS(frame.price, build_design(frame)).fit().get_prediction()
    np.testing.assert_allclose(actual.price_mean, expected.predicted_mean)
    np.testing.assert_allclose(actual.price_std, expected.se_obs)
    np.testing.assert_allclose(actual.price_upper - actual.price_lower, 2 * 1.644854 * expected.se_obs, rtol=1e-6)
    assert actual.id.tolist() == frame.id.tolist()


def test_predict_keeps_every_row_and_its_text_across_chunks(run_command, monkeypatch):
    run_command(FIT)
    lines = ["sold;note;city;area;id", "2024-05-01;=1+1;Basel;80,5;007", "2024-05-01;NA;bern;;008", ";x;Bern;80,5;009"]
    Path("new.csv").write_text("\n".join(lines))
    iterate_chunks = Table.iterate_chunks
    monkeypatch.setattr(Table, "iterate_chunks", lambda table: iterate_chunks(table, 2))
    _, output, _ = run_command("predict model.safetensors new.csv")
    assert "'Basel'" in output
    assert "Missing cells in 'area': 1." in output
    written = Path("outputs/new-predictions.csv").read_text().splitlines()
    assert [line.rsplit(";", 4)[0] for line in written] == lines
    assert pd.read_csv("outputs/new-predictions.csv", sep=";", decimal=",").price_std.min() > 10
    run_command("predict model.safetensors new.csv --output out.xlsx")
    cell = openpyxl.load_workbook("out.xlsx").active["B2"]
    assert (cell.value, cell.data_type) == ("=1+1", "s")


def test_fit_reports_its_counts_and_draws_names_as_text(run_command, frame):
    frame.loc[0, "price"], frame.loc[1:2, "area"] = np.nan, np.nan
    frame.rename(columns={"price": r"$\bad$", "area": r"$\worse$ 面积"}).to_csv("data.csv", index=False)
    for model_type, method in ("linear", "svi"), ("gp", "exact"), ("pyro", "hmc"):
        status, output, errors = run_command(
            rf"fit data.csv --target $\bad$ --json --model-type {model_type} --method {method}"
        )
        summary = json.loads(output)
        assert (status, errors, summary["num_skipped_rows"], summary["num_imputed_cells"]) == (0, "", 1, 2)
        assert summary["ignored_columns"] == {"id": "an identifier"}
        assert np.array(Image.open(f"models/data-{model_type}.png")).std() > 10


def test_text_summary_counts_skipped_rows_and_imputed_cells(run_command, frame):
    frame.loc[0, "price"], frame.loc[1:2, "area"] = np.nan, np.nan
    frame.to_csv("data.csv", index=False)
    assert "Rows: 39. Skipped for a missing target: 1. Imputed cells: 2." in run_command(f"{FIT} --no-plot")[1]


def test_intervals_follow_the_noise_of_each_level_of_a_text_column(run_main):
    # Evenly spaced quantiles have almost exactly the stated standard deviation.
    noise = stats.norm.ppf((np.arange(300) + 0.5) / 300)
    frame = pd.DataFrame({"group": ["a", "b"] * 300, "y": np.outer(noise, [1, 5]).ravel()})
    frame.sample(frac=1, random_state=0).to_csv("data.csv", index=False)
    run_main("fit data.csv --target y --output model --no-plot")
    run_main("predict model data.csv --output out.csv --no-plot")
    predictions = pd.read_csv("out.csv").groupby("group").first()
    np.testing.assert_allclose((predictions.y_upper - predictions.y_lower) / 2, [1.645, 8.224], rtol=0.1)


@pytest.mark.parametrize("model_type", ["gp", "logistic"])
def test_text_target_is_classified(run_command, frame, model_type):
    frame.assign(size=np.where(frame.area > 100, "Large", "Small")).to_csv("data.csv", index=False)
    assert run_command(f"fit data.csv --target size --output model.safetensors --model-type {model_type}")[0] == 0
    run_command("predict model.safetensors data.csv --output out.csv")
    predictions = pd.read_csv("out.csv")
    assert (predictions.size_predicted == predictions["size"]).mean() > 0.9
    np.testing.assert_allclose(predictions.size_probability_Large + predictions.size_probability_Small, 1)
    scores = json.loads(run_command("compare data.csv --target size --num-folds 2 --json")[1])["scores"]
    assert scores[0]["accuracy"] > 0.8


def test_compare_scores_held_out_rows(run_command, frame):
    _, output, _ = run_command(
        "compare data.csv --target price --ignore city --ignore sold --model-type linear --model-type gp"
    )
    errors = np.empty(40)
    for train, test in KFold(5, shuffle=True, random_state=0).split(frame):
        model = BayesianLinearRegression().fit(frame[["area"]].iloc[train], frame.price.iloc[train])
        errors[test] = model.predict(frame[["area"]].iloc[test]) - frame.price.iloc[test]
    scores = pd.read_csv("outputs/data-comparison.csv", index_col="model_type")
    assert scores.rmse["linear"] == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert scores.nll.is_monotonic_increasing
    assert all(word in output for word in ("gp", "nll", "coverage", "seconds", "data-comparison.png"))


def test_estimator_saved_by_the_library_predicts_a_table(run_command, frame):
    model = BayesianLinearRegression().fit(frame[["area"]], frame.price)
    pai_torch.save_model(model, "model.safetensors")
    run_command("predict model.safetensors data.csv --output out.csv")
    np.testing.assert_allclose(pd.read_csv("out.csv").prediction_mean, model.predict(frame[["area"]]))


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        (FIT, "pass --force"),
        ("fit data.csv --target price --output data.csv --force", "would replace the input"),
        ("fit data.csv --target cost", "no column 'cost'"),
        ("fit data.csv --target sold", "holds dates"),
        ("fit data.csv --target price --prior-std 1", "--prior-std does not apply"),
        ("fit data.csv --target price --output data.csv/model", "not a writable directory"),
        ("predict model.safetensors data.csv --output data.csv --force", "would replace the input"),
        ("predict model.safetensors data.csv --output out.pdf", "suffix"),
        ("predict data.csv data.csv", "not a saved model"),
        ("predict model.safetensors bad.csv --output earlier.csv --force", "large"),
        ("compare data.csv --target price --num-folds 41", "41 folds"),
    ],
)
def test_mistake_exits_with_one_line_and_changes_no_file(run_command, command_line, message):
    run_command(f"{FIT} --no-plot")
    Path("bad.csv").write_text("area,city,sold\n1,Bern,2024-01-01\n2,Bern,2024-01-01\nlarge,Bern,2024-01-01\n")
    Path("earlier.csv").write_text("earlier")
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    status, _, errors = run_command(command_line)
    assert (status, errors.count("\n")) == (2, 1)
    assert message in errors
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before


@pytest.mark.parametrize(("name", "model_type"), [("train_regression.py", "linear"), ("train_gp.py", "gp")])
def test_script_fits_its_model_type(run_command, name, model_type):
    arguments = "data.csv", "--target", "price", "--json", "--no-plot"
    summary = json.loads(subprocess.check_output([sys.executable, SCRIPTS_DIRECTORY / name, *arguments]))
    assert summary["model_type"] == model_type
    assert summary["noise_std"] == pytest.approx(5, rel=0.4)


def test_classifier_script_takes_numbers_as_labels(run_command, frame):
    frame.assign(grade=1 + (frame.area // 70).astype(int)).to_csv("data.csv", index=False)
    arguments = "data.csv", "--target", "grade", "--output", "model", "--no-plot"
    subprocess.check_call([sys.executable, SCRIPTS_DIRECTORY / "train_classifier.py", *arguments])
    assert pai_torch.load_model("model").estimator.classes_.tolist() == ["1", "2", "3"]
