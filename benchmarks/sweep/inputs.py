"""Generated inputs, on which no default was tuned. Each function writes its files to the working directory."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw, ImageFilter

NUM_FEATURES, NUM_PARAMETERS = 8, 4


def load_photograph() -> np.ndarray:
    # The workers import this module, and a peer must not pay for scikit-learn's import.
    from sklearn.datasets import load_sample_image

    return load_sample_image("china.jpg")


def write_photograph(num_pixels: int, factor: int = 1, blur_std: float = 0) -> None:
    """The mask is a scratch of a tenth of the side."""
    side = round(num_pixels**0.5) // factor
    Image.fromarray(load_photograph()).resize((side, side)).filter(ImageFilter.GaussianBlur(blur_std)).save("image.png")
    mask = Image.new("1", (side, side))
    ImageDraw.Draw(mask).line([(0.45 * side, 0.5 * side), (0.55 * side, 0.55 * side)], fill=1, width=4)
    mask.save("mask.png")


def write_image_directory(num_images: int) -> None:
    pixels, random = load_photograph(), np.random.default_rng(0)
    for index in range(num_images):
        top, left = random.integers(0, 390, 2)
        path = Path("images", "sky" if top < 150 else "ground", f"{index}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels[top : top + 32, left : left + 32]).save(path)


def write_table(num_rows: int, *, is_classification: bool = False) -> None:
    random = np.random.default_rng(0)
    X = random.normal(size=(num_rows, NUM_FEATURES))
    y = X[:, 0] + np.tanh(2 * X[:, 1]) + 0.5 * X[:, 2] * X[:, 3] + 0.3 * random.standard_t(8, num_rows)
    frame = pd.DataFrame(X).add_prefix("x").assign(y=(y > 0).astype(int) if is_classification else y)
    frame.to_csv("table.csv", index=False, float_format="%.6g")


def write_model_and_table(num_rows: int) -> None:
    """The model is a GP on 500 rows."""
    write_table(500)
    Path("table.csv").rename("training.csv")
    arguments = ["-m", "pai_torch", "fit", "training.csv", "--target", "y", "--output", "model.safetensors"]
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
    write_table(num_rows)


def write_program_data(num_rows: int) -> None:
    random = np.random.default_rng(0)
    x = random.normal(size=num_rows)
    Path("data.json").write_text(
        json.dumps({"x": x.tolist(), "y": (1 + 2 * x + random.standard_t(4, num_rows)).tolist()})
    )


def write_series(num_steps: int) -> None:
    """A trend and a weekly season, with 5% of the values missing."""
    random = np.random.default_rng(0)
    trend = (random.normal(0, 0.01, num_steps).cumsum() + random.normal(0, 0.3, num_steps)).cumsum()
    y = trend + 2 * np.sin(2 * np.pi * np.arange(num_steps) / 7) + random.normal(0, 1, num_steps)
    y[random.random(num_steps) < 0.05] = np.nan
    pd.DataFrame({"time": range(num_steps), "y": y}).to_csv("series.csv", index=False)


def write_pendulum(num_steps: int) -> None:
    """Noisy sines of a pendulum's angle."""
    random, angle, velocity, readings = np.random.default_rng(0), 1.0, 0.0, []
    for _ in range(num_steps):
        readings.append(np.sin(angle) + random.normal(0, 0.1))
        angle, velocity = angle + 0.05 * velocity, 0.97 * velocity - 0.1 * np.sin(angle) + random.normal(0, 0.05)
    np.save("readings.npy", readings)


def write_trials(num_trials: int) -> None:
    """The objective is Styblinski and Tang's function."""
    X = np.random.default_rng(0).uniform(-5, 5, (num_trials, NUM_PARAMETERS))
    frame = pd.DataFrame(X).add_prefix("x").assign(value=(X**4 - 16 * X**2 + 5 * X).sum(1) / 2)
    frame.to_csv("trials.csv", index=False)
    parameters = "".join(f"x{index} = {{ low = -5, high = 5 }}\n" for index in range(NUM_PARAMETERS))
    Path("space.toml").write_text(f'[objectives]\nvalue = "minimize"\n[parameters]\n{parameters}')


def write_nothing(size: int) -> None:
    """An environment is the input."""
