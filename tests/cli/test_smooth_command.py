import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import pai_torch
from pai_torch.cli.series_table import SeriesTable
from pai_torch.io.tables import TableOptions

CLEAN_TABLE = "year,y\n" + "".join(f"{2000 + index},{value}\n" for index, value in enumerate([3, 1, 4, 1, 5, 9, 2, 6]))


def test_monthly_series_is_filled_forecast_and_checked(run_main):
    random, steps = np.random.default_rng(0), np.arange(72)
    truth = 0.5 * steps + 4 * np.sin(steps * np.pi / 6)
    frame = pd.DataFrame(
        {"date": pd.date_range("2010-01-31", periods=72, freq="ME"), "$y": truth + 0.3 * random.normal(size=72)}
    )
    frame.loc[40, "$y"] += 4
    frame.loc[20, "$y"] = np.nan
    frame[:60].drop([30, 31]).sample(frac=1, random_state=0).to_csv("series.csv", index=False)
    status, output, _ = run_main(
        "smooth series.csv --column $y --forecast 12 --num-harmonics 1 --trend linear --ar-order 0 --json"
    )
    summary, result = json.loads(output), pd.read_csv("outputs/series-smoothed.csv", parse_dates=["date"])
    assert status == 0
    assert summary["model"] == "local linear trend + seasonal (period 12)"
    assert summary["outliers"] == ["2013-05-31"]
    assert result["date"].tolist() == frame["date"].tolist()
    assert result.index[result["$y_source"] == "filled"].tolist() == [20, 30, 31]
    assert result.index[result["$y_source"] == "forecast"].tolist() == list(range(60, 72))
    assert ((result["$y_mean"] - truth).abs() < 3 * result["$y_signal_std"]).all()
    assert (result["$y_upper"] - result["$y_lower"]).between(1, 6).all()
    assert Image.open("outputs/series-smoothed.png").size == (1100, 600)


def test_script_saves_the_model_and_outputs_are_protected(run_main, monkeypatch, capsys):
    Path("series.csv").write_text(CLEAN_TABLE)
    monkeypatch.setattr(sys, "argv", ["train", "series.csv", "--column", "y", "--no-plot"])
    with pytest.raises(SystemExit):
        runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "train_state_space.py"), run_name="__main__")
    model = pai_torch.load_model("models/series-state-space.safetensors")
    assert f"level_std {model.parameters['level_std']:.4g}" in capsys.readouterr().out
    assert "--force" in run_main("smooth series.csv --column y")[2]
    assert "replace the input" in run_main("smooth series.csv --column y --output series.csv --force")[2]


@pytest.mark.parametrize(
    ("times", "positions", "next_time", "periods"),
    [
        (["2020-01-01", "2020-04-01", "2020-10-01"], [0, 1, 3], "2021-01-01", [4]),
        (["2020-01-31", "2020-02-29", "2020-03-31"], [0, 1, 2], "2020-04-30", [12]),
        (["202011", "202012", "202102"], [0, 1, 3], "2021-03-01", [12]),
        (["20201230", "20201231", "20210102"], [0, 1, 3], "2021-01-03", [1, 7, 365.25]),
        (["2020-01-01", "2020-01-29", "2020-02-26"], [0, 1, 2], "2020-03-25", [1 / 28, 1 / 4, 365.25 / 28]),
        (
            ["2020-01-01 00:00", "2020-01-01 01:00", "2020-01-01 02:30"],
            [0, 1, 2.5],
            "2020-01-01T03:30:00",
            [24, 168, 8766],
        ),
        (
            ["2020-03-29T01:00+01:00", "2020-03-29T03:00+02:00", "2020-03-29T04:00+02:00"],
            [0, 1, 2],
            "2020-03-29T03:00:00Z",
            [24, 168, 8766],
        ),
        (["0.1", "0.2", "0.5"], [0, 1, 4], 0.6, []),
    ],
)
def test_times_become_steps(tmp_path, times, positions, next_time, periods):
    (path := tmp_path / "series.csv").write_text("Time,y\n" + "".join(f"{time},7\n" for time in times))
    table = SeriesTable(path, "y", None, False, 1, TableOptions())
    assert table.positions[table.sources == "observed"] == pytest.approx(positions)
    assert table.frame["Time"].iloc[-1] == pytest.approx(next_time)
    assert table.axis.candidate_periods == pytest.approx(periods)


def test_long_gap_between_uneven_times_gets_rows(tmp_path):
    path = tmp_path / "series.parquet"
    pd.DataFrame({"t": [0, 1, 1.7, 2.7, 8.7, 9.7], "y": 1.5, "id": 2**60 + 1, "is_valid": True}).to_parquet(path)
    table = SeriesTable(path, "y", None, False, 0, TableOptions())
    assert table.times[table.sources == "filled"] == pytest.approx([3.7, 4.7, 5.7, 6.7, 7.7])
    assert table.frame["id"].dropna().tolist() == [2**60 + 1] * 6


def test_empty_line_of_a_single_column_is_a_gap(tmp_path):
    (path := tmp_path / "series.csv").write_text("y\n1\n2\n\n4\n5\n")
    np.testing.assert_equal(SeriesTable(path, "y", None, False, 0, TableOptions()).values, [1, 2, np.nan, 4, 5])


def test_repeated_times_are_further_readings(run_main):
    Path("series.csv").write_text(CLEAN_TABLE + "2003,2\n2005,8\n")
    assert "--time-column" in run_main("smooth series.csv --column y")[2]
    assert run_main("smooth series.csv --column y --time-column year --trend level --no-plot")[0] == 0
    means = pd.read_csv("outputs/series-smoothed.csv").groupby("year")["y_mean"]
    assert means.size().sum() == 10
    assert (means.max() - means.min()).max() < 1e-9


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLEAN_TABLE.replace(",y", ",z"), "", "no column 'y'"),
        (CLEAN_TABLE.replace("2003,1", "2003,one"), "", "Row 5"),
        (CLEAN_TABLE.replace("2003,1", ",1"), "", "Row 5"),
        (CLEAN_TABLE, "--period 1", "--period"),
        (CLEAN_TABLE, "--period 12", "too few"),
        (CLEAN_TABLE.replace("2003", "2003.3"), "--ar-order 1", "evenly spaced"),
        ("y\n1\n2\n3\n", "", "at least 5"),
        ("y\n" + "2\n" * 9, "", "all values"),
        ("date,y\n45316,1\n45317,2\n", "", "serial number"),
        ("y,y_mean\n1,1\n2,2\n", "", "already has"),
        ("a,b,y\n2020-01-01,2020-01-02,1\n", "", "--time-column"),
    ],
)
def test_mistake_exits_with_one_line(run_main, text, options, message):
    Path("series.csv").write_text(text)
    status, _, errors = run_main(f"smooth series.csv --column y {options}")
    assert (status, errors.count("\n")) == (2, 1)
    assert message in errors
    assert not Path("outputs").exists()
