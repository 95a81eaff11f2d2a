"""A directory of images with a subdirectory for each class, and the classifiers that the options describe for it."""

__lazy_modules__ = ["matplotlib.figure", "pai_torch.plotting.networks"]

from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from pai_torch.cli.image_files import read_images
from pai_torch.cli.table_options import NETWORK_TYPES
from pai_torch.cli.training_table import build_estimator
from pai_torch.core.errors import InputError
from pai_torch.plotting.networks import build_image_figure

_NUM_PLOTTED_IMAGES = 500


class TrainingImages:
    def __init__(self, directory: Path, size: int, *, seed: int, device: str, **table_options: Any) -> None:
        if (
            any(table_options[name] for name in ("target", "ignored_columns", "text_columns"))
            or table_options["task"] == "regression"
        ):
            raise InputError(
                f"{directory} is a directory of images, whose subdirectories are the classes; it has no columns"
            )
        names, pixels, self._notes = read_images(directory, (3, size, size))
        has_class = np.array(["/" in name for name in names])
        self._pixels, self._labels = (
            pixels[torch.from_numpy(has_class)],
            np.array([name.partition("/")[0] for name in names])[has_class],
        )
        if len(classes := set(self._labels.tolist())) < 2:
            raise InputError(
                f"{directory} must have a subdirectory of images for each of 2 or more classes, but has {len(classes)}"
            )
        lowercase_classes = {name.lower() for name in classes}
        if "train" in lowercase_classes and lowercase_classes & {"test", "val"}:
            raise InputError(f"the subdirectories of {directory} are splits, not classes; pass the one to train on")
        self._notes += [f"Skipped {(~has_class).sum():,} images outside a subdirectory."] * (not has_class.all())
        self._parameters = {"random_state": seed, "device": device}

    def build_model(self, model_type: str, **parameters: Any) -> Any:
        if model_type not in NETWORK_TYPES or parameters["hidden_sizes"] is not None:
            raise InputError(f"images need a --model-type of {', '.join(NETWORK_TYPES)}, and take no --hidden-sizes")
        return build_estimator(model_type, "classification", **self._parameters, **parameters)

    def fit_model(self, model: Any) -> dict[str, Any]:
        """Return the summary."""
        model.fit(self._pixels, self._labels)
        facts = {"num_rows": len(self._labels), "classes": model.classes_.tolist(), "notes": self._notes}
        return {"task": "classification", "target": "class", **model.get_summary(), **facts}

    def build_figure(self, model: Any) -> Figure:
        pixels = self._pixels[:: max(1, len(self._pixels) // _NUM_PLOTTED_IMAGES)]
        return build_image_figure(model.predict_distribution(pixels), pixels, model.history_)
