"""The conventions that every command follows."""

import json
import subprocess
import sys
from pathlib import Path

import click
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from pai_torch import save_model
from pai_torch.cli.main import command_group
from pai_torch.cli.summaries import print_summary
from pai_torch.models import BayesianLinearRegression

SAMPLER_OPTIONS = "--prior {prior} --num-steps 1"
# The arguments of a short run.
ARGUMENTS = {
    "inpaint": f"--image images/a.png --num-samples 0 {SAMPLER_OPTIONS}",
    "super-resolve": f"--image images/a.png --factor 2 --num-samples 0 {SAMPLER_OPTIONS}",
    "deblur": f"--image images/a.png --kernel 0.5 --num-samples 0 {SAMPLER_OPTIONS}",
    "train-prior": "images --size 8 --num-base-channels 8 --num-residual-blocks 1 --num-steps 1 --batch-size 1",
    "evaluate-restoration": f"images --size 16 --num-samples 2 {SAMPLER_OPTIONS}",
    "fit": "data.csv --target y --model-type linear",
    "predict": "model.safetensors data.csv",
    "compare": "data.csv --target y --model-type linear --num-folds 2",
    "infer": "program.py:model --method laplace",
    "smooth": "data.csv --column y --trend level --ar-order 0",
    "optimize": "space.toml data.csv",
    "train-agent": "q-learning DeepSea --num-steps 20",
}
PROGRAM = "import pyro\ndef model(): pyro.sample('w', pyro.distributions.Normal(0.0, 1.0))"
SPACE = 'objectives.y = "minimize"\nparameters.x = { low = 0, high = 9 }'
HELP_PROGRAM = """
import sys
from pai_torch.cli.main import command_group
for arguments in [[], *([name] for name in command_group.commands)]:
    command_group.main([*arguments, "--help"], standalone_mode=False)
    assert not {"torch", "numpy", "pandas", "matplotlib"} & sys.modules.keys(), arguments
"""

for_each_command = pytest.mark.parametrize("name", ARGUMENTS)


def get_options(name):
    return {x.opts[0]: x for x in command_group.commands[name].params if isinstance(x, click.Option)}


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def parse_strict_json(text):
    return json.loads(text, parse_constant=lambda constant: pytest.fail(f"{constant} is not JSON"))


@pytest.fixture
def run_command(run_main, small_checkpoint, name):
    """Return a function that runs the command `name` on small inputs, with further options."""
    Path("images").mkdir()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (8, 8, 3), dtype=np.uint8)).save("images/a.png")
    frame = pd.DataFrame({"x": range(8), "y": [3, 1, 4, 1, 5, 9, 2, 6]})
    frame[: 3 if name == "optimize" else None].to_csv("data.csv", index=False)
    save_model(BayesianLinearRegression().fit(frame[["x"]], frame.y), "model.safetensors")
    Path("program.py").write_text(PROGRAM)
    Path("space.toml").write_text(SPACE)
    return lambda options: run_main(f"{name} {ARGUMENTS[name].format(prior=small_checkpoint)} {options}")


def test_every_command_is_covered():
    assert command_group.commands.keys() - {"demo"} == ARGUMENTS.keys()


def test_help_imports_no_numerical_library():
    process = subprocess.run([sys.executable, "-c", HELP_PROGRAM], capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("Usage:") == 1 + len(command_group.commands)


@for_each_command
def test_options_have_help_and_shared_ones_are_equal(name):
    options, expected_options = get_options(name), get_options("fit")
    assert [flag for flag, option in options.items() if not option.help] == []
    # `optimize` updates its table in place, and its space file can hold the seed.
    flags = ["--device", "--plot", "--json", *["--force"] * (name != "optimize")]
    flags += ["--seed"] * (name not in ("optimize", "predict", "smooth"))
    for flag in flags:
        assert options[flag].to_info_dict() == expected_options[flag].to_info_dict()


@for_each_command
def test_outputs_summaries_and_progress(run_command, monkeypatch, name):
    options, inputs = get_options(name), read_files()
    seed_option = f"--seed {2**64 - 1}" * ("--seed" in options)
    status, stdout, _ = run_command(f"--json --no-plot {seed_option}")
    assert (status, stdout.count("\n")) == (0, 1)
    assert parse_strict_json(stdout)
    files = read_files()

    # rich takes standard error for a terminal, so a computation that starts writes an escape sequence there.
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    if "--force" in options:
        status, stdout, stderr = run_command("")
        assert (status, stdout, stderr.count("\n")) == (2, "", 1)
        assert stderr.startswith("Error: ")
        assert "pass --force" in stderr
        assert read_files() == files

    status, stdout, stderr = run_command("--force" * ("--force" in options))
    assert (status, "\x1b[" in stderr, "\x1b[" in stdout) == (0, True, False)
    assert stdout.count("\n") <= 10
    figure_paths = [path for path in read_files().keys() - files if path.name in stdout.splitlines()[-1]]
    assert [np.array(Image.open(path).convert("L")).std() > 10 for path in figure_paths] == [True]
    changed_inputs = [path.name for path, content in inputs.items() if path.read_bytes() != content]
    assert changed_inputs == ["data.csv"] * (name == "optimize")


@for_each_command
def test_mistake_exits_with_one_line_and_writes_nothing(run_command, run_main, name):
    files = read_files()
    results = {
        "Missing": run_main(name),
        "--jsn": run_command("--jsn"),
        "'gpu'": run_command("--device gpu"),
    }
    for flag, option in get_options(name).items():
        if isinstance(option.type, click.Choice | click.FloatRange | click.IntRange):
            results[f"'{flag}'"] = run_command(f"{flag} nan")
        if flag in ("--output", "--output-directory"):
            results["data.csv is not a writable directory"] = run_command(f"{flag} data.csv/out.csv")
    for cause, (status, stdout, stderr) in results.items():
        assert (status, stdout, stderr.count("\n"), "\t" in stderr) == (2, "", 1, False), cause
        assert cause in stderr
    assert read_files() == files


def test_json_summary_has_null_for_numbers_that_are_not_finite(capsys):
    print_summary({"values": [np.nan, -np.inf, 0.1], "output": Path("a.csv")}, str, as_json=True)
    assert parse_strict_json(capsys.readouterr().out) == {"values": [None, None, 0.1], "output": "a.csv"}
