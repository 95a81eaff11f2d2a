import json
import os
import re
import runpy
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import filelock
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl.chart import BarChart

from pai_torch.bayesopt import BayesianOptimizer, CategoricalParameter, FloatParameter
from pai_torch.cli.trial_process import build_arguments
from pai_torch.cli.trial_table import TrialTable
from pai_torch.io.tables import TableOptions

SPACE = """
[objectives]
loss = "minimize"

[parameters]
x = { low = 0, high = 10 }
kind = { choices = ["a", "b; $(c)"] }
"""
PROGRAM = """
import json, os, pathlib, subprocess, sys, time
params = dict(argument[2:].split("=", 1) for argument in sys.argv[1:])
with open("calls.jsonl", "a") as file:
    print(json.dumps(params), file=file)
count, table = len(open("calls.jsonl").readlines()), pathlib.Path("trials.csv")
{}
print("log line")
print((float(params["x"]) - 3) ** 2)
"""


@pytest.fixture
def optimize(run_main, tmp_path):
    """Return a function that runs the command, and returns its JSON summary or its error message."""
    (tmp_path / "space.toml").write_text(SPACE)

    def run(options="", table="trials.csv", statement=None):
        if statement is not None:
            Path("program").write_text(f"#!{sys.executable} -S{PROGRAM.format(statement)}")
            Path("program").chmod(0o700)
            options += " --command ./program"
        status, output, errors = run_main(f"optimize space.toml {table} --json --no-plot {options}")
        assert status in (0, 2), errors
        return errors if status else json.loads(output)

    return run


def assert_results_are_correct(num_rows):
    frame = pd.read_csv("trials.csv")
    assert len(frame) == num_rows
    assert frame.loss.tolist() == pytest.approx((frame.x - 3) ** 2)
    assert not Path("trials.csv.journal").exists()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_example_space_runs_as_a_spreadsheet_loop(run_main):
    Path("space.toml").write_bytes((Path(__file__).parents[2] / "models/example_space.toml").read_bytes())
    assert run_main("optimize space.toml trials.csv --num-suggestions 10")[0] == 0
    frame = pd.read_csv("trials.csv")
    frame.assign(**{"yield": frame.temperature, "impurity": 1}).to_csv("trials.csv", index=False)
    status, output, _ = run_main("optimize space.toml trials.csv")
    assert status == 0
    assert f"Best: row {frame.temperature.idxmax() + 2}:" in output
    assert "90% interval" in output
    assert Path("trials-optimization.png").read_bytes().startswith(b"\x89PNG")
    assert len(pd.read_csv("trials.csv").query("reaction_minutes + drying_minutes <= 150")) == 11


@pytest.mark.parametrize(
    ("head", "new_row", "tail", "encoding"),
    [
        ('note,X ,kind,loss\n"two\nlines",1.5,A,2.50\n=1+1,4,a,failed\n', ",{x},{kind},\n", "", "utf-8"),
        ("\ufeffLab book\r\n\r\nx;kind;loss;é\r\n1,5;a;2,5;007\r\n4;a;NaN;\r\n", "{comma};{quoted};;\r\n", "", "utf-8"),
        ("\ufeffx\tkind\tloss\r1.5\ta\t2.5\r4\ta\tfailed\r", "{x}\t{kind}\t\r", "\r", "utf-16-be"),
        ("id,x,kind,loss\n1,1.5,a,2.5\n2,4,a,failed\n", ",{x},{kind},\n", "Total,5.5,,2.5\n", "utf-8"),
    ],
)
def test_every_other_byte_is_kept(optimize, head, new_row, tail, encoding):
    Path("trials.csv").write_bytes((head + tail).encode(encoding))
    summary = optimize("--encoding utf-16" * (encoding != "utf-8"))
    assert (summary["num_failed"], summary["best"]["params"], summary["best"]["value"]) == (
        1,
        {"x": 1.5, "kind": "a"},
        2.5,
    )
    x, kind = summary["suggestions"][0].values()
    new_row = new_row.format(
        x=x, kind=kind, comma=str(x).replace(".", ","), quoted=kind if kind == "a" else f'"{kind}"'
    )
    assert Path("trials.csv").read_bytes() == (head + new_row + tail).encode(encoding)


@settings(max_examples=15)
@given(
    st.sampled_from(",;\t"),
    st.lists(st.floats(-2000, 2000) | st.integers(1000, 9999).map(lambda x: x / 1000), min_size=1, max_size=3),
    st.text('ab",;\n=', min_size=1, max_size=4).filter(str.strip),
)
def test_written_values_read_back_exactly(tmp_path_factory, separator, values, choice):
    path = tmp_path_factory.mktemp("table") / "trials.csv"
    path.write_text(separator.join(["x", "kind", "value"]))
    optimizer = BayesianOptimizer({"x": FloatParameter(-2000, 2000), "kind": CategoricalParameter([choice])})
    for value in values:
        TrialTable(path, TableOptions(), optimizer).append_rows([{"x": value, "kind": choice}])
        table = TrialTable(path, TableOptions(), optimizer)
        table.fill_row(table.rows[-1], {"value": -value})
    rows = TrialTable(path, TableOptions(), optimizer).rows
    assert [(x.params, x.outcomes) for x in rows] == [({"x": x, "kind": choice}, {"value": -x}) for x in values]


def test_trial_that_equals_the_column_sums_is_not_a_total(optimize):
    Path("space.toml").write_text(SPACE.rpartition("kind")[0])
    Path("trials.csv").write_text("note,x,loss\n,1,-1\n,2,-2\n,3,-3\n")
    assert optimize()["best"]["row"] == 4


def test_workbook_keeps_formulas_charts_and_other_sheets(optimize):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet("Runs")
    for row in (["Title"], ["x", "kind", "loss", "double"], [1.5, "a", "=1+1", "=2*A3"], [3, "a"]):
        sheet.append(row)
    sheet.add_chart(BarChart(), "H1")
    workbook.save("plain.xlsx")
    with zipfile.ZipFile("plain.xlsx") as source, zipfile.ZipFile("trials.xlsx", "w") as archive:
        parts = {name: source.read(name) for name in source.namelist()}
        for name, content in parts.items():
            # Excel stores the result of a formula, and openpyxl does not.
            archive.writestr(name, re.sub(rb"(1\+1</f>)<v ?(/>|></v>)", rb"\1<v>2</v>", content))
    summary = optimize("--num-trials 3", "trials.xlsx", statement="")
    assert (summary["num_completed"], summary["best"]["row"]) == (3, 4)
    rows = list(openpyxl.load_workbook("trials.xlsx")["Runs"].iter_rows(min_row=3, values_only=True))
    assert rows[:2] == [(1.5, "a", "=1+1", "=2*A3"), (3, "a", 0, None)]
    assert rows[2][2] == pytest.approx((rows[2][0] - 3) ** 2)
    with zipfile.ZipFile("trials.xlsx") as archive:
        changed_names = {name for name, content in parts.items() if archive.read(name) != content}
    assert changed_names == {"xl/workbook.xml", "xl/worksheets/sheet2.xml"}


def test_workbook_cell_is_never_overwritten(optimize):
    pd.DataFrame({"id": [1, 2, "Total"], "x": [1, 2, 3], "kind": ["a", "a", None], "loss": [1, 1, 2]}).to_excel(
        "trials.xlsx", index=False
    )
    assert "cell B4 has a formula or a value" in optimize(table="trials.xlsx")


def test_symbolic_link_and_permissions_are_kept(optimize):
    Path("real.csv").write_text("x,kind,loss")
    Path("real.csv").chmod(0o600)
    Path("trials.csv").symlink_to("real.csv")
    assert optimize("--num-suggestions 3")["pending_rows"] == [2, 3, 4]
    assert Path("trials.csv").is_symlink()
    assert Path("real.csv").stat().st_mode & 0o777 == 0o600


def test_edit_during_a_suggestion_is_kept(optimize, monkeypatch):
    Path("trials.csv").write_text("x,kind,loss\n1,a,\n")
    ask = BayesianOptimizer.ask

    def edit_and_ask(optimizer):
        Path("trials.csv").write_text("x,kind,loss\n1,a,5\n")
        return ask(optimizer)

    monkeypatch.setattr(BayesianOptimizer, "ask", edit_and_ask)
    summary = optimize()
    assert (summary["best"]["value"], summary["pending_rows"]) == (5, [3])


@pytest.mark.parametrize(
    ("space", "table", "message"),
    [
        (SPACE, "x,kind,loss\n1,a,2\n11,a,2\n", "Row 3: parameter 'x': 11.0 is outside"),
        (SPACE, "x,kind,loss\n1,z,2\n", "Row 2, column 'kind': 'z' is not one of"),
        (SPACE, "x,kind,loss\n1,a,2\n,a,2\n", "Row 3, column 'x'"),
        (SPACE, "x,kind,loss\n1,a,good\n", "Row 2, column 'loss': 'good'"),
        (SPACE, "x,kind,los\n1,a,2\n", "no column 'loss'"),
        (SPACE.replace("high", "hihg"), "", "parameter 'x' has the unknown key 'hihg'"),
        (SPACE.replace("10", "-1"), "", "parameter 'x': low must be less than high"),
        (SPACE + "noisy = true", "", "parameter 'noisy' must be a table"),
        (SPACE + "[", "", "not a valid space file"),
    ],
)
def test_invalid_input_is_named_and_the_table_is_unchanged(optimize, space, table, message):
    Path("space.toml").write_text(space)
    Path("trials.csv").write_text(table)
    assert message in optimize()
    assert Path("trials.csv").read_text() == table


def test_exhausted_space_and_pareto_front_are_reported(optimize):
    Path("space.toml").write_text(
        'reference_point = { cost = 5, yield = 0 }\nobjectives = { cost = "minimize", yield = "maximize" }\n'
        'parameters.n = { type = "int", low = 1, high = 4 }'
    )
    Path("trials.csv").write_text("n,cost,yield\n1,1,2\n2,2,4\n3,3,3\n4,4,5\n")
    summary = optimize()
    assert ([x["row"] for x in summary["pareto_front"]], summary["hypervolume"]) == ([2, 3, 5], 15)
    assert "exhausted" in summary["notes"][0]


def test_second_run_on_a_table_is_refused(optimize):
    with filelock.FileLock(".trials.csv.lock"):
        assert "another run" in optimize()
        assert Path(".trials.csv.lock").exists()


@pytest.mark.parametrize("table", ["x,kind,loss\n", "x,kind,loss\n99,a,1\n"], ids=["valid", "invalid"])
def test_lock_file_is_deleted(optimize, table):
    Path("trials.csv").write_text(table)
    optimize()
    assert {path.name for path in Path().iterdir()} == {"space.toml", "trials.csv"}


def test_unavailable_device_is_not_an_error_of_the_space_file(optimize):
    assert optimize("--device cuda:99").startswith("Error: device 'cuda:99' is not available")


def test_command_gets_parameters_without_a_shell(optimize):
    summary = optimize("--num-trials 12", statement="")
    assert summary["best"]["value"] < 0.05
    assert {json.loads(line)["kind"] for line in Path("calls.jsonl").read_text().splitlines()} == {"a", "b; $(c)"}
    assert_results_are_correct(12)


def test_placeholders_are_replaced_once():
    arguments = build_arguments(["run", "-n", "{a}", "{other}"], {"a": "{b}", "b": -1.5})
    assert arguments == ["run", "-n", "{b}", "{other}", "--b=-1.5"]


def test_timeout_ends_the_trial_and_its_children(optimize):
    child = "import time; time.sleep(1.5); open('survivor', 'w')"
    statement = f"if count == 1: subprocess.run([sys.executable, '-S', '-c', {child!r}])\nif count == 2: sys.exit(3)"
    summary = optimize("--num-trials 3 --timeout 1", statement=statement)
    time.sleep(1)
    assert (summary["num_failed"], summary["num_completed"], Path("survivor").exists()) == (2, 1, False)


def test_broken_command_stops_early(optimize):
    assert "5 trials failed and none succeeded" in optimize(statement="print('done'); sys.exit()")


def test_edits_during_a_trial_are_kept_and_lost_results_are_restored(optimize):
    # During the third trial, an editor saves a copy from before the first result, with a new row.
    statement = "if count == 1: open('copy', 'w').write(table.read_text())\n"
    statement += "if count == 3: table.write_text(open('copy').read() + '5,a,4\\n')"
    optimize("--num-trials 5", statement=statement)
    assert len(Path("calls.jsonl").read_text().splitlines()) == 4
    assert_results_are_correct(5)


def test_result_survives_an_invalid_edit(optimize):
    statement = "if count == 2: table.write_text(table.read_text() + '99,a,1\\n')"
    assert "The results are safe in" in optimize(statement=statement)
    Path("trials.csv").write_text(Path("trials.csv").read_text().replace("99,a,1\n", ""))
    optimize("--num-suggestions 0")
    assert_results_are_correct(2)


def test_sigterm_ends_the_trial_and_keeps_the_results(optimize, run_main):
    optimize("--num-trials 1", statement="if count == 3: os.kill(os.getppid(), 15); time.sleep(60)")
    assert run_main("optimize space.toml trials.csv --command ./program")[0] == 130
    assert pd.read_csv("trials.csv").loss.notna().tolist() == [True, True, False]
    assert not Path("trials.csv.journal").exists()


def test_killed_run_resumes_with_every_result(optimize):
    optimize("--num-trials 1", statement="if count == 4: open('pid', 'w').write(str(os.getpid())); time.sleep(60)")
    arguments = [sys.executable, "-m", "pai_torch", "optimize", "space.toml", "trials.csv", "--command", "./program"]
    with subprocess.Popen(arguments) as process:
        try:
            wait_until(lambda: Path("pid").exists() and Path("pid").read_text())
        finally:
            process.kill()
    os.kill(int(Path("pid").read_text()), signal.SIGKILL)
    optimize("--num-trials 5", statement="")
    calls = Path("calls.jsonl").read_text().splitlines()
    # Only the interrupted trial runs twice.
    assert (len(calls), len(set(calls)), calls[3]) == (6, 5, calls[4])
    assert_results_are_correct(5)


def test_tuning_script_writes_its_trials(tmp_path):
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts/optimize_hyperparameters.py"))
    script["tune_classifier"](["--num-trials", "4", "--output-directory", str(tmp_path)], standalone_mode=False)
    assert pd.read_csv(tmp_path / "trials.csv").value.min() < 0.05
    assert (tmp_path / "optimization.png").exists()
