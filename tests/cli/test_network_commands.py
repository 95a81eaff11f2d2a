import json
import os
import sys

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from PIL import Image
from sklearn.datasets import load_digits

from pai_torch.models import DeepEnsembleClassifier, DeepEnsembleRegressor
from pai_torch.plotting.networks import plot_families, plot_reliability, plot_shift

pytestmark = pytest.mark.filterwarnings("ignore::pai_torch.core.errors.ConvergenceWarning")


@pytest.fixture
def image_directory(tmp_path):
    digits = load_digits(n_class=2)
    for index, (pixels, label) in enumerate(zip(digits.images[:60], digits.target, strict=False)):
        (directory := tmp_path / "images" / ("$zero^", "=one")[label]).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray((15 * pixels).astype(np.uint8)).resize((8 + index % 3,) * 2)
        image.convert("RGB" if index % 2 else "L").save(directory / f"{index}.png")
    (directory / "corrupt.png").write_text("text")


def test_images_are_fitted_and_classified(run_main, image_directory, tmp_path):
    status, output, _ = run_main("fit images --image-size 8 --max-steps 40 --num-members 2 --output m.safetensors")
    assert status == 0
    assert "Images: 60, of 2 classes" in output
    assert "corrupt.png" in output
    assert run_main("predict m.safetensors images --output out.parquet")[0] == 0
    predictions = pd.read_parquet(tmp_path / "out.parquet")
    assert (predictions.file.str.partition("/")[0] == predictions.class_predicted).mean() > 0.95
    assert {path.name for path in tmp_path.iterdir()} == {"images", "m.safetensors", "m.png", "out.parquet", "out.png"}
    status, _, error = run_main("predict m.safetensors out.parquet")
    assert (status, "takes a directory of images" in error) == (2, True)


@pytest.mark.parametrize("command", ["fit images --output {}.safetensors", "predict model images --output {}.csv"])
def test_figure_never_replaces_an_input_image(run_main, image_directory, tmp_path, command):
    (tmp_path / "model").touch()
    status, _, error = run_main(command.format("images/=one/1") + " --force")
    assert (status, "would replace the input images/=one/1.png" in error) == (2, True)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems require file names to be Unicode")
def test_file_names_that_are_not_utf8_are_fitted_and_reported(run_main, image_directory, tmp_path):
    directory = (tmp_path / "images" / "=one").rename(tmp_path / "images" / os.fsdecode(b"caf\xe9"))
    (directory / "notes.txt").write_text("text")
    output = run_main("fit images --image-size 8 --max-steps 2 --num-members 1 --output m --no-plot")[1]
    assert "Skipped caf\ufffd/notes.txt" in output
    assert run_main("predict m images --output out.csv --no-plot")[0] == 0
    assert pd.read_csv("out.csv").file.str.startswith("caf\ufffd/").sum() == len(list(directory.glob("*.png")))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("fit images --model-type gp", "images need a --model-type of bnn"),
        ("fit images --target a", "has no columns"),
        ("fit images/=one", "2 or more classes"),
        ("fit images --hidden-sizes 3,x", "not a valid integer"),
        ("fit images --model-type dropout --num-members 3", "--num-members does not apply"),
    ],
)
def test_mistake_is_named(run_main, image_directory, command, message):
    status, _, error = run_main(command)
    assert (status, message in error) == (2, True)


@pytest.mark.parametrize("model_type", ["bnn", "dropout", "ensemble"])
def test_table_is_fitted_and_predicted(run_main, tmp_path, model_type):
    x = np.linspace(-2, 2, 80)
    pd.DataFrame({"x": x, "y": x**2 + np.random.default_rng(0).normal(0, 0.1, 80)}).to_csv(
        tmp_path / "a.csv", index=False
    )
    options = f"--model-type {model_type} --hidden-sizes 16,16 --max-steps 300 --output m.safetensors --no-plot --json"
    assert json.loads(run_main(f"fit a.csv --target y {options}")[1])["num_rows"] == 80
    assert run_main("predict m.safetensors a.csv --output out.csv --no-plot")[0] == 0
    assert (pd.read_csv(tmp_path / "out.csv").y_mean - x**2).abs().mean() < 0.15


def test_plots_show_the_predictions():
    x = np.linspace(-1, 1, 30)[:, None]
    regressor = DeepEnsembleRegressor(max_steps=20).fit(x, x[:, 0])
    classifier = DeepEnsembleClassifier(max_steps=20).fit(x, x[:, 0] > 0)
    panels = Figure().subplots(1, 3)
    plot_families(panels[:1], {"$a^": regressor}, x, x)
    grid, mean = panels[0].lines[0].get_data()
    np.testing.assert_allclose(mean, regressor.predict(grid[:, None]))
    series = [classifier.predict_distribution(x + shift) for shift in (0, 5)]
    plot_shift(panels[1], [0, 5], {"$a^": series})
    np.testing.assert_allclose(panels[1].lines[1].get_ydata(), [x.mutual_information.mean() for x in series])
    plot_reliability(panels[2], {"$a^": series[0]}, x[:, 0] > 0)
    panels[0].figure.draw_without_rendering()
